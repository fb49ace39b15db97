# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""`decode_attention` on a GPU. It reads only the blocks of the cache that the mask shows.

The blocks go to the splits in turn, so that any used part of the cache keeps them all busy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qsubclass.kernels.triton.launch import chip, launch
from qsubclass.kernels.triton.pairs import narrow
from qsubclass.kernels.triton.tiles import ceil_div
from qsubclass.kernels.triton.weight_only import await_inputs

_BLOCK, _MOST_SPLITS = 32, 32
_HIDDEN = tl.constexpr(-1e30)  # transformers hides with the least float, not with infinity


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    (batch, heads, tokens, width), (_, shared, length, value_width) = q.shape, v.shape
    if k.shape != (batch, shared, length, width) or len(v) != batch or heads % shared:
        raise ValueError(f"q, k and v of shapes {[list(t.shape) for t in (q, k, v)]} do not fit")
    q, k, v = (t.contiguous() for t in (q, k, v))
    strides: tuple[int, ...] = (0, 0, 0, 0)
    if mask is not None:
        mask = mask.expand(batch, heads, tokens, length)
        mask, strides = mask.view(torch.uint8) if mask.dtype == torch.bool else mask, mask.stride()
    rows = batch * heads * tokens
    wanted = min(ceil_div(4 * chip(q.device).multiprocessors, rows), ceil_div(length, _BLOCK))
    splits = min(triton.next_power_of_2(wanted), _MOST_SPLITS)
    partials = q.new_empty((rows, splits, value_width + 2), dtype=torch.float32)
    out = q.new_empty((batch, heads, tokens, value_width))
    padded = triton.next_power_of_2(width), triton.next_power_of_2(value_width)
    sizes = (scale, heads, heads // shared, tokens, width, value_width, *padded, _BLOCK)
    launch(attend, (rows, splits, 1), (partials, q, k, v, mask), (length, *strides), sizes, 4)
    launch(join_splits, (rows, 1, 1), (out, partials), (), (value_width, padded[1], splits), 4)
    return out


@triton.jit(do_not_specialize=["length", "by_batch", "by_head", "by_token", "by_key"])
def attend(
    partials, q, k, v, mask, length, by_batch, by_head, by_token, by_key, SCALE: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, TOKENS: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, BD: tl.constexpr, BV: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """One query on one split: its weighted values, its largest score, and its weights' sum."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head, d, dv = row // TOKENS, tl.arange(0, BD), tl.arange(0, BV)
    await_inputs(ARCH)
    query = tl.load(q + row * D + d, d < D, 0.0).to(tl.float32) * SCALE
    acc = tl.zeros([BV], tl.float32)
    top, total = tl.full([], _HIDDEN, tl.float32), tl.zeros([], tl.float32)
    for block in range(split, tl.cdiv(length, BLOCK), splits):
        keys = block * BLOCK + tl.arange(0, BLOCK)
        bias = tl.where(keys < length, 0.0, _HIDDEN)
        if mask is not None:
            start = head // HEADS * by_batch + head % HEADS * by_head + row % TOKENS * by_token
            given = tl.load(mask + start + keys * by_key, keys < length, 0)
            if mask.dtype.element_ty == tl.uint8:
                bias = tl.where(given != 0, bias, _HIDDEN)
            else:
                bias += given.to(tl.float32)
        seen = bias > _HIDDEN
        if tl.max(seen.to(tl.int32), 0) > 0:
            at = (head // SHARING * length + keys)[:, None]
            some = tl.load(k + at * D + d[None, :], seen[:, None] & (d < D)[None, :], 0.0)
            scores = tl.where(seen, tl.sum(some.to(tl.float32) * query[None, :], 1) + bias, _HIDDEN)
            higher = tl.maximum(top, tl.max(scores, 0))
            weights, fading = tl.where(seen, tl.exp(scores - higher), 0.0), tl.exp(top - higher)
            values = tl.load(v + at * DV + dv[None, :], seen[:, None] & (dv < DV)[None, :], 0.0)
            acc = acc * fading + tl.sum(values.to(tl.float32) * weights[:, None], 0)
            top, total = higher, total * fading + tl.sum(weights, 0)
    partials += (row * splits + split) * (DV + 2)
    tl.store(partials + dv, acc, dv < DV)
    tl.store(partials + DV, top)
    tl.store(partials + DV + 1, total)


@triton.jit
def join_splits(
    out, partials, DV: tl.constexpr, BV: tl.constexpr, SPLITS: tl.constexpr, ARCH: tl.constexpr
):
    row, dv = tl.program_id(0).to(tl.int64), tl.arange(0, BV)
    partials += (row * SPLITS + tl.arange(0, SPLITS)) * (DV + 2)
    await_inputs(ARCH)
    tops = tl.load(partials + DV)
    shares = tl.exp(tops - tl.max(tops, 0))
    total = tl.sum(shares * tl.load(partials + DV + 1), 0)
    sums = tl.sum(shares[:, None] * tl.load(partials[:, None] + dv[None, :], dv[None, :] < DV), 0)
    result = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + row * DV + dv, narrow(result, out.dtype.element_ty), dv < DV)
