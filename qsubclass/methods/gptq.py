"""GPTQ, and the refinement that follows it.

For a target W [N, K] and a Hessian H, each row of the quantized Q minimizes (q - w)·H·(q - w)ᵀ.
Inside, matrices are transposed to [K, N] and their columns are in the order of solving, which keeps
each group together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import Affine, group_width
from qsubclass.kernels.dense import matmul
from qsubclass.kernels.rounding import Columns, round_columns
from qsubclass.layouts.base import Activations, Layout
from qsubclass.methods.base import Config, Fit, grid_of
from qsubclass.methods.factors import Factor
from qsubclass.methods.grid import Grids
from qsubclass.methods.hessian import Statistics

_SIZES, _FAST_SIZES = 16, 8
"""Of scale, that a group tries"""
_AT_ONCE = 128
"""The most columns in one call of the kernel"""
_MAX_REPAIR = 0.25
"""Of a row's own size. A few tokens with huge errors would have it give up all the others."""


@dataclass(frozen=True, kw_only=True)
class GPTQConfig(Config):
    """Choose codes that keep each layer's output, not its weights, close to the original."""

    method = "gptq"
    wants_statistics = True

    fast: bool = False
    """Drop the float reference forward and the refinement."""
    damping: float = 0.01
    """Share of the Hessian's mean diagonal added to it. Raised, and reported, where that helps."""
    block_size: int = 128
    """The fewest columns solved between updates of the rest. Changes speed, not the result."""
    weigh_tokens: bool = False
    """Weigh the tokens that matter most, which a backward pass finds. Never with `fast`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.damping, int | float) or not 0 <= self.damping < float("inf"):
            raise ValueError(f"damping must be a number from 0 up, not {self.damping!r}")
        if type(self.block_size) is not int or self.block_size < 1:
            raise ValueError(f"block_size must be a positive integer, not {self.block_size!r}")

    @property
    def wants_references(self) -> bool:
        return not self.fast

    @property
    def wants_token_weights(self) -> bool:
        return self.weigh_tokens and not self.fast

    def fit(self, weight: Tensor, rows: slice, statistics: Statistics | None, like: Affine) -> Fit:
        target, width = weight[rows], group_width(weight.shape[1], self.group_size)
        fixed = self.per_tensor or self.type in ("fp8", "fp8_block")  # a float needs no search
        grids = Grids(like, fixed, self.signed_scales, _FAST_SIZES if self.fast else _SIZES)
        if statistics is None:  # H is the identity, so only the search for grids is left
            return Fit(grids.affine(search(target.T.contiguous(), grids, width).T), target)
        factor = statistics.factor(self.damping, width)
        if (repair := statistics.repair(weight, rows, self.damping)) is not None:
            room = _MAX_REPAIR * target.norm(dim=1) / repair.norm(dim=1)
            target = target.addcmul(repair, room.nan_to_num_(0).clamp_(max=1)[:, None])
        wanted = target.T.contiguous().index_select(0, factor.order)
        block = max(self.block_size, len(wanted) // 32)
        levels, errors = sweep(wanted, factor, grids, width, block)
        if not self.fast:
            refine(levels, errors, statistics.hessian, factor, grids, width, block)
        affine = grids.affine(levels.index_select(0, factor.order.argsort()).T)
        return Fit(affine, target, factor)


def gptq(
    type: str,
    *,
    activations: Activations = None,
    rotate: bool | int = False,
    fast: bool = False,
    **options: Any,
) -> GPTQConfig:
    """GPTQ to a named number type, such as "iq4_xs" or "nvfp4".

    `options` are further fields of `GPTQConfig`.
    """
    options.update(activations=activations, rotate=rotate, fast=fast)
    return GPTQConfig(**grid_of(type) | options)


def gptq_intx(
    bits: int,
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    rotate: bool | int = False,
    fast: bool = False,
    **options: Any,
) -> GPTQConfig:
    """GPTQ to 2, 3, 4, 5, 6 or 8 bits. `options` are further fields of `GPTQConfig`."""
    options.update(symmetric=symmetric, layout=layout, activations=activations, fast=fast)
    return GPTQConfig(bits=bits, group_size=group_size, rotate=rotate, **options)


def gptq_int4(
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    rotate: bool | int = False,
    fast: bool = False,
    **options: Any,
) -> GPTQConfig:
    """GPTQ to 4 bits. `options` are further fields of `GPTQConfig`."""
    options.update(symmetric=symmetric, layout=layout, activations=activations, fast=fast)
    return gptq_intx(4, group_size, rotate=rotate, **options)


def search(wanted: Tensor, grids: Grids, width: int) -> Tensor:
    """The levels on each group's best grid, where errors count alike and none is made up for."""
    groups = enumerate(wanted.split(width))
    ones = torch.ones_like(wanted[:width, 0])
    return torch.cat([_choose(grids, g, Columns(w, w, None, ones[: len(w)]))[0] for g, w in groups])


def sweep(
    wanted: Tensor, factor: Factor, grids: Grids, width: int, block: int
) -> tuple[Tensor, Tensor]:
    """GPTQ: q_j = round(w_j + Σ_{i<j} feedback[j, i] · (w_i - q_i)). Gives levels, and w - q.

    When its turn comes, a group is solved on each of its candidate grids, and each row keeps the
    one that cost least. So a grid is chosen for the very values that it has to round.
    """
    levels, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    feedback, costs, start, end = factor.feedback, factor.pivots / factor.pivots.max(), 0, 0
    for group, whole in _groups(factor.order, width):
        if is_long := whole.stop - whole.start > _AT_ONCE:  # too slow to solve many times
            _choose(grids, group, Columns(wanted[whole], wanted[whole], None, costs[whole]))
        for here in _pieces(whole):
            if here.stop > end:
                start, end = here.start, max(here.stop, here.start + block)
                pushed = matmul(feedback[start:end, :start], errors[:start], rough=True)
                pushed += wanted[start:end]
            recent = slice(start, here.start)
            values = pushed[here.start - start : here.stop - start]
            values = values.addmm(feedback[here, recent], errors[recent])
            columns = Columns(values, wanted[here], feedback[here, here], costs[here])
            levels[here], errors[here] = (_round if is_long else _choose)(grids, group, columns)
    return levels, errors


def refine(
    levels: Tensor,
    errors: Tensor,
    hessian: Tensor,
    factor: Factor,
    grids: Grids,
    width: int,
    block: int,
) -> None:
    """Coordinate descent, in place: given all else, each scale and column moves to its best."""
    order, start, end = factor.order, 0, 0
    for group, whole in _groups(order, width):
        if whole.stop > end:
            start, end = whole.start, max(whole.stop, whole.start + block)
            rows = hessian.index_select(0, order[start:end]).index_select(1, order)
            rows.diagonal(start).add_(factor.ridge)
            pulls = matmul(rows, errors, rough=True)  # half the gradient, with its sign turned

        own, grid = slice(whole.start - start, whole.stop - start), grids[group]
        if not grids.fixed:
            steps = levels[whole] - grid.zeros
            moved = matmul(rows[own.start :, whole], steps)
            slope, curvature = (steps * pulls[own]).sum(0), (steps * moved[: len(steps)]).sum(0)
            # Bounded, so that a scale keeps its sign; a group of zeros (0 / 0) keeps its scale.
            ratio = (1 + slope / curvature / grid.scales).nan_to_num_(1.0).clamp_(0.5, 2.0)
            better = grids.storable(group, grid.scales * ratio)
            errors[whole].addcmul_(steps, grid.scales - better)
            pulls[own.start :].addcmul_(moved, grid.scales - better)
            grid.scales.copy_(better)

        for here in _pieces(whole):
            own = slice(here.start - start, here.stop - start)
            diagonal = rows[own, here].diagonal()
            now = (levels[here] - grid.zeros).mul_(grid.scales).sub_(grid.offsets)
            values = now.addcdiv(pulls[own], diagonal[:, None])
            columns = Columns(values, now, rows[own, here] / diagonal[:, None], diagonal)
            levels[here], moves = _round(grids, group, columns)
            errors[here] += moves
            pulls[own.stop :].addmm_(rows[own.stop :, here], moves)


def _choose(grids: Grids, group: int, columns: Columns) -> tuple[Tensor, Tensor]:
    candidates = grids.candidates(group, columns.values)
    levels, errors, chosen = round_columns(
        columns, candidates.scales, candidates.shifts, grids.levels
    )
    grids.choose(group, candidates, chosen)
    return levels, errors


def _round(grids: Grids, group: int, columns: Columns) -> tuple[Tensor, Tensor]:
    return round_columns(columns, grids[group].scales, grids[group].shifts, grids.levels)[:2]


def _groups(order: Tensor, width: int) -> Iterator[tuple[int, slice]]:
    """Each group's number, and where its columns lie in `order`."""
    numbers, counts = (order // width).cpu().unique_consecutive(return_counts=True)
    ends = counts.cumsum(0).tolist()
    return zip(numbers.tolist(), map(slice, [0, *ends], ends), strict=True)


def _pieces(whole: slice) -> Iterator[slice]:
    starts = range(whole.start, whole.stop, _AT_ONCE)
    return (slice(start, min(start + _AT_ONCE, whole.stop)) for start in starts)
