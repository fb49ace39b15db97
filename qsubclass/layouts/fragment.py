"""Any width in the tensor cores' order: a thread's 32 codes fill exactly `bits` words."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.bits import compact, pad_to, round_up
from qsubclass.layouts.base import Layout, Packed, Scheme, register_layout

_TILE = 64


@register_layout("fragment")
@dataclass(frozen=True)
class FragmentLayout(Layout):
    """For the widths that Marlin lacks. N and K are padded to 64, and no bit is left unused.

    codes: int32 [N/64, K/64, bits, 128]. Row 64b + 16j + 8h + a, column 64t + 8i + 2c + e is code
    2i + h of the 16 that half e of the words [b, t, :, 32j + 4a + c] hold. The first codes lie
    whole, 16 // bits to a word, lowest bits first. The 16 % bits top bits of each half, word after
    word, are a bit stream of the others: one code at 3 and 5 bits, and four at 6.
    scales, and uint8 zeros: [N/64, G, 64], with that row at 16j + 2a + h.
    """

    block_rows = _TILE

    def refusal(self, scheme: Scheme) -> str | None:
        if (scheme.group_size != -1 and scheme.group_size % 32) or scheme.activations:
            return "takes group_size -1 or a multiple of 32, and exact activations"
        return None

    def pack(self, affine: Affine) -> Packed:
        n, k = (round_up(size, _TILE) for size in affine.codes.shape)
        #                                          b           j  h  a  t           i  ce
        tiles = pad_to(affine.codes, n, k).reshape(n // _TILE, 4, 2, 8, k // _TILE, 8, 8)
        fragments = tiles.permute(0, 4, 5, 2, 1, 3, 6).reshape(n // _TILE, k // _TILE, 16, 256)
        zeros = None if affine.symmetric else _to_blocks(affine.zeros)
        return Packed(_to_words(fragments, affine.bits), _to_blocks(affine.scales), zeros)

    def unpack(self, packed: Packed, n: int, k: int, scheme: Scheme) -> Affine:
        blocks, steps = packed.codes.shape[:2]
        tiles = _from_words(packed.codes, scheme.bits).reshape(blocks, steps, 8, 2, 4, 8, 8)
        codes = tiles.permute(0, 4, 3, 5, 1, 2, 6).reshape(blocks * _TILE, steps * _TILE)[:n, :k]
        zeros = None if packed.zeros is None else _from_blocks(packed.zeros, n)
        return Affine.of(
            codes, _from_blocks(packed.scales, n), zeros, scheme.bits, scheme.group_size
        )

    def unpack_rows(self, packed: Packed, rows: Tensor, n: int, k: int, scheme: Scheme) -> Affine:
        b, h, ja = rows // _TILE, rows // 8 % 2, rows // 16 % 4 * 8 + rows % 8
        words = packed.codes.unflatten(3, (32, 4))[b, :, :, ja]
        # Half of the codes are another row's.
        first, second = _from_words(words, scheme.bits).unflatten(2, (8, 2)).unbind(3)
        codes = torch.where((h == 0)[:, None, None, None], first, second).flatten(1)[:, :k]
        zeros = None if packed.zeros is None else packed.zeros[b, :, 2 * ja + h]
        return Affine.of(
            codes, packed.scales[b, :, 2 * ja + h], zeros, scheme.bits, scheme.group_size
        )


def _to_words(fragments: Tensor, bits: int) -> Tensor:
    """uint8 [B, T, 16, 2W] to int32 [B, T, bits, W]."""
    whole, spare = divmod(16, bits)
    halves = _join(fragments[:, :, : 16 - spare].unflatten(2, (bits, whole)), bits, 3)
    if spare:
        stream = _join(fragments[:, :, 16 - spare :], bits, 2)
        halves.add_(_split(stream, spare, bits, 2), alpha=1 << 16 - spare)
    return compact(halves.to(torch.int16)).view(torch.int32)


def _from_words(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_to_words`."""
    whole, spare = divmod(16, bits)
    halves = _split(words, 16, 2, 4).flatten(3)
    fragments = _split(halves, bits, whole, 3).flatten(2, 3)
    if not spare:
        return fragments
    stream = _join(_field(halves, 16 - spare, spare), spare, 2)
    return torch.cat([fragments, _split(stream, bits, spare, 2)], 2)


def _field(values: Tensor, start: int, width: int) -> Tensor:
    field = torch.bitwise_right_shift(values, values.new_full((), start))
    return field.bitwise_and((1 << width) - 1).to(torch.uint8 if width <= 8 else torch.int32)


def _split(values: Tensor, width: int, count: int, dim: int) -> Tensor:
    """The lowest `count` fields of int32 values, on a new axis."""
    return torch.stack([_field(values, width * i, width) for i in range(count)], dim)


def _join(fields: Tensor, width: int, dim: int) -> Tensor:
    """The inverse of `_split`."""
    first, *others = fields.unbind(dim)
    values = first.int()
    for i, field in enumerate(others, 1):
        values = values.add(field.int(), alpha=1 << width * i)
    return values


def _to_blocks(rows: Tensor) -> Tensor:
    """[N, G] to [ceil(N / 64), G, 64]."""
    n, groups = rows.shape
    blocks = pad_to(rows, round_up(n, _TILE), groups).reshape(-1, 4, 2, 8, groups)
    return compact(blocks.permute(0, 4, 1, 3, 2).flatten(2))


def _from_blocks(blocks: Tensor, n: int) -> Tensor:
    return blocks.unflatten(2, (4, 8, 2)).permute(0, 2, 4, 3, 1).flatten(0, 3)[:n]
