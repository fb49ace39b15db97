"""The solver's inner loop, over a group's columns and over grids: a kernel where there is one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.kernels import cpu, proof
from qsubclass.kernels.ops import triton_for
from qsubclass.kernels.schemas import define
from qsubclass.number_types import look_up

_VALUES_AT_ONCE = 1 << 25

define(
    "round_columns",
    "(Tensor values, Tensor anchors, Tensor? feedback, Tensor costs, Tensor scales, "
    "Tensor shifts, Tensor? nearest, float low, float high) -> Tensor",
)


class Levels(NamedTuple):
    """The whole numbers from `low` to `high`, or else those of a `nearest_table`."""

    nearest: Tensor | None
    low: float
    high: float

    def round(self, values: Tensor) -> Tensor:
        if self.nearest is None:
            return values.round().clamp_(self.low, self.high)
        return look_up(self.nearest, values)


class Columns(NamedTuple):
    """B columns of N rows, all in float32.

    Column j aims at t_j = values_j + Σ_{i<j} feedback[j, i] · (anchors_i - q_i), and a miss costs
    costs_j · (t_j - q_j)².
    """

    values: Tensor
    """[B, N]"""
    anchors: Tensor
    """[B, N]"""
    feedback: Tensor | None
    """[B, B]"""
    costs: Tensor
    """[B]"""


class Rounded(NamedTuple):
    levels: Tensor
    """[B, N]"""
    errors: Tensor
    """[B, N]: anchors - q"""
    chosen: Tensor
    """int64 [1, N]: each row's grid"""


def round_columns(columns: Columns, scales: Tensor, shifts: Tensor, levels: Levels) -> Rounded:
    """Rounds the columns in turn, to q = level · scale - shift, on each row's cheapest grid.

    `scales` and `shifts` are [grids, N].
    """
    columns = Columns._make(t if t is None else t.contiguous() for t in columns)
    scales, shifts, count = scales.contiguous(), shifts.contiguous(), len(columns.values)
    if columns.feedback is not None and triton_for(scales.device):
        from qsubclass.kernels.triton.rounding import on_every_grid as on_gpu

        kind = scales.device, count, levels.nearest is None
        trial = partial(_trial, on_gpu, count, levels, scales.device)
        if proof.holds("GPTQ's kernel", kind, scales.device, trial):
            return _cheapest(on_gpu, columns, scales, shifts, levels)
    if scales.is_cpu and cpu.load():
        stacked = torch.ops.qsubclass.round_columns(*columns, scales, shifts, *levels)
        return Rounded(stacked[:count], stacked[count:-1], stacked[-1:].long())
    return in_pytorch(columns, scales, shifts, levels)


def _trial(
    kernel: Callable[..., tuple[Tensor, ...]], count: int, levels: Levels, device: torch.device
) -> proof.Trial:
    """With so few bits in each number, every sum is exact, and no order of them can tip a level."""
    random = torch.Generator().manual_seed(0)

    def eighths(*shape: int) -> Tensor:
        return (torch.randint(-32, 32, shape, generator=random, device="cpu") / 8).to(device)

    feedback = (eighths(count, count) > 3.6).float().tril(-1) * eighths(count, count).sign()
    values, ones = eighths(count, 40) + 1 / 32, torch.ones(2, 40, device=device)
    columns = Columns(values, levels.round(eighths(count, 40)), feedback, ones.new_ones(count))

    def results(attempt: Callable[..., tuple[Tensor, ...]]) -> Tensor:
        found, errors, costs = attempt(columns, ones, 0 * ones, levels)
        return torch.cat([found, errors, costs.log1p()[None]])

    return lambda: results(kernel), results(_on_every_grid)


def in_pytorch(columns: Columns, scales: Tensor, shifts: Tensor, levels: Levels) -> Rounded:
    """The same for any device."""
    return _cheapest(_on_every_grid, columns, scales, shifts, levels)


def _cheapest(
    attempt: Callable[..., tuple[Tensor, Tensor, Tensor]],
    columns: Columns,
    scales: Tensor,
    shifts: Tensor,
    levels: Levels,
) -> Rounded:
    chosen = torch.zeros_like(scales[:1], dtype=torch.int64)
    if len(scales) > 1:
        at_once = max(1, _VALUES_AT_ONCE // max(1, columns.values.numel()))
        some = zip(scales.split(at_once), shifts.split(at_once), strict=True)
        costs = torch.cat([attempt(columns, *grids, levels)[2] for grids in some])
        chosen = costs.nan_to_num_(torch.inf, torch.inf).argmin(0, keepdim=True)
    found, errors, _ = attempt(columns, scales.gather(0, chosen), shifts.gather(0, chosen), levels)
    return Rounded(found[:, 0], errors[:, 0], chosen)


def _on_every_grid(
    columns: Columns, scales: Tensor, shifts: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    """Levels and errors [B, grids, N], and costs [grids, N]."""
    inverses = torch.where(scales == 0, 0.0, 1 / scales)
    targets, anchors = columns.values[:, None].repeat(1, len(scales), 1), columns.anchors[:, None]
    found, errors = torch.empty_like(targets), torch.empty_like(targets)
    for j in [slice(None)] if columns.feedback is None else range(len(targets)):
        if columns.feedback is not None and isinstance(j, int):
            targets[j].view(-1).addmv_(errors[:j].flatten(1).T, columns.feedback[j, :j])
        found[j] = levels.round((targets[j] + shifts) * inverses)
        errors[j] = anchors[j] - (found[j] * scales - shifts)
    misses = targets.sub_(found * scales - shifts).square_()
    return found, errors, (columns.costs @ misses.flatten(1)).view(scales.shape)
