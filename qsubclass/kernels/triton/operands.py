"""Checks each layout's tensors against its sizes, since the kernels trust both."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import BITS, check_grid, group_count
from qsubclass.kernels.triton import blocked, decoders, fragments
from qsubclass.number_types import type_named

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Rows and columns are indexed in 32 bits, with room for a tile's overhang; offsets have 64.
_MAX_SIZE = 1 << 28


class Format(NamedTuple):
    """A weight's arguments to the kernels, in their order. See `decoders`."""

    code_stride: int
    scale_stride: int
    n: int
    k: int
    decoder: Any
    bits: int
    group: int
    inner: int = 0
    finish: Any = None


class Weight(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: Format


def marlin_weight(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, n: int, bits: int, group: int
) -> Weight:
    _choose("bits", bits, (4, 8) if zeros is None else (4,))
    _choose("group_size", group, (32, 64, 128, -1))
    k = x.shape[-1]
    rows, columns = _round_up(n, 64), _round_up(k, max(64, group))
    groups = 1 if group == -1 else columns // group
    check("codes", codes, x, (columns // 16, rows * bits // 2), (torch.int32,))
    check("scales", scales, x, (groups, rows))
    check("zeros", zeros, x, (groups, rows // 8), (torch.int32,))
    # One group has its own order of scales, even if it is one only because k is small.
    grid = bits, group * (groups > 1)
    format = Format(rows * bits // 2, rows, n, k, decoders.marlin, *grid, 0, decoders.marlin_finish)
    return Weight(codes, _aligned(scales), zeros, format)


def tiled_weight(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, n: int, bits: int, group: int
) -> Weight:
    _choose("bits", bits, (4,))
    _choose("group_size", group, (32, 64, 128, 256))
    k, inner = x.shape[-1], codes.shape[-1]
    _choose("inner_k_tiles", 2 * inner, (2, 4, 8))
    rows, columns = _round_up(n, 8), _round_up(k, max(32 * inner, group))
    check("codes", codes, x, (rows // 8, columns // (32 * inner), 32, inner), (torch.int32,))
    check("scales", scales, x, (columns // group, rows, 2))
    check("zeros", zeros, x, (columns // group, rows), (torch.uint8,))
    format = Format(columns, 2 * rows, n, k, decoders.tiled, 4, group, inner)
    return Weight(codes, _aligned(scales), None if zeros is None else _aligned(zeros), format)


def fragment_weight(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, n: int, bits: int, group: int
) -> Weight:
    _choose("bits", bits, BITS)
    if group != -1 and (group < 1 or group % 32):
        raise ValueError(f"group_size must be -1 or a multiple of 32 for this weight, not {group}")
    k = x.shape[-1]
    blocks, steps, groups = -(-n // 64), -(-k // 64), 1 if group == -1 else -(-k // group)
    check("codes", codes, x, (blocks, steps, bits, 128), (torch.int32,))
    check("scales", scales, x, (blocks, groups, 64))
    check("zeros", zeros, x, (blocks, groups, 64), (torch.uint8,))
    strides = steps * bits * 128, groups * 64
    format = Format(*strides, n, k, fragments.fragment, bits, group * (groups > 1))
    return Weight(codes, _aligned(scales), None if zeros is None else _aligned(zeros), format)


def plain_weight(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, n: int, bits: int, group: int
) -> Weight:
    _choose("bits", bits, BITS)
    if group < 1 and group != -1:
        raise ValueError(f"group_size must be positive or -1, not {group}")
    k = x.shape[-1]
    words, groups = -(-k * bits // 32), 1 if group == -1 else -(-k // group)
    check("codes", codes, x, (n, words), (torch.int32,))
    check("scales", scales, x, (n, groups))
    check("zeros", zeros, x, (n, groups), (torch.uint8,))
    format = Format(words, groups, n, k, decoders.plain, bits, group * (groups > 1))
    return Weight(codes, scales, zeros, format)


def int8_weight(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, n: int, bits: int, group: int
) -> Weight:
    _choose("bits", bits, (8,))
    _choose("group_size", group, (-1,))
    k = x.shape[-1]
    check("codes", codes, x, (n, k), (torch.int8,))
    check("scales", scales, x, (n,))
    check("zeros", zeros, x, (n,), (torch.int8,))
    format = Format(k, 1, n, k, decoders.int8, 8, 0, finish=decoders.int8_finish)
    return Weight(codes, scales, zeros, format)


def typed_weight(
    name: str, x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, n: int, bits: int, group: int
) -> Weight:
    type, k, blocks = type_named(name), x.shape[-1], -(-n // 16)
    check_grid(bits, group, type)
    groups = group_count(k, group)
    floats, data = type.stored_counts(k, groups)
    words, size = -(-k // 32) * bits, floats * type.floats.itemsize + data
    check("codes", codes, x, (blocks, words, 16), (torch.int32,))
    check("scales", scales, x, (blocks, size, 16), (torch.uint8,))
    grid = bits, group * (groups > 1), blocked.form_of(type)
    format = Format(16 * words, 16 * size, n, k, blocked.blocked, *grid)
    return Weight(codes, _aligned(scales), blocked.table_of(type, x.device), format)


def token_rows(x: Tensor, n: int) -> Tensor:
    """x [..., k] as a contiguous, aligned [m, k]."""
    if x.dtype not in _FLOATS:
        raise TypeError(f"x must be float16, bfloat16 or float32, not {x.dtype}")
    m, k = x.shape[:-1].numel(), x.shape[-1]
    if max(m, n, k) >= _MAX_SIZE:
        raise ValueError(f"a product of [{m}, {k}] by [{k}, {n}] has a side of 2^28 or more")
    return _aligned(x.contiguous()).view(m, k)


def checked_bias(bias: Tensor | None, x: Tensor, n: int) -> Tensor | None:
    bias = None if bias is None else bias.contiguous()
    check("bias", bias, x, (n,), (x.dtype,))
    return bias


def check(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: tuple[int, ...],
    dtypes: Container[torch.dtype] = _FLOATS,
) -> None:
    """Raise unless `tensor` is None or can be read as a contiguous `shape` on x's device."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but an input {x.shape[-1]} wide needs "
            f"{list(shape)}; is this the right input for the layer?"
        )
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have a dtype in {dtypes}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} and x on {x.device}; move one of them")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, as the layout's pack() returns it")


def _choose(name: str, value: int, choices: tuple[int, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices} for this weight, not {value}")


def _aligned(tensor: Tensor) -> Tensor:
    """For tensors that a kernel reads several elements at a time."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
