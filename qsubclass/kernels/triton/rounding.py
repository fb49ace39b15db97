# mypy: allow-untyped-defs
"""GPTQ's loop over a block's columns, in one launch. A weight's rows never meet in it, so each
program takes a few of them through all the columns."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Adding and subtracting 1.5 * 2^23 rounds a small float32 half to even.
_ROUNDER = tl.constexpr(12582912.0)
TILE = {"BK": 128, "BN": 32}


def on_every_grid(
    columns: Any, scales: Tensor, shifts: Tensor, levels: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """As in `kernels/rounding.py`, on contiguous tensors. A lane is one row on one grid."""
    (count, n), lanes = columns.values.shape, scales.numel()
    found, errors = (scales.new_empty((count, *scales.shape)) for _ in range(2))
    totals = torch.empty_like(scales)
    tensors = *columns, scales, shifts, levels.nearest, found, errors, totals
    with torch.cuda.device_of(scales):
        round_columns[(triton.cdiv(lanes, TILE["BN"]),)](
            *tensors, float(levels.low), float(levels.high), count, n, lanes, **TILE,
            enable_fp_fusion=False,
        )  # fmt: skip
    return found, errors, totals


@triton.jit(do_not_specialize=["count"])
def round_columns(
    values, anchors, feedback, costs, scales, shifts, nearest, found, errors, totals,
    low, high, count, n, lanes, BK: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    inside = lane < lanes
    scale, shift = tl.load(scales + lane, inside, 1.0), tl.load(shifts + lane, inside, 0.0)
    inverse = tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale)))
    total = tl.zeros([BN], tl.float32)
    source, here = lane % n, lane
    for j in range(count):
        pushes = tl.zeros([BK, BN], tl.float32)
        for start in range(0, j, BK):
            earlier = (start + tl.arange(0, BK)).to(tl.int64)[:, None]
            shares = tl.load(feedback + earlier, earlier < j, 0.0)
            places = earlier * lanes + lane[None, :]
            pushes += shares * tl.load(errors + places, (earlier < j) & inside[None, :], 0.0)
        target = tl.load(values + source, inside, 0.0) + tl.sum(pushes, 0)

        level = (target + shift) * inverse
        if nearest is None:
            level = tl.minimum(tl.maximum(level, low), high) + _ROUNDER - _ROUNDER
        else:
            level = tl.load(nearest + ((level.to(tl.int32, bitcast=True) >> 16) & 0xFFFF))
        value = level * scale - shift
        total += (target - value) * (target - value) * tl.load(costs + j)
        tl.store(found + here, level, inside)
        tl.store(errors + here, tl.load(anchors + source, inside, 0.0) - value, inside)
        tl.debug_barrier()  # other threads of this program read those errors next
        source += n
        here += lanes
        feedback += count
    tl.store(totals + lane, total, inside)
