# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The decoder of the number types, which lie in `CpuBlockedLayout` on any device.

It takes what `decoders` says, with two changes. `zeros` is the type's table: 256 levels, and then
what each byte of a scale stands for. INNER is `form_of` the type.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from qsubclass.kernels.triton.loads import group_span, tile_groups
from qsubclass.kernels.triton.pairs import INTERPRETED, narrow
from qsubclass.number_types import NumberType

_CODES = ("floats", "integer", "shifted", "pairs", "nibbles", "e4m3", "e8m0")
_FLOATS, _INTEGER, _SHIFTED, _PAIRS, _NIBBLES = map(tl.constexpr, range(5))
_DTYPES = ("torch.float16", "torch.bfloat16", "torch.float32")


def form_of(type: NumberType) -> int:
    """In decimal digits, from the last: the scales' code, their floats, offsets, block + 1."""
    digits = _CODES.index(type.code), _DTYPES.index(str(type.floats)), type.has_offsets
    return digits[0] + 10 * digits[1] + 100 * digits[2] + 1000 * (type.block + 1)


@functools.cache
def table_of(type: NumberType, device: torch.device) -> Tensor:
    signed = [byte - 2 * (byte & 128) for byte in range(256)]
    by_code = {
        "integer": signed,
        "shifted": [byte >> 2 for byte in signed],
        "pairs": list(range(256)),
        "nibbles": [byte & 15 for byte in range(256)],
    }
    halves = type.levels, by_code.get(type.code, type.factors)
    values = [value for half in halves for value in (*half, *[0.0] * (256 - len(half)))]
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device).nan_to_num()


@triton.constexpr_function
def _spare_mask(quad, word, bits):
    """Which bits of a 5- or 6-bit quad that has no word of its own come from this word."""
    start = word * (8 - bits) - (quad - bits) * bits
    return sum(1 << bit for bit in range(start, start + 8 - bits) if 0 <= bit < bits) * 0x01010101


@triton.jit
def _quad(words, present, QUAD: tl.constexpr, BITS: tl.constexpr):
    """Codes 4 QUAD to 4 QUAD + 3 of the 32 that start at each of `words`, one to a byte."""
    if BITS == 3:
        low = tl.load(words + 16 * (QUAD // 4), present, 0) >> 2 * (QUAD % 4) & 0x03030303
        return low | (tl.load(words + 32, present, 0) >> QUAD & 0x01010101) << 2
    elif BITS == 8:
        return tl.load(words + 16 * QUAD, present, 0)
    elif BITS <= 4 or QUAD < BITS:
        word = tl.load(words + 16 * (QUAD // (8 // BITS)), present, 0)
        return word >> QUAD % (8 // BITS) * BITS & ((1 << BITS) - 1) * 0x01010101
    else:
        quad = tl.zeros(words.shape, tl.int32)
        for i in tl.static_range(BITS):
            if _spare_mask(QUAD, i, BITS) != 0:
                spare = tl.load(words + 16 * i, present, 0)
                spare >>= BITS - i * (8 - BITS) + (QUAD - BITS) * BITS
                quad |= spare & _spare_mask(QUAD, i, BITS)
        return quad


@triton.jit
def _quads(words, present, FIRST: tl.constexpr, STEP: tl.constexpr, BITS: tl.constexpr):
    """Quads FIRST, FIRST + STEP and so on of the 8, on new axes of 2."""
    if STEP == 8:
        return _quad(words, present, FIRST, BITS)
    else:
        return tl.join(
            _quads(words, present, FIRST, 2 * STEP, BITS),
            _quads(words, present, FIRST + STEP, 2 * STEP, BITS),
        )


@triton.jit
def _look_up(table, index):
    """Triton would copy the results of its own load into shared memory, stages ahead."""
    if INTERPRETED:
        return tl.load(table + index)
    else:
        address = (table + index).to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [address], tl.float32, True, 1
        )


@triton.jit
def _float(row, index, lane, present, KIND: tl.constexpr):
    dtype: tl.constexpr = tl.float16 if KIND == 0 else tl.bfloat16 if KIND == 1 else tl.float32
    return tl.load(row.to(tl.pointer_type(dtype)) + index * 16 + lane, present, 0.0).to(tl.float32)


@triton.jit
def blocked(
    codes, scales, zeros, code_stride, scale_stride, n, k, n0, step,
    BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    DTYPE: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    """(T[q] - z) * s - m, in float32. See `CpuBlockedLayout` and `scale_bytes`."""
    CODE: tl.constexpr = INNER % 10
    KIND: tl.constexpr = INNER // 10 % 10
    EACH: tl.constexpr = 1 + INNER // 100 % 10
    BLOCK: tl.constexpr = INNER // 1000 - 1
    span: tl.constexpr = group_span(GROUP, BK)
    rows = (n0 + tl.arange(0, BN))[:, None]
    block, lane = (rows // 16).to(tl.int64), rows % 16
    steps = (step * (BK // 32) + tl.arange(0, BK // 32))[None, :]
    words = codes + block * code_stride + steps * (16 * BITS) + lane
    quads = _quads(words, (rows < n) & (steps * 32 < k), 0, 1, BITS).reshape(BN, BK // 4)
    q = tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24)) & 255
    w = _look_up(zeros, q.reshape(BN, BK // span, span))

    groups = tile_groups(step, GROUP, BK)[None, :]
    present, row = (rows < n) & (groups * GROUP < k), scales + block * scale_stride
    if CODE == _FLOATS:
        w *= _float(row, groups * EACH, lane, present, KIND)[:, :, None]
        if EACH == 2:
            w -= _float(row, groups * 2 + 1, lane, present, KIND)[:, :, None]
    else:
        if BLOCK > 0:
            outer, count = groups * GROUP // BLOCK * EACH, tl.cdiv(k, BLOCK) * EACH
        else:
            outer, count = groups * 0, -BLOCK * EACH
        data = row + count * (64 if KIND == 2 else 32) + lane
        byte = tl.load(data + groups * (32 if CODE == _PAIRS else 16), present, 0).to(tl.int32)
        s = _look_up(zeros, 256 + byte)
        if BLOCK != 0:
            s *= _float(row, outer, lane, present, KIND)
        if CODE == _SHIFTED:
            w -= (byte & 3).to(tl.float32)[:, :, None]
        w *= s[:, :, None]
        if EACH == 2:
            low = tl.load(data + groups * 32 + 16, present, 0) if CODE == _PAIRS else byte >> 4
            w -= (low.to(tl.float32) * _float(row, outer + 1, lane, present, KIND))[:, :, None]
    return narrow(w, DTYPE).reshape(BN, BK)
