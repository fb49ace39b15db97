# mypy: allow-untyped-defs
"""The kernels of W8A8: rounding activations to int8, and their integer product with the weight."""

import triton
import triton.language as tl

from qsubclass.kernels.triton.weight_only import admit_next, await_inputs, store_tile

# Adding and subtracting 1.5 * 2^23 rounds a small float32 half to even.
_ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def round_rows(x, input_grid, rounded, row_stats, k, BK: tl.constexpr, ARCH: tl.constexpr):
    """rounded [m, k] = clamp(round(x / sx + zx)), a row a program.

    `input_grid` holds (sx, zx); without it, sx = max|row| / 127.5 and zx = 0. `row_stats`
    (float32 [m, 2]) receives sx, or NaN if the row is not finite, and the bits of its int32 sum.
    """
    row = tl.program_id(0).to(tl.int64)
    await_inputs(ARCH)
    admit_next(ARCH)
    if input_grid is None:
        largest = tl.zeros([BK], tl.float32)
        for start in range(0, k, BK):
            columns = start + tl.arange(0, BK)
            largest = tl.maximum(largest, tl.abs(tl.load(x + row * k + columns, columns < k, 0.0)))
        scale, zero = tl.div_rn(tl.max(largest), 127.5), 0.0
    else:
        scale, zero = tl.load(input_grid), tl.load(input_grid + 1)

    poison = tl.zeros([BK], tl.float32)
    total = tl.zeros([BK], tl.int32)
    for start in range(0, k, BK):
        columns = start + tl.arange(0, BK)
        values = tl.load(x + row * k + columns, columns < k, 0.0).to(tl.float32)
        poison += values * 0.0
        steps = tl.div_rn(values, tl.where(scale == 0, 1.0, scale)) + zero
        codes = (tl.clamp(steps, -128.0, 127.0) + _ROUNDER - _ROUNDER).to(tl.int32)
        total += tl.where(columns < k, codes, 0)
        tl.store(rounded + row * k + columns, codes.to(tl.int8), columns < k)
    tl.store(row_stats + 2 * row, scale + tl.sum(poison))
    tl.store(row_stats + 2 * row + 1, tl.sum(total).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["m"])
def integer_linear(
    rounded, row_stats, input_grid, bias, out, codes, scales, zeros, m, n, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    ARCH: tl.constexpr,
):  # fmt: skip
    """out [m, n] = sx * s * (rounded - zx) @ (codes - z).T + bias.

    The tensor cores multiply the stored bytes. The zero points then enter through row sums:
    sum (x - zx)(q - z) = sum xq - z sum x - zx (sum q - kz).
    """
    tokens = tl.program_id(0) % tl.cdiv(m, BM) * BM + tl.arange(0, BM)
    rows = tl.program_id(0) // tl.cdiv(m, BM) * BN + tl.arange(0, BN)
    rounded += tokens.to(tl.int64)[:, None] * k
    codes += rows.to(tl.int64)[:, None] * k
    await_inputs(ARCH)

    acc = tl.zeros([BN, BM], tl.int32)
    code_sums = tl.zeros([BN, 16], tl.int32)
    for start in tl.range(0, k, BK, num_stages=STAGES):
        columns = start + tl.arange(0, BK)[None, :]
        q = tl.load(codes + columns, (rows < n)[:, None] & (columns < k), other=0)
        inputs = tl.load(rounded + columns, (tokens < m)[:, None] & (columns < k), other=0)
        acc = tl.dot(q, inputs.trans(), acc, out_dtype=tl.int32)
        if input_grid is not None:  # A narrow second product is cheaper than a sum in registers.
            code_sums = tl.dot(q, tl.full([BK, 16], 1, tl.int8), code_sums, out_dtype=tl.int32)

    admit_next(ARCH)
    row_stats += 2 * tokens.to(tl.int64)
    z = 0
    if zeros is not None:
        z = tl.load(zeros + rows, rows < n).to(tl.int32)
        input_sums = tl.load(row_stats + 1, tokens < m).to(tl.int32, bitcast=True)
        acc = acc.to(tl.int64) - z.to(tl.int64)[:, None] * input_sums[None, :]
    total = acc.to(tl.float32)
    if input_grid is not None:
        total -= tl.load(input_grid + 1) * (tl.max(code_sums, 1) - k * z).to(tl.float32)[:, None]
    total *= tl.load(scales + rows, rows < n).to(tl.float32)[:, None]
    total *= tl.load(row_stats, tokens < m)[None, :]
    store_tile(out, total, bias, tokens, rows, m, n)
