"""The tile sizes worth timing for a product. The first of each list is the default."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from qsubclass.kernels.triton.launch import Chip
from qsubclass.kernels.triton.operands import Format


class Tile(NamedTuple):
    """One program's share: `bm` tokens by `bn` outputs, `bk` inputs a step, `stages` in flight."""

    bm: int
    bn: int
    bk: int
    warps: int
    stages: int
    splits: int = 1
    registers: int = 0
    """The most that a thread may use; 0 leaves it to the compiler"""
    shuffled: bool = False
    """Whether both operands' columns are put in the order of a thread's registers"""


CUBLAS = Tile(bm=0, bn=64, bk=128, warps=4, stages=1)
"""Stands for dequantizing, in tiles of this size, and then calling cuBLAS."""


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def bucket(rows: int) -> int:
    """Row counts that share one choice of tile: up to each power of two from 16 to 4096."""
    return min(max(16, 1 << (rows - 1).bit_length()), 4096)


def weight_only(rows: int, dtype: torch.dtype, format: Format, chip: Chip) -> list[Tile]:
    """Each size costs a compilation, which all shapes share. A count of splits costs none."""
    if rows > (64 if _heavy(dtype, format) else 2048):
        return [CUBLAS]
    sizes = _sizes(rows, dtype, format, lean=0 < format.group < 128)
    options = _fused(sizes, rows, dtype, format, chip, lambda bm: ceil_div(rows, bm))
    if options and rows <= 64 and not _heavy(dtype, format):
        if rows == 16 and 0 < format.group < 128:
            options.append(options[0]._replace(registers=128))
        if chip.arch != 9:  # where the weights would otherwise pass through shared memory
            options.append(options[0]._replace(shuffled=True))
    return options if rows <= 64 and options else [*options, CUBLAS]


def merged(rows: int, dtype: torch.dtype, format: Format, chip: Chip) -> list[Tile]:
    """For weights that have `format.n` rows together."""
    sizes = _sizes(rows, dtype, format, lean=True)
    return _fused(sizes, rows, dtype, format, chip, lambda bm: ceil_div(rows, bm))


def experts(rows: int, count: int, dtype: torch.dtype, format: Format, chip: Chip) -> list[Tile]:
    """For `rows` in all, which `count` experts share in a way that only the device knows."""
    # Each tile decodes its expert's weight anew, so it has room for twice an even share of the
    # rows. But an expert's last tile is half empty, which only a large share makes up for.
    share = ceil_div(rows, count)
    height = 256 if share >= 256 else min(bucket(2 * share), 128)
    sizes = _sizes(height, dtype, format, lean=True)
    return _fused(sizes, height, dtype, format, chip, lambda bm: expert_tiles(rows, count, bm))


def expert_tiles(rows: int, count: int, height: int) -> int:
    """The most tiles that the rows of `count` experts, and those of none, can take."""
    return min(rows, (rows + (count + 1) * (height - 1)) // height)


def _heavy(dtype: torch.dtype, format: Format) -> bool:
    """Float32 weights, and scales or inputs that load one by one, need far more registers."""
    return dtype == torch.float32 or format.group % 16 != 0 or format.k % 16 != 0


def _fused(
    sizes: list[Tile],
    rows: int,
    dtype: torch.dtype,
    format: Format,
    chip: Chip,
    row_tiles: Callable[[int], int],
) -> list[Tile]:
    """Each size that fits the chip, with its splits. `row_tiles(bm)` such tiles cover x."""
    options = []
    for tile in sizes:
        stage_bytes = tile.bk * (tile.bm * dtype.itemsize + tile.bn * (format.bits + 2) // 8)
        # On a small chip, the decoded weights' way through shared memory takes a stage's room.
        decoded = tile.bn * tile.bk * dtype.itemsize * (chip.shared_memory < 128 << 10)
        tile = _fit(tile, stage_bytes, chip._replace(shared_memory=chip.shared_memory - decoded))
        if tile.stages >= 2:
            programs = row_tiles(tile.bm) * ceil_div(format.n, tile.bn)
            counts = _splits(tile, rows, programs, format.k, chip)
            options += [tile._replace(splits=count) for count in counts]
    return options


def _sizes(rows: int, dtype: torch.dtype, format: Format, lean: bool) -> list[Tile]:
    """`lean` adds rivals with fewer registers, for a kernel that needs more than the plainest.

    For 16 rows of a wide weight, that one takes 128 a thread: the most at which four programs share
    a multiprocessor. A second scale a step, or choosing among weights, leaves room for only three.
    """
    if _heavy(dtype, format):
        return [Tile(min(rows, 32), 64, 64, 4, 3)]
    if rows <= 64 and format.n <= 2048:
        return [Tile(rows, 64, 256 if rows == 16 else 128, 4, 3)]
    if rows <= 64:
        default = Tile(rows, 128, 128, 4, 3 if format.bits > 4 else 4)
        rivals = [Tile(16, 64, 256, 4, 3), Tile(16, 128, 64, 4, 6)] if lean and rows == 16 else []
        return [default, *rivals]
    if rows == 128:
        return [Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 4, 4)]
    return [Tile(256, 64, 64, 4, 3), Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 8, 4)]


def _splits(tile: Tile, rows: int, programs: int, k: int, chip: Chip) -> list[int]:
    """Ways to cut k that give every multiprocessor about as many programs as it can hold."""
    most = min(16, k // 256) if tile.bm <= 128 else 1
    per_multiprocessor = (2, 1, 3, 4) if tile.bm <= 64 else (2, 1) if rows == 128 else (1,)
    counts = [share * chip.multiprocessors // programs for share in per_multiprocessor]
    return list(dict.fromkeys(max(1, min(most, count)) for count in counts))


def integer(rows: int, n: int, chip: Chip) -> list[Tile]:
    if rows <= 64:
        options = [Tile(rows, 64, 256, 4, 4), Tile(rows, 32, 512, 4, 4)]
    else:
        options = [Tile(128, 128, 128, 8, 3), Tile(64, 64, 256, 4, 4)]
    return [_fit(tile, tile.bk * (tile.bm + tile.bn), chip) for tile in options]


def _fit(tile: Tile, stage_bytes: int, chip: Chip) -> Tile:
    return tile._replace(stages=min(tile.stages, chip.shared_memory // stage_bytes))
