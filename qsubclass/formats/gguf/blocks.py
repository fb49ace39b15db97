"""ggml's block types, to and from `Affine`.

A row is a run of blocks. A block of 32 weights has one float16 scale: W = d * (c - middle). One of
256, a K-quant, has a whole factor for each of its parts as well: W = d * factor * (c - middle), or
d * factor * c - dmin * offset. With every factor 1, dmin = d and offset = z, that is our formula,
so K-quants hold groups of 256 exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qsubclass.affine import Affine, group_width
from qsubclass.formats.base import Format, Header, Layer, Slot, fp16_scales
from qsubclass.layouts import Scheme


@dataclass(frozen=True)
class BlockType:
    name: str
    bits: int
    width: int
    """Weights in a block"""
    part: int
    """Weights that share a scale"""
    fields: Mapping[str, int]
    """The bytes of each field, in order"""
    planes: Mapping[str, tuple[int, int]]
    """The fields that hold the codes, lowest bits first, with their `_pack` arguments"""

    @property
    def has_offsets(self) -> bool:
        return "dmin" in self.fields

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.part, not self.has_offsets)

    def row_bytes(self, k: int) -> int:
        return k // self.width * sum(self.fields.values())

    def holds(self, k: int, scheme: Scheme) -> bool:
        # Without offsets, the block stores q - z, which takes one more bit than q.
        bits = scheme.bits + (not scheme.symmetric and not self.has_offsets)
        whole = k % self.width == 0 and group_width(k, scheme.group_size) % self.width == 0
        return whole and bits <= self.bits


# Smallest first. Of two of a size, the first has the faster kernels.
# fmt: off
TYPES = {kind.name: kind for kind in (
    BlockType("Q2_K", 2, 256, 16, {"factors": 16, "low": 64, "d": 2, "dmin": 2}, {"low": (2, 32)}),
    BlockType("Q3_K", 3, 256, 16, {"high": 32, "low": 64, "factors": 12, "d": 2},
              {"low": (2, 32), "high": (1, 32)}),
    BlockType("Q4_0", 4, 32, 32, {"d": 2, "low": 16}, {"low": (4, 16)}),
    BlockType("Q4_K", 4, 256, 32, {"d": 2, "dmin": 2, "factors": 12, "low": 128}, {"low": (4, 32)}),
    BlockType("Q5_0", 5, 32, 32, {"d": 2, "high": 4, "low": 16}, {"low": (4, 16), "high": (1, 1)}),
    BlockType("Q5_K", 5, 256, 32, {"d": 2, "dmin": 2, "factors": 12, "high": 32, "low": 128},
              {"low": (4, 32), "high": (1, 32)}),
    BlockType("Q6_K", 6, 256, 16, {"low": 128, "high": 64, "factors": 16, "d": 2},
              {"low": (4, 64), "high": (2, 32)}),
    BlockType("Q8_0", 8, 32, 32, {"d": 2, "low": 32}, {"low": (8, 32)}),
)}
# fmt: on


def type_for(header: Header) -> BlockType:
    """The smallest that holds exactly every matrix with this header, which `Gguf` must take."""
    return next(kind for kind in TYPES.values() if kind.holds(header.k, header.scheme))


class Gguf(Format):
    name = container = "gguf"
    sets_the_budget = True
    vector_dtype = torch.float32

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        return {"": Slot(torch.uint8, (header.n, type_for(header).row_bytes(header.k)))}

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        if scheme.activations:
            return "leaves the rounding of inputs to llama.cpp: use activations=None"
        return (
            "holds 8 bits only with symmetric=True"
            if scheme.bits == 8 and not scheme.symmetric
            else None
        )

    @classmethod
    def shape_refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        header = layer.header
        if header.act_order:
            return "has no place for act-order: quantize the float model with gptq_intx"
        if header.k % 32:
            return "needs a multiple of 32 inputs: leave this layer float"
        if group_width(header.k, header.scheme.group_size) % 32:
            return "needs a group_size that is a multiple of 32, or -1"
        return None


def encode(affine: Affine, kind: BlockType) -> Tensor:
    """uint8 [N, bytes a row], for a type that holds the matrix."""
    n, k = affine.codes.shape
    starts = torch.arange(0, k, kind.width, device=affine.codes.device)
    groups = starts // group_width(k, affine.group_size)
    d = fp16_scales(affine).t()[:, groups].contiguous().view(torch.uint8).view(n, -1, 2)
    codes, zeros = affine.codes.reshape(n, -1, kind.width), affine.zeros[:, groups, None]
    if not kind.has_offsets:
        codes = codes - zeros + _stored_middle(kind)  # modulo 256
    fields = {"d": d, "dmin": d}
    if "factors" in kind.fields:
        fields["factors"] = _unit_factors(kind, zeros)
    for name, (bits, stride) in kind.planes.items():
        fields[name] = _pack(codes & (1 << bits) - 1, bits, stride)
        codes = codes >> bits
    return torch.cat([fields[name] for name in kind.fields], -1).flatten(1)


def decode(rows: Tensor, kind: BlockType) -> Affine | None:
    """From uint8 [N, bytes a row], in the widest usual groups that the scales allow.

    None if an offset is not a whole number of steps, so that no zero point stands for it.
    """
    sizes = list(kind.fields.values())
    blocks = rows.view(len(rows), -1, sum(sizes))
    fields = dict(zip(kind.fields, blocks.split(sizes, -1), strict=True))
    scales, zeros = _half(fields["d"]), None
    if "factors" in fields:
        factors, offsets = _factors(kind, fields["factors"])
        scales = scales.float() * factors  # exact: 11 bits by 8
        if offsets is not None:
            lows = _half(fields["dmin"]).float() * offsets
            zeros = (lows / scales).nan_to_num(0).round().clamp(0, (1 << kind.bits) - 1)
            if not torch.equal(zeros.double() * scales, lows.double()):
                return None
            zeros = zeros.to(torch.uint8).flatten(1)
    low, *high = (_unpack(fields[name], *how) for name, how in kind.planes.items())
    codes = low | high[0] << kind.planes["low"][0] if high else low
    if kind.bits == 8:
        codes = codes ^ 128
    return _widest(codes.flatten(1), scales.flatten(1), zeros, kind)


def _stored_middle(kind: BlockType) -> int:
    """The code of zero. Only Q8_0's codes are signed."""
    return 0 if kind.bits == 8 else 1 << kind.bits - 1


def _half(field: Tensor) -> Tensor:
    values = field.contiguous().view(torch.float16)
    if not values.isfinite().all():
        raise ValueError("has a scale that is NaN or infinite")
    return values


def _widest(codes: Tensor, scales: Tensor, zeros: Tensor | None, kind: BlockType) -> Affine:
    k, size = codes.shape[1], kind.part
    grids = [scales] if zeros is None else [scales, zeros]
    for wider in sorted({32, 64, 128, kind.width, k}):
        if wider > size and k % wider == 0 and wider % size == 0:
            runs = [grid.unflatten(1, (-1, wider // size)) for grid in grids]
            if all((run == run[..., :1]).all() for run in runs):
                grids, size = [run[..., 0].contiguous() for run in runs], wider
    zeros = None if zeros is None or (zeros == 1 << kind.bits - 1).all() else grids[1]
    size = size if size in (kind.part, 32, 64, 128, kind.width) else -1
    return Affine.of(codes, grids[0], zeros, kind.bits, size)


def _pack(values: Tensor, bits: int, stride: int) -> Tensor:
    """In each run of `stride` bytes, byte j gets values j, j + stride, ..., lowest bits first."""
    runs = values.unflatten(-1, (-1, 8 // bits, stride))
    packed = runs[..., 0, :].clone()
    for place in range(1, 8 // bits):
        packed |= runs[..., place, :] << place * bits
    return packed.flatten(-2)


def _unpack(packed: Tensor, bits: int, stride: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(-1, (-1, 1, stride)) >> shifts & (1 << bits) - 1).flatten(-3)


def _unit_factors(kind: BlockType, zeros: Tensor) -> Tensor:
    """The field for which `_factors` gives ones, and these [N, blocks, 1] offsets."""
    one = torch.ones_like(zeros)
    if kind.name == "Q2_K":
        runs = [(one | zeros << 4, 16)]
    elif kind.name == "Q3_K":
        runs = [(one * 0x11, 8), (one * 0xAA, 4)]
    elif kind.name == "Q6_K":
        runs = [(one, 16)]
    else:
        runs = [(one, 4), (zeros | zeros >> 4 << 6, 4), (one | zeros << 4, 4)]
    return torch.cat([byte.expand(-1, -1, count) for byte, count in runs], -1)


def _factors(kind: BlockType, field: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each part's factor, and its offset if it has one."""
    if kind.name == "Q2_K":
        return field & 15, field >> 4
    if kind.name == "Q3_K":  # six bits, stored plus 32
        low, high = _unpack(field[..., :8], 4, 8), _unpack(field[..., 8:], 2, 4)
        return (low | high << 4).float() - 32, None
    if kind.name == "Q6_K":
        return field.view(torch.int8), None
    # Six bits each. The last four parts keep their top bits above those of the first four.
    factors, offsets, rest = field.split(4, -1)
    return (
        torch.cat([factors & 63, rest & 15 | factors >> 6 << 4], -1),
        torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], -1),
    )
