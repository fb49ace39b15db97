"""Factoring a Hessian, with the ridges that do best on held-out tokens."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import to_groups
from qsubclass.kernels.dense import add_product_, matmul

SKETCH_ROWS = 256
_PROBES, _BAND = 64, 256
_MIN_PIVOT = 1e-6
_MAX_DAMPING = 16.0
_SAFE_RIDGE = 0.1  # times the mean of diag(H)
_OUTLIER = 100  # times the median of diag(H)
_WIDE = 1024
"""From this many columns, factorizations are slow enough to be worth saving"""


class Ridges(NamedTuple):
    level: float
    """What a damping of 1 adds to the diagonal"""
    ladder: list[float]
    """The best damping for GPTQ, and larger ones in case H does not factor with that"""
    unseen: float
    """What a unit of squared error in every column would cost on as many tokens that H lacks"""
    optimism: float
    """How many times larger GPTQ's error is on other tokens than on those in H"""
    for_repair: float
    share: float
    """How much of the regression's answer to take"""


@dataclass(frozen=True, eq=False)
class Factor:
    """The damped Hessian as Lᵀ·diag(pivots)·L, with its columns in the order of solving."""

    order: Tensor
    """int64 [K]: groups by their largest diag(H), falling, and likewise the columns of each"""
    feedback: Tensor
    """[K, K] L, unit lower triangular: how much of column i's error column j > i takes over"""
    pivots: Tensor
    """[K]: what a unit of squared rounding error costs in each column"""
    ridge: float
    """What was added to H's diagonal"""
    damping: float
    unseen: float
    optimism: float
    """These two as in `Ridges`"""

    @functools.cached_property
    def sketch(self) -> Tensor:
        """[SKETCH_ROWS, K] S, for which ‖S·d‖² is d·H·dᵀ, damped, give or take a tenth."""
        mixes = normal(SKETCH_ROWS, len(self.order)).to(self.pivots) * self.pivots.sqrt()
        return matmul(mixes / SKETCH_ROWS**0.5, self.feedback, rough=True)


def level_of(diagonal: Tensor) -> float:
    """Its mean. A few massive channels must not set a damping that drowns all the others."""
    return diagonal.clamp(max=_OUTLIER * diagonal[diagonal > 0].median()).mean().item()


def factorize(hessian: Tensor, ridges: Ridges, width: int) -> Factor:
    # GPTQ's usual U, the upper Cholesky factor of H⁻¹, is the inverse of H's own factor taken from
    # the last column backwards. Working with that directly needs no inverse.
    diagonal = hessian.diagonal()
    ranks = to_groups(diagonal, width).amax(-1).argsort(descending=True, stable=True).argsort()
    order = diagonal.argsort(descending=True, stable=True)
    order = order[ranks[order // width].argsort(stable=True)]
    backwards = _reordered(hessian, order.flip(0))
    for damping in ridges.ladder:
        if (lower := cholesky(backwards, damping * ridges.level)) is not None:
            break
    else:
        raise OverflowError("its inputs are too large for a float32 Hessian")
    del backwards
    roots = lower.diagonal().clone()
    feedback = lower.div_(roots).T.flip(0, 1).contiguous()
    ridge = damping * ridges.level
    return Factor(
        order, feedback, roots.square().flip(0), ridge, damping, ridges.unseen, ridges.optimism
    )


def choose_ridges(parts: Tensor, sketches: Tensor | None, tokens: int, damping: float) -> Ridges:
    """`parts` are the fitted and the held-out tokens' H, and `sketches` a few mixes of their EᵀX̃.

    Each step of a ladder is one factorization of the first, on which both uses are judged. The best
    ridge hardly depends on the number of tokens, so the part's serves the whole.
    """
    diagonals, k = parts.diagonal(dim1=1, dim2=2), parts.shape[1]
    diagonal = diagonals.sum(0)
    level, share = level_of(diagonal), (diagonals[0].sum() / diagonal.sum()).item()
    ladder = [damping if tokens >= k else max(damping, 0.1)]
    while ladder[-1] < _MAX_DAMPING:
        ladder.append(max(4 * ladder[-1], 0.01))
    if k >= _WIDE:  # with so few tokens, less never wins
        ladder = [step for step in ladder if step >= 0.1 * k / tokens] or ladder[-1:]
    if not 0 < share < 1:
        return Ridges(level, ladder, 0.0, 1.0, 0.0, 0.0)

    backwards = diagonal.argsort(descending=True, stable=True).flip(0)
    fitted, held = (_reordered(part, backwards) for part in parts)
    probes, enough = _probes(diagonal[backwards], level), 0.03 if k >= _WIDE else 0.005
    best, least, seen, rising = 0, float("inf"), 0.0, True
    repair, most, repairing = (0.0, 0.0), 0.0, sketches is not None
    for index, step in enumerate(ladder):
        if not (rising or repairing):
            break
        lower = None  # before the next takes as much memory
        if (lower := cholesky(fitted, step * level)) is None:
            continue
        if rising:
            cost = _cost(lower, held, probes)
            rising = cost < (1 - enough) * least or (k < _WIDE and cost <= least)
            if cost < 0.995 * least:
                best, least, seen = index, cost, _cost(lower, fitted, probes) / share
        if repairing and sketches is not None:
            taken, gain = _repair(lower, held, sketches[..., backwards])
            repairing = gain > (1 + 3 * enough) * most or (not most and index <= best + 2)
            if gain > most:
                repair, most = (step * level, taken), gain
    unseen = least / (1 - share) if least < float("inf") else 0.0
    optimism = max(1.0, unseen / seen) ** share if seen > 0 else 1.0  # all the tokens overfit less
    return Ridges(level, ladder[best:], unseen, optimism, *repair)


def _probes(diagonal: Tensor, level: float) -> Tensor:
    """Stand-ins for rounding errors. The grid search fits a massive channel's weights closely."""
    sizes = (_OUTLIER * level / diagonal).clamp(max=1).sqrt()
    return normal(len(diagonal), _PROBES).to(diagonal) * sizes[:, None]


def _cost(lower: Tensor, hessian: Tensor, probes: Tensor) -> float:
    """GPTQ turns rounding errors e, which are as good as random, into weight errors L⁻¹·e."""
    errors = torch.linalg.solve_triangular(lower.T, probes * lower.diagonal()[:, None], upper=True)
    return (matmul(errors.T, hessian) * errors.T).sum().item() / _PROBES


def _repair(lower: Tensor, held: Tensor, sketches: Tensor) -> tuple[float, float]:
    """The share of the fit to take, and how much error that removes from the held-out tokens."""
    fit = solve(lower, sketches[0])
    explained, size = (fit * sketches[1]).sum(), (matmul(fit, held) * fit).sum()
    share = (explained / size).nan_to_num(0, 0, 0).clamp(0, 1)
    return share.item(), (share * (2 * explained - share * size)).item()


def is_well_damped(hessian: Tensor, ridge: float) -> bool:
    """Whether the ridge dwarfs the errors of rough products."""
    return ridge >= _SAFE_RIDGE * hessian.diagonal().mean().item()


def solve(lower: Tensor, rows: Tensor, rough: bool = False) -> Tensor:
    """rows · (L·Lᵀ)⁻¹."""
    band, k = _BAND if lower.is_cpu else len(lower), len(lower)
    result, spans = rows.clone(memory_format=torch.contiguous_format), range(0, k, band)
    for start in spans:  # result · Lᵀ = rows
        here, part = slice(start, start + band), result[:, start : start + band]
        add_product_(part, result[:, :start], lower[here, :start].T, -1.0, rough=rough)
        part.copy_(torch.linalg.solve_triangular(lower[here, here].T, part, upper=True, left=False))
    for start in reversed(spans):
        here, part = slice(start, start + band), result[:, start : start + band]
        add_product_(part, result[:, here.stop :], lower[here.stop :, here], -1.0, rough=rough)
        part.copy_(torch.linalg.solve_triangular(lower[here, here], part, upper=False, left=False))
    return result


@functools.lru_cache(maxsize=4)
def normal(rows: int, columns: int) -> Tensor:
    """The same numbers at every call. They must not be written to."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), device="cpu")


def cholesky(hessian: Tensor, ridge: float) -> Tensor | None:
    """The lower factor of hessian + ridge · I, unless that is too near singular for float32."""
    upper, k = hessian.clone(), len(hessian)
    diagonal = upper.diagonal().add_(ridge).clone()
    # On a CPU, by bands of rows, so that most of the work is our own product.
    band = _BAND if hessian.is_cpu else k
    rough = is_well_damped(hessian, ridge)
    for start in range(0, k, band):
        end = start + band
        rows = upper[start:end, start:]
        add_product_(rows, upper[:start, start:end].T, upper[:start, start:], -1.0, rough=rough)
        corner, failed = torch.linalg.cholesky_ex(rows[:, :band].T)
        if failed or not (corner.diagonal().square() > _MIN_PIVOT * diagonal[start:end]).all():
            return None
        rows[:, band:] = torch.linalg.solve_triangular(
            corner.T, rows[:, band:].T, upper=True, left=False
        ).T
        rows[:, :band], upper[start:end, :start] = corner.T, 0
    return upper.T


def _reordered(matrix: Tensor, order: Tensor) -> Tensor:
    result = torch.empty_like(matrix)
    for rows, some in zip(result.split(256), order.split(256), strict=True):
        torch.gather(matrix.index_select(0, some), 1, order.expand(len(some), -1), out=rows)
    return result
