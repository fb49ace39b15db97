"""The calls that users of transformers, sentence-transformers and accelerate already make."""

import importlib
import json
import resource
import subprocess
import sys
import warnings

import families
import numpy as np
import pytest
import torch
import transformers as hf
from checkpoints import contents, save_quietly
from families import assert_equal_weights, batch_for, llama, quantized
from gguf_tools import tiny
from reference import assert_near, byte_tokenizer
from torch import nn

import qsubclass
from qsubclass import gptq_auto, gptq_int4, gptq_intx, int4_weight_only, quantize_
from qsubclass.cli import main

TOKENS = torch.arange(3, 27).view(2, 12)
TEXTS = ["The river is high.", "No.", "Boats wait at the lock for hours.", "It rains."]


def rounded(model):
    quantize_(model, int4_weight_only(32))
    return model


def auto(model):
    quantize_(model, gptq_auto(4.5), calibration=[TOKENS])
    return model


def take_over_loading():
    importlib.import_module("qsubclass.integrations.transformers")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq", "qsubclass"])
def test_the_usual_loaders_keep_any_of_our_folders_packed(format, tmp_path):
    model = rounded(llama(vocab_size=256))
    save_quietly(model, tmp_path, format, tokenizer=byte_tokenizer())
    take_over_loading()
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal_weights(loaded, model)
    assert_near(loaded(TOKENS).logits, model(TOKENS).logits)
    assert_equal_weights(hf.AutoModel.from_pretrained(tmp_path), model.model)
    assert_equal_weights(hf.pipeline("text-generation", tmp_path).model, model)
    loaded.save_pretrained(tmp_path / "again")
    assert_equal_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), model)


def test_a_float_folder_loads_as_ever(tmp_path):
    llama().save_pretrained(tmp_path)
    take_over_loading()
    model, info = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not quantized(model) and not info["missing_keys"]


def test_without_qsubclass_a_folder_is_right_or_leads_to_us(tmp_path):
    tied = {"tie_word_embeddings": True}
    models = {
        "llama": rounded(llama()),
        "gpt2": rounded(families.gpt2()),
        "auto": auto(llama(**tied)),
        "targeted": llama(**tied),
    }
    quantize_(models["targeted"], gptq_auto(7.5, target="transformers"), calibration=[TOKENS])
    for name, model in models.items():
        save_quietly(model, tmp_path / name, None)
    models["own"] = rounded(llama())
    models["own"].save_pretrained(tmp_path / "own")
    code = f"""
import json, sys, torch, transformers
found = {{}}
for name in {list(models)}:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/" + name)
        found[name] = model(torch.tensor({TOKENS.tolist()})).logits.tolist()
    except Exception as error:
        found[name] = str(error)
assert "qsubclass" not in sys.modules
print(json.dumps(found))
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    for name in ("llama", "targeted"):
        assert_near(torch.tensor(found.pop(name)), models[name](TOKENS).logits, 1e-2)
    assert all("import qsubclass.integrations.transformers" in text for text in found.values())
    take_over_loading()
    for name in found:
        assert_equal_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name), models[name])


@pytest.mark.parametrize("trouble", ["a full disk", "Ctrl-C"])
def test_a_failed_save_keeps_the_earlier_checkpoint(trouble, tmp_path, monkeypatch):
    rounded(llama()).save_pretrained(tmp_path, max_shard_size="20KB")
    before, model = contents(tmp_path), rounded(llama())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    usual, calls = hf.modeling_utils.safe_save_file, iter(range(100))

    def interrupted(*args, **options):
        if next(calls):
            raise KeyboardInterrupt
        usual(*args, **options)

    if trouble == "Ctrl-C":
        monkeypatch.setattr(hf.modeling_utils, "safe_save_file", interrupted)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises((KeyboardInterrupt, Exception), match=r"^$|too large"):
            model.save_pretrained(tmp_path, max_shard_size="20KB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_sampling_settings_in_the_config_are_kept(tmp_path):
    save_quietly(rounded(llama()), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"do_sample": True, "top_k": 7}))
    found = qsubclass.from_pretrained(tmp_path).generation_config
    assert (found.do_sample, found.top_k) == (True, 7)


@pytest.mark.parametrize("format", ["compressed-tensors", "qsubclass"])
def test_a_multimodal_folder_opens_as_its_text_model(format, tmp_path):
    sizes = {f"linear_{part}_head_dim": 32 for part in ("key", "value")}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_hidden_layers": 4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = hf.Qwen3_5Config(
        text_config=tiny("qwen3_5_text", head_dim=32, **sizes).config.to_dict(),
        vision_config=vision | {"out_hidden_size": 64},
    )
    model = rounded(hf.Qwen3_5ForConditionalGeneration(config).eval())
    save_quietly(model, tmp_path, format)
    loaded = [qsubclass.from_pretrained(tmp_path, model_class=hf.Qwen3_5ForCausalLM)]
    take_over_loading()
    loaded += [hf.AutoModelForCausalLM.from_pretrained(tmp_path)]
    for text in loaded:
        assert type(text) is hf.Qwen3_5ForCausalLM and quantized(text)
        assert_near(text(TOKENS).logits, model(TOKENS).logits)


def test_resizing_a_quantized_table():
    model = auto(llama(tie_word_embeddings=True))
    expected = model(TOKENS).logits
    with pytest.warns(UserWarning, match="resizing"):
        model.resize_token_embeddings(100)
    assert model(TOKENS).logits.shape[-1] == 100
    assert_near(model(TOKENS).logits[..., :96], expected, 1e-4)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_offloading_to_disk_is_refused_and_the_model_still_runs(tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), rounded(llama())
    expected = model(TOKENS).logits
    with pytest.raises(NotImplementedError, match="cannot offload a quantized weight to disk"):
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert torch.equal(model(TOKENS).logits, expected)


def test_numbers_from_numpy_and_sizes_without_a_leading_zero():
    assert gptq_auto(np.float64(4.25)) == gptq_auto(4.25)
    assert gptq_intx(np.int64(5)) == gptq_intx(5)
    assert gptq_auto(size=".5GB") == gptq_auto(size="500MB")


def test_a_speech_model_is_saved_with_its_processor_and_at_most_one_warning(tmp_path):
    families.whisper().save_pretrained(tmp_path / "float")
    hf.WhisperFeatureExtractor(feature_size=8).save_pretrained(tmp_path / "float")
    byte_tokenizer().save_pretrained(tmp_path / "float")
    model = rounded(hf.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "float"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qsubclass.save_pretrained(model, tmp_path / "saved")
    assert len(caught) <= 1 and not any("vLLM" in str(one.message) for one in caught)
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/command", "--round"]) == 0
    take_over_loading()
    for name in ("saved", "command"):
        pipe = hf.pipeline("automatic-speech-recognition", tmp_path / name)
        assert pipe.feature_extractor.feature_size == 8 and quantized(pipe.model)
    batch = batch_for(model, 4)
    loaded = hf.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "saved")
    assert_near(loaded(**batch).logits, model(**batch).logits)


@pytest.fixture
def encoder(tmp_path):
    st = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=256, num_hidden_layers=1, initializer_range=0.2, **sizes)
    hf.BertModel(config).save_pretrained(tmp_path / "bert")
    byte_tokenizer(pad_token="!").save_pretrained(tmp_path / "bert")
    encoder = st.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    encoder.append(importlib.import_module("sentence_transformers.base.modules").Dense(64, 32))
    return encoder.eval()


def test_a_sentence_encoder_saves_and_loads_packed(encoder, tmp_path):
    before = encoder.encode(TEXTS, convert_to_tensor=True)
    quantize_(encoder, gptq_int4(32), calibration=lambda: encoder.encode(TEXTS))
    after = encoder.encode(TEXTS, convert_to_tensor=True)
    assert_near(after, before, 0.2)
    encoder.save(str(tmp_path / "out"))
    take_over_loading()
    loaded = type(encoder)(str(tmp_path / "out"), device="cpu")
    assert_equal_weights(loaded[0], encoder[0])
    assert_near(loaded.encode(TEXTS, convert_to_tensor=True), after)


def test_the_command_takes_a_sentence_encoder_with_its_modules(encoder, tmp_path):
    encoder.save(str(tmp_path / "float"))
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/out", "--bits", "8"]) == 0
    for packed in (False, True):
        if packed:
            take_over_loading()
        loaded = type(encoder)(str(tmp_path / "out"), device="cpu")
        assert bool(quantized(loaded)) == packed
        np.testing.assert_allclose(loaded.encode(TEXTS), encoder.encode(TEXTS), atol=0.03)


def test_features_as_one_argument_calibrate_without_their_padding(encoder):
    features = encoder.preprocess(TEXTS)
    report = quantize_(encoder, gptq_int4(32), calibration=[(features,)])
    assert report.layers[0].tokens == sum(map(len, TEXTS))


def test_no_call_reads_the_memory_that_a_quantized_weight_lacks():
    weight = rounded(nn.Linear(64, 64)).weight
    for export in (np.from_dlpack, torch.from_dlpack, torch.to_dlpack):
        with pytest.raises(BufferError, match="dequantize"):
            export(weight)
    plain = nn.Parameter(torch.ones(64, 64))
    with pytest.raises((RuntimeError, TypeError), match=r"quantized|incompatible"):
        plain.data = weight.data
    assert plain.sum() == 64 * 64
