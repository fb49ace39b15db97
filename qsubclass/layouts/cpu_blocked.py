"""The CPU kernels' own order: 16 rows side by side, so that each SIMD lane is one output."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qsubclass import scale_bytes
from qsubclass.affine import Affine, group_count
from qsubclass.bits import compact, pad_to, round_up, unpack_bits
from qsubclass.layouts.base import Layout, Packed, Scheme, register_layout
from qsubclass.number_types import TYPES

_ROWS, _STEP = 16, 32
_EACH_BYTE = 0x01010101


@register_layout("blocked")
@dataclass(frozen=True)
class CpuBlockedLayout(Layout):
    """The fastest layout on a CPU, and the same bytes on every CPU. N is padded to 16, K to 32.

    codes: int32 [N/16, K/32 * bits, 16], the last axis running over the rows of a block. Field f
    of byte j of a row's word w holds column (32 / bits) * w + 4f + j. At 3 bits, each 32 columns
    are two words of 2-bit fields and then one word of top bits. At 5 and 6 bits, of each 32
    columns, the low bits of byte j of word w hold column 4w + j. The bits left over in those bytes
    j, word after word, are a bit stream of the columns 4 * bits + j, 4 * bits + 4 + j and so on.
    scales, zeros: [N/16, G, 16].

    A number type has no `zeros`, and its `scales` are uint8 [N/16, bytes a row, 16]. A block holds
    the floats of `scale_bytes.encode` as [count, 16], and then its bytes likewise.
    """

    block_rows = _ROWS
    holds_types = True

    def refusal(self, scheme: Scheme) -> str | None:
        whole_steps = scheme.group_size == -1 or scheme.group_size % _STEP == 0 or scheme.type
        if not whole_steps or scheme.activations == "int8_static":
            return "takes group_size -1 or a multiple of 32, and exact or dynamic int8 activations"
        return None

    def pack(self, affine: Affine) -> Packed:
        n, k = affine.codes.shape
        codes = pad_to(affine.codes, n, round_up(k, _STEP)).contiguous().view(n, -1, _STEP)
        if codes.storage_offset() % 4:  # it is about to be viewed as words
            codes = compact(codes)
        if affine.bits == 3:
            words = torch.cat([_to_words(codes & 3, 2), _to_words(codes >> 2, 1)], -1)
        elif affine.bits in (5, 6):
            words = _fold_quads(codes.view(torch.int32), affine.bits)
        else:
            words = _to_words(codes, affine.bits)
        if affine.type:
            floats, data = map(_to_blocks, scale_bytes.encode(affine))
            floats = floats.view(torch.uint8).view(
                len(data), floats.shape[1] * floats.itemsize, _ROWS
            )
            return Packed(_to_blocks(words.flatten(1)), torch.cat([floats, data], 1), None)
        zeros = None if affine.symmetric else _to_blocks(affine.zeros)
        return Packed(_to_blocks(words.flatten(1)), _to_blocks(affine.scales), zeros)

    def unpack(self, packed: Packed, n: int, k: int, scheme: Scheme) -> Affine:
        return _decode(packed, lambda blocks: _from_blocks(blocks, n), k, scheme)

    def unpack_rows(self, packed: Packed, rows: Tensor, n: int, k: int, scheme: Scheme) -> Affine:
        block, lane = rows // _ROWS, rows % _ROWS
        return _decode(packed, lambda blocks: blocks[block, :, lane], k, scheme)


def _decode(packed: Packed, pick: Callable[[Tensor], Tensor], k: int, scheme: Scheme) -> Affine:
    """`pick` takes the wanted rows out of their blocks."""
    words = pick(packed.codes).unflatten(1, (-1, scheme.bits))
    if scheme.bits == 3:
        codes = _from_words(words[..., :2], 2) + 4 * _from_words(words[..., 2:], 1)
    elif scheme.bits in (5, 6):
        codes = unpack_bits(_unfold_quads(words, scheme.bits).flatten(1), 8)
    else:
        codes = _from_words(words, scheme.bits)
    if scheme.type is None:
        zeros = None if packed.zeros is None else pick(packed.zeros)
        return Affine.of(codes[:, :k], pick(packed.scales), zeros, scheme.bits, scheme.group_size)
    type = TYPES[scheme.type]
    count, _ = type.stored_counts(k, group_count(k, scheme.group_size))
    blocks, size = packed.scales.shape[0], type.floats.itemsize
    floats = packed.scales[:, : count * size].reshape(blocks, count, _ROWS * size).view(type.floats)
    stored = scale_bytes.StoredScales(pick(floats), pick(packed.scales[:, count * size :]))
    return scale_bytes.decode(type, codes[:, :k], stored, scheme.group_size)


def _pieces(bits: int) -> Iterator[tuple[int, int, int, int]]:
    """(quad, word, shift, mask): `word >> shift & mask` is part of a quad that has no word."""
    spare = 8 - bits
    for quad, word in itertools.product(range(bits, 8), range(bits)):
        start = word * spare - (quad - bits) * bits
        mask = sum(1 << bit for bit in range(start, start + spare) if 0 <= bit < bits)
        if mask:
            yield quad, word, bits - start, mask * _EACH_BYTE


def _fold_quads(quads: Tensor, bits: int) -> Tensor:
    """int32 [N, S, 8], each four codes of 5 or 6 bits, to int32 [N, S, bits]."""
    words = list(quads.unbind(-1))
    for quad, word, shift, mask in _pieces(bits):
        words[word] = words[word] | (words[quad] & mask) << shift
    return torch.stack(words[:bits], -1)


def _unfold_quads(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_fold_quads`."""
    rest: dict[int, Tensor] = {}
    for quad, word, shift, mask in _pieces(bits):
        shifted = torch.bitwise_right_shift(words[..., word : word + 1], words.new_full((), shift))
        piece = shifted.bitwise_and(mask)
        rest[quad] = rest[quad] + piece if quad in rest else piece
    return torch.cat([words.bitwise_and(((1 << bits) - 1) * _EACH_BYTE), *rest.values()], -1)


def _to_words(codes: Tensor, bits: int) -> Tensor:
    """uint8 [N, S, 32] to int32 [N, S, bits]. Four bytes move together, as one word."""
    words, *others = codes.view(torch.int32).unflatten(-1, (bits, 8 // bits)).unbind(-1)
    for field, values in enumerate(others, 1):
        words = words.add(values, alpha=1 << field * bits)
    return words


def _from_words(words: Tensor, bits: int) -> Tensor:
    """int32 [N, S, bits] to uint8 [N, 32 S]."""
    fields = unpack_bits(words.flatten(1), bits).unflatten(1, (-1, 4, 8 // bits))
    return fields.transpose(2, 3).flatten(1)


def _to_blocks(rows: Tensor) -> Tensor:
    """[N, C] to [ceil(N / 16), C, 16]."""
    n, columns = rows.shape
    padded = pad_to(rows, round_up(n, _ROWS), columns)
    return compact(padded.reshape(len(padded) // _ROWS, _ROWS, columns).transpose(1, 2))


def _from_blocks(blocks: Tensor, n: int) -> Tensor:
    return blocks.transpose(1, 2).flatten(0, 1)[:n]
