"""The grids that a group may get: its plain min/max one, and those that the solver tries."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.affine import Affine, round_scales, spread_outer, to_groups
from qsubclass.kernels.rounding import Levels
from qsubclass.number_types import NumberType, nearest, nearest_place, nearest_table

# The narrowest and widest grid tried, relative to the group's extremes: by name, or else by bits.
_SPANS: dict[object, tuple[float, float]] = {
    2: (0.35, 0.85),
    3: (0.65, 1.1),
    4: (0.8, 1.15),
    5: (0.88, 1.12),
    6: (0.93, 1.1),
    8: (0.98, 1.05),
    "bell2": (0.48, 0.8),
    "bell3": (0.72, 1.02),
    "bell4": (0.86, 1.1),
    "bell5": (0.9, 1.12),
    "q2_k": (0.55, 1.0),
    "nvfp4": (0.85, 1.6),
    "mxfp4": (0.7, 1.8),
}
_NUDGES = (-0.375, -0.125, 0.125, 0.375)
"""In steps: where a grid with an offset is tried, around the middle of its group"""
_E4M3_RANGE = 0.5, 256.0
"""Of NVFP4's scales before any search. The room around lets joined layers share an outer float."""


class Grid(NamedTuple):
    """Values are (level - zero) * scale - offset. Each tensor is float32 [..., N]."""

    scales: Tensor
    zeros: Tensor
    offsets: Tensor

    @property
    def shifts(self) -> Tensor:
        return torch.addcmul(self.offsets, self.zeros, self.scales)


def round_to_type(weight: Tensor, type: NumberType, group_size: int) -> Affine:
    """Plain min/max rounding of an [N, K] matrix."""
    groups = to_groups(weight.detach().float(), group_size)
    low, high = _extremes(groups, -1)
    zeros = torch.full_like(low, (type.zero_points - 1) // 2)
    scales, offsets = _just_holding(low, high, type, zeros)
    if type.code == "floats" and type.shared_rows > 1:
        runs = F.pad(scales, (0, 0, 0, -len(scales) % type.shared_rows))
        largest = runs.unflatten(0, (-1, type.shared_rows)).amax(1)
        scales = largest.repeat_interleave(type.shared_rows, 0)[: len(scales)]
    if type.code == "e8m0":
        scales = scales * (9 / 7)  # as other writers do, cut off a seventh of the range at most
    outer = _outer(scales, offsets, type, group_size)
    under = None if outer is None else spread_outer(outer, type, group_size, scales.shape[1])
    scales = _storable(scales, type, under, 0)
    offsets = None if offsets is None else _storable(offsets, type, under, 1)
    shifts = zeros * scales + (0 if offsets is None else offsets)
    steps = (groups + shifts[..., None]) * torch.where(scales == 0, 0.0, 1 / scales)[..., None]
    codes = nearest_place(steps, type.levels).flatten(1)[:, : weight.shape[1]].contiguous()
    more = {"zeros": zeros.to(torch.uint8), "offsets": offsets, "outer": outer}
    return Affine.of_type(type, codes, scales, group_size, **more)


class Grids:
    """Every group's grid as the solver has it so far, and the others that it could have.

    `like` is the weight's plain rounding. With `fixed`, its grids are the only ones.
    """

    def __init__(self, like: Affine, fixed: bool, signed: bool, sizes: int) -> None:
        type, middle = like.type, 1 << like.bits - 1
        self.fixed, self._signed = fixed, type.signed_scales if type else signed
        narrowest, widest = _SPANS.get(type and type.name) or _SPANS[like.bits]
        if type and type.code in ("nibbles", "shifted") and not fixed:
            like = _with_outer_times(like, min(1.0, (narrowest + 3 * widest) / 4))
        if type and type.code in ("shifted", "e8m0"):  # whose scales come in coarse steps
            sizes = sizes * 3 // 8
        elif type and type.has_offsets:
            sizes = sizes * 5 // 8
        self._like, self._outer = like, like.outer_by_group() if like.outer is not None else None
        self._spans = torch.linspace(narrowest, widest, sizes, device=like.codes.device)[:, None]
        ends: tuple[float, float] = type.extremes if type else (-middle, middle - 1)
        self._low, self._high = ends
        is_even = not type or type.levels == tuple(range(int(self._low), int(self._high) + 1))
        table = None if is_even or not type else nearest_table(type.levels, like.codes.device)[0]
        self.levels = Levels(table, self._low, self._high)
        zeros = like.zeros.float() - (0 if type else middle)
        offsets = torch.zeros_like(zeros) if like.offsets is None else like.offsets
        self._all = Grid._make(
            t.T.float().clone(memory_format=torch.contiguous_format)
            for t in (like.scales, zeros, offsets)
        )

    def __getitem__(self, group: int) -> Grid:
        """[1, N] views."""
        return Grid._make(tensor[group : group + 1] for tensor in self._all)

    def choose(self, group: int, candidates: Grid, chosen: Tensor) -> None:
        for ours, theirs in zip(self[group], candidates, strict=True):
            ours.copy_(theirs.gather(0, chosen))

    def candidates(self, group: int, values: Tensor) -> Grid:
        """[C, N], for a group whose columns are `values` [width, N]."""
        if self.fixed:
            return self[group]
        like, (low, high) = self._like, _extremes(values, 0)
        top = self._high - self._low
        if like.offsets is not None or not like.symmetric:
            sizes = self.storable(group, self._spans * (high / top - low / top))
            centred = top / 2 * sizes - (low / 2 + high / 2)  # the offset that centres the grid
            if like.offsets is not None:
                offsets = torch.cat([centred + nudge * sizes for nudge in _NUDGES])
                offsets = self.storable(group, offsets.clamp_(min=0), 1)
                return Grid(sizes.repeat(len(_NUDGES), 1), torch.zeros_like(offsets), offsets)
            below = (centred / sizes).floor()
            zeros = torch.cat([below, below + 1]).clamp_(0, top).add_(self._low)
            return Grid(sizes.repeat(2, 1), zeros, torch.zeros_like(zeros))
        count = like.type.zero_points if like.type else 1
        both = _holding(low, high, self._low - (count - 1) / 2, self._high - (count - 1) / 2)
        sizes = self.storable(group, torch.cat([self._spans * s for s in both[: 1 + self._signed]]))
        zeros = torch.arange(count, dtype=sizes.dtype, device=sizes.device).repeat_interleave(
            len(sizes)
        )
        sizes = sizes.repeat(count, 1)
        return Grid(sizes, zeros[:, None].expand_as(sizes), torch.zeros_like(sizes))

    def storable(self, group: int, values: Tensor, which: int = 0) -> Tensor:
        """The nearest scales to `values` [..., N] that the group can have; or with 1, offsets."""
        outer = None if self._outer is None else self._outer[:, group]
        return _storable(values, self._like.type, outer, which)

    def affine(self, levels: Tensor) -> Affine:
        """The weight that has these levels [N, K]."""
        like, (scales, zeros, offsets) = self._like, (t.T.contiguous() for t in self._all)
        if self.levels.nearest is None:
            codes = levels.sub(self._low).to(torch.uint8).contiguous()
        else:
            assert like.type is not None
            codes = nearest_place(levels, like.type.levels)
        if like.type is None:
            zeros, scales = zeros - self._low, round_scales(scales).bfloat16()
        held = None if like.offsets is None else offsets
        return replace(like, codes=codes, scales=scales, zeros=zeros.to(torch.uint8), offsets=held)


def _extremes(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return values.amin(axis).clamp_(max=0), values.amax(axis).clamp_(min=0)


def _holding(
    low: Tensor, high: Tensor, least: Tensor | float, most: Tensor | float
) -> list[Tensor]:
    """The positive and the negative scale at which levels `least` to `most` just hold a group."""
    return [torch.maximum(low / least, high / most), torch.minimum(high / least, low / most)]


def _just_holding(
    low: Tensor, high: Tensor, type: NumberType, zeros: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Scales, and any offsets."""
    least, most = type.extremes
    if type.has_offsets:
        return high / most - low / most, -low
    positive, negative = _holding(low, high, least - zeros, most - zeros)
    return (
        positive.where(positive <= -negative, negative) if type.signed_scales else positive
    ), None


def _outer(
    scales: Tensor, offsets: Tensor | None, type: NumberType, group_size: int
) -> Tensor | None:
    """The least floats under which bytes reach these values."""
    if not type.block:
        return None
    sizes = torch.stack([t.abs() for t in (scales, offsets) if t is not None], 1)
    largest = to_groups(sizes, -1 if type.block == -1 else type.block // group_size).amax(-1).mT
    if type.code == "e4m3":  # a power of two, so that dividing by it and multiplying agree
        exponent = (largest.amax() / _E4M3_RANGE[1]).log2().ceil().clamp(-100, 100)
        return exponent.exp2().repeat(largest.shape)
    return _in_dtype(largest / max(type.factors), type.floats).clamp_(min=_least(type.floats))


def _with_outer_times(like: Affine, factor: float) -> Affine:
    assert like.type is not None and like.outer is not None
    dtype = like.type.floats
    return replace(like, outer=_in_dtype(like.outer * factor, dtype).clamp_(min=_least(dtype)))


def _storable(values: Tensor, type: NumberType | None, outer: Tensor | None, which: int) -> Tensor:
    if type is None or (type.code == "floats" and type.floats != torch.float16):
        # An all-zero group gets the least scale that fp16 holds: some readers divide by the scale.
        return round_scales(torch.where(values.abs() > 1e-35, values, 2.0**-24))
    if type.code == "floats":
        return _in_dtype(values, type.floats)
    if outer is None:
        return nearest(values.clamp(min=2.0**-100), type.factors)
    unit = outer[..., which]
    if type.code == "e4m3":
        return nearest((values / unit).clamp_(min=_E4M3_RANGE[0]), type.factors).mul_(unit)
    factors = (values / unit).round_().clamp_(min(type.factors), max(type.factors))
    if which == 0:  # a group whose scale is 0 would lose all its weights
        factors = torch.where(factors == 0, values.sign(), factors)
    return factors.mul_(unit)


def _in_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = values.to(dtype).float()
    if not values.is_meta and math.isinf(narrow.abs().max()):
        raise OverflowError(f"its weights are too large for this type's {dtype} scales")
    return narrow


def _least(dtype: torch.dtype) -> float:
    return 2.0**-24 if dtype == torch.float16 else 2.0**-100
