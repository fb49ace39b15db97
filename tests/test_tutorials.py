"""Every tutorial runs, on a tiny model. Each checks its own results."""

import os
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import pytest
import torch
import transformers as hf
from families import whisper
from reference import byte_tokenizer, tiny_llama

pytestmark = pytest.mark.compiles
ROOT = Path(__file__).parents[1]
LAST_WORDS = {
    "01_quantize_compile_export": "export:",
    "02_your_own_model": "Worst layer",
    "03_layouts_and_w8a8": "int4 weights, int8 activations",
    "04_checkpoints": "AffineQuantizedTensor",
    "05_lora": "the merged model keeps",
    "07_deploy": "llama.cpp:",
    "08_hand_written_decoder": "all say",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    tiny_llama(1, vocab_size=256, intermediate_size=128, tie_word_embeddings=True).save_pretrained(
        folder
    )
    byte_tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(folder)
    return folder


QUICK = ("02", "03", "04", "05")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n[:2] in QUICK else pytest.mark.slow) for n in LAST_WORDS]
)
def test_tutorial(name, model, monkeypatch, capsys):
    if name == "07_deploy":
        pytest.importorskip("executorch")
    monkeypatch.setattr(sys, "argv", [name, str(model)])
    torch.compiler.reset()
    with torch.enable_grad():  # which also undoes a tutorial's own setting
        runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"), run_name="__main__")
    assert LAST_WORDS[name] in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_a_reranker_runs_from_cpp(tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.BertConfig(
        vocab_size=256, num_hidden_layers=1, num_labels=1, initializer_range=0.2, **sizes
    )
    hf.BertForSequenceClassification(config).save_pretrained(tmp_path)
    byte_tokenizer(pad_token="!").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "tutorials" / "09_run_from_cpp.py"), run_name="__main__")
    assert len(set(capsys.readouterr().out.splitlines()[-1].split())) == 4


@pytest.mark.slow
def test_a_sentence_encoder_is_packed_in_a_new_process(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"vocab_size": 256, "num_hidden_layers": 1}
    hf.BertModel(hf.BertConfig(**sizes)).save_pretrained(tmp_path)
    byte_tokenizer(pad_token="!", model_max_length=32).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_path(str(ROOT / "tutorials" / "10_sentence_encoder.py"), run_name="__main__")
    assert "7 weights are packed" in capsys.readouterr().out


@pytest.mark.slow
def test_whisper_is_packed_in_a_new_process(tmp_path, monkeypatch, capsys):
    model = whisper()
    model.generation_config.update(max_length=6, suppress_tokens=[], begin_suppress_tokens=[])
    model.save_pretrained(tmp_path)
    hf.WhisperFeatureExtractor(8, hop_length=800, chunk_length=1).save_pretrained(tmp_path)
    vocabulary = {"<|endoftext|>": 0} | {chr(0x100 + number): number for number in range(1, 95)}
    hf.WhisperTokenizer(vocabulary | {"<|notimestamps|>": 95}, []).save_pretrained(tmp_path)
    for number in range(3):
        with wave.open(str(tmp_path / f"{number}.wav"), "wb") as clip:
            clip.setparams((1, 2, 16_000, 0, "NONE", ""))
            clip.writeframes((3000 * torch.randn(8000)).short().numpy().tobytes())
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(tmp_path)])
    runpy.run_path(str(ROOT / "tutorials" / "11_speech.py"), run_name="__main__")
    assert "Packed:" in capsys.readouterr().out


@pytest.mark.slow
def test_new_layout_passes_the_conformance_suite():
    """In another process, since a layout stays registered."""
    code = """
import runpy, sys, pytest
runpy.run_path("tutorials/06_new_layout.py", run_name="__main__")
sys.exit(pytest.main(["tests/layouts/test_conformance.py", "-k", "Halves", "-m", "not cuda"]))
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
