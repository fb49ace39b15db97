"""Today's families and number types, against llama.cpp's own logits and quantizer."""

import pytest
import torch
import transformers as hf
from families import quantized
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
from qsubclass import from_pretrained, gptq_auto, quantize_, rounding
from qsubclass.checkpoints.gguf import manifest
from qsubclass.formats.gguf.blocks import Gguf
from qsubclass.formats.gguf.reading import GgufFile

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")

IDS = torch.arange(40) * 37 % VOCABULARY
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
NO_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
DELTA = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    **{f"linear_{part}_head_dim": 32 for part in ("key", "value")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "head_dim": 32,
    "sliding_window": 8,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
}
GEMMA4 = GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 2, 1, 3], "long_factor": [5.0] * 4}
FAMILIES = {
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 50.0},
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | EXPERTS
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "phi3": ("phi3", {}),
    "phi3-longrope": (
        "phi3",
        {
            "rope_parameters": LONGROPE,
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-experts": (
        "qwen3_5_moe_text",
        DELTA | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 32},
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "head_dim": 32,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 8,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "truncate": True,
            },
        },
    ),
    "not-causal": ("llama", {"is_causal": False}),
}


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids[None]).logits[0].float()


def saved(model, folder):
    qsubclass.save_pretrained(model, folder, "gguf", tokenizer=usual_tokenizer())
    return folder / "model.gguf"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_runs_in_llama_cpp_and_comes_back(name, tmp_path, monkeypatch):
    model = tiny(FAMILIES[name][0], **NO_IDS | FAMILIES[name][1])
    ids = IDS[:16] if name == "not-causal" else IDS  # the driver's whole batch
    write_model(model, tmp_path / "float.gguf", usual_tokenizer())
    assert (
        relative_error(llama_cpp().logits(tmp_path / "float.gguf", ids), logits(model, ids)) < 5e-3
    )
    quantize_(model, rounding("iq4_nl"))
    monkeypatch.setattr(manifest, "KEY", "other")
    file = saved(model, tmp_path / "out")
    monkeypatch.undo()
    assert relative_error(llama_cpp().logits(file, ids), logits(model, ids)) < (
        0.25 if "gemma4" in name else 0.1
    )
    loaded = from_pretrained(file)
    assert quantized(loaded).keys() == quantized(model).keys()
    torch.testing.assert_close(values(loaded), values(model), rtol=1e-5, atol=1e-6)
    assert relative_error(logits(loaded), logits(model)) < (0.1 if name == "gpt-oss" else 1e-4)


def test_a_multimodal_model_gives_its_text_model(tmp_path):
    text = tiny("qwen3_5_text", **DELTA)
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    config = hf.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    model = hf.Qwen3_5ForConditionalGeneration(config).eval()
    quantize_(model, {"*.visual.*": None, "*": rounding("iq4_nl")})
    with pytest.warns(UserWarning, match="only the text model"):
        file = saved(model, tmp_path)
    assert relative_error(logits(from_pretrained(file)), logits(model)) < 1e-4


@pytest.mark.parametrize("name", Gguf.types)
def test_llama_cpp_runs_each_type(name, tmp_path):
    model = tiny(**WIDE)
    quantize_(model, rounding(name))
    file = saved(model, tmp_path)
    assert name.upper() in GgufFile(file).types.values()
    assert relative_error(llama_cpp().logits(file, IDS), logits(model)) < 0.04
    torch.testing.assert_close(values(from_pretrained(file)), values(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q4_1", "Q5_1", "IQ4_NL", "IQ4_XS"]
)
def test_llama_quantizes_files_stay_packed(kind, tmp_path):
    write_model(tiny(**WIDE), tmp_path / "float.gguf", usual_tokenizer())
    llama_cpp().tool("llama-quantize", tmp_path / "float.gguf", tmp_path / "x.gguf", kind)
    model = from_pretrained(tmp_path, gguf_file="x.gguf", activations="int8")
    stored = {t.name: t for t in gguf.GGUFReader(tmp_path / "x.gguf").tensors}
    assert sum(p.nbytes for p in model.parameters()) < 1.1 * sum(t.n_bytes for t in stored.values())
    down = stored["blk.0.ffn_down.weight"]
    expected = torch.from_numpy(gguf.dequantize(down.data, down.tensor_type))
    assert torch.equal(model.model.layers[0].mlp.down_proj.weight.dequantize(), expected)
    assert model.lm_head.weight.spec.int8_inputs
    assert relative_error(llama_cpp().logits(tmp_path / "x.gguf", IDS), logits(model)) < 0.05


def test_a_delta_nets_k_blocks_stay_packed_in_the_files_order(tmp_path):
    model = tiny("qwen3_5_text", **DELTA | {"hidden_size": 256, "linear_num_value_heads": 8})
    write_model(model, tmp_path / "float.gguf", usual_tokenizer())
    llama_cpp().tool(
        "llama-quantize", tmp_path / "float.gguf", file := tmp_path / "x.gguf", "Q5_K_S"
    )
    loaded = from_pretrained(file)
    assert loaded.model.layers[0].linear_attn.out_proj.weight.spec.scheme.type == "q5_k"
    assert relative_error(llama_cpp().logits(file, IDS), logits(loaded)) < 0.1
    again = from_pretrained(saved(loaded, tmp_path / "again"))
    torch.testing.assert_close(values(again), values(loaded), rtol=1e-5, atol=1e-6)
    quantize_(model, {"*.out_proj": rounding("q4_k")})
    with pytest.raises(ValueError, match=r"cuts through its groups\. Give it iq4_nl"):
        saved(model, tmp_path / "never")


@pytest.mark.parametrize("tied", [False, True])
def test_a_rotated_file_follows_llama_cpps_formula(tied, tmp_path):
    model, config = tiny(**WIDE, tie_word_embeddings=tied), rounding("iq4_xs", rotate=True)
    quantize_(model, {"lm_head": config, "*": config})
    with pytest.warns(UserWarning, match="use a recent one"):
        file = saved(model, tmp_path)
    torch.testing.assert_close(values(from_pretrained(file)), values(model), rtol=0, atol=0)
    reader = gguf.GGUFReader(file)
    down = next(t for t in reader.tensors if t.name == "blk.0.ffn_down.weight")
    stored = torch.from_numpy(gguf.dequantize(down.data, down.tensor_type))
    signs = torch.tensor(reader.get_field("prism.hadamard.sign_values").contents())
    h = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8
    x = torch.randn(3, 256)
    expected = ((x * signs).view(3, 4, 64) @ h).flatten(1) @ stored.T
    torch.testing.assert_close(model.model.layers[0].mlp.down_proj(x), expected, atol=1e-4, rtol=0)


def test_gptq_auto_chooses_k_and_iq_types_and_a_file_can_be_quantized_again(tmp_path):
    model = tiny(**WIDE)
    report = quantize_(model, gptq_auto(4.3, target="gguf", fast=True), calibration=[IDS[None]] * 4)
    assert {layer.type for layer in report} <= set(Gguf.types)
    assert not any(layer.rotation for layer in report)
    file = saved(model, tmp_path / "first")
    with pytest.warns(UserWarning, match="rounded already"):
        again, _ = qsubclass.quantize_pretrained(file, qsubclass.int8_weight_only())
    assert relative_error(logits(again), logits(model)) < 0.05
    job = qsubclass.Job(file, tmp_path / "second", qsubclass.int8_weight_only())
    job.run()
    assert relative_error(logits(from_pretrained(job.path)), logits(model)) < 0.05
    assert hf.AutoTokenizer.from_pretrained(job.path).encode("a b") == usual_tokenizer().encode(
        "a b"
    )


def test_longrope_claims_only_the_context_in_which_llama_cpp_agrees(tmp_path):
    """llama.cpp picks its factors by the context's size, and transformers by the text's."""
    rope = {**LONGROPE, "original_max_position_embeddings": 512, "partial_rotary_factor": 1.0}
    model = tiny(num_attention_heads=8, max_position_embeddings=2048, rope_parameters=rope)
    write_model(model, tmp_path / "a.gguf", usual_tokenizer())
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["llama.context_length"].contents() == 512
    assert relative_error(llama_cpp().logits(tmp_path / "a.gguf", IDS), logits(model)) < 5e-3
