"""A runtime, a format and a method each take one class and one entry, as CONTRIBUTING.md says."""

import json
from dataclasses import dataclass, replace

import pytest
import torch
from checkpoints import Q_PROJ, assert_same_model, settings_of
from families import batch_for, quantized, values
from reference import byte_tokenizer, tiny_llama
from safetensors.torch import load_file

import qsubclass
from qsubclass import Job, gptq_auto, int4_weight_only, intx_weight_only, quantize_
from qsubclass.cli import main
from qsubclass.formats import FORMATS
from qsubclass.formats.base import FolderFormat, Header, Matrix, Slot, fp16_scales, halves
from qsubclass.layouts import Scheme
from qsubclass.methods.base import Config, Fit
from qsubclass.runtimes import RUNTIMES
from qsubclass.runtimes.base import Runtime


class Pocket(Runtime):
    name, title = "pocket", "Pocket"
    formats = ("compressed-tensors",)
    group_sizes = (32,)

    def to_layer(self, layer, format):
        if layer.header.scheme.bits not in (2, 8):
            yield "Pocket reads 2 and 8 bits: use one of those"


class Bytes(FolderFormat):
    """One code a byte, and one scale a row."""

    name = "bytes"
    methods = ("bytes",)
    markers = parts = ("codes", "steps")

    def configure(self, settings):
        self.scheme = Scheme(settings.choice("bits", (4,)), -1)

    @classmethod
    def scheme_refusal(cls, scheme):
        return None if scheme == Scheme(4, -1) else "takes symmetric 4 bits in whole rows"

    @classmethod
    def tensors(cls, header):
        return {"codes": Slot(torch.uint8, (header.n, header.k)), "steps": halves(1, header.n)}

    def describe(self, stored):
        header = Header(*stored.size("codes", [torch.uint8]), self.scheme)
        return stored.expect_all(header, self.tensors(header))

    def decode(self, stored, header):
        codes, steps = map(stored.read, self.parts)
        return Matrix(stored.affine(header.scheme, codes, steps.t(), None))

    @classmethod
    def encode(cls, matrix, dtype):
        return {"codes": matrix.affine.codes, "steps": fp16_scales(matrix.affine)}

    @classmethod
    def config(cls, encoded, float_modules):
        return {"quant_method": "bytes", "bits": 4}


@dataclass(frozen=True, kw_only=True)
class LeastSquares(Config):
    """Rounds whole rows, then gives each the scale that suits its codes best."""

    method = "least squares"

    def fit(self, weight, rows, statistics, like):
        steps, target = like.codes.float() - like.zeros, weight[rows]
        scales = (steps * target).sum(1, keepdim=True) / steps.square().sum(1, keepdim=True)
        return Fit(replace(like, scales=scales.to(like.scales.dtype)), target)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Also saved, in the working folder, as `float`."""
    monkeypatch.chdir(tmp_path)
    model = tiny_llama(1, vocab_size=256, intermediate_size=128)
    model.save_pretrained("float")
    byte_tokenizer().save_pretrained("float")
    return model


@pytest.fixture
def pocket():
    RUNTIMES.append(runtime := Pocket())
    yield
    RUNTIMES.remove(runtime)


def test_a_new_runtime_is_a_target(pocket, model):
    batches = [batch_for(model, 9, 7)]
    report = quantize_(model, gptq_auto(12.5, target="pocket"), calibration=batches)
    assert {(layer.bits, layer.group_size) for layer in report} == {(2, 32), (8, 32)}


def test_a_new_runtime_is_heard_in_a_dry_run_and_in_a_save(pocket, model):
    assert "Pocket" in Job("float", "out", intx_weight_only(8, 32)).forecast().readers
    job = Job("float", "out", int4_weight_only(32), format="compressed-tensors")
    assert "Pocket" not in job.forecast().readers
    assert "Caution: Pocket reads 2 and 8 bits" in str(job.forecast())
    with pytest.warns(UserWarning, match="but Pocket reads 2 and 8 bits"):
        job.run()


def test_a_new_format_is_written_read_and_converted(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(FORMATS, Bytes.name, Bytes)
    command = ["quantize", "float", "out", "--round", "--format", "bytes"]
    assert main(command) == 1
    assert "takes symmetric 4 bits in whole rows" in capsys.readouterr().err
    assert main([*command, "--group-size=-1", "--dry-run", "--json"]) == 0
    foreseen = json.loads(capsys.readouterr().out)["disk_bytes"]
    assert main([*command, "--group-size=-1"]) == 0

    quantize_(model, int4_weight_only(-1))
    file = tmp_path / "out/model.safetensors"
    assert 0.99 * foreseen < file.stat().st_size <= foreseen
    assert settings_of(file.parent) == {"quant_method": "bytes", "bits": 4}
    codes, steps = (load_file(file)[f"{Q_PROJ}.{part}"].float() for part in Bytes.parts)
    assert torch.equal((codes - 8) * steps.T, values(model)[f"{Q_PROJ}.weight"])
    assert_same_model(qsubclass.from_pretrained("out"), model)
    assert main(["convert", "out", "gptq", "--format", "gptq"]) == 0
    assert_same_model(qsubclass.from_pretrained("gptq"), model)


def test_a_new_method_runs_in_quantize_and_in_a_job(model):
    config = LeastSquares(bits=3, group_size=-1)
    floats = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    report = quantize_(model, config)
    assert [layer.method for layer in report] == ["least squares"] * 7
    assert all(layer.error < layer.rounding_error for layer in report)
    for name, weight in quantized(model).items():
        steps = weight.unpack().codes.float() - 4
        best = torch.linalg.lstsq(steps[..., None], floats[name][..., None]).solution[:, 0]
        torch.testing.assert_close(weight.dequantize(), steps * best, rtol=0.01, atol=0)
    Job("float", "out", config, device="cpu").run()
    assert_same_model(qsubclass.from_pretrained("out"), model)
