"""`Job` from Python, against the files that it writes, the command line and `quantize_`."""

import json

import pytest
import torch
from checkpoints import contents, edit_header
from families import values
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass import Job, gptq_auto, gptq_int4, int4_weight_only, int8_dynamic
from qsubclass.cli import main

DATA = {"calibration": "text.txt", "samples": 2, "length": 32}
DATA_FLAGS = "--calibration text.txt --samples 2 --length 32 --fast"
CASES = {
    "--round": (int4_weight_only(), {}),
    "--w8a8": (int8_dynamic(), {}),
    "--round --format awq --skip *.mlp": (
        {"*.mlp": None, "*": int4_weight_only()},
        {"format": "awq"},
    ),
    f"--format gptq {DATA_FLAGS}": (gptq_int4(fast=True), {"format": "gptq", **DATA}),
    f"--size 100kB {DATA_FLAGS}": (gptq_auto(size="100kB", fast=True), DATA),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128}
    tiny_llama(1, **sizes).bfloat16().save_pretrained(folder / "float")
    byte_tokenizer().save_pretrained(folder / "float")
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 4)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "gptq_v2", "awq"])
def test_the_forecast_is_exact_but_for_the_headers_digits(tmp_path, format):
    job = Job("float", tmp_path, int4_weight_only(32), format=format)
    forecast = job.forecast()
    assert not any(tmp_path.iterdir())
    report, data = job.run(), (tmp_path / "model.safetensors").read_bytes()
    assert (forecast.format, forecast.weights, report.disk_bytes) == (format, 7, len(data))
    # The forecast takes each number in the file's JSON header at its longest.
    tensors = len(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]))
    assert 0 <= forecast.disk_bytes - len(data) <= 128 + 12 * tensors


@pytest.mark.parametrize("flags", CASES)
def test_python_and_the_command_line_write_the_same_files(tmp_path, capsys, flags):
    config, options = CASES[flags]
    job = Job("float", tmp_path / "python", config, **options)
    command = ["quantize", "float", str(tmp_path / "command"), *flags.split()]
    assert main([*command, "--dry-run"]) == 0
    assert capsys.readouterr().out == f"{job.forecast()}\n"
    assert main(command) == 0
    job.run()
    for folder in (job.path, tmp_path / "command"):  # safetensors writes its metadata in any order
        edit_header(folder / "model.safetensors", sort_metadata)
    assert contents(job.path) == contents(tmp_path / "command")
    assert {"model.safetensors", "tokenizer.json"} <= contents(job.path).keys()


def test_a_job_gives_the_weights_that_quantize_gives(tmp_path):
    config = gptq_int4(32, fast=True)
    Job("float", tmp_path, config, **DATA, device="cpu").run()
    model = type(tiny_llama(1)).from_pretrained("float", dtype=torch.float32)
    batches = qsubclass.text_batches("text.txt", byte_tokenizer(), samples=2, length=32)
    qsubclass.quantize_(model, config, calibration=batches)
    saved = qsubclass.from_pretrained(tmp_path, torch.float32)
    assert len(values(saved)) == 7
    torch.testing.assert_close(values(saved), values(model), rtol=0, atol=0)


def test_making_a_job_refuses_a_folder_in_use(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Job("float", tmp_path, int4_weight_only())
    Job("float", tmp_path, int4_weight_only(), overwrite=True).run()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def sort_metadata(header):
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
