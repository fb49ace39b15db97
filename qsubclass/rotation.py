"""The rotation of a layer's inputs: x' = H·(signs * x), where the stored weight meets x'.

H is the normalized Sylvester-Hadamard matrix, in blocks. Columns that fill no whole block take
smaller ones, by falling powers of two.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BLOCKS = tuple(1 << power for power in range(4, 14))
USUAL_BLOCK = 64


class Rotation(NamedTuple):
    block: int
    signs: Tensor
    """int8 [K]: 1 or -1"""

    def apply(self, x: Tensor) -> Tensor:
        """Inputs [..., K] to x', or a weight's rows to the stored ones, in float32 or better."""
        return hadamard(_wide(x) * self.signs.to(x.device), self.block)

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of `apply`, which is also its transpose."""
        return hadamard(_wide(rows), self.block) * self.signs.to(rows.device)

    def same_as(self, other: "Rotation | None") -> bool:
        if other is None or other.block != self.block:
            return False
        return self.signs.is_meta or torch.equal(self.signs, other.signs)


def check_block(block: object) -> None:
    if type(block) is not int or block not in BLOCKS:
        raise ValueError(
            f"a rotation's block must be a power of two from {BLOCKS[0]} to {BLOCKS[-1]}, "
            f"not {block!r}"
        )


def with_signs(block: int, k: int, device: torch.device) -> Rotation:
    """A rotation whose signs look random, and depend on the column's number alone.

    So all the weights of one width share them, as llama.cpp needs.
    """
    hashed = torch.arange(1, k + 1, device=device)
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x1B873593):
        hashed = hashed * multiplier & 0xFFFFFFFF
        hashed = hashed ^ hashed >> 15
    return Rotation(block, ((hashed >> 7 & 1) * 2 - 1).to(torch.int8))


def hadamard(x: Tensor, block: int) -> Tensor:
    """H along the last axis. It is symmetric, and its own inverse."""
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return hadamard(x, block)
    pieces = []
    for start, end, size in runs(x.shape[-1], block):
        values = x[..., start:end]
        # A large block is the Kronecker product of two small ones.
        inner = size if size <= 128 else 64
        values = values.unflatten(-1, (-1, inner)) @ _matrix(inner, x)
        if inner < size:
            values = _matrix(size // inner, x) @ values.unflatten(-2, (-1, size // inner))
        pieces.append(values.flatten(x.dim() - 1))
    return torch.cat(pieces, -1) if pieces[1:] else pieces[0]


def runs(k: int, size: int) -> Iterator[tuple[int, int, int]]:
    """The first column and the end of each run of equal blocks, and their size."""
    start = 0
    while start < k:
        if (end := start + (k - start) // size * size) > start:
            yield start, end, size
        start, size = end, size // 2


def _matrix(size: int, like: Tensor) -> Tensor:
    if type(like) is Tensor:
        return _kept_matrix(size, like.dtype, like.device)
    return _sylvester(size, like.dtype, like.device)  # a trace makes its own


def _sylvester(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.full((1, 1), size**-0.5, dtype=dtype, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


_kept_matrix = functools.lru_cache(32)(torch.inference_mode(False)(_sylvester))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
