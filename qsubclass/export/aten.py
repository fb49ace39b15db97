"""Lowers the fused ops to core ATen, so that an exported program runs without this library."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qsubclass.kernels import wide
from qsubclass.kernels.grouped import every_expert, expert_linear, grouped_linear
from qsubclass.layouts import LAYOUTS
from qsubclass.layouts.wide import reference_embedding, reference_linear

aten = torch.ops.aten


def decompositions() -> MutableMapping[Any, Callable[..., Any]]:
    """A table for `program.run_decompositions(...)`: PyTorch's defaults, and our ops.

    The weights stay packed; the graph unpacks each one when it is needed.
    """
    table = torch.export.default_decompositions()
    for layout in LAYOUTS.values():
        table[layout.op] = layout.reference_linear
        table[layout.embedding_op] = layout.reference_embedding
    table[grouped_linear] = _grouped_linear
    table[wide.wide_linear], table[wide.wide_embedding] = reference_linear, reference_embedding
    table[wide.wide_grouped_linear] = partial(
        every_expert, partial(wide.expert_linear, reference_linear)
    )
    table[aten.bitwise_left_shift.Tensor] = _shift_left
    table[aten.bitwise_right_shift.Tensor] = _shift_right
    return table


def _grouped_linear(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> Tensor:
    return every_expert(partial(expert_linear, LAYOUTS[layout].reference_linear), x, ends, *weight)


# Core ATen has no shifts. In 64 bits, the powers of two fit for every narrower integer.


def _power_of_two(bits: Tensor) -> Tensor:
    """Not `2 ** bits`: AOTInductor computes that in floats, and reads the result as integers."""
    power = torch.ones_like(bits, dtype=torch.int64)
    for digit in (1, 2, 4, 8, 16):
        power = torch.where(bits.bitwise_and(digit) != 0, power * (1 << digit), power)
    return power


def _shift_left(values: Tensor, bits: Tensor) -> Tensor:
    if torch.int64 in (values.dtype, bits.dtype):
        return NotImplemented
    return (values * _power_of_two(bits)).to(torch.result_type(values, bits))


def _shift_right(values: Tensor, bits: Tensor) -> Tensor:
    if torch.int64 in (values.dtype, bits.dtype):
        return NotImplemented
    # The ONNX exporter divides integers in float32, which holds either half of a word exactly.
    wide, divisor = values.long(), _power_of_two(bits)
    low = wide.bitwise_and(0xFFFF)
    upper, lower = (torch.div(half, divisor, rounding_mode="floor") for half in (wide - low, low))
    return (upper + lower).to(torch.result_type(values, bits))
