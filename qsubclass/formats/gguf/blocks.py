"""ggml's block types, to and from `Affine`.

A row is a run of blocks, and most block types are one of our number types. Plain integers go in
Q4_0, Q5_0 or Q8_0, which have one float16 scale for 32 weights. With groups of 256, they also go in
a K type: with every byte of scale 1, dmin = d and the offset's byte z, that is (q - z) * s.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qsubclass import number_types, scale_bytes
from qsubclass.affine import Affine, group_width
from qsubclass.bits import compact
from qsubclass.formats.base import Format, Header, Layer, Slot, fp16_scales
from qsubclass.layouts import Scheme
from qsubclass.number_types import NumberType

_FLOATS = {"d": 1, "dmin": 1, "m": -1}
"""A block's float16 fields. `m` is added, where our offsets are taken off."""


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
    def type(self) -> NumberType | None:
        return number_types.TYPES.get(self.name.lower())

    @property
    def has_offsets(self) -> bool:
        return "dmin" in self.fields

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.part, type=self.type and self.type.name)  # type: ignore[arg-type]

    def row_bytes(self, k: int) -> int:
        return k // self.width * sum(self.fields.values())

    def holds(self, k: int, scheme: Scheme) -> bool:
        if scheme.type or not (self.type is None or self.name.endswith("_K")):
            return scheme.type == self.name.lower()
        # Without offsets, the block stores q - z, which takes one more bit than q.
        bits = scheme.bits + (not scheme.symmetric and not self.has_offsets)
        whole = k % self.width == 0 and group_width(k, scheme.group_size) % self.width == 0
        return whole and bits <= self.bits


# Those for plain integers come first, by size. Of two of a size, the first has the faster kernels.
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
    BlockType("Q4_1", 4, 32, 32, {"d": 2, "m": 2, "low": 16}, {"low": (4, 16)}),
    BlockType("Q5_1", 5, 32, 32, {"d": 2, "m": 2, "high": 4, "low": 16},
              {"low": (4, 16), "high": (1, 1)}),
    BlockType("IQ4_NL", 4, 32, 32, {"d": 2, "low": 16}, {"low": (4, 16)}),
    BlockType("IQ4_XS", 4, 256, 32, {"d": 2, "factors": 6, "low": 128}, {"low": (4, 16)}),
    BlockType("MXFP4", 4, 32, 32, {"factors": 1, "low": 16}, {"low": (4, 16)}),
    BlockType("NVFP4", 4, 64, 16, {"factors": 4, "low": 32}, {"low": (4, 8)}),
)}
# fmt: on


def type_for(header: Header) -> BlockType:
    """The smallest that holds exactly every matrix with this header, which `Gguf` must take."""
    return next(kind for kind in TYPES.values() if kind.holds(header.k, header.scheme))


class Gguf(Format):
    name = container = "gguf"
    sets_the_budget = True
    vector_dtype = torch.float32
    types = tuple(kind.type.name for kind in TYPES.values() if kind.type)
    rotates, activations = True, ("int8", "int8_static", "nvfp4")

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        return {"": Slot(torch.uint8, (header.n, type_for(header).row_bytes(header.k)))}

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        if scheme.activations and not scheme.activations == scheme.type == "nvfp4":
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
        if (block := header.scheme.rotation) and header.k % block:
            return f"needs inputs that fill the rotation's blocks of {block}: give rotate= a size"
        if header.scheme.type == "nvfp4" and layer.kind == "embedding":
            return "has no global scale for an NVFP4 embedding: give it another type"
        if header.scheme.type:
            width = type_for(header).width
            return (
                f"needs a multiple of {width} inputs: use a type such as iq4_nl"
                if header.k % width
                else None
            )
        if header.k % 32:
            return "needs a multiple of 32 inputs: leave this layer float"
        if group_width(header.k, header.scheme.group_size) % 32:
            return "needs a group_size that is a multiple of 32, or -1"
        return None


def encode(affine: Affine, kind: BlockType) -> Tensor:
    """uint8 [N, bytes a row], for a type that holds the matrix. NVFP4's outer float is left out."""
    n, k = affine.codes.shape
    codes = affine.codes.reshape(n, -1, kind.width)
    if affine.type:
        floats, data = (
            t.reshape(n, codes.shape[1], -1) if t.numel() else t for t in _stored(affine)
        )
    else:
        starts = torch.arange(0, k, kind.width, device=codes.device)
        groups = starts // group_width(k, affine.group_size)
        floats = fp16_scales(affine).t()[:, groups, None].expand(-1, -1, 2)
        zeros = affine.zeros[:, groups, None].expand(-1, -1, kind.width // kind.part)
        data = _unit_bytes(kind, zeros)
        if not kind.has_offsets:
            codes = codes - zeros[..., :1] + _stored_middle(kind)  # modulo 256
    fields = {"factors": _join_factors(kind, data)} if "factors" in kind.fields else {}
    for place, name in enumerate(name for name in _FLOATS if name in kind.fields):
        values = floats[..., place, None] * _FLOATS[name]
        fields[name] = compact(values).view(torch.uint8)
    for name, (bits, stride) in kind.planes.items():
        fields[name] = _pack(codes & (1 << bits) - 1, bits, stride)
        codes = codes >> bits
    return torch.cat([fields[name] for name in kind.fields], -1).flatten(1)


def _stored(affine: Affine) -> tuple[Tensor, Tensor]:
    floats, data = scale_bytes.encode(affine)
    return floats if floats.dtype == torch.float16 else floats[:, :0], data


def decode(rows: Tensor, kind: BlockType, outer: Tensor | None = None) -> Affine:
    """From uint8 [N, bytes a row], and NVFP4's outer floats [N].

    What holds plain integers comes back so, in the widest usual groups that the scales allow.
    """
    sizes = list(kind.fields.values())
    blocks = rows.view(len(rows), -1, sum(sizes))
    fields = dict(zip(kind.fields, blocks.split(sizes, -1), strict=True))
    low, *high = (_unpack(fields[name], *how) for name, how in kind.planes.items())
    codes = (low | high[0] << kind.planes["low"][0] if high else low).flatten(1)
    halves = [_half(fields[name]) * sign for name, sign in _FLOATS.items() if name in fields]
    if kind.type is None:
        return _widest(codes ^ 128 if kind.bits == 8 else codes, halves[0].flatten(1), None, kind)
    if halves:
        floats = torch.cat(halves, -1).flatten(1)
    else:
        outer = rows.new_ones(len(rows), dtype=torch.float32) if outer is None else outer
        floats = outer[:, None][:, : kind.type.blocks(codes.shape[1])]
    data = (
        _split_factors(kind, fields["factors"]).flatten(1) if "factors" in fields else rows[:, :0]
    )
    stored = scale_bytes.StoredScales(floats, data)
    affine = scale_bytes.check(scale_bytes.decode(kind.type, codes, stored, kind.part))
    return (kind.name.endswith("_K") and _as_plain(affine, data, kind)) or affine


def _as_plain(affine: Affine, data: Tensor, kind: BlockType) -> Affine | None:
    """A K type's matrix as the plain integers that `encode` was given, if it came of such."""
    assert affine.outer is not None
    if not torch.equal(affine.outer[..., 0], affine.outer[..., -1]):
        return None
    zeros = data >> 4 if kind.name == "Q2_K" else data[:, 1::2] if kind.has_offsets else data
    if not torch.equal(data, _unit_bytes(kind, zeros)) or zeros.max() >= 1 << kind.bits:
        return None
    return _widest(affine.codes, affine.scales, zeros if kind.has_offsets else None, kind)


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


def _unit_bytes(kind: BlockType, zeros: Tensor) -> Tensor:
    """A K type's bytes for scales of 1, and these offsets."""
    ones = torch.ones_like(zeros)
    if kind.name == "Q2_K":
        return ones | zeros << 4
    return torch.stack([ones, zeros], -1).flatten(-2) if kind.has_offsets else ones


def _split_factors(kind: BlockType, field: Tensor) -> Tensor:
    """A block's field as the bytes of `scale_bytes`."""
    if kind.name == "NVFP4":  # ggml drops the sign, and reads NaN as 0
        return (field & 0x7F).masked_fill(field & 0x7F == 0x7F, 0)
    if kind.name == "Q3_K":  # six bits, stored plus 32
        return (_unpack(field[..., :8], 4, 8) | _unpack(field[..., 8:], 2, 4) << 4) - 32
    if kind.name == "IQ4_XS":
        return (_unpack(field[..., 2:], 4, 1) | _unpack(field[..., :2], 2, 1) << 4) - 32
    if kind.name not in ("Q4_K", "Q5_K"):
        return field
    # Six bits each. The last four parts keep their top bits above those of the first four.
    factors, offsets, rest = field.split(4, -1)
    factors = torch.cat([factors & 63, rest & 15 | factors >> 6 << 4], -1)
    offsets = torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], -1)
    return torch.stack([factors, offsets], -1).flatten(-2)


def _join_factors(kind: BlockType, data: Tensor) -> Tensor:
    """The inverse of `_split_factors`."""
    if kind.name in ("Q3_K", "IQ4_XS"):
        low, high = (data + 32) & 15, (data + 32) >> 4
        if kind.name == "Q3_K":
            return torch.cat([_pack(low, 4, 8), _pack(high, 2, 4)], -1)
        return torch.cat([_pack(high, 2, 1), _pack(low, 4, 1)], -1)
    if kind.name not in ("Q4_K", "Q5_K"):
        return data
    (a, b), (c, d) = (data[..., start::2].split(4, -1) for start in (0, 1))
    return torch.cat([a | b >> 4 << 6, c | d >> 4 << 6, b & 15 | d << 4], -1)
