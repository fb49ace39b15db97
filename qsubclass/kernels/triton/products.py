"""The ways to fill `out` [..., n] with x [m, k] @ W.T + bias, and the choice among them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qsubclass.affine import round_activations
from qsubclass.kernels.triton import tiles, w8a8
from qsubclass.kernels.triton.autotune import fastest
from qsubclass.kernels.triton.launch import chip, launch
from qsubclass.kernels.triton.operands import Format, Weight
from qsubclass.kernels.triton.tiles import Tile, ceil_div
from qsubclass.kernels.triton.weight_only import dequantize, fused_linear

_ATEN_ROWS = 2
"""Up to this many rows, tiled weights use PyTorch's kernel. Its time grows with every row."""

_SLAB_BYTES = 256 << 20
"""The most of a weight that exists as floats at one time."""

_MAX_INTEGER_K = (1 << 17) - 1
"""The longest sum of int8 products that is sure to fit in int32."""


def weight_only(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> Tensor:
    """The fused kernel, or cuBLAS where that is faster."""

    def run(tile: Tile) -> Tensor:
        (fused if tile.bm else through_cublas)(x, weight, bias, out, tile)
        return out

    rows, device = tiles.bucket(x.shape[0]), x.device
    key = (weight.format, rows, x.dtype, weight.scales.dtype, weight.zeros is None, device)
    run(
        fastest(
            key, lambda: tiles.weight_only(rows, x.dtype, weight.format, chip(device)), run, device
        )
    )
    return out


def weight_only_tiled(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> Tensor:
    """PyTorch's int4 kernel for a few rows of bf16, which is all it takes; otherwise ours."""
    codes, scales, _, format = weight
    all_bf16 = x.dtype == scales.dtype == torch.bfloat16
    if not (x.is_cuda and all_bf16 and x.shape[0] <= _ATEN_ROWS and codes.data_ptr() % 16 == 0):
        return weight_only(x, weight, bias, out)
    if padding := scales.shape[0] * format.group - format.k:
        x = F.pad(x, (0, padding))
    result = pytorch_int4(x, codes, format.group, scales)[:, : format.n]
    return (result.contiguous() if bias is None else result + bias).view(out.shape)


def pytorch_int4(x: Tensor, codes: Tensor, group_size: int, scales: Tensor) -> Tensor:
    """PyTorch's private kernel, on the tiled layout's tensors. x and the result are padded."""
    return torch._weight_int4pack_mm(x, codes, group_size, scales)


def fused(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    m = x.shape[0]
    programs = ceil_div(m, tile.bm) * ceil_div(weight.format.n, tile.bn)
    tensors = (out, tile_source(x, tile), bias, split_scratch(x, programs, tile), *weight[:3])
    sizes = tile.bm, tile.bn, tile.bk, tile.stages
    grid = (programs, tile.splits, 1)
    limits = {"maxnreg": tile.registers} if tile.registers else {}
    settings = (*weight.format, *sizes, even(weight.format, tile), tile.shuffled)
    launch(fused_linear, grid, tensors, (m, tile.splits), settings, tile.warps, **limits)


def split_scratch(x: Tensor, programs: int, tile: Tile) -> Tensor | None:
    """The memory in which the splits of k meet. See `store_sums`."""
    if tile.splits == 1:
        return None
    words = 16 * ceil_div(programs, 16) + programs * tile.splits * tile.bm * tile.bn // 2
    return x.new_empty(words, dtype=torch.int64)


def tile_source(x: Tensor, tile: Tile) -> Tensor | TensorDescriptor:
    """x, or for tall tiles on Hopper its descriptor for the bulk copy engine."""
    if tile.bm > 64 and chip(x.device).arch >= 9 and x.shape[1] % 8 == 0:
        return TensorDescriptor.from_tensor(x, [tile.bm, tile.bk])
    return x


def even(format: Format, tile: Tile) -> bool:
    """The decoders' `EVEN`."""
    n, k = format.n, format.k
    return n % tile.bn == 0 and k % tile.bk == 0 and n * k < 1 << 31


def through_cublas(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, tile: Tile) -> None:
    """Dequantize a slab of rows at a time. `out=` also keeps autocast from casting x."""
    n, k = weight.format.n, weight.format.k
    height = max(1, _SLAB_BYTES // (k * x.element_size() * tile.bn)) * tile.bn
    buffer = x.new_empty((min(height, n), k))
    for first in range(0, n, height):
        slab, columns = buffer[: n - first], slice(first, first + height)
        grid = (ceil_div(len(slab), tile.bn) * ceil_div(k, tile.bk), 1, 1)
        settings = (*weight.format, tile.bn, tile.bk, even(weight.format, tile))
        launch(dequantize, grid, (slab, *weight[:3]), (first // tile.bn,), settings, tile.warps)
        if bias is None:
            torch.mm(x, slab.t(), out=out.view(-1, n)[:, columns])
        else:
            torch.addmm(bias[columns], x, slab.t(), out=out.view(-1, n)[:, columns])


def integer(
    x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, input_grid: Tensor | None
) -> Tensor:
    """W8A8: round x to int8, on `input_grid` or per token, and multiply on integer tensor cores."""
    (m, k), n, device = x.shape, weight.format.n, x.device
    if k > _MAX_INTEGER_K:
        return weight_only(round_activations(x, -1, input_grid).to(x.dtype), weight, bias, out)
    rounded = x.new_empty((m, k), dtype=torch.int8)
    row_stats = x.new_empty((m, 2), dtype=torch.float32)
    width, warps = (1024, 4) if k <= 2048 else (4096, 16)
    launch(w8a8.round_rows, (m, 1, 1), (x, input_grid, rounded, row_stats), (), (k, width), warps)

    def run(tile: Tile) -> Tensor:
        grid = (ceil_div(m, tile.bm) * ceil_div(n, tile.bn), 1, 1)
        tensors = (rounded, row_stats, input_grid, bias, out, *weight[:3])
        settings = (n, k, tile.bm, tile.bn, tile.bk, tile.stages)
        launch(w8a8.integer_linear, grid, tensors, (m,), settings, tile.warps)
        return out

    rows = tiles.bucket(m)
    key = (n, k, rows, input_grid is None, weight.zeros is None, device)
    run(fastest(key, lambda: tiles.integer(rows, n, chip(device)), run, device))
    return out
