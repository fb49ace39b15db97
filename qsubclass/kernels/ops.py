"""Defines `qsubclass::<layout>_linear`, and finds each device's kernel on first use.

Every layout's op has the same schema. x is [..., K] and the result [..., n], in x's dtype. `codes`,
`scales` and `zeros` (None if symmetric) are in the layout's own order. With `int8_inputs`, x is
first rounded as `affine.round_activations(x, group_size, input_grid)` says.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from qsubclass.diagnostics import warn_once
from qsubclass.kernels import proof
from qsubclass.kernels.schemas import define, library

LINEAR_SCHEMA = (
    "(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, Tensor? input_grid, "
    "int n, int bits, int group_size, bool int8_inputs) -> Tensor"
)


def define_linear(layout: str, reference: Callable[..., Tensor]) -> OpOverload:
    """Define a layout's op. `reference` is the same product in plain PyTorch, for any device."""
    name = f"{layout}_linear"
    op = define(name, LINEAR_SCHEMA)
    dispatch_lazily(op, name, layout, reference, functools.partial(proof.linear_trial, layout))
    torch.library.register_fake(op, _fake_linear, lib=library)
    return op


def dispatch_lazily(
    op: OpOverload,
    name: str,
    layout: str,
    reference: Callable[..., Tensor],
    trial: Callable[..., proof.Trial],
    suits_triton: Callable[..., bool] = lambda *args: True,
) -> None:
    """Have the op's first call on a device find that device's kernel, which `trial` tests."""

    def on_any_card(x: Tensor, *args: Any) -> Tensor:
        # The dispatcher has one entry for all of a machine's cards, old and new.
        kernel = getattr(triton_for(x.device), name, None)
        if kernel is None or not suits_triton(*args):
            return fallback(x, *args)
        what, kind = f"The {name} kernel", proof.kind_of(x, args)
        proven = proof.holds(what, kind, x.device, lambda: trial(kernel, x, *args))
        return (kernel if proven else reference)(x, *args)

    def fallback(x: Tensor, *args: Any) -> Tensor:
        check_devices(x, *args)
        _warn_of_fallback(layout, x.device)
        return reference(x, *args)

    def first_call(x: Tensor, *args: Any) -> Tensor:
        # Loading a backend registers its kernels, which then get the calls without this detour.
        check_devices(x, *args)
        device = x.device.type
        if device == "cpu" and not importlib.import_module("qsubclass.kernels.cpu").load():
            return reference(x, *args)  # `load` has warned, with the cause
        if hasattr(triton_for(x.device), name) and not _has_kernel(name, "cuda"):
            library.impl(name, on_any_card, "CUDA")
        return (op if _has_kernel(name, device) else fallback)(x, *args)

    library.impl(name, first_call, "CompositeExplicitAutograd")


def _fake_linear(x: Tensor, *args: Any) -> Tensor:
    check_devices(x, *args)  # a weight left on the meta device also ends up here
    *_, n, _bits, _group_size, _int8_inputs = args
    return x.new_empty((*x.shape[:-1], n))


def check_devices(x: Tensor, *args: Any) -> None:
    for arg in args:
        if isinstance(arg, Tensor) and arg.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, but the layer is on {arg.device}")


def _has_kernel(name: str, device: str) -> bool:
    """Whether the op has a kernel for this very device. torch has no public way to ask."""
    return device in ("cpu", "cuda") and torch._C._dispatch_has_kernel_for_dispatch_key(
        f"qsubclass::{name}", device.upper()
    )


@functools.cache
def triton_for(device: torch.device) -> ModuleType | None:
    """`qsubclass.kernels.triton`, if it imports and its kernels run on this very device."""
    if device.type != "cuda":
        return None
    try:
        backend = importlib.import_module("qsubclass.kernels.triton")
    except ImportError as error:
        if not (error.name or "").startswith("triton"):  # which is absent, or too old
            raise
        return None
    return backend if backend.supported(device) else None


def _warn_of_fallback(layout: str, device: torch.device) -> None:
    if device.type == "cpu" or triton_for(device):
        cause = f"qsubclass has no fused {device.type} kernel for the {layout} layout here"
    else:
        cause = (
            "qsubclass's GPU kernels need Triton 3.6 or later and an NVIDIA card of compute "
            f"capability 8.0 or later. This {device.type} device lacks one or both"
        )
    warn_once(f"{cause}, so products run in plain PyTorch. The results are right, but slow.")
