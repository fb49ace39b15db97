"""What transformers and vLLM make of our checkpoints, and the warnings where they cannot."""

import re
import warnings

import pytest
import torch
import transformers as hf
from checkpoints import assert_same_model, assert_servable, check_format, inspect, settings_of
from families import DECODER, TEXT, batch_for, gpt2, llama, mixtral, t5
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

import qsubclass
from qsubclass import gptq_auto, int4_weight_only, int8_weight_only, quantize_, save_pretrained

INT4, INT8 = int4_weight_only(32), int8_weight_only()
ASYMMETRIC = int4_weight_only(32, symmetric=False)
CT = "compressed-tensors"


def falcon():
    config = hf.FalconConfig(**TEXT, hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    return hf.FalconForCausalLM(config).eval()


def nomic_bert():
    sizes = {key: size for key, size in DECODER.items() if key != "num_key_value_heads"}
    return hf.NomicBertModel(hf.NomicBertConfig(**sizes)).eval()


def dinov2():
    return hf.Dinov2Model(
        hf.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    )


def tied():
    return llama(tie_word_embeddings=True)


def cautions(reader, call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args)
    return " ".join(str(one.message) for one in caught if f"but {reader}" in str(one.message))


def saved(reader, model, rules, folder, format=CT):
    """The reader's warnings, which `check_format` must have foretold."""
    config = {**rules, "*": INT4}
    foretold = cautions(reader, check_format, format, config, model)
    quantize_(model, config)
    assert cautions(reader, save_pretrained, model, folder, format) == foretold
    return foretold


@pytest.mark.parametrize(
    "family, rules",
    [(llama, {"lm_head": INT4}), (tied, {"lm_head": INT4}), (mixtral, {}), (t5, {}), (falcon, {})],
)
@torch.no_grad()
def test_transformers_computes_what_we_do(tmp_path, family, rules):
    model = family()
    assert not saved("transformers", model, rules, tmp_path)
    theirs, batch = type(model).from_pretrained(tmp_path), batch_for(model, 5)
    torch.testing.assert_close(theirs(**batch)[0], model(**batch)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "family, rules, words",
    [
        (falcon, {"*.dense": INT8}, "looks for a packed layer's `weight`"),
        (t5, {"*.wi": INT8}, "in `generate` before unpacking"),
        (tied, {"lm_head": INT8}, "that is tied"),
        (nomic_bert, {}, "splits, joins or reorders.*Wqkv"),
        (mixtral, {"*.experts*": None}, "quantize every expert"),
        (dinov2, {}, "may split"),
        (gpt2, {}, "Conv1D"),
    ],
)
def test_what_transformers_cannot_read(tmp_path, family, rules, words):
    assert re.search(words, saved("transformers", family(), rules, tmp_path))


def test_a_model_that_compressed_tensors_has_loaded_is_not_quantized_again(tmp_path):
    saved("transformers", llama(), {}, tmp_path)
    with pytest.raises(ValueError, match="quantize_pretrained"):
        quantize_(hf.LlamaForCausalLM.from_pretrained(tmp_path), INT8)


def test_joined_layers_are_all_written_asymmetric_and_load_as_they_were(tmp_path):
    model = llama(num_hidden_layers=1)
    assert not saved("vLLM", model, {"*.q_proj": ASYMMETRIC}, tmp_path)
    uneven = [one.name[-6:] for one in inspect(tmp_path).layers if not one.scheme.symmetric]
    assert uneven == ["k_proj", "q_proj", "v_proj"]
    loaded = qsubclass.from_pretrained(tmp_path)
    assert_same_model(loaded, model)
    assert loaded.model.layers[0].self_attn.k_proj.weight.spec.scheme.symmetric


def test_rules_are_written_under_the_joined_names(tmp_path):
    model, experts = mixtral(), "model.layers.1.block_sparse_moe.experts"
    rules = {"*.0.*.[qkv]_proj": INT8, "*.1.mlp.experts*": None}
    assert not saved("vLLM", model, rules, tmp_path, "gptq")
    dynamic = settings_of(tmp_path)["dynamic"]
    assert dynamic[r"+:model\.layers\.0\.self_attn\.qkv_proj$"]["bits"] == 8
    assert f"-:{re.escape(experts)}$" in dynamic
    assert_same_model(qsubclass.from_pretrained(tmp_path), model)
    assert not saved("vLLM", mixtral(), {"*.experts*": None, "lm_head": INT4}, tmp_path, "awq")
    assert experts in settings_of(tmp_path)["modules_to_not_convert"]
    assert settings_of(tmp_path)["lm_head"]


def test_a_head_is_named_among_the_targets(tmp_path):
    assert not saved("vLLM", llama(), {"lm_head": INT4}, tmp_path)
    assert settings_of(tmp_path)["config_groups"]["group_0"]["targets"] == ["lm_head", "Linear"]


@pytest.mark.parametrize(
    "family, rules, format, words",
    [
        (llama, {"*.v_proj": INT8}, CT, "one scheme.*k_proj.*q_proj.*v_proj"),
        (llama, {"*.up_proj": None}, "awq", "one scheme.*gate_proj.*up_proj"),
        (mixtral, {"*.experts.down_proj": INT8}, "gptq", "one scheme.*w1.*w2.*w3"),
        (llama, {"*.q_proj": ASYMMETRIC}, "gptq_v2", "wrong results"),
        (tied, {"lm_head": INT8}, CT, "tied head"),
        (mixtral, {"*.experts.*": qsubclass.rounding("fp8")}, CT, "FP8 experts only with"),
    ],
)
def test_what_vllm_cannot_read(tmp_path, family, rules, format, words):
    assert re.search(words, saved("vLLM", family(), rules, tmp_path, format))


@pytest.mark.parametrize(
    "target, format, bits",
    [
        ("vllm", CT, 7.5),
        ("vllm", CT, 9.5),
        ("gptq", "gptq", 7.5),
        ("gptq_v2", "gptq_v2", 9.5),
        ("awq", "awq", 7.8),
    ],
)
def test_a_target_keeps_to_its_runtimes_rules_on_a_tight_budget(tmp_path, target, format, bits):
    """The float32 table alone takes about 4 of these bits."""
    model = llama(hidden_size=64, tie_word_embeddings=True)
    count = sum(weight.numel() for weight in model.parameters())
    quantize_(
        model, gptq_auto(bits, target=target, fast=True), calibration=[batch_for(model, 9, 7)]
    )
    of_vllm = cautions("vLLM", save_pretrained, model, tmp_path, format)
    assert not of_vllm or target != "vllm"
    widths = assert_servable(tmp_path, {"awq": [4]}.get(target, [2, 3, 4, 8]))
    assert len(widths) > 1 or target == "awq"
    tensors = load_file(tmp_path / "model.safetensors")
    extras = (".weight_shape", ".qzeros", ".g_idx")
    stored = sum(t.nbytes for name, t in tensors.items() if not name.endswith(extras))
    assert 0.9 * bits < 8 * stored / count <= bits


def test_a_float32_models_tensors_keep_to_their_budget(tmp_path):
    """Here `size` is that of codes, scales and floats. A `Job` counts the whole file."""
    model = llama(hidden_size=64)
    quantize_(model, gptq_auto(size=40_000), calibration=[batch_for(model, 9, 7)])
    cautions("", save_pretrained, model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    stored = sum(t.nbytes for name, t in tensors.items() if not name.endswith(".weight_shape"))
    assert 38_000 < stored <= 40_000
    assert_same_model(qsubclass.from_pretrained(tmp_path), model)


def test_a_pipeline_stays_packed(tmp_path):
    saved("", llama(), {}, tmp_path)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = qsubclass.from_pretrained(tmp_path)
    pipe = hf.pipeline("text-generation", model, tokenizer=str(tmp_path), device="cpu")
    assert pipe("w5", max_new_tokens=2)[0]["generated_text"].startswith("w5")
    weight = pipe.model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, qsubclass.AffineQuantizedTensor)
