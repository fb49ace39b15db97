"""What `quantize` says of sizes, against the files that it writes."""

import json

import pytest
import torch
from checkpoints import assert_servable, settings_of
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass.cli import main

DATA = "--calibration text.txt --samples 2 --length 32 --fast"
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    torch.manual_seed(0)
    tiny_llama(1, **SIZES, tie_word_embeddings=True).bfloat16().save_pretrained(folder / "bf16")
    tiny_llama(1, **SIZES).save_pretrained(folder / "fp32")
    for name in ("bf16", "fp32"):
        byte_tokenizer().save_pretrained(folder / name)
    (folder / "text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 4)
    return folder


@pytest.fixture
def quantize(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def quantize(arguments, status=0):
        model, *flags = arguments.split()
        capsys.readouterr()
        assert main(["quantize", model, str(tmp_path / "out"), *flags]) == status
        out, error = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out + error

    return quantize


def written(tmp_path):
    return (tmp_path / "out/model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "arguments",
    [
        "bf16 --round",
        "fp32 --round --bits 3 --asymmetric --group-size 48",
        "bf16 --w8a8 --head-bits 8",
        "fp32 --round --int8-activations --head-bits 8",
        "bf16 --round --bits 5 --head-bits 6",
        "fp32 --round --format gptq",
        "bf16 --round --format awq",
        "bf16 --round --format marlin --group-size 128 --skip *.self_attn --skip *.down_proj",
    ],
)
def test_a_dry_run_foresees_the_file(quantize, tmp_path, monkeypatch, arguments):
    with monkeypatch.context() as patch:
        patch.delattr("qsubclass.storage.reading.TensorFiles.read")
        patch.setattr("qsubclass.checkpoints.folder_source.FolderSource.load", None)
        forecast = quantize(f"{arguments} --dry-run --json")
    assert not any(tmp_path.iterdir())
    report = quantize(f"{arguments} --json")
    assert report["calibration"] == "not needed"
    assert report["disk_bytes"] == written(tmp_path) <= forecast["disk_bytes"]
    assert forecast["disk_bytes"] < 1.01 * written(tmp_path)


def test_a_dry_run_names_the_readers(quantize):
    assert "Readers: qsubclass, transformers, vLLM." in quantize("bf16 --dry-run")
    text = quantize("bf16 --dry-run --head-bits 8")
    assert "Readers: qsubclass." in text and "Caution: transformers does not read" in text
    assert quantize("bf16 --dry-run --json --format gptq --bits 3")["readers"][1:] == ["GPTQModel"]


def test_a_bf16_source_counts_as_bf16(quantize):
    report = quantize("bf16 --round --json")
    assert report["layers"][0]["float_bytes"] == 128 * 128 * 2
    assert report["float_bytes"] == (256 + 3) * 128 * 2
    assert report["float_heads"]["lm_head"] == 65536 / (report["float_bytes"] + report["bytes"])
    assert "\n  --head-bits 8\n" in quantize("bf16 --round --overwrite")


def test_flags_reach_the_layers(quantize):
    def schemes(flags):
        layers = quantize(f"fp32 {flags} --json --overwrite")["layers"]
        return [(layer["bits"], layer["group_size"], layer["activations"]) for layer in layers]

    assert schemes("--w8a8") == [(8, -1, "int8")] * 7
    ends = [(8, -1, None)]
    assert (
        schemes("--round --int8-activations --head-bits 8") == ends + [(4, 64, "int8")] * 7 + ends
    )


@pytest.mark.parametrize(
    "arguments, size",
    [("bf16", 110_000), ("fp32 --head-bits 5", 150_000), ("bf16 --target gptq_v2", 170_000)],
)
def test_the_file_fits_the_size(quantize, tmp_path, arguments, size):
    quantize(f"{arguments} --size {size} {DATA}")
    assert 0.85 * size < written(tmp_path) <= size
    qsubclass.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    "format, size, allowed_bits",
    [
        ("compressed-tensors", 136_000, [2, 3, 4, 8]),
        ("gptq", 175_000, [4, 8]),
        ("awq", 152_000, [4]),
    ],
)
def test_a_size_for_vllm_in_each_of_its_formats(quantize, tmp_path, format, size, allowed_bits):
    text = quantize(f"bf16 --size {size} --target vllm --format {format} {DATA}")
    assert "vLLM" not in text
    assert 0.9 * size < written(tmp_path) <= size
    assert settings_of(tmp_path / "out")["quant_method"] == format
    assert len(assert_servable(tmp_path / "out", allowed_bits)) > 1 or format == "awq"
    qsubclass.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--size 1MB --bits 4", "cannot go with --bits"),
        ("--size 1MB --mean-bits 4", "cannot go with --mean-bits"),
        ("--mean-bits 4 --round", "cannot go with --round"),
        ("--w8a8 --group-size=64", "cannot go with --group-size"),
        ("--round --calibration text.txt", "cannot go with --calibration"),
        ("--target vllm", "add one"),
        ("--size 1MB --target gptq --format awq", "cannot go with format='awq'"),
        ("--size 1MB --target nonsense", "nonsense"),
        ("--head-bits 8 --skip lm_head", "cannot go with --skip"),
        ("--w8a8 --format gptq", "no place for int8 activations"),
        ("--size 10kB", "least"),
        ("--size 130kB --target vllm --format gptq", "least"),  # which 3 bits would fit
    ],
)
def test_refusals_come_before_any_weight_is_loaded(quantize, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("qsubclass.checkpoints.folder_source.FolderSource.load", None)
    assert message in quantize(f"bf16 {flags}", status=1)
    assert not any(tmp_path.iterdir())
