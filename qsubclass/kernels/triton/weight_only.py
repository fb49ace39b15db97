# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The two kernels that every layout shares: the fused product, and dequantization to memory."""

import triton
import triton.language as tl

from qsubclass.kernels.triton.pairs import INTERPRETED, narrow

# Marks a word of scratch memory as a live counter, whose value is its low byte.
_LIVE = tl.constexpr(0x5A3C_96E1_D27B_4800)


@triton.jit
def await_inputs(ARCH: tl.constexpr):
    """Waits for the stream's previous kernel, which on Hopper may still be running."""
    if ARCH >= 9:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next(ARCH: tl.constexpr):
    """Lets the stream's next kernel start, hiding part of its launch. It waits for this one in its
    own `await_inputs`, and touches no memory before that."""
    if ARCH >= 9:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _load_inputs(x, m0, k0, m, k, BM: tl.constexpr, BK: tl.constexpr, EVEN: tl.constexpr):
    """x[m0 : m0 + BM, k0 : k0 + BK], with zeros outside it. x is a pointer or a descriptor."""
    if isinstance(x, tl.tensor_descriptor):
        return x.load([m0, k0])
    else:
        tokens, columns = m0 + tl.arange(0, BM)[:, None], k0 + tl.arange(0, BK)[None, :]
        mask = tokens < m if EVEN else (tokens < m) & (columns < k)
        return tl.load(x + tokens.to(tl.int64) * k + columns, mask, other=0.0)


@triton.jit
def _shuffled(tile):
    """Of each 16 columns, a thread's two pairs side by side. A sum does not mind their order."""
    rows: tl.constexpr = tile.shape[0]
    width: tl.constexpr = tile.shape[1]
    return tile.reshape(rows, width // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, width)


@triton.jit
def _dot(w, x, acc):
    if INTERPRETED:  # It has no arithmetic on bf16.
        return tl.dot(w.to(tl.float32), x.to(tl.float32), acc, input_precision="ieee")
    elif x.dtype == tl.float32:  # Three bf16 terms hold all 24 bits of each operand.
        return tl.dot(w, x, acc, input_precision="bf16x6")
    else:
        return tl.dot(w, x, acc)


@triton.jit
def _arrives_last(counter, seen, splits):
    """Counts this program in, and says whether all the others of its tile came before it.

    The counter is uninitialised memory, so a call needs no clearing kernel and shares no state with
    other streams or graphs. `seen` is an earlier reading of it: the first program to arrive swaps
    that garbage for the live mark, the others' swaps fail, and the last one erases the mark.
    """
    garbage = tl.where(seen >> 8 == _LIVE >> 8, 0, seen)
    tl.atomic_cas(counter, garbage, tl.full([], _LIVE, tl.int64), sem="relaxed")
    tl.debug_barrier()  # Every thread's partial sums must be written before one thread signals.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == splits.to(tl.int64) + (_LIVE - 1)
    tl.store(counter, 0, last)
    return last


@triton.jit
def _sum_partials(partials, tokens, m, splits, SIZE: tl.constexpr):
    """Adds the splits in a fixed order, so that the result does not depend on who came last."""
    total = tl.zeros(partials.shape, tl.float32)
    batch: tl.constexpr = max(1, min(8, 8192 // SIZE))
    for first in range(0, splits, batch):
        for i in tl.static_range(batch):
            mask = tokens[None, :] < tl.where(first + i < splits, m, 0)
            total += tl.load(partials + (first + i) * SIZE, mask, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def store_tile(out, acc, bias, tokens, rows, m, n):
    """out[tokens, rows] = acc.T + bias[rows]."""
    if bias is not None:
        acc += tl.load(bias + rows, rows < n).to(tl.float32)[:, None]
    pointers = out + tokens.to(tl.int64)[None, :] * n + rows[:, None]
    tl.store(
        pointers, narrow(acc, out.dtype.element_ty), (tokens < m)[None, :] & (rows < n)[:, None]
    )


@triton.jit
def read_counter(scratch, tile):
    """The early reading of this tile's counter that `store_sums` needs."""
    seen = 0
    if scratch is not None:
        seen = tl.load(scratch + tile, volatile=True)
    return seen


@triton.jit
def multiply_tile(
    x, m0, n0, steps, split, splits, codes, scales, zeros, m, code_stride, scale_stride, n, k,
    DECODE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    FINISH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, EVEN: tl.constexpr, ARCH: tl.constexpr, SHUFFLED: tl.constexpr = False,
):  # fmt: skip
    """W[n0 : n0 + BN] @ x[m0 : m0 + BM].T in float32, over this split's share of the `steps`.

    The weight is on the left because Hopper reads only that operand from registers, and the right
    one may be as narrow as 16.
    """
    acc = tl.zeros([BN, BM], tl.float32)
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        inputs = _load_inputs(x, m0, step * BK, m, k, BM, BK, EVEN)
        w = DECODE(
            codes, scales, zeros, code_stride, scale_stride, n, k, n0, step,
            BITS, GROUP, INNER, inputs.dtype, BN, BK, EVEN,
        )  # fmt: skip
        if SHUFFLED:
            w, inputs = _shuffled(w), _shuffled(inputs)
        acc = _dot(w, inputs.trans(), acc)
        if ARCH == 9:
            # Reading the sums makes each step wait for its product. Left in flight by Triton 3.6,
            # it would find its weights' registers overwritten by the next step.
            acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)

    if FINISH is not None:
        acc = FINISH(acc, scales, n0, n)
    return acc


@triton.jit
def store_sums(out, acc, bias, m0, n0, m, n, scratch, seen, tile, split, splits):
    """Stores the sum of all splits' `acc` [BN, BM], and the bias, as a tile of out [m, n].

    `scratch` holds a counter a tile, then float32 [tiles, splits, BM, BN]; it is None when k is
    not split.
    """
    BN: tl.constexpr = acc.shape[0]
    BM: tl.constexpr = acc.shape[1]
    tokens, rows = m0 + tl.arange(0, BM), n0 + tl.arange(0, BN)
    if scratch is None:
        store_tile(out, acc, bias, tokens, rows, m, n)
    else:
        partials = (scratch + tl.cdiv(tl.num_programs(0), 16) * 16).to(tl.pointer_type(tl.float32))
        partials += tile.to(tl.int64) * splits * (BM * BN)
        partials += tl.arange(0, BM)[None, :] * BN + tl.arange(0, BN)[:, None]
        tl.store(partials + split * (BM * BN), acc, (tokens < m)[None, :])
        if _arrives_last(scratch + tile, seen, splits):
            total = _sum_partials(partials, tokens, m, splits, BM * BN)
            store_tile(out, total, bias, tokens, rows, m, n)


@triton.jit(do_not_specialize=["m", "splits"])
def fused_linear(
    out, x, bias, scratch, codes, scales, zeros, m, splits, code_stride, scale_stride, n, k,
    DECODE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    FINISH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, EVEN: tl.constexpr, SHUFFLED: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """out [m, n] = x [m, k] @ W.T + bias, on a grid of (tiles, splits of k)."""
    tile, split = tl.program_id(0), tl.program_id(1)
    m0 = tile % tl.cdiv(m, BM) * BM
    n0 = tile // tl.cdiv(m, BM) * BN
    steps = tl.cdiv(k, BK)
    await_inputs(ARCH)
    admit_next(ARCH)
    seen = read_counter(scratch, tile)
    acc = multiply_tile(
        x, m0, n0, steps, split, splits, codes, scales, zeros, m, code_stride, scale_stride, n, k,
        DECODE, BITS, GROUP, INNER, FINISH, BM, BN, BK, STAGES, EVEN, ARCH, SHUFFLED,
    )  # fmt: skip
    store_sums(out, acc, bias, m0, n0, m, n, scratch, seen, tile, split, splits)


@triton.jit(do_not_specialize=["first_tile"])
def dequantize(
    out, codes, scales, zeros, first_tile, code_stride, scale_stride, n, k,
    DECODE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    FINISH: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    EVEN: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """out [any, k] = W from row `first_tile * BN` on, a tile a program."""
    step = tl.program_id(0) % tl.cdiv(k, BK)
    n0 = (first_tile + tl.program_id(0) // tl.cdiv(k, BK)) * BN
    await_inputs(ARCH)
    w = DECODE(
        codes, scales, zeros, code_stride, scale_stride, n, k, n0, step,
        BITS, GROUP, INNER, out.dtype.element_ty, BN, BK, EVEN,
    )  # fmt: skip
    if FINISH is not None:
        w = narrow(FINISH(w, scales, n0, n).to(tl.float32), w.dtype)
    rows = n0 + tl.arange(0, BN)[:, None]
    columns = step * BK + tl.arange(0, BK)[None, :]
    tl.store(
        out + (rows - first_tile * BN).to(tl.int64) * k + columns, w, (rows < n) & (columns < k)
    )
