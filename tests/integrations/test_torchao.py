"""torchao both ways, and its primitives as an oracle for our rounding."""

import families
import pytest
import torch
from reference import assert_near
from torch import nn

import qsubclass
from qsubclass import AffineQuantizedTensor, FallbackWarning
from qsubclass.affine import round_scales

ao = pytest.importorskip("torchao.quantization")


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))


def test_torchao_takes_our_configs():
    from torchao.core.config import AOBaseConfig

    model, config = mlp(), qsubclass.int4_weight_only()
    expected = AffineQuantizedTensor.from_float(model[2].weight, config)
    assert isinstance(config, AOBaseConfig)
    ao.quantize_(model, config)
    assert torch.equal(model[2].weight, expected)
    assert isinstance(model[0].weight, AffineQuantizedTensor)


def test_gptq_through_torchao_warns_once():
    model = mlp()
    with pytest.warns(FallbackWarning, match="calibration=") as caught:
        ao.quantize_(model, qsubclass.gptq_int4())
    assert len(caught) == 1
    assert isinstance(model[2].weight, AffineQuantizedTensor)


def test_torchao_per_layer_configs():
    model = mlp()
    configs = {"0": qsubclass.int8_weight_only(), "2.weight": qsubclass.int4_weight_only()}
    ao.quantize_(model, ao.FqnToConfig(configs), filter_fn=None)
    assert [layer.weight.unpack().bits for layer in model[::2]] == [8, 4]


@torch.no_grad()
def test_mixed_model():
    model, x = mlp(), torch.randn(200, 64)
    expected = model(x)
    configs = {"0": ao.Int8WeightOnlyConfig(), "*": qsubclass.gptq_int4()}
    qsubclass.quantize_(model, configs, calibration=[x])
    assert type(model[0].weight).__module__.startswith("torchao")
    assert isinstance(model[2].weight, AffineQuantizedTensor)
    assert_near(model(x), expected, 0.1)
    torch.compiler.reset()
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("symmetric", [True, False])
def test_rounding_agrees_with_torchaos_primitives(symmetric):
    weight = torch.randn(16, 128)
    tensor = AffineQuantizedTensor.from_float(
        weight, qsubclass.int4_weight_only(32, symmetric=symmetric, signed_scales=False)
    )
    ours, block = tensor.unpack(), (1, 32)
    mapping = ao.MappingType.SYMMETRIC if symmetric else ao.MappingType.ASYMMETRIC
    scales, _ = ao.choose_qparams_affine(weight, mapping, block, torch.int8, -8, 7)
    torch.testing.assert_close(ours.scales.float(), scales, rtol=2**-7, atol=0)
    grid = block, ours.scales.float(), ours.zeros.int(), torch.int32, 0, 15
    codes = ao.quantize_affine(weight, *grid)
    assert torch.equal(ours.codes.int(), codes)
    assert torch.equal(tensor.dequantize(), ao.dequantize_affine(codes, *grid))


def test_rounded_scales_fit_both_half_types():
    scales = torch.randn(1000) * 10 ** torch.linspace(-12, 4, 1000)
    for up in (False, True):
        rounded = round_scales(scales, up=up)
        assert torch.equal(rounded.half().float(), rounded)
        assert torch.equal(rounded.bfloat16().float(), rounded)
        assert torch.equal(rounded.sign(), scales.sign())
    assert (rounded.abs() >= scales.abs()).all()


@pytest.mark.parametrize("size", [1e-20, 1e-7, 1, 1e7, 1e30])
def test_weights_of_any_size_round_alike(size):
    weight = torch.randn(8, 128) * size
    tensor = AffineQuantizedTensor.from_float(weight, qsubclass.int4_weight_only())
    assert_near(tensor.dequantize(), weight, 0.11)


def test_a_layer_that_torchao_does_not_serve_is_refused_by_name():
    model, int8 = families.gpt2(), ao.Int8WeightOnlyConfig()
    with pytest.raises(ValueError, match=r"'transformer\.h\.0\.mlp\.c_fc' belongs to a Conv1D"):
        qsubclass.quantize_(model, {"*.c_fc": int8, "*": qsubclass.int4_weight_only()})
    assert not families.quantized(model)
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj"):
        qsubclass.quantize_(families.mixtral(), int8)


def test_torchao_does_not_round_our_weights_again():
    model = mlp()
    qsubclass.quantize_(model, {"2": qsubclass.int4_weight_only()})
    with pytest.raises(ValueError, match="'2' is already quantized"):
        qsubclass.quantize_(model, ao.Int8WeightOnlyConfig())
    assert type(model[0].weight) is nn.Parameter


def test_we_take_torchaos_table_of_configs():
    model, int8 = families.llama(), ao.Int8WeightOnlyConfig()
    table = {
        "_default": qsubclass.int4_weight_only(32),
        r"re:.*\.(q|k)_proj": int8,
        "model.layers.0.self_attn.q_proj.weight": None,
        "model.layers.1.mlp.up_proj": int8,
    }
    report = qsubclass.quantize_(model, ao.FqnToConfig(table))
    assert sorted(name[13:] for name in report.by_torchao) == [
        *("0.self_attn.k_proj", "1.mlp.up_proj", "1.self_attn.k_proj", "1.self_attn.q_proj")
    ]
    assert len(report.layers) == 9 and report.skipped["lm_head"] == "output head"


def test_saving_after_torchaos_quantize(tmp_path):
    model = families.llama()
    ao.quantize_(model, qsubclass.int4_weight_only(32))
    model.save_pretrained(tmp_path)
    families.assert_equal_weights(qsubclass.from_pretrained(tmp_path), model)
