"""`torch.save` and `load_state_dict`, and files that every later release must open."""

import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from reference import assert_near, linear_with, random_weight
from torch import nn

from qsubclass import CpuBlockedLayout, FallbackWarning, MarlinLayout, PlainLayout, load_
from qsubclass.tensor import pickling

SAVED = Path(__file__).parent / "saved"


def round_trip(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"weights_only": True, **options})


@pytest.mark.parametrize("version", range(1, pickling.VERSION + 1))
def test_files_of_every_version_open(version):
    """Each holds, for every layout and kind of weight: the weight, its values, an x and its y."""
    cases = torch.load(SAVED / f"tensors-v{version}.pt", weights_only=True)
    assert len(cases) >= 11
    for weight, dense, x, y in cases.values():
        tolerance = 1e-5 if weight.spec.scheme.rotation else 0  # whose sums have no fixed order
        torch.testing.assert_close(weight.dequantize(), dense.float(), rtol=0, atol=tolerance)
        assert_near(x @ weight.mT if weight.dim() == 3 else F.linear(x, weight), y)


def test_a_newer_version_is_refused(monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "_version_of", lambda scheme: 99)
        patch.setitem(pickling._SCHEME, 99, ())
        patch.setitem(pickling._PARTS, 99, ())
        torch.save(random_weight(4, 32)[0], file)
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "target, assign", [("float", True), ("meta", True), ("quantized", True), ("quantized", False)]
)
def test_load_state_dict(target, assign):
    source, x = linear_with(random_weight(256, 256)[0]), torch.randn(2, 256)
    layer = nn.Linear(256, 256, device="meta" if target == "meta" else "cpu")
    if target == "quantized":
        layer = linear_with(random_weight(256, 256, layout=PlainLayout())[0])
    layer.load_state_dict(round_trip(source.state_dict()), assign=assign)
    assert isinstance(layer.weight, nn.Parameter)
    assert not layer.requires_grad_().weight.requires_grad
    assert layer.weight.nbytes == source.weight.nbytes
    assert_near(layer(x), source(x))


def test_loading_into_a_float_weight_warns():
    (weight, dense), layer = random_weight(8, 64), nn.Linear(64, 8)
    with pytest.warns(FallbackWarning, match="assign=True"):
        layer.load_state_dict(linear_with(weight).state_dict())
    assert torch.equal(layer.weight, dense.float())


def test_tied_weights_are_stored_once():
    weight, _ = random_weight(8, 64)
    first, second = round_trip([weight.detach(), weight.t()])
    assert first.parts.codes.data_ptr() == second.parts.codes.data_ptr()
    assert second.shape == (64, 8)


def test_whole_module_and_meta_map_location():
    layer = linear_with(random_weight(8, 64)[0])
    assert isinstance(round_trip(layer, weights_only=False).weight, nn.Parameter)
    assert round_trip(layer.state_dict(), map_location="meta")["weight"].is_meta


@pytest.mark.cuda
def test_map_location_repacks():
    weight, dense = random_weight(8, 64)
    on_gpu = round_trip(weight, map_location="cuda")
    back = round_trip(on_gpu, map_location="cpu")
    assert (on_gpu.packing, back.packing) == (MarlinLayout(), CpuBlockedLayout())
    assert torch.equal(back.dequantize(), dense.float())


def test_saves_file_of_version_2_holds_the_same_weights():
    cases = torch.load(SAVED / "tensors-v2.pt", weights_only=True)
    model = nn.ParameterDict({name: torch.zeros(3, 64) for name in cases})
    load_(model, SAVED.parents[1] / "formats/version2.safetensors")
    for name, (_, dense, *_) in cases.items():
        assert_near(model[name].dequantize(), dense)
