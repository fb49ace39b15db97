# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The product with a stack of experts, in one launch that reads their offsets on the device."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qsubclass.kernels.triton import operands, products, tiles
from qsubclass.kernels.triton.autotune import fastest
from qsubclass.kernels.triton.launch import chip, launch
from qsubclass.kernels.triton.operands import Weight
from qsubclass.kernels.triton.tiles import Tile, ceil_div
from qsubclass.kernels.triton.weight_only import (
    admit_next,
    await_inputs,
    multiply_tile,
    read_counter,
    store_sums,
    store_tile,
)

_GATHER_WIDTH = 1024


@triton.jit
def _find_rows(ends, slot, m, experts, BM: tl.constexpr, BE: tl.constexpr):
    """(expert, first row, the expert's end, whether `ends` is sound) for the tile in `slot`.

    Each expert's rows take whole tiles, in turn. The rows after the last end count as expert number
    `experts`; so do all rows, unless `ends` rises within 0..m. A slot left over ends at 0.
    """
    index = tl.arange(0, BE)
    stops = tl.load(ends + index, index < experts, other=m)
    starts = tl.load(ends + index - 1, (index > 0) & (index <= experts), other=m)
    starts = tl.where(index == 0, 0, starts)
    sound = tl.max((stops < starts).to(tl.int32)) == 0
    starts = tl.where(sound, starts, tl.where(index > experts, m, 0)).to(tl.int32)
    stops = tl.where(sound, stops, tl.where(index < experts, 0, m)).to(tl.int32)

    counts = tl.cdiv(stops - starts, BM)
    place = slot - (tl.cumsum(counts, 0) - counts)
    mine = (place >= 0) & (place < counts)
    expert = tl.sum(tl.where(mine, index, 0))
    first = tl.sum(tl.where(mine, starts + place * BM, 0))
    return expert, first, tl.sum(tl.where(mine, stops, 0)), sound


@triton.jit(do_not_specialize=["m", "splits", "experts"])
def fused_experts(
    out, x, ends, scratch, codes, scales, zeros, m, splits, experts,
    codes_apart, scales_apart, zeros_apart, code_stride, scale_stride, n, k,
    DECODE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    FINISH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, EVEN: tl.constexpr, BE: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """out[r] = x[r] @ W[e].T for ends[e - 1] <= r < ends[e], on a grid of (tiles, splits of k).

    `*_apart` are the strides between experts, and BE > experts. Neighbouring programs share their
    rows of x, and those left without work come last.
    """
    tile, split = tl.program_id(0), tl.program_id(1)
    n0 = tile % tl.cdiv(n, BN) * BN
    await_inputs(ARCH)
    admit_next(ARCH)
    seen = read_counter(scratch, tile)
    expert, m0, end, sound = _find_rows(ends, tile // tl.cdiv(n, BN), m, experts, BM, BE)
    if expert == experts:
        filler = tl.zeros([BN, BM], tl.float32) + tl.where(sound, 0.0, float("nan"))
        store_tile(out, filler, None, m0 + tl.arange(0, BM), n0 + tl.arange(0, BN), end, n)
    elif end > 0:
        index = expert.to(tl.int64)
        acc = multiply_tile(
            x, m0, n0, tl.cdiv(k, BK), split, splits,
            codes + index * codes_apart, scales + index * scales_apart,
            None if zeros is None else zeros + index * zeros_apart,
            end, code_stride, scale_stride, n, k,
            DECODE, BITS, GROUP, INNER, FINISH, BM, BN, BK, STAGES, EVEN, ARCH,
        )  # fmt: skip
        store_sums(out, acc, None, m0, n0, end, n, scratch, seen, tile, split, splits)


@triton.jit(do_not_specialize=["experts"])
def gather_columns(
    out, x, ends, order, experts, k, BK: tl.constexpr, BE: tl.constexpr, ARCH: tl.constexpr
):
    """out[r] = x[r, order[e]], where e is row r's expert, on a grid of (rows, blocks of k).

    Apart from the product, since single values cannot be copied ahead of its loop.
    """
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, BE)
    columns = tl.program_id(1) * BK + tl.arange(0, BK)
    await_inputs(ARCH)
    admit_next(ARCH)
    stops = tl.load(ends + index, index < experts, other=0)
    expert = tl.sum(((stops <= row) & (index < experts - 1)).to(tl.int64))
    sources = tl.load(order + expert * k + columns, columns < k, other=-1)
    values = tl.load(x + row * k + sources, (sources >= 0) & (sources < k), other=0.0)
    tl.store(out + row * k + columns, values, columns < k)


def grouped_linear(
    x: Tensor,
    ends: Tensor,
    layout: str | Callable[..., Weight],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    n: int,
    bits: int,
    group_size: int,
) -> Tensor:
    """Expert e takes rows ends[e - 1] to ends[e] of x [T, K], and later rows give zeros.

    To refuse `ends` that fall or leave 0..T, the host would have to wait. They give all NaN.
    """
    if x.dim() != 2:
        raise ValueError(f"experts take an input of shape [T, K], not {list(x.shape)}")
    x, ends, count = operands.token_rows(x, n), ends.contiguous(), len(codes)
    if ends.shape != (count,):
        raise ValueError(f"{count} experts need as many offsets, not {list(ends.shape)}")
    operands.check("ends", ends, x, (count,), (torch.int32, torch.int64))
    if count == 0 or x.numel() == 0 or n == 0:
        return x.new_zeros((len(x), n))
    stack = _stack(x, layout, codes, scales, zeros, n, bits, group_size)
    if order is not None:
        x = _gathered(x, ends, order.contiguous())
    out = x.new_empty((len(x), n))

    def run(tile: Tile) -> Tensor:
        _multiply(x, ends, stack, out, tile)
        return out

    # One token's rows are fewer than `bucket`'s least, and need more splits than two tokens' do.
    rows, format, device = 1 << (len(x) - 1).bit_length(), stack.format, x.device
    key = ("experts", count, format, rows, x.dtype, scales.dtype, zeros is None, device)
    return run(
        fastest(key, lambda: tiles.experts(rows, count, x.dtype, format, chip(device)), run, device)
    )


def _stack(
    x: Tensor, layout: Any, codes: Tensor, scales: Tensor, zeros: Tensor | None, *sizes: int
) -> Weight:
    """All the experts' tensors, with the format of one."""
    if len(scales) != len(codes) or (zeros is not None and len(zeros) != len(codes)):
        raise ValueError(f"the codes are of {len(codes)} experts, but the scales or zeros are not")
    describe = layout if callable(layout) else getattr(operands, f"{layout}_weight")
    first = describe(x, codes[0], scales[0], None if zeros is None else zeros[0], *sizes)
    # Where a decoder needs a tensor aligned, `describe` has copied the first expert's.
    if first.scales.data_ptr() != scales.data_ptr():
        scales = scales.clone()
    if zeros is not None and first.zeros.data_ptr() != zeros.data_ptr():
        zeros = zeros.clone()
    if zeros is None and first.zeros is not None:  # a type's table
        zeros = first.zeros.expand(len(codes), -1)
    return Weight(codes, scales, zeros, first.format)


def _gathered(x: Tensor, ends: Tensor, order: Tensor) -> Tensor:
    (m, k), count = x.shape, len(ends)
    operands.check("order", order, x, (count, k), (torch.int32, torch.int64))
    out, grid = torch.empty_like(x), (m, ceil_div(k, _GATHER_WIDTH), 1)
    settings = (k, _GATHER_WIDTH, _offsets_block(count))
    launch(gather_columns, grid, (out, x, ends, order), (count,), settings, 4)
    return out


def _multiply(x: Tensor, ends: Tensor, stack: Weight, out: Tensor, tile: Tile) -> None:
    m, count, format = len(x), len(ends), stack.format
    programs = tiles.expert_tiles(m, count, tile.bm) * ceil_div(format.n, tile.bn)
    scratch = products.split_scratch(x, programs, tile)
    tensors = (out, products.tile_source(x, tile), ends, scratch, *stack[:3])
    apart = (0 if part is None else part.stride(0) for part in stack[:3])
    sizes = (tile.bm, tile.bn, tile.bk, tile.stages)
    settings = (*apart, *format, *sizes, products.even(format, tile), _offsets_block(count))
    grid = (programs, tile.splits, 1)
    launch(fused_experts, grid, tensors, (m, tile.splits, count), settings, tile.warps)


def _offsets_block(count: int) -> int:
    """A power of two above `count`, and at least a warp, so that small stacks share a kernel."""
    return max(32, 1 << count.bit_length())
