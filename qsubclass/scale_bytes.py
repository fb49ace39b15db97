"""A number type's scales as they are stored: floats, and bytes under them."""

from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, group_count, spread_outer
from qsubclass.number_types import NumberType, nearest_place, values_at


class StoredScales(NamedTuple):
    floats: Tensor
    """[N, ...] in the type's dtype: the outer floats, or else the scales. Where there are offsets,
    each is followed by theirs."""
    bytes: Tensor
    """uint8 [N, ...], by group. Either tensor may have no columns."""


def factors_of(affine: Affine) -> tuple[Tensor, Tensor | None]:
    """What the bytes of the scales, and of any offsets, stand for: float32 [N, G]."""
    outer = affine.outer_by_group()
    scales = (affine.scales / outer[..., 0]).nan_to_num_(0)
    return scales, None if affine.offsets is None else (affine.offsets / outer[..., 1]).nan_to_num_(
        0
    )


def encode(affine: Affine) -> StoredScales:
    type, n = affine.type, len(affine.codes)
    assert type is not None
    if type.code == "floats":
        both = [t for t in (affine.scales, affine.offsets) if t is not None]
        return StoredScales(torch.stack(both, -1).flatten(1).to(type.floats), affine.codes[:, :0])
    floats = affine.scales.new_empty(n, 0) if affine.outer is None else affine.outer.flatten(1)
    scales, offsets = factors_of(affine)
    if type.code in ("e4m3", "e8m0"):
        stored = nearest_place(scales, type.factors)
    elif offsets is None:
        stored = scales.round().to(torch.int8).view(torch.uint8)
        stored = stored * 4 + affine.zeros if type.code == "shifted" else stored
    else:
        low, high = scales.round().to(torch.uint8), offsets.round().to(torch.uint8)
        stored = (
            torch.stack([low, high], -1).flatten(1) if type.code == "pairs" else low + 16 * high
        )
    return StoredScales(floats.to(type.floats), stored)


def decode(type: NumberType, codes: Tensor, stored: StoredScales, group_size: int) -> Affine:
    """The inverse of `encode`. It never branches on values."""
    groups, data = group_count(codes.shape[1], group_size), stored.bytes
    floats = stored.floats.float().unflatten(
        1, (stored.floats.shape[1] // (1 + type.has_offsets), 1 + type.has_offsets)
    )
    if type.code == "floats":
        offsets = floats[..., 1] if type.has_offsets else None
        return Affine.of_type(type, codes, floats[..., 0], group_size, offsets=offsets)
    zeros = lows = None
    if type.code in ("e4m3", "e8m0"):
        known = (*type.factors, *[float("nan")] * (256 - len(type.factors)))
        scales = values_at(known, data)
    elif type.code == "pairs":
        scales, lows = data[:, 0::2].float(), data[:, 1::2].float()
    elif type.code == "nibbles":
        scales, lows = data.bitwise_and(15).float(), data.bitwise_and(0xF0).float() / 16
    else:
        scales = data.to(torch.int8).float()
        if type.code == "shifted":
            zeros, scales = data.bitwise_and(3), (scales / 4).floor()
    if not type.block:
        return Affine.of_type(type, codes, scales, group_size)
    outer = spread_outer(floats, type, group_size, groups)
    offsets = None if lows is None else lows * outer[..., 1]
    scales = scales * outer[..., 0]
    return Affine.of_type(
        type, codes, scales, group_size, zeros=zeros, offsets=offsets, outer=floats
    )


def is_exact(affine: Affine) -> bool:
    """Whether the type can store these very scales and offsets."""
    assert affine.type is not None
    again = decode(affine.type, affine.codes, encode(affine), affine.group_size).by_row()
    names = affine.by_row().keys() & {"scales", "offsets"}
    return all(torch.equal(again[name], getattr(affine, name)) for name in names)


def check(affine: Affine) -> Affine:
    """For a weight from a file: raises unless every value is a number that its type has."""
    type = affine.type
    assert type is not None
    if affine.codes.is_meta:
        return affine
    if not all(t.isfinite().all() for t in affine.by_row().values() if t.is_floating_point()):
        raise ValueError("has a scale that is NaN or infinite")
    if type.bits == 8 and type.code == "floats" and (affine.codes.bitwise_and(0x7F) == 0x7F).any():
        raise ValueError("has a weight that is NaN")
    return affine
