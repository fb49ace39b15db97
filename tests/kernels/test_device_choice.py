"""Which path each kind of device takes, with faked properties and no GPU."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from reference import assert_near, random_weight
from torch.utils import _pytree as pytree

from qsubclass import Int8PerChannelLayout, MarlinLayout, TensorCoreTiledLayout, gptq_int4
from qsubclass.kernels import ops
from qsubclass.methods.hessian import Statistics

pytest.importorskip("triton")

import qsubclass.kernels.triton as backend

OLD, NEW = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    """A T4 and an A100."""
    capabilities = {OLD: (7, 5), NEW: (8, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    ops.triton_for.cache_clear()
    yield
    ops.triton_for.cache_clear()


def product_on(layout, monkeypatch):
    """product(device) multiplies as the dispatcher would there. It gives "triton" or a tensor."""
    kernels, name = {}, f"{layout.name}_linear"
    library = SimpleNamespace(define=mock.Mock(), impl=lambda _, f, key: kernels.update({key: f}))

    def op(x, *args):
        key = "CUDA" if x.device.type == "cuda" and "CUDA" in kernels else None
        return kernels[key or "CompositeExplicitAutograd"](x, *args)

    bits, group_size = (8, -1) if layout.name == "int8" else (4, 64)
    weight, dense = random_weight(64, 128, bits, group_size, layout=layout, dtype=torch.bfloat16)
    x = torch.randn(1, 128).bfloat16()

    def reference(_):
        y = layout.reference_linear(x, *weight.parts[:3], None, None, 64, bits, group_size, False)
        assert_near(y, x.double() @ dense.T)
        return "reference"

    monkeypatch.setattr(backend, name, lambda x: "triton")
    monkeypatch.setattr(ops, "library", library)
    monkeypatch.setattr(ops, "proof", mock.Mock())  # under which every kernel holds
    monkeypatch.setattr(ops, "_has_kernel", lambda _, device: device.upper() in kernels)
    with (
        mock.patch.object(torch.library, "register_fake"),
        mock.patch.object(torch.ops.qsubclass, name, SimpleNamespace(default=op)),
    ):
        ops.define_linear(layout.name, reference)
    return lambda device: op(SimpleNamespace(device=torch.device(device)))


def paths(devices, monkeypatch):
    """The path of each layout's product on each device in turn, and the warnings of them all."""
    taken = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layout in (TensorCoreTiledLayout(), MarlinLayout(), Int8PerChannelLayout()):
            taken.append(list(map(product_on(layout, monkeypatch), devices)))
    assert taken[0] == taken[1] == taken[2]
    return taken[0], [str(one.message) for one in caught]


def test_a_new_card_runs_the_kernels(monkeypatch):
    assert paths([NEW, NEW], monkeypatch) == (["triton"] * 2, [])


@pytest.mark.parametrize("devices", [[OLD, NEW, OLD], [NEW, OLD, NEW]])
def test_an_old_card_falls_back_beside_a_new_one(devices, monkeypatch):
    taken, (warning,) = paths(devices, monkeypatch)
    assert taken == ["triton" if device == NEW else "reference" for device in devices]
    assert "compute capability 8.0" in warning


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_other_accelerators_fall_back(device, monkeypatch):
    taken, (warning,) = paths([device, device], monkeypatch)
    assert taken == ["reference"] * 2 and f"This {device} device" in warning
    assert not backend.supported(torch.device(device))


def test_rocm_never_reaches_pytorchs_int4_kernel(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    taken, (warning,) = paths([NEW, NEW], monkeypatch)
    assert taken == ["reference"] * 2 and "NVIDIA" in warning


def test_without_triton(monkeypatch):
    monkeypatch.delitem(sys.modules, "qsubclass.kernels.triton")
    monkeypatch.delitem(sys.modules, "qsubclass.kernels.triton.launch")
    monkeypatch.setitem(sys.modules, "triton", None)
    taken, (warning,) = paths([NEW, NEW], monkeypatch)
    assert taken == ["reference"] * 2 and "Triton" in warning


class WithoutFloat64(torch.Tensor):
    """Like a tensor on MPS: so is all that is computed from it, until `cpu()`."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        result = super().__torch_function__(func, types, args, kwargs)
        made = [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]
        with torch._C.DisableTorchFunctionSubclass():
            assert all(tensor.dtype != torch.float64 for tensor in made), func
        return result


def test_the_solver_needs_no_float64_on_the_device():
    weight, inputs, noise = torch.randn(8, 32), torch.randn(99, 32), torch.randn(99, 32) / 10

    def error(kind):
        statistics = Statistics(32)
        statistics._parts = statistics._parts.as_subclass(kind)
        statistics._sketches = statistics._sketches.as_subclass(kind)
        statistics.add(inputs.as_subclass(kind), (inputs + noise).as_subclass(kind))
        return gptq_int4(32).solve(weight.as_subclass(kind), statistics).error

    assert error(WithoutFloat64) == error(torch.Tensor)
