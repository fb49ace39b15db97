# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The ops of `kernels/wide.py`: one launch that rotates the inputs, and then the usual product."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qsubclass.affine import round_activations
from qsubclass.kernels.triton import experts, operands, products
from qsubclass.kernels.triton.launch import launch
from qsubclass.kernels.triton.pairs import narrow
from qsubclass.kernels.triton.tiles import ceil_div
from qsubclass.kernels.triton.weight_only import admit_next, await_inputs
from qsubclass.rotation import runs

_COLUMNS = 512  # a program's share of a row, unless a block is larger


def wide_linear(x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, *args: Any) -> Tensor:
    signs, n, bits, group_size, type, block, int8_inputs, bias = args
    rows = operands.token_rows(x, n)
    weight = operands.typed_weight(type, x, codes, scales, zeros, n, bits, group_size)
    bias = operands.checked_bias(bias, x, n)
    if rows.numel() == 0 or n == 0:
        out = x.new_zeros((*x.shape[:-1], n))
        return out if bias is None else out.add_(bias)
    operands.check("signs", signs, x, x.shape[-1:], (torch.int8,))
    rows = _prepared(rows, signs, block, group_size, int8_inputs)
    return products.weight_only(rows, weight, bias, x.new_empty((*x.shape[:-1], n)))


def wide_grouped_linear(x: Tensor, ends: Tensor, *args: Any) -> Tensor:
    *packed, signs, n, bits, group_size, type, block, int8_inputs = args
    rows = operands.token_rows(x, n)
    operands.check("signs", signs, x, (len(ends), x.shape[-1]), (torch.int8,))
    if block:
        numbers = torch.arange(len(rows), device=x.device, dtype=ends.dtype)
        signs = signs[torch.searchsorted(ends[:-1].contiguous(), numbers, right=True)]
    rows = _prepared(rows, signs, block, group_size, int8_inputs)
    describe = partial(operands.typed_weight, type)
    return experts.grouped_linear(rows, ends, describe, *packed, None, n, bits, group_size)  # type: ignore[call-arg]


def _prepared(x: Tensor, signs: Any, block: int, group_size: int, int8_inputs: bool) -> Tensor:
    """`signs` are [k], or [m, k] for each row's own."""
    if block and x.numel():
        out, (m, k) = torch.empty_like(x), x.shape
        for start, end, size in runs(k, block):
            width = max(size, _COLUMNS)
            settings = (k, k * (signs.dim() - 1), start, end, size.bit_length() - 1, width)
            launch(rotate, (m, ceil_div(end - start, width), 1), (out, x, signs), (), settings, 4)
        x = out
    return round_activations(x, group_size).to(x.dtype) if int8_inputs else x


@triton.jit
def rotate(
    out, x, signs, K: tl.constexpr, SIGN_STRIDE: tl.constexpr, START: tl.constexpr,
    END: tl.constexpr, LEVELS: tl.constexpr, WIDTH: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Columns START to END, in blocks of 2^LEVELS. Each level pairs neighbours, sums first."""
    size: tl.constexpr = 1 << LEVELS
    row, columns = tl.program_id(0).to(tl.int64), START + tl.program_id(1) * WIDTH
    columns += tl.arange(0, WIDTH)
    await_inputs(ARCH)
    admit_next(ARCH)
    values = tl.load(x + row * K + columns, columns < END, 0.0).to(tl.float32)
    values *= tl.load(signs + row * SIGN_STRIDE + columns, columns < END, 0).to(tl.float32)
    for _ in tl.static_range(LEVELS):
        even, odd = values.reshape(WIDTH // size, size // 2, 2).split()
        values = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(WIDTH)
    values *= size**-0.5
    tl.store(out + row * K + columns, narrow(values, out.dtype.element_ty), columns < END)
