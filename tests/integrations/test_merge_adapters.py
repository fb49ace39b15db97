"""`merge_adapters_`. The reference is the model with its adapters unmerged."""

import copy
import warnings

import families
import pytest
import torch
from reference import assert_near, linear_with, random_weight
from torch import nn

import qsubclass
from qsubclass import (
    AffineQuantizedTensor,
    FallbackWarning,
    MarlinLayout,
    int4_weight_only,
    int8_weight_only,
    merge_adapters_,
    quantize_,
)
from qsubclass.affine import Affine

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:merging at bits")
TOKENS = torch.arange(24).view(2, 12)


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def rounded(model, config=None):
    quantize_(model, config or int4_weight_only(32))
    return model


def values(weight):
    packed = isinstance(weight, AffineQuantizedTensor)
    return (weight.dequantize(torch.float32) if packed else weight.detach()).double()


@torch.no_grad()
def with_update(layer, share):
    """The layer under an adapter whose update is this share of its norm, and that update."""
    model = peft.get_peft_model(nn.Sequential(layer), lora(["0"]))
    adapter = model.base_model.model[0]
    size = adapter.get_delta_weight("default").norm() / values(layer.weight).norm()
    adapter.lora_B["default"].weight.mul_(share / size)
    return model, adapter.get_delta_weight("default").double()


def linear(config):
    return rounded(nn.Sequential(nn.Linear(256, 256)), config)[0]


LAYERS = {
    "int4": lambda: linear(int4_weight_only(32)),
    "int8": lambda: linear(int8_weight_only()),
    "marlin": lambda: linear(int4_weight_only(128, layout=MarlinLayout())),
    "act-order": lambda: linear_with(random_weight(200, 250, 3, 32, False, True)[0]),
    "float": lambda: nn.Linear(256, 256, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("share", [0.001, 0.01, 0.03, 0.5])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_update_survives(kind, share):
    layer = LAYERS[kind]()
    before = values(layer.weight)
    model, update = with_update(layer, share)
    (line,) = merge_adapters_(model).layers
    change = values(layer.weight) - before
    kept = ((change * update).sum() / update.square().sum()).item()
    assert kept == pytest.approx(1, abs=0.05)
    assert (change - update).norm() < 0.008 * before.norm()
    assert (line.name, line.bits) == ("0.weight", None if kind == "float" else 8)
    assert (line.kept, line.update) == pytest.approx((kept, share), rel=1e-2)
    noise = (change - kept * update).norm() / update.norm()
    assert line.noise == pytest.approx(noise.item(), rel=1e-2)


@torch.no_grad()
def test_rows_without_an_update_stay_exact():
    layer = LAYERS["int4"]()
    before, (model, _) = values(layer.weight), with_update(layer, 0.001)
    model.base_model.model[0].lora_B["default"].weight[:100] = 0
    merge_adapters_(model)
    assert torch.equal(values(layer.weight)[:100], before[:100])


@pytest.mark.parametrize(("bits", "share"), [(4, 0.01), (4, 0.03), (3, 0.1), (6, 0.01)])
def test_a_narrow_width_warns(bits, share):
    model, _ = with_update(LAYERS["int4"](), share)
    with pytest.warns(FallbackWarning, match=r"loses the update of '0\.weight'.* bits=8"):
        report = merge_adapters_(model, bits=bits)
    assert report.layers[0].bits == bits and "0.weight" in str(report)


def tied():
    config = {"lm_head": int4_weight_only(32), "*": int4_weight_only(32)}
    return rounded(families.llama(tie_word_embeddings=True), config)


def llama():
    return rounded(families.llama(attention_bias=True))


CASES = {
    "rslora": (llama, lambda: lora(use_rslora=True)),
    "dora": (llama, lambda: lora(use_dora=True)),
    "biases": (llama, lambda: lora(["v_proj", "o_proj"], lora_bias=True)),
    "float layers": (llama, lambda: lora(["embed_tokens", "lm_head", "up_proj"])),
    "modules_to_save": (llama, lambda: lora(modules_to_save=["lm_head", "norm"])),
    "tokens": (llama, lambda: lora(["v_proj"], trainable_token_indices=[1, 2])),
    "tied table": (tied, lambda: lora(["embed_tokens"])),
    "tied head": (tied, lambda: lora(["lm_head"])),
    "tied both": (tied, lambda: lora(["embed_tokens"], ensure_weight_tying=True)),
    "conv1d": (lambda: rounded(families.gpt2()), lambda: lora(fan_in_fan_out=True)),
    "experts": (lambda: rounded(families.qwen3_moe()), lora),
    "ia3": (llama, peft.IA3Config),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_merged_model_equals_the_adapted_one(case, tmp_path):
    build, config = CASES[case]
    base = build()
    names, without = set(base.state_dict()), base(TOKENS).logits
    model = peft.get_peft_model(base, config()).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    expected = model(input_ids=TOKENS).logits
    merge_adapters_(model)
    assert set(base.state_dict()) == names
    assert not any(type(module).__module__.startswith("peft") for module in base.modules())
    merged = model(input_ids=TOKENS).logits
    assert_near(merged - without, expected - without, 0.1)
    if case.startswith("tied"):
        shared = base.lm_head.weight is base.model.embed_tokens.weight
        assert shared == base.config.tie_word_embeddings == (case == "tied both")
    model.save_pretrained(tmp_path)
    assert_near(qsubclass.from_pretrained(tmp_path)(TOKENS).logits, merged)


@torch.no_grad()
def test_several_adapters_and_an_inactive_one():
    model = peft.get_peft_model(llama(), lora(["q_proj", "v_proj"]))
    model.add_adapter("second", lora(["v_proj", "up_proj"]))
    model.add_adapter("spare", lora(["down_proj"]))
    model.base_model.set_adapter(["default", "second"])
    expected = model(input_ids=TOKENS).logits
    before = set(model.state_dict())
    with pytest.raises(ValueError, match="'spare' are not active"):
        merge_adapters_(model)
    assert set(model.state_dict()) == before
    model.delete_adapter("spare")
    model.base_model.set_adapter(["default", "second"])
    assert len(merge_adapters_(model).layers) == 6
    assert_near(model(input_ids=TOKENS).logits, expected, 2e-2)
    assert model.unload().model.layers[0].mlp.down_proj.weight.spec.scheme.bits == 4


@torch.no_grad()
def test_transformers_own_adapters(tmp_path):
    model = llama()
    model.add_adapter(lora())
    expected = model(TOKENS).logits
    merge_adapters_(model)
    model.save_pretrained(tmp_path)
    assert_near(qsubclass.from_pretrained(tmp_path)(TOKENS).logits, expected, 2e-2)


@torch.no_grad()
def test_a_layer_that_is_also_called_without_its_adapter():
    layer, x = LAYERS["int4"](), torch.randn(4, 256)
    model = peft.get_peft_model(nn.Sequential(layer, layer), lora(["0"]))
    expected = model(x)
    merge_adapters_(model)
    assert_near(model(x), expected, 2e-2)


def test_a_fine_tune_keeps_its_gain_and_then_saves_and_exports(tmp_path):
    def loss():
        return model(input_ids=TOKENS, labels=TOKENS).loss

    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    before = loss().item()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    loss().backward()
    optimizer.step()
    gain = before - loss().item()
    merge_adapters_(model)
    assert before - loss().item() > 0.9 * gain > 0

    expected, options = model(input_ids=TOKENS).logits, {"use_cache": False}
    qsubclass.save_pretrained(model, tmp_path)
    assert_near(qsubclass.from_pretrained(tmp_path)(TOKENS).logits, expected)
    program = torch.export.export(model.get_base_model(), (TOKENS,), options)
    assert_near(program.module()(TOKENS, **options).logits, expected)


@pytest.mark.parametrize("fault", ["nan", "warning"])
@torch.no_grad()
def test_after_an_error_the_model_is_as_it_was(fault):
    model = peft.get_peft_model(llama(), lora(["embed_tokens", "q_proj"], lora_alpha=0.01))
    expected, tensors = model(input_ids=TOKENS).logits, model.state_dict(keep_vars=True)
    last = model.base_model.model.model.layers[1].self_attn.q_proj.lora_B["default"].weight
    good = last.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        if fault == "nan":
            last[0, 0] = torch.nan
        with pytest.raises(ValueError if fault == "nan" else FallbackWarning, match="q_proj"):
            merge_adapters_(model, bits=4)
    last.copy_(good)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors) and all(after[name] is tensors[name] for name in after)
    assert torch.equal(model(input_ids=TOKENS).logits, expected)


def test_refusals():
    base = llama()
    with pytest.raises(ValueError, match="no peft adapter"):
        merge_adapters_(base)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prompt"):
        merge_adapters_(peft.get_peft_model(copy.deepcopy(base), prompt))
    model = peft.get_peft_model(base, lora())
    with pytest.raises(ValueError, match="bits must be"):
        merge_adapters_(model, bits=7)
    with model.disable_adapter(), pytest.raises(ValueError, match="disabled"):
        merge_adapters_(model)


@torch.no_grad()
def test_pissa_on_the_float_model_then_quantize_and_merge(tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights="pissa")
    model = rounded(peft.get_peft_model(families.llama(), config))
    expected = model(input_ids=TOKENS).logits
    assert {line.bits for line in merge_adapters_(model).layers} == {8}
    model.save_pretrained(tmp_path)
    assert_near(qsubclass.from_pretrained(tmp_path)(TOKENS).logits, expected, 2e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [1e-2, 1e-4])
@torch.no_grad()
def test_scales_that_bfloat16_cannot_hold_stay_exact(dtype, size):
    codes, scales = torch.randint(16, (8, 64), dtype=torch.uint8), size * (1 + torch.rand(8, 2))
    affine = Affine.of(codes, scales.to(dtype), None, 4, 32)
    layer = linear_with(AffineQuantizedTensor.from_affine(affine, dtype=torch.float32))
    model = peft.get_peft_model(nn.Sequential(layer), lora(["0"]))
    model.base_model.model[0].lora_B.default.weight[1:] = 0
    merge_adapters_(model)
    assert torch.equal(layer.weight.dequantize()[1:], affine.dequantize()[1:])
    assert not torch.equal(layer.weight.dequantize()[0], affine.dequantize()[0])
    assert layer.weight.unpack().scales.itemsize == dtype.itemsize


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@torch.no_grad()
def test_pefts_own_merge_is_refused_before_it_changes_a_float_layer(merge):
    base = families.llama()
    quantize_(base, {"*.layers.0.*": None, "*": int4_weight_only(32)})
    model = peft.get_peft_model(base, lora())
    expected, names = model(input_ids=TOKENS).logits, set(model.state_dict())
    with pytest.raises(NotImplementedError, match="merge_adapters_"):
        getattr(model, merge)()
    assert set(model.state_dict()) == names
    assert torch.equal(model(input_ids=TOKENS).logits, expected)
