"""Models that do more with their weights, or with themselves, than multiply."""

import copy
import warnings

import families
import pytest
import torch
import transformers as hf
from torch import nn

from qsubclass import (
    FallbackWarning,
    dequantize_,
    gptq_auto,
    gptq_int4,
    gptq_intx,
    int4_weight_only,
    int8_weight_only,
    quantize_,
    quantize_pretrained,
)

pytestmark = pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


class Lazy(nn.Module):
    """Installs a hook on its first call, as transformers does to capture hidden states."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.hooked = nn.Linear(32, 32), nn.Linear(32, 32), False

    def forward(self, x):
        if not self.hooked:
            self.first.register_forward_hook(lambda module, args, output: 2 * output)
            self.hooked = True
        return self.second(self.first(x))


def test_a_model_that_never_ran_is_calibrated_like_one_that_did():
    fresh, data = Lazy(), [torch.randn(rows, 32) for rows in (40, 50, 60)]
    used = copy.deepcopy(fresh)
    used(data[0])
    for model in (fresh, used):
        quantize_(model, gptq_int4(32), calibration=data)
    families.assert_equal_weights(fresh, used)
    assert torch.equal(fresh(data[0]), used(data[0]))


@pytest.mark.parametrize(
    ("name", "shape"), [("pos_embed", (1, 16, 64)), ("offsets", (4, 16, 64)), ("cls", (1, 16, 64))]
)
def test_a_table_beside_experts_stays_float_without_data(name, shape):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))
            self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            return sum(expert(x + getattr(self, name)) for expert in self.experts)

    model, x = Mixture(), torch.randn(4, 16, 64)
    expected = model(x)
    report = quantize_(model, int8_weight_only())
    assert list(report.skipped) == [name]
    assert error(model(x), expected) < 0.02


@pytest.mark.parametrize("how", ["rounding", "given", "sampled", "auto"])
def test_a_weight_that_the_model_rescales_is_rescaled_once(how):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = hf.RwkvForCausalLM(hf.RwkvConfig(**families.TEXT, **sizes, rescale_every=1)).eval()
    twin, ids = copy.deepcopy(model), torch.randint(96, (4, 4, 8))
    configs = {"rounding": int8_weight_only(), "auto": gptq_auto(10)}
    calibration = None if how == "sampled" else list(ids)
    quantize_(model, configs.get(how, gptq_intx(8, 32)), calibration=calibration)
    assert error(model(ids[0]).logits, twin(ids[0]).logits) < 0.05
    name = "rwkv.blocks.1.feed_forward.value.weight"
    assert error(families.values(model)[name], twin.get_parameter(name)) < 0.05


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.add_(0.01),
        lambda weight: weight.mul_(0.9),
        lambda weight: weight.data[:4].zero_(),
        lambda weight: setattr(weight, "data", weight.data + 0.01),
    ],
)
def test_a_weight_that_the_model_changes_stays_float_and_as_it_was(write):
    class Writer(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                write(self[0].weight)
                self[1].bias.mul_(2)
            return super().forward(x)

    model = Writer(nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(64, 32))
    before = copy.deepcopy(model)
    report = quantize_(model, gptq_int4(32), calibration=[torch.randn(n, 32) for n in (70, 80)])
    assert "the model changes it" in report.skipped["0"]
    assert torch.equal(model[0].weight, before[0].weight)
    assert torch.equal(model[1].bias, before[1].bias)


def test_a_model_that_stays_mostly_float_gets_a_warning():
    model = nn.Sequential(nn.Linear(32, 32))
    model.w1 = nn.Parameter(torch.randn(96, 32))
    with pytest.warns(FallbackWarning, match="75% of the chosen weights stay float, such as 'w1'"):
        quantize_(copy.deepcopy(model), int8_weight_only())
    quantize_(model, {"0": int8_weight_only()})


def test_experts_that_share_one_matrix_stay_float_with_a_warning():
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    experts = {"hidden_size": 32, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}
    sizes = {"d_model": 32, "n_heads": 4, "n_layers": 1, "vocab_size": 96}
    config = hf.DbrxConfig(**sizes, attn_config=attention, ffn_config=experts)
    model, ids = hf.DbrxForCausalLM(config).eval(), torch.arange(90)[None]
    expected = model(ids).logits
    with pytest.warns(FallbackWarning, match="of the chosen weights stay float, such as .*w1"):
        quantize_(model, gptq_int4(32), calibration=[ids])
    assert error(model(ids).logits, expected) < 0.1


@pytest.mark.parametrize("limit", [-1, 12])
def test_text_is_cut_to_the_models_limit_if_it_has_one(limit):
    def tokenizer(text, **options):
        return {"input_ids": [ord(letter) % 96 for letter in text]}

    model, lengths = families.llama(max_position_embeddings=limit, num_hidden_layers=1), set()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: lengths.add(x[0].shape[1]))
    quantize_(copy.deepcopy(model), gptq_int4(32), calibration=["a" * 599], tokenizer=tokenizer)
    assert max(lengths) == (512 if limit < 0 else limit)
    assert quantize_(model, gptq_int4(32)).calibration == "self-sampled"


def test_a_head_of_several_layers_ends_in_its_last():
    def network(body):
        head = nn.Sequential(nn.Flatten(), *body, nn.Linear(32, 8), nn.Softmax(1))
        stem = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(20)))
        return nn.ModuleDict({"stem": stem, "classifier": head})

    with pytest.raises(ValueError) as caught:
        quantize_(network([]), int8_weight_only())
    assert str(caught.value).splitlines() == [
        "nothing to quantize:",
        "  stem.0 and 19 more: convolutions are not quantized",
        "  classifier.1: output head",
    ]
    for pattern, count in (("*", 1), ("classifier", 2)):
        report = quantize_(network([nn.Linear(32, 32)]), {pattern: int8_weight_only()})
        assert [layer.name for layer in report] == ["classifier.1", "classifier.2"][:count]


@pytest.mark.parametrize("family", [families.whisper, families.t5])
def test_an_encoder_decoder_is_calibrated_on_what_it_generates(family):
    model = family()
    model.config.max_target_positions = 12
    model.generation_config.suppress_tokens = [2]
    twin, batch = copy.deepcopy(model), families.batch_for(model, 9, 7, 8)
    inputs = {key: value for key, value in batch.items() if "decoder" not in key}
    written = twin.generate(**inputs, max_length=12, return_dict_in_generate=True).sequences
    quantize_(model, gptq_int4(32), calibration=[inputs])
    quantize_(twin, gptq_int4(32), calibration=[inputs | {"decoder_input_ids": written[:, :-1]}])
    families.assert_equal_weights(model, twin)


def test_a_streamed_encoder_decoder_is_told_what_its_batches_lack(tmp_path):
    families.t5().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="decoder_input_ids") as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantize_pretrained(tmp_path, gptq_int4(32), calibration=[torch.arange(9)[None]])
    assert not hasattr(caught.value, "add_note") or "quantize_" in caught.value.__notes__[0]


def test_a_filter_that_takes_heads_and_routers_among_the_rest_gets_a_warning():
    model = families.llama()
    model.model.layers[1].mlp.router = nn.Linear(32, 4)
    quantize_(copy.deepcopy(model), int8_weight_only(), lambda _, name: name == "lm_head")
    with pytest.warns(FallbackWarning, match="filter_fn accepts") as caught:
        report = quantize_(model, int8_weight_only(), lambda _, name: "layers.0" not in name)
    for name in ("lm_head", "model.embed_tokens", "model.layers.1.mlp.router"):
        assert repr(name) in str(caught[0].message)
        assert report[name].bits == 8


@pytest.mark.parametrize("config", [int4_weight_only(32), gptq_int4(32)])
def test_an_offloaded_model_is_refused_and_still_runs(config, tmp_path):
    pytest.importorskip("accelerate")
    original, ids = families.llama(), torch.arange(9)[None]
    original.save_pretrained(tmp_path)
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    model = type(original).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1.* is offloaded .* quantize_pretrained"):
        quantize_(model, config, calibration=[ids])
    assert not families.quantized(model)
    torch.testing.assert_close(model(ids).logits, original(ids).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_mixture_of_experts_exports_and_compiles(dtype):
    model = families.mixtral(num_hidden_layers=1).to(dtype)
    quantize_(model, int4_weight_only(32))
    twin, inputs = copy.deepcopy(model), {"input_ids": torch.arange(9)[None], "use_cache": False}
    dequantize_(twin)
    expected = model(**inputs).logits
    assert error(expected.float(), twin(**inputs).logits.float()) < 0.01
    exported = torch.export.export(model, (), inputs).module()
    for traced in (exported, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(traced(**inputs).logits, expected)


def test_an_exported_cast_of_a_weight_does_not_dequantize_it():
    class Casting(nn.Sequential):
        def forward(self, x):
            return nn.functional.linear(x, self[0].weight.to(x.dtype))

    model, x = Casting(nn.Linear(32, 32)), torch.randn(4, 32)
    quantize_(model, int4_weight_only(32))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
