"""A weight in the blocks that onnxruntime's `MatMulNBits` and `GatherBlockQuantized` read."""

from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, group_width, narrow_scales
from qsubclass.bits import pack_bytes, round_up

_BLOCK_SIZES = (256, 128, 64, 32, 16)


class Blocks(NamedTuple):
    codes: Tensor
    """uint8 [N, B, size * bits / 8], lowest bit first"""
    scales: Tensor
    """[N, B], in 16 bits where that is exact"""
    zeros: Tensor | None
    """uint8 [N, ceil(B * bits / 8)], packed like the codes; None for 2^(bits - 1)"""
    bits: int
    size: int
    places: Tensor | None
    """int64 [K]: where each column lies, if groups had to be padded to whole blocks"""


def to_blocks(affine: Affine) -> Blocks:
    """Exactly the same values: a narrow code takes a wider field, and a long group many blocks."""
    k, groups = affine.codes.shape[1], affine.scales.shape[1]
    bits, width = min(b for b in (2, 4, 8) if b >= affine.bits), group_width(k, affine.group_size)
    # The fewest bytes. A block's scale takes 32 bits in onnxruntime's memory.
    size = min(_BLOCK_SIZES, key=lambda size: -(-width // size) * (size * bits + 32))
    if groups > 1 and width % 16 == 0:
        size = next(size for size in _BLOCK_SIZES if width % size == 0)
    span = round_up(width, size)
    places = torch.arange(k) // width * span + torch.arange(k) % width
    group_of_block = torch.arange(int(places[-1]) // size + 1) * size // span

    # Moved up by as much as the middle of the grid has, symmetric codes need no zero points.
    offset = (1 << bits - 1) - (1 << affine.bits - 1)
    zeros = affine.zeros[:, group_of_block] + offset
    codes = zeros.repeat_interleave(size, 1)  # padding stands for 0
    padded = int(places[-1]) >= k
    codes[:, places if padded else slice(k)] = affine.codes + offset
    return Blocks(
        pack_bytes(codes, bits).unflatten(1, (len(group_of_block), -1)),
        narrow_scales(affine.scales[:, group_of_block], torch.float16).contiguous(),
        None if affine.symmetric else pack_bytes(zeros, bits),
        bits,
        size,
        places if padded else None,
    )
