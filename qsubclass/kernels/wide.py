"""The ops for blocked weights that have a number type, a rotation or both.

They are the blocked layout's product and lookup, and `grouped_linear`, with three more arguments:
the rotation's `signs`, the name of the `type` ("" for plain integers), and the block of the
`rotation` (0 for none). int8 inputs are rounded after the rotation.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import round_activations
from qsubclass.kernels import cpu, grouped, proof
from qsubclass.kernels.ops import check_devices, dispatch_lazily, triton_for
from qsubclass.kernels.schemas import define, library
from qsubclass.rotation import Rotation

_WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? signs"
_SCHEME = "int bits, int group_size, str type, int rotation"

wide_linear = define(
    "wide_linear",
    f"(Tensor x, {_WEIGHT}, int n, {_SCHEME}, bool int8_inputs, Tensor? bias) -> Tensor",
)
wide_embedding = define(
    "wide_embedding",
    f"(Tensor indices, {_WEIGHT}, int n, {_SCHEME}, int k, ScalarType dtype) -> Tensor",
)
wide_grouped_linear = define(
    "wide_grouped_linear",
    f"(Tensor x, Tensor ends, {_WEIGHT}, int n, {_SCHEME}, bool int8_inputs) -> Tensor",
    torch.Tag.cudagraph_unsafe,
)


def implement(linear: Callable[..., Tensor], embedding: Callable[..., Tensor]) -> None:
    """Give the product and the lookup their plain PyTorch forms, which serve on any device."""
    dispatch_lazily(wide_linear, "wide_linear", "blocked", linear, _trial, _has_type)

    def first_lookup(indices: Tensor, *args: Any) -> Tensor:
        check_devices(indices, *args)
        return (wide_embedding if indices.is_cpu and cpu.load() else embedding)(indices, *args)

    library.impl("wide_embedding", first_lookup, "CompositeExplicitAutograd")


def _has_type(*args: Any) -> bool:
    """On a GPU, plain integers get another layout unless this one was named."""
    return bool(args[7])


def _trial(kernel: Callable[..., Tensor], x: Tensor, *args: Any) -> proof.Trial:
    *weight, int8_inputs, bias = args
    _codes, _scales, _zeros, signs, n, _bits, group_size, _type, block = weight

    def prepared(x: Tensor) -> Tensor:
        if not int8_inputs:
            return x.float()
        rotation = Rotation(block, signs) if block else None
        rounded = round_activations(rotation.apply(x).to(x.dtype) if rotation else x, group_size)
        return rotation.restore(rounded) if rotation else rounded

    def rows_of(rows: Tensor) -> Tensor:
        return wide_embedding(rows, *weight, x.shape[-1], torch.float32)

    return proof.product_trial(x, n, lambda x: kernel(x, *args), rows_of, prepared, bias)


def expert_linear(linear: Callable[..., Tensor], expert: int, x: Tensor, *weight: Any) -> Tensor:
    """x through one expert of a stack; `linear` has the schema of `wide_linear`."""
    return linear(x, *(t[expert] if isinstance(t, Tensor) else t for t in weight), None)


def _grouped_linear(x: Tensor, ends: Tensor, *weight: Any) -> Tensor:
    check_devices(x, *weight)
    one = functools.partial(expert_linear, wide_linear)
    codes, _scales, _zeros, _signs, n, *_, type, _block, _int8_inputs = weight
    if type and (backend := triton_for(x.device)) and grouped.can_fuse(x, ends, codes):

        def fused(x: Tensor, ends: Tensor) -> Tensor:
            return backend.wide_grouped_linear(x, ends, *weight)

        return grouped.by_a_proven_kernel(fused, one, x, ends, type, weight, n)
    return grouped.one_by_one(one, x, ends, weight, _fake_linear(x, *weight))


def _fake_linear(x: Tensor, *args: Any) -> Tensor:
    check_devices(x, *args)
    _codes, _scales, _zeros, _signs, n, *_ = args
    return x.new_empty((*x.shape[:-1], n))


def _fake_embedding(indices: Tensor, *args: Any) -> Tensor:
    check_devices(indices, *args)
    *_, k, dtype = args
    return indices.new_empty((*indices.shape, k), dtype=dtype)


library.impl("wide_grouped_linear", _grouped_linear, "CompositeExplicitAutograd")
library.impl("wide_embedding", torch.library.fallthrough_kernel, "Autograd")  # the table is frozen
torch.library.register_fake(wide_linear, _fake_linear, lib=library)
torch.library.register_fake(wide_embedding, _fake_embedding, lib=library)
torch.library.register_fake(
    wide_grouped_linear, lambda x, ends, *weight: _fake_linear(x, *weight), lib=library
)
