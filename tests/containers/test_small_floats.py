"""FP8, FP4 and NF4 folders: made by their own projects' code, and ours read by that code."""

import json

import pytest
import torch
import transformers as hf
from families import quantized
from gguf_tools import relative_error, tiny, usual_tokenizer, values
from safetensors.torch import load_file, save_file

import qsubclass
from qsubclass import CheckpointError, from_pretrained, gptq, quantize_, rounding
from qsubclass.jobs.job import convert

pytestmark = pytest.mark.filterwarnings("ignore:qsubclass can read")
IDS, SIZES = torch.arange(32)[None] * 37 % 512, {"hidden_size": 128, "intermediate_size": 256}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@torch.no_grad()
def logits(model):
    return model(IDS).logits[0].float()


def rewrite(folder, settings, change):
    """Make a float checkpoint a quantized one. `change` gives a weight's tensors and its values."""
    tensors, dense = load_file(folder / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        parts, dense[key] = change(tensors.pop(key))
        tensors |= {key.removesuffix("weight") + name: t.contiguous() for name, t in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return dense


def assert_packed_as(model, folder, dense, tolerance=1e-6):
    packed = quantized(model)
    assert packed.keys() == dense.keys()
    for name, weight in packed.items():
        torch.testing.assert_close(weight.dequantize(), dense[name], rtol=tolerance, atol=0)
    stored = load_file(folder / "model.safetensors").items()
    on_disk = sum(t.nbytes for key, t in stored if "_proj" in key)
    assert sum(weight.nbytes for weight in packed.values()) <= 1.1 * on_disk


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "FP8_DYNAMIC", "FP8_BLOCK", "FP8"])
def test_compressed_tensors_own_files(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, dense = tiny(**SIZES), {}
    config = ct.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            how, w = scheme.weights, layer.weight.data
            rows, columns = how.block_structure or (1, how.group_size or w.shape[1])
            top = torch.nn.functional.max_pool2d(w.abs()[None], (rows, columns), ceil_mode=True)[0]
            top = top.max()[None] if how.strategy == "tensor" else top
            outer = generate_gparam(-top.max(), top.max()) if preset == "NVFP4A16" else None
            scale, zero = calculate_qparams(-top, top, how, outer)
            layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
            if outer is not None:
                layer.weight_global_scale.data = outer
            if preset == "FP8":
                layer.input_scale.data.fill_(0.02)
            dense[f"{name}.weight"] = ct.fake_quantize(w, scale, zero, how, global_scale=outer)
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert_packed_as(loaded, tmp_path, dense)
    assert relative_error(logits(loaded), expected) < 0.03


@pytest.mark.parametrize(
    "name, activations",
    [
        ("nvfp4", None),
        ("nvfp4", "nvfp4"),
        ("mxfp4", None),
        ("fp8", "fp8"),
        ("fp8", "fp8_static"),
        ("fp8_block", "fp8"),
    ],
)
def test_transformers_reads_ours(name, activations, tmp_path):
    model = tiny(**SIZES)
    model.model.layers[0].self_attn.v_proj.weight.data /= 9
    quantize_(model, gptq(name, activations=activations, fast=True), calibration=[IDS])
    qsubclass.save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    torch.testing.assert_close(values(loaded), values(model), rtol=0, atol=0)
    assert torch.equal(logits(loaded), logits(model))
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    x = torch.randn(1, 5, 128).bfloat16()
    theirs(IDS)  # which unpacks it
    for layer in ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj"):
        ours, read = (one.model.layers[0].get_submodule(layer) for one in (model, theirs))
        # In bfloat16, some inputs round the other way.
        assert relative_error(read(x).detach(), ours(x.float())) < (0.04 if activations else 0.006)
    stored = load_file(tmp_path / "model.safetensors")
    shared = {
        t.item()
        for k, t in stored.items()
        if k.endswith("t_global_scale")
        and ".0.self_attn" in k
        and "o_proj" not in k
        and "weight" in k
    }
    assert len(shared) == (name == "nvfp4")


@pytest.mark.parametrize("name, activations", [("nvfp4", "nvfp4"), ("mxfp4", None)])
def test_fp4_goes_to_gguf_and_back_without_loss(name, activations, tmp_path):
    pytest.importorskip("gguf")
    model = tiny(**SIZES)
    quantize_(model, rounding(name, activations=activations), calibration=[IDS])
    qsubclass.save_pretrained(model, tmp_path / "a", tokenizer=usual_tokenizer())
    convert(convert(tmp_path / "a", tmp_path / "b", "gguf", False), tmp_path / "c", None, False)
    first, last = (load_file(tmp_path / folder / "model.safetensors") for folder in "ac")
    assert first.keys() == last.keys()
    assert all(torch.equal(first[key].float(), last[key].float()) for key in first)


def fp8_blocks(weight):
    scales = torch.rand(-(-len(weight) // 128), weight.shape[1] // 128) / 100
    codes = (weight * 100).to(torch.float8_e4m3fn)
    spread = torch.kron(scales, torch.ones(128, 128))[: len(weight)]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def modelopt(weight):
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    scales = (torch.rand(len(weight), weight.shape[1] // 16) * 400).to(torch.float8_e4m3fn)
    parts = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    parts |= {"weight_scale_2": torch.tensor(7e-5), "input_scale": torch.tensor(0.01)}
    return parts, E2M1[codes.long()] * (scales.float() * 7e-5).repeat_interleave(16, 1)


def nf4(weight, nested=False):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
    parts = {f"weight.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
    return {"weight": codes, **parts}, functional.dequantize_4bit(codes, state)


NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
OTHERS = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_blocks),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt),
    "nf4": (NF4, nf4),
    "nf4-nested": (NF4, lambda weight: nf4(weight, True)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_writers_files_stay_packed_and_can_be_quantized(name, tmp_path):
    tiny(**SIZES).save_pretrained(tmp_path)
    dense = rewrite(tmp_path, *OTHERS[name])
    model = from_pretrained(tmp_path)
    assert_packed_as(model, tmp_path, dense)
    assert not any(weight.spec.scheme.activations for weight in quantized(model).values())
    with pytest.warns(UserWarning, match="rounded already"):
        again, _ = qsubclass.quantize_pretrained(tmp_path, qsubclass.int8_weight_only())
    assert relative_error(logits(again), logits(model)) < 0.1


def test_gpt_oss_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tiny("gpt_oss", head_dim=16, num_local_experts=3, num_experts_per_tok=2).save_pretrained(
        tmp_path
    )
    rewrite(tmp_path, {"quant_method": "mxfp4"}, lambda weight: ({"weight": weight}, None))
    tensors, dense = load_file(tmp_path / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, k, n = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
        scales = tensors[f"{key}_scales"] = torch.randint(120, 124, (experts, n, k // 32)).byte()
        dense[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = from_pretrained(tmp_path)
    assert_packed_as(model, tmp_path, dense, 0)
    packed = logits(model)
    qsubclass.dequantize_(model)
    assert relative_error(packed, logits(model)) < 1e-4


def test_a_nan_is_refused_by_name(tmp_path):
    def spoilt(weight):
        parts, _ = fp8_blocks(weight)
        parts["weight"].view(torch.uint8)[0, 0] = 0xFF
        return parts, None

    tiny(**SIZES).save_pretrained(tmp_path)
    rewrite(tmp_path, OTHERS["fp8"][0], spoilt)
    with pytest.raises(CheckpointError, match=r"proj\.weight' has a weight that is NaN"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "marlin"])
@pytest.mark.parametrize(
    "config", [rounding("iq4_nl"), qsubclass.gptq_int4(rotate=True)], ids=["type", "rotation"]
)
def test_what_a_format_lacks_is_refused_and_the_default_takes_it(format, config, tmp_path):
    model = tiny()
    quantize_(model, config, calibration=[IDS])
    with pytest.raises(
        ValueError, match=r"(no number type iq4_nl|for a rotation).*target=.*qsubclass"
    ):
        qsubclass.save_pretrained(model, tmp_path, format)
    qsubclass.save_pretrained(model, tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
