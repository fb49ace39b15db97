"""A dozen unlike architectures, through the steps of benchmarks/architectures.py."""

import importlib
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def sweep():
    folder = str(Path(__file__).parents[1] / "benchmarks")
    sys.path.append(folder)
    yield importlib.import_module("architectures")
    sys.path.remove(folder)


@pytest.mark.parametrize(
    ("name", "input"),
    [
        ("llava", "pixel_values"),
        ("mistral3", "image_sizes"),
        ("whisper", "input_features"),
        ("wavlm", "input_values"),
        ("swinv2", "pixel_values"),
        ("t5", "decoder_input_ids"),
        ("albert", "input_ids"),
        ("nomic_bert", "input_ids"),
        ("gpt_oss", "input_ids"),
        ("mamba", "input_ids"),
        ("falcon", "input_ids"),
    ],
)
@pytest.mark.slow
def test_an_architecture_passes_every_step(sweep, name, input):
    result = sweep.check(name)
    assert (result["outcome"], result["errors"]) == ("passed", {})
    assert input in result["inputs"]
    assert result["figures"]["gptq"] > 0.9


def test_a_network_of_convolutions_is_refused(sweep):
    result = sweep.check("resnet")
    assert result["outcome"] == "refused"
    assert "convolutions are not quantized" in result["errors"]["rounding"]
