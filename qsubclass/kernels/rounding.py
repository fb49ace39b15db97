"""The solver's inner loops, over a block's columns and over grids: a kernel where there is one."""

import torch
from torch import Tensor

from qsubclass.kernels import cpu
from qsubclass.kernels.ops import triton_for
from qsubclass.kernels.schemas import define

define(
    "round_in_turn",
    "(Tensor values, Tensor anchors, Tensor feedback, Tensor scales, Tensor lows, "
    "Tensor highs, Tensor groups) -> Tensor",
)
define(
    "grid_errors",
    "(Tensor values, Tensor costs, Tensor inverses, Tensor points, int top) -> Tensor",
)


def round_in_turn(
    values: Tensor,
    anchors: Tensor,
    feedback: Tensor,
    scales: Tensor,
    lows: Tensor,
    highs: Tensor,
    groups: Tensor,
) -> tuple[Tensor, Tensor]:
    """q_j = round(values_j + Σ_{i<j} feedback[j, i] · (anchors_i - q_i)), in float32.

    `values` and `anchors` are [block, N], and `feedback` [block, block]. Column j's grid is row
    groups[j] of `scales`, `lows` and `highs` [G, N]. Returns q / scale and anchors - q.
    """
    inputs = [
        t.contiguous() for t in (values, anchors, feedback, scales, lows, highs, groups.long())
    ]
    if triton_for(values.device):
        from qsubclass.kernels.triton import rounding

        return rounding.round_in_turn(*inputs)
    if values.is_cpu and cpu.load():
        return torch.ops.qsubclass.round_in_turn(*inputs).unbind()
    return column_by_column(*inputs)


def column_by_column(
    values: Tensor,
    anchors: Tensor,
    feedback: Tensor,
    scales: Tensor,
    lows: Tensor,
    highs: Tensor,
    groups: Tensor,
) -> tuple[Tensor, Tensor]:
    """The same in plain PyTorch, for any device."""
    steps, errors = values.clone(), torch.empty_like(values)
    columns = zip(steps, anchors, errors, groups.tolist(), strict=True)
    for j, (step, anchor, error, group) in enumerate(columns):
        step.addmv_(errors[:j].T, feedback[j, :j])
        step.div_(scales[group]).round_().clamp_(lows[group], highs[group])
        torch.addcmul(anchor, step, scales[group], value=-1, out=error)
    return steps, errors


def grid_errors(
    values: Tensor, costs: Tensor, inverses: Tensor, points: Tensor, top: int
) -> Tensor:
    """[C, G, N]: Σ_j costs[g, j] · (rounding error at j, in steps)², for each of C grids.

    `values` is [G, width, N]. A grid maps it to values · inverses + points, [C, G, N] each, and
    rounds that to 0 ... top.
    """
    if values.is_cpu and cpu.load():
        inputs = (t.contiguous() for t in (values, costs, inverses, points))
        return torch.ops.qsubclass.grid_errors(*inputs, top)
    return grid_by_grid(values, costs, inverses, points, top)


def grid_by_grid(
    values: Tensor, costs: Tensor, inverses: Tensor, points: Tensor, top: int
) -> Tensor:
    """The same in plain PyTorch, for any device."""
    exact, rounded, errors = torch.empty_like(values), torch.empty_like(values), []
    for inverse, point in zip(inverses, points, strict=True):
        torch.addcmul(point[:, None], values, inverse[:, None], out=exact)
        torch.round(exact, out=rounded).clamp_(0, top).sub_(exact)
        errors.append(torch.bmm(costs[:, None], rounded.mul_(rounded))[:, 0])
    return torch.stack(errors)
