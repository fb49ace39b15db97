# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Two or three weights on one input: in one launch, where that beats a launch for each."""

from collections.abc import Sequence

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
)

_SEPARATE = "a launch for each weight"
_MAX_ROWS = 64
"""With more, one weight's product is long enough to hide its launch."""


@triton.jit
def _pick(which, first, second, third):
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@triton.jit
def _add_bias(acc, bias, rows, n, wanted):
    if bias is not None:
        acc += tl.load(bias + rows, rows < tl.where(wanted, n, 0), other=0.0).to(tl.float32)[
            :, None
        ]
    return acc


@triton.jit(do_not_specialize=["m", "splits"])
def fused_merged(
    x, scratch,
    out0, bias0, codes0, scales0, zeros0,
    out1, bias1, codes1, scales1, zeros1,
    out2, bias2, codes2, scales2, zeros2,
    m, splits,
    code_stride0, scale_stride0, n0, code_stride1, scale_stride1, n1,
    code_stride2, scale_stride2, n2, k,
    DECODE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, INNER: tl.constexpr,
    FINISH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, EVEN: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """out_i [m, n_i] = x [m, k] @ W_i.T + bias_i, on a grid of (tiles, splits of k).

    The weights' tiles follow each other, so a shorter grid leaves out the third weight.
    """
    tile, split = tl.program_id(0), tl.program_id(1)
    m0 = tile % tl.cdiv(m, BM) * BM
    block = tile // tl.cdiv(m, BM)
    second = tl.cdiv(n0, BN)
    third = second + tl.cdiv(n1, BN)
    which = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    first_row = (block - _pick(which, 0, second, third)) * BN
    n = _pick(which, n0, n1, n2)
    await_inputs(ARCH)
    admit_next(ARCH)
    seen = read_counter(scratch, tile)
    acc = multiply_tile(
        x, m0, first_row, tl.cdiv(k, BK), split, splits,
        _pick(which, codes0, codes1, codes2), _pick(which, scales0, scales1, scales2),
        None if zeros0 is None else _pick(which, zeros0, zeros1, zeros2), m,
        _pick(which, code_stride0, code_stride1, code_stride2),
        _pick(which, scale_stride0, scale_stride1, scale_stride2), n, k,
        DECODE, BITS, GROUP, INNER, FINISH, BM, BN, BK, STAGES, EVEN, ARCH,
    )  # fmt: skip
    # Any of the biases may be None, so they cannot be picked. The first split adds its own.
    rows, adding = first_row + tl.arange(0, BN), tl.where(split == 0, which, -1)
    acc = _add_bias(acc, bias0, rows, n, adding == 0)
    acc = _add_bias(acc, bias1, rows, n, adding == 1)
    acc = _add_bias(acc, bias2, rows, n, adding == 2)
    out = _pick(which, out0, out1, out2)
    store_sums(out, acc, None, m0, first_row, m, n, scratch, seen, tile, split, splits)


def merged_linear(
    x: Tensor,
    layout: str,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    zeros: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    sizes: Sequence[int],
    bits: int,
    group_size: int,
) -> list[Tensor]:
    """x [..., k] @ W_i.T + bias_i for each weight, as [..., sizes[i]]. Nothing may be empty."""
    inputs, describe = operands.token_rows(x, max(sizes)), getattr(operands, f"{layout}_weight")
    weights = [
        describe(x, *weight, bits, group_size)
        for weight in zip(codes, scales, zeros, sizes, strict=True)
    ]
    biases = [operands.checked_bias(bias, x, n) for bias, n in zip(biases, sizes, strict=True)]
    outs = [x.new_empty((*x.shape[:-1], n)) for n in sizes]
    product = products.weight_only_tiled if layout == "tiled" else products.weight_only
    rows, device = tiles.bucket(len(inputs)), x.device

    def run(way: Tile | str) -> list[Tensor]:
        if not isinstance(way, Tile):
            return [product(inputs, *each) for each in zip(weights, biases, outs, strict=True)]
        _multiply(inputs, weights, biases, outs, way)
        return outs

    def ways() -> list[Tile | str]:
        whole = weights[0].format._replace(n=sum(sizes))
        return [_SEPARATE, *tiles.merged(rows, x.dtype, whole, chip(device))]

    kinds = {(w.format[3:], w.scales.dtype, w.zeros is None) for w in weights}
    if len(kinds) > 1 or len(weights) not in (2, 3) or rows > _MAX_ROWS:
        return run(_SEPARATE)
    key = ("merged", *kinds, *sizes, *(bias is None for bias in biases), rows, x.dtype, device)
    return run(fastest(key, ways, run, device))


def _multiply(
    x: Tensor,
    weights: list[Weight],
    biases: Sequence[Tensor | None],
    outs: list[Tensor],
    tile: Tile,
) -> None:
    m, formats = len(x), [weight.format for weight in weights]
    programs = ceil_div(m, tile.bm) * sum(ceil_div(format.n, tile.bn) for format in formats)
    tensors = [x, products.split_scratch(x, programs, tile)]
    settings: list[int] = []
    for i in (0, 1, -1):  # Of two weights, the second also stands in for the third.
        tensors += [outs[i], biases[i], *weights[i][:3]]
        settings += formats[i][:3]
    even = all(products.even(format, tile) for format in formats)
    shared = (*formats[0][3:], tile.bm, tile.bn, tile.bk, tile.stages, even)
    grid = (programs, tile.splits, 1)
    launch(fused_merged, grid, tuple(tensors), (m, tile.splits), (*settings, *shared), tile.warps)
