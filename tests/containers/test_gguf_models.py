"""GGUF files of tiny models: run by llama.cpp, read by the `gguf` package, and loaded again."""

import struct

import pytest
import torch
from families import gpt2, quantized
from gguf_tools import (
    VOCABULARY,
    llama_cpp,
    relative_error,
    tiny,
    usual_tokenizer,
    values,
    write_model,
)

import qsubclass
from qsubclass import CheckpointError, from_pretrained, intx_weight_only, quantize_
from qsubclass.checkpoints.gguf import manifest
from qsubclass.formats.gguf.reading import GgufFile

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp")

IDS = torch.arange(48) * 37 % VOCABULARY
INT4, WIDE = intx_weight_only(4, 32), {"hidden_size": 256, "intermediate_size": 256}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + i for i in range(8)]}


def rope(kind, theta=500.0, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **fields}}


CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "tied": ("llama", {"tie_word_embeddings": True, **rope("default")}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": ("llama", rope("llama3", **LLAMA3)),
    "llama3.1": (
        "llama",
        rope("llama3", 5e3, **LLAMA3 | {"original_max_position_embeddings": 8192}),
    ),
    "yarn": ("llama", rope("yarn", **STRETCHED)),
    "longrope": ("llama", rope("longrope", **STRETCHED, **FACTORS)),
    "mistral": ("mistral", {"sliding_window": 64}),
    "qwen2": ("qwen2", rope("yarn", **STRETCHED, attention_factor=1.5)),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {}),
}


def saved(model, folder, config=INT4):
    quantize_(model, config)
    qsubclass.save_pretrained(model, folder, "gguf", tokenizer=usual_tokenizer())
    return folder / "model.gguf"


@torch.no_grad()
def logits(model):
    return model(IDS[None]).logits[0].float()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_we_do(case, tmp_path):
    """In float, only its arithmetic differs; with blocks, it also rounds inputs to int8."""
    model = tiny(CASES[case][0], **CASES[case][1])
    write_model(model, tmp_path / "float.gguf", usual_tokenizer())
    assert relative_error(llama_cpp().logits(tmp_path / "float.gguf", IDS), logits(model)) < 1e-3
    file = saved(model, tmp_path, {"lm_head": intx_weight_only(8, -1), "*": INT4})
    assert relative_error(llama_cpp().logits(file, IDS), logits(model)) < 0.04


@pytest.mark.parametrize("ours", [True, False], ids=["with our key", "without"])
@pytest.mark.parametrize("case", CASES)
def test_a_model_comes_back(case, ours, tmp_path, monkeypatch):
    model = tiny(CASES[case][0], **CASES[case][1])
    model.generation_config.update(do_sample=True, temperature=0.5, eos_token_id=[1, 7])
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "KEY", manifest.KEY if ours else "other")
        saved(model, tmp_path)
    loaded = from_pretrained(tmp_path)
    torch.testing.assert_close(values(loaded), values(model), rtol=0, atol=0)
    assert quantized(loaded).keys() == quantized(model).keys()
    torch.testing.assert_close(logits(loaded), logits(model), rtol=1e-3, atol=1e-3)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (
        case in ("tied", "qwen3")
    )
    generation = loaded.generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.5, [1, 7])
    if ours or case == "llama3.1":
        assert type(loaded) is type(model)
        assert loaded.config.rope_parameters == model.config.rope_parameters


def test_every_type_runs_and_reads_back_exactly(tmp_path):
    model = tiny(**WIDE, num_hidden_layers=1).bfloat16()
    model.model.embed_tokens.weight.data[0, 0] = 1e-20  # which float16 does not hold
    grids = {"q": (2, False), "k": (3, True), "v": (4, False), "o": (5, False), "up": (6, True)}
    config = {f"*.{k}_proj": intx_weight_only(b, 256, symmetric=s) for k, (b, s) in grids.items()}
    config |= {"lm_head": intx_weight_only(6), "*.gate_proj": intx_weight_only(5), "*": INT4}
    file = saved(model, tmp_path, config)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    types = {tensor.tensor_type.name for tensor in stored.values()}
    assert types == set("F32 BF16 Q2_K Q3_K Q4_K Q5_K Q6_K Q4_0 Q5_0 Q8_0".split())  # noqa: SIM905
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in values(model).items():
        tensor = stored.pop(names.get_name(name, try_suffixes=[".weight"]))
        if "q_proj" in name or "k_proj" in name:
            weight = weight.view(-1, 2, 32, 256).transpose(1, 2).reshape(-1, 256)
        assert torch.equal(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), weight)
    assert not stored
    loaded = from_pretrained(file)
    assert loaded.dtype == torch.bfloat16 and quantized(loaded).keys() == quantized(model).keys()
    torch.testing.assert_close(values(loaded), values(model), rtol=0, atol=0)
    assert relative_error(llama_cpp().logits(file, IDS), logits(model.float())) < 0.04


@pytest.mark.parametrize("kind, packed", [("Q4_0", 9), ("Q6_K", 9), ("Q4_K_M", 9), ("IQ3_S", 1)])
def test_llama_cpps_own_files_open(kind, packed, tmp_path, recwarn):
    source, whole, shards = tmp_path / "float.gguf", tmp_path / "whole.gguf", tmp_path / "shards"
    write_model(tiny(**WIDE, num_hidden_layers=1), source, usual_tokenizer())
    llama_cpp().tool("llama-quantize", source, whole, kind, "1")
    shards.mkdir()
    llama_cpp().tool("llama-gguf-split", "--split-max-tensors", "5", whole, shards / "m")
    model = from_pretrained(shards)
    assert len(quantized(model)) == packed
    assert sum("become float" in str(one.message) for one in recwarn) == (packed < 9)
    assert relative_error(llama_cpp().logits(whole, IDS), logits(model)) < 0.04
    max(shards.iterdir()).unlink()
    with pytest.raises(CheckpointError, match=r"shard .* is missing"):
        from_pretrained(shards)


def test_a_loaded_model_takes_a_lora_and_saves_again(tmp_path):
    peft = pytest.importorskip("peft")
    file = saved(tiny(), tmp_path, intx_weight_only(4, 64))
    model = from_pretrained(file)
    assert model.model.layers[0].mlp.up_proj.weight.spec.scheme.group_size == 64
    qsubclass.save_pretrained(model, tmp_path / "again", "GGUF")  # with the file's own tokenizer
    first, second = GgufFile(file), GgufFile(tmp_path / "again/model.gguf")
    assert all(torch.equal(first.read(key), second.read(key)) for key in first.entries)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    tuned(IDS[None], labels=IDS[None]).loss.backward()
    assert all(p.grad.any() for name, p in tuned.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    "make, config, message",
    [
        (gpt2, INT4, "not GPT2LMHeadModel"),
        (lambda: tiny(hidden_act="gelu"), INT4, "hidden_act='silu'"),
        (lambda: tiny("qwen3_moe", norm_topk_prob=False), INT4, "norm_topk_prob=True"),
        (lambda: tiny(**rope("dynamic", factor=2.0)), INT4, "rope_type .* 'dynamic'"),
        (lambda: tiny("qwen2", **rope("llama3", **LLAMA3)), INT4, "rope_type .* 'llama3'"),
        (lambda: tiny(**rope("yarn", **STRETCHED, beta_fast=8.0)), INT4, "beta_fast"),
        (lambda: tiny(vocab_size=300), INT4, "the model has only 300 tokens"),
        (tiny, intx_weight_only(8, symmetric=False), "q_proj.*symmetric=True"),
    ],
)
def test_refusals_write_nothing(make, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        saved(make(), tmp_path, config)
    assert not any(tmp_path.iterdir())


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    before, model = saved(tiny(), tmp_path).read_bytes(), tiny()
    model.model.layers[1].mlp.up_proj.weight.data *= 1e8
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*float16"):
        saved(model, tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
    with pytest.raises(ValueError, match="pass tokenizer="):
        qsubclass.save_pretrained(model, tmp_path, "gguf")


def test_a_sliding_window_limits_the_context(tmp_path):
    with pytest.warns(UserWarning, match="no sliding window"):
        file = saved(tiny("mistral", sliding_window=64), tmp_path)
    assert gguf.GGUFReader(file).fields["llama.context_length"].contents() == 64


def test_damaged_files(tmp_path):
    file = saved(tiny(), tmp_path)
    good = file.read_bytes()

    def after(marker, skip, form, value):
        at = good.index(marker) + len(marker) + skip
        return good[:at] + struct.pack(form, value) + good[at + struct.calcsize(form) :]

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    scale = tensors["blk.0.ffn_up.weight"].data_offset
    del tensors
    cases = [
        *((good[:size], "truncated|not a GGUF") for size in (0, 3, 10, 500, len(good) - 40)),
        (b"version https://git-lfs", "Git LFS"),
        (after(b"GGUF", 0, "<I", 9), "version 9"),
        (after(b"GGUF", 4, "<Q", 2**60), "claims more than"),
        (after(b"tokenizer.ggml.tokens", 8, "<Q", 2**60), "arrays claim more"),
        (after(b"general.name", 4, "<Q", 2**60), "runs past"),
        (after(b"llama.block_count", 4, "<I", 2**31), "block_count"),
        (after(b"llama.block_count", 4, "<I", 1), "no place for 'blk.1"),
        (after(b"llama.block_count", 0, "<I", 6), "must be one int"),
        (after(b"llama.attention.head_count_kv", 4, "<I", 0), "head_count_kv"),
        (after(b"llama.feed_forward_length", 4, "<I", 64), "has shape"),
        (after(b"llama.rope.freq_base", 4, "<f", float("nan")), "freq_base"),
        (after(b"general.architecture", 12, "5s", b"mamba"), "'mamba' is not supported"),
        (after(b"token_embd.weight", 4, "<Q", 2**50), "ends at byte"),
        (after(b"token_embd.weight", 20, "<I", 999), "type 999"),
        (after(b"blk.0.attn_q.weight", 24, "<Q", 0), "overlaps"),
        (good.replace(b"blk.1.attn_v", b"blk.1.attn_w"), "attn_v.weight' is missing"),
        (good.replace(b'"version": 1', b'"version": 2'), "upgrade qsubclass"),
        (good[:scale] + b"\x00\x7e" + good[scale + 2 :], "NaN"),
    ]
    for data, message in cases:
        (tmp_path / "bad.gguf").write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            from_pretrained(tmp_path / "bad.gguf")
    with pytest.raises(CheckpointError, match="name the one to read"):
        from_pretrained(tmp_path)


def test_gptq_auto_counts_bytes_as_the_file_does(tmp_path):
    model = tiny("qwen3_moe", hidden_size=256, num_hidden_layers=1).bfloat16()
    with pytest.raises(ValueError, match="The least is") as refusal:
        quantize_(model, qsubclass.gptq_auto(size=1, target="gguf"))
    least = int(str(refusal.value).split("The least is ")[1].split()[0].replace(",", ""))
    config = qsubclass.gptq_auto(size=least, target="gguf", fast=True)
    quantize_(model, config, calibration=[IDS[None]])
    qsubclass.save_pretrained(model, tmp_path, "gguf", tokenizer=usual_tokenizer())
    assert sum(t.n_bytes for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors) == least
