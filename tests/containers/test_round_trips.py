"""`save_pretrained` and `from_pretrained`: every architecture, scheme and format."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers as hf
from checkpoints import (
    FOLDER_FORMATS,
    Q_PROJ,
    WIDE,
    assert_same_model,
    assert_same_weights,
    check_format,
    contents,
    edit_json,
    inspect,
    is_quantized,
    random_llama,
    save_quietly,
    settings_of,
)
from expecttest import assert_expected_inline
from families import DECODER, EXPERTS, FAMILIES, batch_for, gpt2, llama, mixtral, qwen3_moe, t5
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_near, random_weight
from safetensors.torch import load_file
from transformers.core_model_loading import Interleave

import qsubclass
from qsubclass import (
    AffineQuantizedTensor,
    from_pretrained,
    int4_weight_only,
    int8_dynamic,
    int8_static,
    int8_weight_only,
    quantize_,
    save_pretrained,
)
from qsubclass.checkpoints import conversions
from qsubclass.formats.base import Matrix
from qsubclass.formats.packing import Placement, build


def gpt_oss():
    """Experts that are [E, K, N], and are stored that way."""
    config = hf.GptOssConfig(**EXPERTS, num_local_experts=4, head_dim=8)
    return hf.GptOssForCausalLM(config).eval()


def quantized(model, config):
    quantize_(model, config, calibration=[batch_for(model, 9, 7)])
    return model


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq"])
@pytest.mark.parametrize("family", [*FAMILIES, gpt_oss])
def test_every_family(tmp_path, family, format):
    model = quantized(family(), int4_weight_only(32))
    assert_same_model(from_pretrained(save_quietly(model, tmp_path, format)), model)


def test_attention_weights_that_belong_to_no_linear_layer(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = hf.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=8, patch_size=4)
    model = hf.SiglipVisionModel(config).eval()
    quantize_(model, int4_weight_only(32))
    with pytest.warns(UserWarning, match="other readers know only.*in_proj_weight"):
        save_pretrained(model, tmp_path)
    assert_same_weights(from_pretrained(tmp_path), model)


@given(
    format=st.sampled_from(["compressed-tensors", "gptq_v2"]),
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    group_size=st.sampled_from([-1, 8, 24, 32, 128]),
    symmetric=st.booleans(),
    act_order=st.booleans(),
    width=st.integers(1, 100),
    shard_size=st.sampled_from([1, 4000, 10**9]),
)
def test_any_scheme_and_shape(format, bits, group_size, symmetric, act_order, width, shard_size):
    format = "compressed-tensors" if bits in (5, 6) else format
    model = random_llama(bits, group_size, symmetric, act_order, sizes={"intermediate_size": width})
    with tempfile.TemporaryDirectory() as folder:
        save_quietly(model, Path(folder), format, max_shard_size=shard_size)
        assert_same_weights(from_pretrained(folder), model)


def test_every_format_converts_to_every_other(tmp_path):
    model = random_llama(4, 128, sizes=WIDE)
    loaded = {
        name: from_pretrained(save_quietly(model, tmp_path / name, name)) for name in FOLDER_FORMATS
    }
    for source, target in itertools.product(FOLDER_FORMATS, repeat=2):
        save_quietly(loaded[source], tmp_path / "copy", target)
        assert contents(tmp_path / "copy") == contents(tmp_path / target)
    for one in loaded.values():
        assert_same_model(one, model)
        assert one.get_submodule(Q_PROJ).weight.packing == qsubclass.CpuBlockedLayout()


@pytest.mark.parametrize("family", [llama, gpt2, qwen3_moe])
@pytest.mark.parametrize(
    "config",
    [
        lambda: int8_dynamic(per_tensor=True),
        lambda: int8_static(symmetric=False),
        lambda: int4_weight_only(32, activations="int8"),
    ],
)
def test_int8_activations(tmp_path, family, config):
    model = quantized(family(), config())
    assert_same_model(from_pretrained(save_quietly(model, tmp_path)), model)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
@pytest.mark.parametrize("family", [llama, mixtral])
def test_mixed_schemes(tmp_path, family, format):
    rules = {"*.0.self_attn.k_proj": None, "*.1.mlp": int8_weight_only(), "*": int4_weight_only(32)}
    model = quantized(family(), {"lm_head": int4_weight_only(16), **rules})
    assert_same_model(from_pretrained(save_quietly(model, tmp_path, format)), model)


def test_experts_are_stored_one_by_one(tmp_path):
    model = quantized(mixtral(), int4_weight_only(32))
    tensors = load_file(save_quietly(model, tmp_path) / "model.safetensors")
    up = model.model.layers[1].mlp.experts.gate_up_proj[2][64:].unpack()
    prefix = "model.layers.1.block_sparse_moe"
    assert torch.equal(tensors[f"{prefix}.experts.2.w3.weight_scale"], up.scales.float())
    assert f"{prefix}.gate" in settings_of(tmp_path)["ignore"]


def test_experts_of_which_only_some_have_act_order(tmp_path):
    model = quantized(qwen3_moe(), int4_weight_only(16))
    experts = [random_weight(32, 32, 4, 16, i == 1, i == 2)[0].unpack() for i in range(4)]
    weight = build(
        [Matrix(affine) for affine in experts],
        True,
        False,
        Placement(torch.float32, torch.device("cpu")),
    )
    model.model.layers[0].mlp.experts.down_proj = torch.nn.Parameter(weight, requires_grad=False)
    assert_same_model(from_pretrained(save_quietly(model, tmp_path, "gptq_v2")), model)


def test_a_table_that_the_named_layout_cannot_hold_takes_the_fastest(tmp_path):
    model = llama(tie_word_embeddings=True)
    quantize_(model, {"lm_head": int8_weight_only(), "*": int4_weight_only(32)})
    loaded = from_pretrained(
        save_quietly(model, tmp_path), layout=qsubclass.TensorCoreTiledLayout()
    )
    assert loaded.lm_head.weight.packing == qsubclass.Int8PerChannelLayout()


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "awq", "marlin"])
def test_only_compressed_tensors_takes_5_bits(tmp_path, format):
    with pytest.raises(ValueError, match="compressed-tensors"):
        save_pretrained(random_llama(5, 32), tmp_path, format=format)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
@pytest.mark.parametrize("head", [None, int8_weight_only])
def test_a_tied_head_is_stored_once_and_stays_tied(tmp_path, format, head):
    model = llama(tie_word_embeddings=True)
    quantize_(model, {"lm_head": head and head(), "*": int4_weight_only(32)})
    loaded = from_pretrained(save_quietly(model, tmp_path, format))
    assert not any("lm_head" in key for key in load_file(tmp_path / "model.safetensors"))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    loaded.tie_weights()
    assert_same_model(loaded, model)


def test_a_broken_tie_is_not_claimed(tmp_path):
    model = random_llama(4, 32, sizes={"tie_word_embeddings": True})
    model.lm_head.weight = torch.nn.Parameter(random_weight(96, 32, 4, 32)[0], False)
    loaded = from_pretrained(save_quietly(model, tmp_path))
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    loaded.tie_weights()
    assert_same_model(loaded, model)


def test_fp16_scales_do_not_force_fp16_activations(tmp_path):
    save_quietly(random_llama(4, 32).half(), tmp_path, "gptq")
    assert from_pretrained(tmp_path).dtype == torch.float16
    layer = from_pretrained(tmp_path, dtype=torch.bfloat16).get_submodule(Q_PROJ)
    x = (1e5 * torch.randn(3, 32)).bfloat16()
    assert_near(layer(x), x.double() @ layer.weight.dequantize(torch.float64).T)


def test_modules_that_stay_float32_in_a_float16_model(tmp_path):
    save_quietly(quantized(t5(), int4_weight_only(32)), tmp_path)
    mlp = from_pretrained(tmp_path, "float16").encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)


def test_options_and_generation_config(tmp_path):
    model = random_llama(4, 32)
    model.generation_config.max_new_tokens = 3
    save_quietly(model, tmp_path)
    loaded = from_pretrained(
        tmp_path, layout=qsubclass.MarlinLayout(), attn_implementation="eager", use_cache=False
    )
    assert loaded.get_submodule(Q_PROJ).weight.packing == qsubclass.MarlinLayout()
    assert (loaded.config._attn_implementation, loaded.config.use_cache) == ("eager", False)
    ids = torch.tensor([[5, 6]])
    assert torch.equal(loaded.generate(ids), model.generate(ids))
    with pytest.warns(UserWarning, match="does not use 'lm_head.weight'"):
        assert_same_weights(from_pretrained(tmp_path, model_class=hf.AutoModel), model.model)
    with pytest.raises(TypeError, match="'devise' is neither"):
        from_pretrained(tmp_path, devise="cpu")


def test_a_loaded_model_exports(tmp_path):
    model = from_pretrained(save_quietly(random_llama(4, 32, False, True), tmp_path, "gptq_v2"))
    call = {"input_ids": torch.tensor([[5, 6, 7]]), "use_cache": False}
    program = torch.export.export(model, (), call)
    assert_near(program.module()(**call).logits, model(**call).logits)


@pytest.mark.parametrize(
    ("format", "scheme", "sizes", "reason"),
    [
        ("awq", (3, 32), {}, "takes 4 bits"),
        ("awq", (4, 16, True, True), {}, "no place for act-order"),
        ("awq", (4, 24), {}, "divisible by the group size"),
        ("marlin", (4, 64), WIDE, "group_size 128 or -1"),
        ("marlin", (4, 128, False), WIDE, "symmetric"),
        ("marlin", (4, 128), {}, "divisible by 256"),
        ("gptq", (4, 32, False), {}, "zero point of 0"),
    ],
)
def test_a_lossy_save_is_refused_before_anything_is_written(
    tmp_path, format, scheme, sizes, reason
):
    with pytest.raises(ValueError, match=f"cannot save 'model.layers.0.*{reason}"):
        save_quietly(random_llama(*scheme, sizes=sizes), tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_scales_that_float16_cannot_hold(tmp_path):
    model, codes = random_llama(4, 32), torch.randint(16, (32, 32))
    weight = AffineQuantizedTensor.from_codes(
        codes, torch.rand(32, 1), bits=4, group_size=32, dtype=torch.float32
    )
    model.get_submodule(Q_PROJ).weight = torch.nn.Parameter(weight, False)
    with pytest.raises(ValueError, match=f"{Q_PROJ}.*float16"):
        save_quietly(model, tmp_path, "gptq")
    assert_same_model(from_pretrained(save_quietly(model, tmp_path)), model)


def test_wrong_arguments(tmp_path):
    with pytest.raises(ValueError, match="no quantized weight"):
        save_pretrained(llama(), tmp_path)
    with pytest.raises(TypeError, match=r"qsubclass\.save\(model, file\)"):
        save_pretrained(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(ValueError, match="format must be one of"):
        save_pretrained(random_llama(), tmp_path, "ggml")
    assert not contents(tmp_path)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_a_short_last_group_is_saved_with_a_warning(tmp_path, format, recwarn):
    save_pretrained(random_llama(4, 32, sizes={"num_key_value_heads": 4}), tmp_path, format)
    assert not recwarn
    save_pretrained(random_llama(4, 32, sizes={"intermediate_size": 48}), tmp_path, format)
    assert any(
        "multiple of the group size ('model.layers.0.mlp.down" in str(w.message) for w in recwarn
    )


def test_formats_are_checked_before_any_work():
    with pytest.raises(
        ValueError,
        match=r"int8 activations. Formats that can hold this model: compressed-tensors, qsubclass\.",
    ):
        check_format("gptq", {"lm_head": None, "*": int8_dynamic()}, llama())
    with torch.device("meta"):
        dense, sparse = (
            llama(**WIDE),
            hf.MixtralConfig(**DECODER | WIDE | {"intermediate_size": 128}),
        )
        sparse = hf.MixtralForCausalLM(sparse)
    check_format("marlin", qsubclass.gptq_int4(128), dense)
    with pytest.raises(ValueError, match=r"experts\.0\.w1' \(\[128, 256\]"):
        check_format("marlin", qsubclass.gptq_int4(128), sparse)
    with pytest.warns(UserWarning, match="multiple of the group size"):
        check_format("compressed-tensors", qsubclass.gptq_int4(96), dense)


def test_inspect(tmp_path):
    model = llama(num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    assert not is_quantized(tmp_path)
    with pytest.raises(qsubclass.CheckpointError, match="is not quantized"):
        inspect(tmp_path)
    quantize_(model, {"*.mlp": int4_weight_only(32), "*.o_proj": int8_dynamic()})
    assert is_quantized(save_quietly(model, tmp_path))
    assert_expected_inline(
        str(inspect(tmp_path)),
        """\
compressed-tensors: 38.7 KiB on disk. 4 quantized layers take 4.5 KiB, and other tensors 32.4 KiB.
Widths: 4 bits in 3 layers (86%), 8 bits in 1 layer (14%).
layer                            shape    scheme                                   bytes
model.layers.0.mlp.down_proj     32 x 64  int4, group 32, symmetric                1,168
model.layers.0.mlp.gate_proj     64 x 32  int4, group 32, symmetric                1,168
model.layers.0.mlp.up_proj       64 x 32  int4, group 32, symmetric                1,168
model.layers.0.self_attn.o_proj  32 x 32  int8, ungrouped, symmetric, int8 inputs  1,088""",
    )


@pytest.mark.cuda
@pytest.mark.parametrize("format", FOLDER_FORMATS)
def test_on_a_gpu(tmp_path, format):
    model = random_llama(4, 128, sizes=WIDE).half()
    loaded = from_pretrained(save_quietly(model, tmp_path / "a", format), device="cuda")
    assert all(tensor.is_cuda for tensor in (*loaded.parameters(), *loaded.buffers()))
    layer, x = loaded.get_submodule(Q_PROJ), torch.randn(3, 256).half()
    assert layer.weight.packing == model.get_submodule(Q_PROJ).weight.cuda().packing
    assert_near(layer(x.cuda()).cpu(), model.get_submodule(Q_PROJ)(x))
    assert contents(save_quietly(loaded, tmp_path / "b", format)) == contents(tmp_path / "a")


@pytest.mark.cuda
@pytest.mark.parametrize("config", [int4_weight_only, int8_static])
def test_experts_on_a_gpu(tmp_path, config):
    model = quantized(mixtral(), config())
    loaded = from_pretrained(save_quietly(model, tmp_path / "a"), device="cuda")
    assert contents(save_quietly(loaded, tmp_path / "b")) == contents(tmp_path / "a")
    assert_same_weights(loaded.cpu(), model)


def test_a_hub_name(tmp_path):
    """From a cache laid out as the hub's client leaves it, where every file is a symlink."""
    model, repo, commit = random_llama(), tmp_path / "models--owner--name", "0" * 40
    for folder in (repo / "refs", repo / "snapshots" / commit):
        folder.mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for blob in save_quietly(model, repo / "blobs", max_shard_size=4000).iterdir():
        (repo / "snapshots" / commit / blob.name).symlink_to(blob)
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    assert_same_model(from_pretrained("owner/name", **offline), model)
    with pytest.raises(FileNotFoundError, match="'owner/other' is not a folder"):
        from_pretrained("owner/other", **offline)


CUSTOM_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    model = random_llama()
    folder = save_quietly(model, tmp_path / "first")
    (folder / "own.py").write_text(CUSTOM_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", lambda c: c.update(model_type="own", auto_map=classes))
    save_quietly(from_pretrained(folder, trust_remote_code=True), tmp_path / "second")
    loaded = from_pretrained(tmp_path / "second", trust_remote_code=True)
    assert type(loaded).__name__ == "OwnModel"
    assert_same_weights(loaded, model)


def test_conversions_that_permute_rows_or_cut_inputs():
    """transformers' own steps, on a float weight and on its probe."""
    weight, dense = random_weight(16, 32, 4, 16, False)
    step = Interleave(dim=0)
    permuted, probed = (
        step.convert({"w": tensor}, ["w"], ["w"])["w"]
        for tensor in (dense, conversions.probe(0, 16, None, False))
    )
    (rows,) = conversions.trace("w", probed).matrices
    matrix = conversions.gather(rows, lambda _: Matrix(weight.unpack()))
    assert torch.equal(matrix.affine.dequantize(torch.float64), permuted)
    with pytest.raises(ValueError, match="'w' cut or reshaped along its inputs"):
        conversions.trace("w", probed.chunk(2, 1)[0])
