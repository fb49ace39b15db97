"""GPTQ, and the refinement that follows it.

For a target W [N, K] and a Hessian H, each row of the quantized Q minimizes (q - w)·H·(q - w)ᵀ.
Inside, matrices are transposed to [K, N], so that the column being solved is contiguous.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, consecutive_groups, group_width, round_scales
from qsubclass.kernels.dense import matmul
from qsubclass.kernels.rounding import round_in_turn
from qsubclass.layouts.base import Activations, Layout
from qsubclass.methods import grid
from qsubclass.methods.base import Config, Fit
from qsubclass.methods.hessian import Factor, Statistics

_GRID_STEPS, _FAST_GRID_STEPS = 16, 8
_MAX_REPAIR = 0.25
"""Of a row's own size. A few tokens with huge errors would have it give up all the others."""


class Grids(NamedTuple):
    """Each group's grid, [G, N]: its values are scale · (low ... high)."""

    scales: Tensor
    low: Tensor
    high: Tensor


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
    """Columns solved between updates of the rest. Changes speed, not the result."""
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
        target = weight[rows]
        if statistics is None:  # H is the identity, so only the search for grids is left
            scales, zeros = _grids(target, torch.ones_like(target[0]), like, self)
            groups = consecutive_groups(target.shape[1], self.group_size, target.device)
            codes = (target / scales[:, groups]).round_().add_(zeros[:, groups])
            return Fit(_affine(codes.clamp_(0, (1 << self.bits) - 1), scales, zeros, like), target)
        factor = statistics.factor(self.damping)
        if (repair := statistics.repair(weight, rows, factor.ridge)) is not None:
            room = _MAX_REPAIR * target.norm(dim=1) / repair.norm(dim=1)
            target = target.addcmul(repair, room.nan_to_num_(0).clamp_(max=1)[:, None])
        return Fit(_gptq(target, statistics.hessian, factor, like, self), target, factor.damping)


def gptq_intx(
    bits: int,
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    fast: bool = False,
    **options: Any,
) -> GPTQConfig:
    """GPTQ to 2, 3, 4, 5, 6 or 8 bits. `options` are further fields of `GPTQConfig`."""
    options.update(symmetric=symmetric, layout=layout, activations=activations, fast=fast)
    return GPTQConfig(bits=bits, group_size=group_size, **options)


def gptq_int4(
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    fast: bool = False,
    **options: Any,
) -> GPTQConfig:
    """GPTQ to 4 bits. `options` are further fields of `GPTQConfig`."""
    options.update(symmetric=symmetric, layout=layout, activations=activations, fast=fast)
    return gptq_intx(4, group_size, **options)


def _gptq(
    target: Tensor, hessian: Tensor, factor: Factor, like: Affine, config: GPTQConfig
) -> Affine:
    # The grids are fixed first, so columns can be solved in any order and no g_idx results.
    order, back = factor.order, factor.order.argsort()
    scales, zeros = _grids(target, factor.pivots[back], like, config)
    low = -zeros.T.contiguous()
    grids = Grids(scales.T.contiguous(), low, low + (1 << config.bits) - 1)
    groups = consecutive_groups(len(order), config.group_size, target.device)
    wanted = target.T.contiguous()

    steps = sweep(wanted[order], factor.feedback, grids, groups[order], config.block_size)[back]
    if not config.fast:
        damped = hessian.clone()
        damped.diagonal().add_(factor.ridge)
        steps = descend(steps, wanted, damped, grids, groups, order, config.block_size)
        if not config.per_tensor:
            width = group_width(len(order), config.group_size)
            grids = grids._replace(scales=refit(steps, wanted, damped, grids.scales, groups, width))
            steps = descend(steps, wanted, damped, grids, groups, order, config.block_size)
    return _affine((steps - low[groups]).T, grids.scales.T, zeros, like)


def sweep(wanted: Tensor, feedback: Tensor, grids: Grids, groups: Tensor, block: int) -> Tensor:
    """GPTQ: q_j = round(w_j + Σ_{i<j} feedback[j, i] · (w_i - q_i)). Returns q / scale, [K, N]."""
    steps, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, len(wanted), block):
        here = slice(start, start + block)
        values = wanted[here] + matmul(feedback[here, :start], errors[:start])
        steps[here], errors[here] = round_in_turn(
            values, wanted[here], feedback[here, here], *grids, groups[here]
        )
    return steps


def descend(
    steps: Tensor,
    wanted: Tensor,
    hessian: Tensor,
    grids: Grids,
    groups: Tensor,
    order: Tensor,
    block: int,
) -> Tensor:
    """Coordinate descent: each column in turn moves to its best codes, given all the others."""
    steps = steps.clone()
    errors = wanted - steps * grids.scales[groups]
    for here in order.split(block):
        pull = hessian.index_select(0, here).div_(hessian.diagonal()[here, None])
        now = wanted.index_select(0, here).sub_(errors.index_select(0, here))
        best, moves = round_in_turn(
            matmul(pull, errors).add_(now), now, pull.index_select(1, here), *grids, groups[here]
        )
        steps.index_copy_(0, here, best)
        errors.index_add_(0, here, moves)
    return steps


def refit(
    steps: Tensor, wanted: Tensor, hessian: Tensor, scales: Tensor, groups: Tensor, width: int
) -> Tensor:
    """With the codes frozen, each group in turn moves to its least-squares scale, [G, N]."""
    scales = scales.clone()
    errors = wanted - steps * scales[groups]
    for group, scale in enumerate(scales):
        here = slice(group * width, (group + 1) * width)
        slope = (steps[here] * matmul(hessian[here], errors)).sum(0)
        curvature = (steps[here] * matmul(hessian[here, here], steps[here])).sum(0)
        # Bounded, so that a scale keeps its sign; a group of zeros (0 / 0) keeps its scale.
        ratio = (1 + slope / curvature / scale).nan_to_num_(1.0).clamp_(0.5, 2.0)
        better = (scale * ratio).bfloat16().float()
        errors[here].addcmul_(steps[here], scale - better)
        scale.copy_(better)
    return round_scales(scales)


def _grids(
    weight: Tensor, importance: Tensor, like: Affine, config: GPTQConfig
) -> tuple[Tensor, Tensor]:
    if config.per_tensor:
        return like.scales.float(), like.zeros.float()
    steps = _FAST_GRID_STEPS if config.fast else _GRID_STEPS
    return grid.search(weight, importance / importance.max(), like, config.signed_scales, steps)


def _affine(codes: Tensor, scales: Tensor, zeros: Tensor, like: Affine) -> Affine:
    codes, zeros = codes.to(torch.uint8).contiguous(), zeros.to(torch.uint8)
    return replace(like, codes=codes, scales=scales.bfloat16().contiguous(), zeros=zeros)
