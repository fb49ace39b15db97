"""What a release saved opens, whole, today. `more_samples.py` wrote the files."""

import json
import shutil
from pathlib import Path

import more_samples
import pytest
import samples
import torch

import qsubclass
from qsubclass.cli import main


@pytest.fixture(params=sorted(Path(__file__).with_name("more").iterdir()), ids=lambda p: p.name)
def saved(request):
    return request.param


def expected(saved, name):
    return json.loads((saved / "expected.json").read_text())[name]


def assert_as_saved(saved, model, name):
    assert more_samples.digest(model.parameters()) == expected(saved, name)
    assert any(isinstance(p, qsubclass.AffineQuantizedTensor) for p in model.parameters())


@pytest.mark.parametrize("name", ["auto", "gguf"])
def test_an_output_folder(saved, name):
    assert_as_saved(saved, qsubclass.from_pretrained(saved / name), name)


def test_its_record_of_copied_files(saved, tmp_path):
    out = shutil.copytree(saved / "auto", tmp_path / "out")
    assert (out / "NOTES.md").exists()
    assert main(["convert", str(saved / "gguf"), str(out), "--overwrite"]) == 0
    assert not (out / "NOTES.md").exists()


@pytest.mark.parametrize("name", more_samples.AUTO)
def test_work_folder_and_report_of_gptq_auto(saved, name, tmp_path):
    work, model = shutil.copytree(saved / f"work-{name}", tmp_path / "work"), samples.mlp()
    before = {file: file.stat().st_mtime_ns for file in work.rglob("*.*")}
    config = more_samples.AUTO[name]
    report = qsubclass.quantize_(model, config, calibration=samples.batches(), work_dir=work)
    assert {file: file.stat().st_mtime_ns for file in work.rglob("*.*")} == before
    assert_as_saved(saved, model, name)
    old = json.loads((saved / f"report-{name}.json").read_text())
    new = json.loads(report.to_json())
    assert old.keys() <= new.keys()
    for old_layer, new_layer in zip(old["layers"], new["layers"], strict=True):
        assert old_layer.items() <= new_layer.items()


def test_wide_and_fragment_tensors(saved):
    tensors = torch.load(saved / "tensors.pt", weights_only=True)
    assert tensors["fragment"].packing == qsubclass.FragmentLayout()
    assert more_samples.digest(tensors.values()) == expected(saved, "tensors")


def test_pickled_configs_and_report(saved):
    values = torch.load(saved / "values.pt", weights_only=False)  # this repository's own file
    assert (values["plain"], values["auto"]) == (more_samples.WIDE["5"], more_samples.AUTO["bits"])
    assert json.loads(values["report"].to_json()) == json.loads(
        (saved / "report-vllm.json").read_text()
    )


def test_a_pickled_model_after_compile(saved):
    model = torch.load(saved / "compiled.pt", weights_only=False)  # this repository's own file
    assert_as_saved(saved, model, "compiled")
    assert model.generate.model is model and model.generate.cache_dtype == torch.float16
    assert model.hf_quantizer.quantization_config.to_dict() == {"quant_method": "qsubclass"}
