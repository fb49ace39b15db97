"""The number types beyond plain integers. Each is a row of data.

A weight of such a type is W = (T[q] - z) * s - m. T is the type's table of levels. A group's scale
s is a float, or else a byte's value times an *outer* float that several groups share. Some types
give a group a small zero point z, and some an offset m, which is stored as s is.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

ScaleCode = Literal["floats", "integer", "shifted", "pairs", "nibbles", "e4m3", "e8m0"]
"""What a group stores: floats; a signed integer; 4 * that + z; unsigned integers for s and for m,
in two bytes or in one; or a float of one byte."""


@dataclass(frozen=True)
class NumberType:
    name: str
    bits: int
    levels: tuple[float, ...]
    """T: what each code stands for"""
    group_size: int
    code: ScaleCode
    floats: torch.dtype
    """The dtype of the outer floats, or of scales that are floats themselves"""
    block: int = 0
    """Columns under one outer float: -1 for a whole row, and 0 if there is none"""
    scale_bits: int = 8
    has_offsets: bool = False
    signed_scales: bool = True
    shared_rows: int = 1
    """Rows that other programs give one float: -1 for all. We repeat it for each row."""
    any_group: bool = False
    """Whether `group_size` is only the usual one, and any multiple of 32 will do"""

    def __repr__(self) -> str:
        return repr(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return type_named, (self.name,)

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        usable = [level for level in self.levels if not math.isnan(level)]
        return min(usable), max(usable)

    @property
    def zero_points(self) -> int:
        return 4 if self.code == "shifted" else 1

    @property
    def factors(self) -> tuple[float, ...]:
        """What a scale's byte can stand for, by the byte's unsigned value."""
        if self.code == "e4m3":
            return E4M3[:0x7F]
        if self.code == "e8m0":
            return tuple(2.0 ** (byte - 127) for byte in range(255))
        half = 1 << self.scale_bits - 1
        return _whole(-half, half) if self.signed_scales else _whole(0, 2 * half)

    def blocks(self, k: int) -> int:
        """Outer floats in a row of K columns."""
        return 1 if self.block == -1 else -(-k // self.block) if self.block else 0

    def stored_counts(self, k: int, groups: int) -> tuple[int, int]:
        """How many floats, and how many bytes, a row's scales take."""
        floats = groups if self.code == "floats" else self.blocks(k)
        return floats * (1 + self.has_offsets), groups * {"floats": 0, "pairs": 2}.get(self.code, 1)

    def values_of(self, codes: Tensor) -> Tensor:
        """T[codes], in float32."""
        return values_at(self.levels, codes)


def values_at(table: tuple[float, ...], codes: Tensor) -> Tensor:
    if type(codes) is Tensor:
        values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    else:  # while an exported program is lowered, its graph can gain no constant
        values = torch.cat([codes.new_full((1,), value, dtype=torch.float32) for value in table])
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


def _whole(low: int, end: int) -> tuple[float, ...]:
    return tuple(map(float, range(low, end)))


def _small_float(exponent_bits: int, mantissa_bits: int) -> tuple[float, ...]:
    """The value of each code of a float with a sign, subnormal numbers and no infinity."""
    bias, steps = (1 << exponent_bits - 1) - 1, 1 << mantissa_bits
    fields = (divmod(code, steps) for code in range(steps << exponent_bits))
    sizes = [(bool(e) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    return *sizes, *(-size for size in sizes)


E2M1 = _small_float(2, 1)
E4M3 = tuple(math.nan if abs(level) > 448 else level for level in _small_float(4, 3))

# fmt: off
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# Our own levels, fitted to normal values under the solver's search for grids. Their spans are as
# narrow as costs little: without VNNI, a span of S allows 127 / S products in a 16-bit sum. At 6
# bits and more, a table would cost more time than it gains. Saved weights depend on these numbers.
_BELLS = {
    2: (-3, 0, 3, 7),
    3: (-13, -8, -4, 0, 3, 7, 11, 18),
    4: (-29, -23, -18, -14, -10, -7, -4, 0, 3, 6, 9, 12, 15, 19, 24, 34),
    5: (-64, -51, -46, -41, -36, -32, -28, -25, -21, -18, -14, -11, -8, -6, -3, 0,
        3, 6, 9, 12, 15, 18, 21, 24, 27, 31, 35, 39, 43, 49, 56, 63),
    6: _whole(-30, 34),
    8: _whole(-126, 130),
}
_F16, _F32 = torch.float16, torch.float32
_WITH_OFFSETS = {"has_offsets": True, "signed_scales": False}

TYPES = {one.name: one for one in (
    *(NumberType(f"bell{bits}", bits, levels, 64, "shifted", torch.bfloat16, -1, 6, any_group=True)
      for bits, levels in _BELLS.items()),
    NumberType("iq4_nl", 4, _IQ4, 32, "floats", _F16),
    NumberType("iq4_xs", 4, _IQ4, 32, "integer", _F16, 256, 6),
    NumberType("q2_k", 2, _whole(0, 4), 16, "nibbles", _F16, 256, 4, **_WITH_OFFSETS),
    NumberType("q3_k", 3, _whole(-4, 4), 16, "integer", _F16, 256, 6),
    NumberType("q4_k", 4, _whole(0, 16), 32, "pairs", _F16, 256, 6, **_WITH_OFFSETS),
    NumberType("q5_k", 5, _whole(0, 32), 32, "pairs", _F16, 256, 6, **_WITH_OFFSETS),
    NumberType("q6_k", 6, _whole(-32, 32), 16, "integer", _F16, 256),
    NumberType("q4_1", 4, _whole(0, 16), 32, "floats", _F16, **_WITH_OFFSETS),
    NumberType("q5_1", 5, _whole(0, 32), 32, "floats", _F16, **_WITH_OFFSETS),
    NumberType("nvfp4", 4, E2M1, 16, "e4m3", _F32, -1, signed_scales=False, shared_rows=-1),
    NumberType("mxfp4", 4, E2M1, 32, "e8m0", _F32, signed_scales=False),
    NumberType("nf4", 4, _NF4, 64, "floats", _F32, signed_scales=False, any_group=True),
    NumberType("fp8", 8, E4M3, -1, "floats", _F32, signed_scales=False),
    NumberType("fp8_block", 8, E4M3, 128, "floats", _F32, signed_scales=False, shared_rows=128,
               any_group=True),
)}
# fmt: on


def type_named(name: object) -> NumberType:
    if str(name).lower() not in TYPES:
        raise ValueError(f"the number type must be one of {', '.join(TYPES)}, not {name!r}")
    return TYPES[str(name).lower()]


@functools.lru_cache(64)
def nearest_table(levels: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The nearest level, and its place in `levels`, for each value of a float32's top 16 bits.

    That is exact wherever the levels' midpoints are bfloat16 values: for all but NF4's.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        usable = {level: place for place, level in reversed(list(enumerate(levels)))}
        rising = sorted(level for level in usable if not math.isnan(level))
        values = torch.tensor(rising, dtype=torch.float64)
        middles = (torch.arange(1 << 16) << 16 | 0x8000).int().view(torch.float32).nan_to_num()
        ranks = torch.bucketize(middles.double(), (values[1:] + values[:-1]) / 2)
        places = torch.tensor([usable[level] for level in rising], dtype=torch.uint8)
        return values.float()[ranks].to(device), places[ranks].to(device)


def _top_bits(values: Tensor) -> Tensor:
    return (
        values.float().contiguous().view(torch.int32).bitwise_right_shift(16).bitwise_and_(0xFFFF)
    )


def look_up(table: Tensor, values: Tensor) -> Tensor:
    """One of `nearest_table`'s tables, at each of the values."""
    return table.index_select(0, _top_bits(values).flatten()).view(values.shape)


def nearest(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    """The level that is nearest to each value, in float32."""
    return look_up(nearest_table(levels, values.device)[0], values)


def nearest_place(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    """Its place in `levels`, as uint8."""
    return look_up(nearest_table(levels, values.device)[1], values)
