"""transformers' own `from_pretrained` and `save_pretrained`, with our quantizer and with theirs."""

import pytest
import torch
import transformers as hf
from checkpoints import Q_PROJ, assert_same_model, edit_tensors, is_quantized, save_quietly
from families import FAMILIES, batch_for, llama, mixtral, quantized, qwen3_moe, vit
from transformers.quantizers import auto

import qsubclass
from qsubclass import int4_weight_only, int8_dynamic, int8_static, int8_weight_only, quantize_
from qsubclass.integrations.transformers_quantizer import QSubclassConfig


@pytest.mark.parametrize("family", FAMILIES)
def test_quantize_while_loading_then_save_and_load_again(tmp_path, family):
    expected, config = family(), int4_weight_only(32, symmetric=False)
    expected.save_pretrained(tmp_path / "float")
    quantize_(expected, config)
    model = type(expected).from_pretrained(tmp_path / "float", quantization_config=config)
    assert_same_model(model, expected)
    model.save_pretrained(tmp_path / "own", max_shard_size=20_000)
    assert_same_model(type(expected).from_pretrained(tmp_path / "own"), expected)
    assert_same_model(qsubclass.from_pretrained(tmp_path / "own"), expected)
    assert_same_model(qsubclass.from_pretrained(save_quietly(model, tmp_path / "ct")), expected)


def test_rules_and_a_tied_head(tmp_path):
    expected = llama(tie_word_embeddings=True)
    expected.save_pretrained(tmp_path)
    rules = {"lm_head": int8_weight_only(), "*.mlp": int8_dynamic(), "*": int4_weight_only(32)}
    quantize_(expected, rules)
    load = hf.AutoModelForCausalLM.from_pretrained
    load(tmp_path, quantization_config=QSubclassConfig(rules)).save_pretrained(tmp_path / "own")
    for model in (load(tmp_path / "own"), qsubclass.from_pretrained(tmp_path / "own")):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_model(model, expected)


def test_a_config_that_needs_data(tmp_path):
    expected = llama(num_hidden_layers=1)
    expected.save_pretrained(tmp_path)
    batches, config = [batch_for(expected, 20, 20)], qsubclass.gptq_int4(32, fast=True)
    quantize_(expected, config, calibration=batches)
    request = QSubclassConfig(config, calibration=(batch for batch in batches))
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=request)
    assert_same_model(model, expected)


def test_own_save_after_quantize_(tmp_path):
    model = llama(tie_word_embeddings=True)
    quantize_(model, int4_weight_only(32))
    model.save_pretrained(tmp_path)
    assert_same_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model)


@pytest.fixture
def own(tmp_path):
    """A folder that a model from `qsubclass.from_pretrained` wrote itself."""
    model = mixtral()
    quantize_(model, int4_weight_only(32))
    qsubclass.from_pretrained(save_quietly(model, tmp_path)).save_pretrained(tmp_path)
    return tmp_path


def test_a_missing_tensor_is_an_error(own):
    edit_tensors(own, lambda tensors: tensors.pop(f"{Q_PROJ}.weight:scales"))
    with pytest.raises(qsubclass.CheckpointError, match="weight:scales' is missing"):
        hf.AutoModelForCausalLM.from_pretrained(own)


def test_without_the_quantizer_loading_fails_rather_than_guess(own, monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "qsubclass")
    with pytest.raises(ValueError, match="this needs qsubclass"):
        hf.AutoModelForCausalLM.from_pretrained(own)


def test_a_dequantized_model_is_saved_as_float(own):
    model = hf.AutoModelForCausalLM.from_pretrained(own)
    qsubclass.dequantize_(model)
    model.save_pretrained(own)
    assert not is_quantized(own)
    assert_same_model(hf.AutoModelForCausalLM.from_pretrained(own), model)


MIXED = {"*.0.self_attn.o_proj": None, "*.1.mlp": int8_weight_only(), "*": int4_weight_only(16)}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (llama, int4_weight_only(32)),
        (llama, int4_weight_only(16, symmetric=False)),
        (llama, qsubclass.gptq_intx(3, 32, symmetric=False, fast=True)),
        (llama, {"lm_head": int8_weight_only(), **MIXED}),
        (llama, int8_dynamic()),
        (llama, int8_static(per_tensor=True)),
        (llama, {"*.mlp": int8_static(symmetric=False), "*": int4_weight_only(32)}),
        (llama, int4_weight_only(32, activations="int8")),
        (vit, {"*.attention": int8_weight_only(), "*": int4_weight_only(32)}),
        (mixtral, int4_weight_only(32)),
        (qwen3_moe, {"*.experts": int4_weight_only(32), "*": int8_weight_only()}),
    ],
)
@torch.no_grad()
def test_transformers_with_compressed_tensors_agrees_on_logits(tmp_path, family, config):
    pytest.importorskip("compressed_tensors")
    model = family()
    batch = batch_for(model, 9, 9)
    unquantized = model(**batch).logits
    quantize_(model, config, calibration=[batch])
    theirs = type(model).from_pretrained(save_quietly(model, tmp_path))
    ours = model(**batch).logits
    misses = (theirs(**batch).logits - ours).norm(dim=-1) / (ours - unquantized).norm(dim=-1)
    if any(weight.spec.scheme.activations for weight in quantized(model).values()):
        # An activation on a rounding boundary may go either way, which moves the rest of its row.
        assert misses.median() < 0.1 and misses.max() < 1
    else:
        assert misses.max() < 1e-3
