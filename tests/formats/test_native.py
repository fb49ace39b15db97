"""`save` and `load_`, for any module."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from checkpoints import (
    assert_same_model,
    assert_same_weights,
    contents,
    edit_header,
    edit_tensors,
    inspect,
)
from families import FAMILIES, batch_for
from hypothesis import given
from hypothesis import strategies as st
from reference import DEVICES, DTYPES, assert_near, linear_with, random_weight
from safetensors.torch import load_file
from torch import nn

import qsubclass
from qsubclass import AffineQuantizedTensor, CheckpointError, load_, quantize_, save
from qsubclass.storage import writing

VERSION_1 = Path(__file__).with_name("version1.safetensors")


def sample():
    """One of everything, from formulas. version1.safetensors is this, saved; never rewrite it."""

    def weight(n, k, bits, group_size, zeros=False, g_idx=None):
        groups = 1 if group_size == -1 else -(-k // group_size)
        codes = (7 * torch.arange(n * k) + bits).view(n, k) % 2**bits
        scales = (torch.arange(n * groups).view(n, groups) - 2.5) / 64
        zeros = torch.arange(n * groups).view(n, groups) % 2**bits if zeros else None
        return AffineQuantizedTensor.from_codes(
            codes, scales, zeros, g_idx, bits=bits, group_size=group_size, dtype=torch.float32
        )

    static = AffineQuantizedTensor.from_affine(
        weight(3, 5, 8, -1).unpack(),
        dtype=torch.bfloat16,
        activations="int8_static",
        input_grid=torch.tensor([0.25, -3]),
    )
    weights = {
        "shuffled": weight(3, 12, 3, 4, zeros=True, g_idx=torch.arange(12) % 3),
        "conv1d": weight(5, 11, 4, 8).t(),
        "experts": torch.stack([weight(2, 6, 2, 4), weight(2, 6, 2, 4)]).mT,
        "static": static,
        "bias": torch.arange(3.0),
    }
    model = nn.Module()
    for name, tensor in weights.items():
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    model.tied = model.static
    model.register_buffer("steps", torch.tensor(7))
    model.register_buffer("table", torch.arange(4.0), persistent=False)
    return model


def blank_like(model):
    blank = nn.Module()
    for name, tensor in model.named_parameters(remove_duplicate=False):
        blank.register_parameter(name, nn.Parameter(torch.empty(tensor.shape, device="meta")))
    for name, tensor in model.named_buffers():
        blank.register_buffer(name, tensor.to("meta"), persistent=name in model.state_dict())
    return blank


def test_version_1_still_loads():
    expected = sample()
    model = blank_like(expected)
    load_(model, VERSION_1)
    assert_same_weights(model, expected)
    assert model.tied is model.static
    assert model.static.parts.input_grid.tolist() == [0.25, -3]
    assert model.table.tolist() == [0, 1, 2, 3]
    assert [layer.shape for layer in inspect(VERSION_1).layers] == [
        (5, 11),
        (2, 2, 6),
        (3, 12),
        (3, 5),
    ]


@given(
    n=st.integers(1, 40),
    k=st.integers(1, 150),
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    group_size=st.sampled_from([-1, 7, 32, 64]),
    symmetric=st.booleans(),
    act_order=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_any_weight(n, k, bits, group_size, symmetric, act_order, dtype):
    weight, dense = random_weight(n, k, bits, group_size, symmetric, act_order, dtype=dtype)
    saved, loaded = linear_with(weight), nn.Linear(k, n, device="meta")
    with tempfile.TemporaryDirectory() as folder:
        save(saved, f"{folder}/layer.safetensors")
        load_(loaded, f"{folder}/layer.safetensors")
    assert_same_weights(loaded, saved)
    assert torch.equal(loaded.weight.dequantize(torch.float64), dense)
    assert (loaded.weight.requires_grad, loaded.bias.requires_grad) == (False, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_into_a_meta_model(tmp_path, family):
    model = family()
    quantize_(model, qsubclass.int8_static(), calibration=[batch_for(model, 9, 7)])
    save(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded = family()
    load_(loaded, tmp_path / "model.safetensors")
    assert_same_model(loaded, model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_in_a_new_process_without_transformers(tmp_path):
    weight, dense = random_weight(8, 64)
    save(linear_with(weight, bias=False), tmp_path / "layer.safetensors")
    script = """
import sys, torch, qsubclass
sys.modules["transformers"] = None
layer = torch.nn.Linear(64, 8, False, device="meta")
qsubclass.load_(layer, "layer.safetensors")
print(layer(torch.ones(64)).tolist())
try:
    qsubclass.from_pretrained(".")
except ImportError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    sums, hint = output.splitlines()
    assert_near(torch.tensor(json.loads(sums)), dense.sum(1))
    assert 'pip install ".[transformers]"' in hint


@pytest.mark.parametrize("device", DEVICES)
def test_the_file_shows_no_layout(tmp_path, device):
    weight, _ = random_weight(64, 128, 4, 32, False, device=device)
    marlin = linear_with(weight.to_layout(qsubclass.MarlinLayout()), bias=False)
    save(marlin, tmp_path / "a")
    save(linear_with(weight.cpu(), bias=False), tmp_path / "b")
    torch.testing.assert_close(load_file(tmp_path / "a"), load_file(tmp_path / "b"), rtol=0, atol=0)
    floating = nn.Linear(128, 64, False)
    load_(floating, tmp_path / "a", device=device)
    load_(marlin, tmp_path / "b")
    assert (floating.weight.packing, floating.weight.device) == (weight.packing, weight.device)
    assert (marlin.weight.packing, marlin.weight.device) == (
        qsubclass.MarlinLayout(),
        weight.device,
    )


def test_buffers_views_and_a_compiled_wrapper(tmp_path):
    def make():
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
        model[2].weight = nn.Parameter(model[1].weight.detach().T)
        model.register_buffer("phases", torch.randn(3, dtype=torch.complex64))
        model.register_buffer("nothing", torch.empty(0, 2))
        return model

    model, loaded = make(), make()
    model(torch.randn(5, 4))
    save(torch.compile(model, backend="eager"), tmp_path / "file")
    load_(loaded, tmp_path / "file")
    assert_same_weights(loaded, model)


def test_what_no_file_holds_is_reported(tmp_path, monkeypatch):
    model = blank_like(sample())
    model.mask = torch.empty(2, device="meta")
    with pytest.warns(UserWarning, match="'mask' stay on the meta device"):
        load_(model, VERSION_1)
    monkeypatch.setattr("qsubclass.checkpoints.native.BUFFER_BUDGET", 8)
    save(sample(), tmp_path / "file")
    with pytest.raises(CheckpointError, match="non-persistent buffers 'table'"):
        load_(blank_like(sample()), tmp_path / "file")
    with pytest.raises(ValueError, match="'shuffled' is on the meta device"):
        save(blank_like(sample()), tmp_path / "file")


def edit_manifest(edit):
    def edit_metadata(header):
        manifest = json.loads(header["__metadata__"]["qsubclass"])
        edit(manifest)
        header["__metadata__"]["qsubclass"] = json.dumps(manifest)

    return lambda file: edit_header(file, edit_metadata)


def tensors(edit):
    return lambda file: edit_tensors(file, edit)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest(lambda m: m.update(version=3)), "format version 3.*upgrade qsubclass"),
        (edit_manifest(lambda m: m["weights"]["static"].update(n=10**15)), "'static' has shape"),
        (edit_manifest(lambda m: m["weights"]["static"].update(k="5")), "positive integers"),
        (edit_manifest(lambda m: m["weights"].pop("static")), "no place for 'static:"),
        (edit_manifest(lambda m: m["aliases"].update(tied="gone")), "'gone' is missing"),
        (tensors(lambda t: t.pop("shuffled:zeros")), "'shuffled:zeros' is missing"),
        (tensors(lambda t: t.pop("shuffled:g_idx")), "'shuffled:g_idx' is missing"),
        (tensors(lambda t: t.pop("bias")), "'bias' are missing"),
        (tensors(lambda t: t.update(bias=torch.ones(4))), r"'bias' has shape \[4\]"),
        (tensors(lambda t: t["shuffled:g_idx"].add_(1)), "'shuffled' is damaged: g_idx"),
        (tensors(lambda t: t["static:scales"].fill_(torch.nan)), "'static:scales' is not finite"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: edit_header(file, lambda h: h.pop("__metadata__")), "not written by"),
    ],
)
def test_a_bad_file_leaves_the_model_as_it_was(tmp_path, damage, message):
    file, model = tmp_path / "bad.safetensors", blank_like(sample())
    file.write_bytes(VERSION_1.read_bytes())
    damage(file)
    with pytest.raises(CheckpointError, match=f"bad.safetensors.*{message}"):
        load_(model, file)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_an_interrupted_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def write_half(tensors, file, metadata):
        file.write_bytes(b"half")
        raise KeyboardInterrupt

    save(sample(), tmp_path / "file")
    before = contents(tmp_path)
    monkeypatch.setattr(writing, "save_file", write_half)
    with pytest.raises(KeyboardInterrupt):
        save(nn.Linear(2, 2), tmp_path / "file")
    assert contents(tmp_path) == before
