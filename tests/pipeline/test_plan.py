import families
import pytest
import torch
from torch import nn

from qsubclass import (
    AffineQuantizedTensor,
    gptq_int4,
    int4_weight_only,
    int8_weight_only,
    quantize_,
)
from qsubclass.pipeline.plan import make_plan

INT4, INT8 = int4_weight_only(), int8_weight_only()


def chosen(model, config, filter_fn=None):
    return {t.weight.name: t.config.bits for t in make_plan(model, config, filter_fn).tasks}


def test_heads_embeddings_and_routers_stay_float_by_default():
    plan = make_plan(families.mixtral(), {"*": INT4}, None)
    assert plan.skipped == {
        "model.embed_tokens": "embedding",
        "model.layers.0.mlp.gate": "router",
        "model.layers.1.mlp.gate": "router",
        "lm_head": "output head",
    }
    assert len(plan.tasks) == 12


def test_a_gate_is_a_router_only_beside_experts():
    def block(other):
        return nn.ModuleDict({"gate": nn.Linear(8, 8), other: nn.ModuleList([nn.Linear(8, 8)])})

    assert list(chosen(block("experts"), INT4)) == ["experts.0"]
    assert list(chosen(block("up"), INT4)) == ["gate", "up.0"]


def test_the_first_matching_glob_wins_and_a_module_covers_its_children():
    config = {"*.1.mlp.up_proj": INT4, "*.down_proj": None, "model.layers.1.mlp": INT8}
    assert chosen(families.llama(), config) == {
        "model.layers.1.mlp.gate_proj": 8,
        "model.layers.1.mlp.up_proj": 4,
    }


@pytest.mark.parametrize("pattern", ["lm_head", "*lm_head*", "lm_head.weight"])
def test_a_head_is_quantized_when_it_is_named(pattern):
    assert chosen(families.llama(), {pattern: INT8, "*": INT4})["lm_head"] == 8


def test_a_filter_chooses_among_the_linear_layers():
    model = families.llama()
    assert list(chosen(model, INT4, lambda _, name: "layers" not in name)) == ["lm_head"]
    assert list(chosen(model, INT8, lambda m, _: isinstance(m, nn.Embedding))) == [
        "model.embed_tokens"
    ]


@pytest.mark.parametrize("names", [["lm_head"], ["*.embed_tokens"], ["lm_head", "*.embed_tokens"]])
def test_a_named_tied_weight_stays_tied(names):
    model, ids = families.llama(tie_word_embeddings=True), torch.tensor([[3, 4, 5]])
    expected = model(ids).logits
    quantize_(model, dict.fromkeys(names, INT8))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.tie_weights()
    assert isinstance(model.lm_head.weight, AffineQuantizedTensor)
    assert (model(ids).logits - expected).norm() < 0.02 * expected.norm()


def test_a_tied_weight_gets_what_is_asked():
    model = families.llama(tie_word_embeddings=True)
    report = quantize_(model, {"lm_head": gptq_int4(32)}, calibration=[torch.arange(90)[None]])
    assert (report["lm_head"].method, report["lm_head"].bits) == ("gptq", 4)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_two_layers_that_share_a_weight_go_on_sharing_it():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    report = quantize_(model, gptq_int4(), calibration=[torch.randn(50, 16)])
    assert model[0].weight is model[1].weight
    assert [(layer.name, layer.tokens) for layer in report] == [("0", 100)]


def test_torchao_takes_its_share_of_a_mixed_dict():
    from torchao.quantization import Int8WeightOnlyConfig

    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8))
    x = torch.randn(40, 32)
    expected = model(x)
    config = {"0": Int8WeightOnlyConfig(), "1": None, "*": gptq_int4()}
    report = quantize_(model, config, calibration=[x])
    kinds = [type(layer.weight).__module__.partition(".")[0] for layer in model]
    assert kinds == ["torchao", "torch", "qsubclass"]
    assert report.by_torchao == {"0": "Int8WeightOnlyConfig"}
    assert (model(x) - expected).norm() < 0.1 * expected.norm()


def test_having_nothing_to_quantize_gives_the_reasons():
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.ModuleDict({"conv": nn.Conv2d(1, 1, 1), "normed": computed, "head": nn.Linear(4, 4)})
    with pytest.raises(ValueError, match="nothing to quantize") as caught:
        quantize_(model, INT4)
    for line in (
        "conv: convolutions are not",
        "normed: its weight is computed",
        "head: output",
    ):
        assert line in str(caught.value)
