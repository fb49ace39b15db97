"""The commands, writing and reading GGUF."""

import io
import json

import pytest
import torch
from gguf_tools import TEXTS, byte_level, tiny, usual_tokenizer, values

from qsubclass import from_pretrained
from qsubclass.cli import main

pytest.importorskip("gguf")
TEXT = "text.txt --samples 2 --length 32"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(num_hidden_layers=1).bfloat16().save_pretrained("float")
    usual_tokenizer().save_pretrained("float")
    (tmp_path / "text.txt").write_text("\n".join(TEXTS * 4), encoding="utf-8")

    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status, capsys.readouterr().err
        out, error = capsys.readouterr()
        return json.loads(out) if "--json" in command else error if status else out

    return run


def test_every_command_takes_a_gguf_file(run, tmp_path, monkeypatch):
    forecast = run("quantize float out --round --format gguf --dry-run --json")
    assert run("quantize float out --round --format gguf").splitlines()[-2:] == [
        "To load it and keep it packed: qsubclass.from_pretrained('out/model.gguf')",
        "To run it in llama.cpp: llama-cli -m out/model.gguf",
    ]
    (file,) = (tmp_path / "out").iterdir()
    assert 0 <= forecast["disk_bytes"] - file.stat().st_size < 512
    summary = run("inspect out/model.gguf --json")
    assert (summary["format"], len(summary["layers"])) == ("gguf", 7)
    assert 0 < run(f"eval out --text {TEXT} --reference float --json")["kl"] < 0.1

    assert run("convert out/model.gguf folder").endswith("qsubclass.from_pretrained('folder')\n")
    run("convert folder again --format gguf")
    expected = values(from_pretrained(file))
    torch.testing.assert_close(values(from_pretrained("again")), expected, rtol=0, atol=0)
    briefly = "--max-new-tokens 4 --no-compile --temperature 0 --json"
    answers = {run(f"generate {model} Hi {briefly}")["text"] for model in ("out", "folder")}
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert answers == {run(f"chat out/model.gguf {briefly}")["turns"][0]["text"]}


def test_the_file_is_no_larger_than_size(run, tmp_path):
    report = run(
        f"quantize float out --target gguf --size 90000 --fast --calibration {TEXT} --json"
    )
    assert 85_000 < report["disk_bytes"] == (tmp_path / "out/model.gguf").stat().st_size <= 90_000


def test_refusals_come_before_the_weights_are_read(run, monkeypatch):
    monkeypatch.setattr("qsubclass.checkpoints.folder_source.FolderSource.load", None)
    assert "multiple of 32" in run("quantize float out --format gguf --group-size 48", 1)
    assert "cannot go with" in run("quantize float out --format gguf --size 1MB --target vllm", 1)
    byte_level("[a-z]+").save_pretrained("float")
    assert "pre-tokenizer" in run("quantize float out --format gguf", 1)
    tiny("gemma", num_hidden_layers=1).save_pretrained("gemma")
    byte_level("[a-z]+").save_pretrained("gemma")
    assert "not GemmaForCausalLM" in run("quantize gemma out --format gguf", 1)
