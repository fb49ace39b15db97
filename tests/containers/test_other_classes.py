"""A quantized checkpoint opens with the classes and arguments that its float original takes."""

import copy
import shutil
from fnmatch import fnmatch

import pytest
import torch
import transformers as hf
from checkpoints import (
    Q_PROJ,
    assert_same_weights,
    edit_json,
    edit_settings,
    edit_tensors,
    random_llama,
    save_quietly,
)
from families import LAYERS, TEXT, distilbert, llama
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass import CheckpointError, from_pretrained, int4_weight_only, quantize_

IDS = torch.tensor([[5, 6, 7, 8]])
CLASSIFIER = hf.AutoModelForSequenceClassification
ROUTES = ["ours", "ours, own folder", "transformers"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(does not use|newly initialized)")


def rounded(model):
    quantize_(model.eval(), int4_weight_only(32))
    return model


def reopen(model, folder, route, model_class, **options):
    if route == "ours":
        save_quietly(model, folder)
    else:
        model.save_pretrained(folder)
    if route == "transformers":
        return model_class.from_pretrained(folder, **options)
    return from_pretrained(folder, model_class=model_class, **options)


def bert_for_masked_words():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT, **LAYERS, num_attention_heads=4))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [llama, lambda: llama().model, bert_for_masked_words])
def test_a_new_head_on_a_packed_body(tmp_path, route, make):
    model = rounded(make())
    loaded = reopen(model, tmp_path, route, CLASSIFIER, num_labels=3)
    for name, tensor in model.base_model.state_dict().items():
        found = loaded.base_model.state_dict()[name]
        assert type(found) is type(tensor) and torch.equal(found, tensor), name
    head = [*loaded.children()][-1].weight
    assert type(head) is torch.nn.Parameter and 0.01 < head.std() < 0.04
    loaded(IDS, labels=torch.tensor([2])).loss.backward()
    assert head.grad.shape == (3, 32) and head.grad.any()


@pytest.mark.parametrize("route", ROUTES)
def test_no_head_and_a_head_of_another_size(tmp_path, route):
    model = rounded(distilbert())
    assert_same_weights(reopen(model, tmp_path, route, hf.AutoModel), model.base_model)
    with pytest.raises((CheckpointError, RuntimeError)):
        reopen(model, tmp_path, route, CLASSIFIER, num_labels=5)
    loaded = reopen(model, tmp_path, route, CLASSIFIER, num_labels=5, ignore_mismatched_sizes=True)
    assert loaded(IDS).logits.shape == (1, 5)


def test_a_gguf_file_takes_other_heads(tmp_path):
    pytest.importorskip("gguf")
    model = rounded(tiny_llama(1, vocab_size=256))
    qsubclass.save_pretrained(model, tmp_path, "gguf", tokenizer=byte_tokenizer())
    for model_class in (CLASSIFIER, hf.AutoModel):
        body = from_pretrained(tmp_path, model_class=model_class).base_model
        torch.testing.assert_close(body(IDS)[0], model.model(IDS)[0])


def test_a_new_head_warns_and_does_not_excuse_a_damaged_body(tmp_path):
    save_quietly(random_llama(), tmp_path)
    with pytest.warns(UserWarning, match="'score.weight': they are newly initialized"):
        from_pretrained(tmp_path, model_class=CLASSIFIER)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(CheckpointError, match=r"'model\.norm\.weight' are missing"):
        from_pretrained(tmp_path, model_class=CLASSIFIER)


def test_transformers_usual_arguments(tmp_path):
    save_quietly(random_llama(), tmp_path)
    options = {"torch_dtype": torch.bfloat16}
    assert from_pretrained(tmp_path, device_map={"": "cpu"}, **options).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="one device"):
        from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})


def test_a_buffer_that_takes_its_dtype_from_a_quantized_weight(tmp_path):
    sizes = {"embed_dim": 32, "depths": [1], "num_heads": [2], "window_size": 4, "image_size": 32}
    model = rounded(hf.Swinv2Model(hf.Swinv2Config(**sizes)))
    loaded, image = reopen(model, tmp_path, "transformers", hf.AutoModel), torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))
    torch.testing.assert_close(loaded(image)[0], model(image)[0])


@pytest.mark.parametrize("format, q_bits", [("gptq", 8), ("awq", 4)])
def test_auto_round(tmp_path, format, q_bits):
    """The config is made by hand: AutoRound itself is not run."""
    model = llama()
    quantize_(model, {Q_PROJ: qsubclass.intx_weight_only(q_bits, 32), "*": int4_weight_only(32)})
    fields = {"quant_method": "auto-round", "packing_format": f"auto_round:auto_{format}"}
    fields |= {"bits": 4, "group_size": 32, "sym": True, "extra_config": {Q_PROJ: {"bits": q_bits}}}
    save_quietly(model, tmp_path, format)
    edit_settings(tmp_path, lambda old: (old.clear(), old.update(copy.deepcopy(fields))))
    edit_tensors(tmp_path, lambda old: [old.pop(key) for key in list(old) if "g_idx" in key])
    assert_same_weights(from_pretrained(tmp_path), model)
    edit_settings(tmp_path, lambda old: old.update(data_type="mx_fp"))
    with pytest.raises(CheckpointError, match="mx_fp"):
        from_pretrained(tmp_path)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_hub_models_own_code_is_fetched_and_saved(tmp_path, monkeypatch):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    llama().save_pretrained(hub)
    (hub / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(hub / "config.json", lambda c: c.update(model_type="own", auto_map=classes))

    def download(name, allow_patterns, **options):
        cache.mkdir(exist_ok=True)
        for file in hub.iterdir():
            if any(fnmatch(file.name, glob) for glob in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, _ = qsubclass.quantize_pretrained("a/b", int4_weight_only(32), trust_remote_code=True)
    loaded = from_pretrained(save_quietly(model, tmp_path / "out"), trust_remote_code=True)
    assert type(loaded).__name__ == "Own"
    assert_same_weights(loaded, model)
