"""Defines `qsubclass::<layout>_embedding`. The CPU kernels serve some layouts; PyTorch, the rest.

The result is [*indices.shape, k] in `dtype`: those rows of the [n, k] weight, dequantized.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from qsubclass.kernels import cpu
from qsubclass.kernels.ops import check_devices
from qsubclass.kernels.schemas import define, library

FUSED_LAYOUTS = ("blocked", "int8")
EMBEDDING_SCHEMA = (
    "(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, "
    "int n, int k, int bits, int group_size, ScalarType dtype) -> Tensor"
)


def define_embedding(layout: str, reference: Callable[..., Tensor]) -> OpOverload:
    """Define a layout's op. `reference` is the same lookup in plain PyTorch, for any device."""
    name = f"{layout}_embedding"
    op = define(name, EMBEDDING_SCHEMA)

    def first_call(indices: Tensor, *args: Any) -> Tensor:
        check_devices(indices, *args)
        fused = layout in FUSED_LAYOUTS and indices.is_cpu and cpu.load()
        return (op if fused else reference)(indices, *args)

    library.impl(name, first_call, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the table is frozen
    torch.library.register_fake(op, _fake_embedding, lib=library)
    return op


def _fake_embedding(indices: Tensor, *args: Any) -> Tensor:
    check_devices(indices, *args)
    *_, k, _bits, _group_size, dtype = args
    return indices.new_empty((*indices.shape, k), dtype=dtype)
