"""What the solver needs to know of a layer's inputs.

Rows are tokens. X̃ [T, K] is the layer's input in the model as quantized so far, and X the same in
the float model. If the layer's output is added to a residual stream, that is R̃ and R [T, N].
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.kernels.dense import add_product_, linear, matmul

_MIN_BAND = 192
_HELD_OUT_RUN = 512  # neighbouring tokens are alike, so they are held out together
_PROBES, _SKETCH = 128, 32
_REPAIR_RIDGES = (2, 8, 32)  # times the ridge that suits GPTQ
_MIN_PIVOT = 1e-6
_MAX_DAMPING = 16.0
_OUTLIER = 100  # times the median of diag(H)


class Factor(NamedTuple):
    """The damped Hessian as Lᵀ·diag(pivots)·L, with its columns in the order of solving."""

    order: Tensor
    """int64 [K]: the columns by falling diag(H)"""
    feedback: Tensor
    """[K, K] L, unit lower triangular: how much of column i's error column j > i takes over"""
    pivots: Tensor
    """[K]: what a unit of squared rounding error costs in each column"""
    ridge: float
    """What was added to H's diagonal"""
    damping: float
    unseen: float
    """What a unit of squared error in every column would cost on as many tokens that H lacks"""


class Statistics:
    """Running float32 sums over tokens. Weights that read the same input can share one.

    The Hessian is summed in two parts, so that one can judge what is learnt from the other.
    """

    def __init__(self, k: int, device: torch.device | None = None) -> None:
        self.tokens = 0
        self._parts = torch.zeros(2, k, k, dtype=torch.float32, device=device)
        self._input_drift: Tensor | None = None
        self._output_drift: Tensor | None = None
        self._sketches = torch.zeros(2, _SKETCH, k, dtype=torch.float32, device=device)
        self._hessian: Tensor | None = None
        self._factors: dict[float, Factor] = {}
        self._regressions: dict[float, tuple[Tensor | None, float]] = {}

    def add(self, inputs: Tensor, reference: Tensor | None = None) -> None:
        """H += X̃ᵀX̃ and D += (X - X̃)ᵀX̃, for `inputs` X̃ and `reference` X."""
        self._hessian, self._factors, self._regressions = None, {}, {}
        held = _held_out(self.tokens, len(inputs))
        self.tokens += len(inputs)
        band = max(_MIN_BAND, -(-inputs.shape[1] // 6))
        for part, chosen in zip(self._parts, (~held, held), strict=True):
            rows = _rows(inputs, chosen)
            for start in range(0, rows.shape[1] if len(rows) else 0, band):
                columns = rows[:, start:]  # H is symmetric: skip its lower half
                add_product_(part[start : start + band, start:], columns.T[:band], columns)
        if reference is not None:
            self._input_drift = self._add_drift(self._input_drift, reference - inputs, inputs)

    def add_with_stream(
        self,
        weight: Tensor,
        inputs: Tensor,
        reference: Tensor,
        stream: Tensor,
        reference_stream: Tensor,
    ) -> None:
        """For a weight [N, K] that writes to a residual stream, whose error it can also repair."""
        self.add(inputs)
        error = linear(reference - inputs, weight).add_(reference_stream).sub_(stream)
        self._output_drift = self._add_drift(self._output_drift, error, inputs)

    def _add_drift(self, total: Tensor | None, errors: Tensor, inputs: Tensor) -> Tensor:
        """total + errorsᵀ·inputs, for the tokens just added. Each part sketches its own share."""
        held = _held_out(self.tokens - len(inputs), len(inputs))
        mixed = errors @ _normal(errors.shape[1], _SKETCH).to(errors)
        for sketch, chosen in zip(self._sketches, (~held, held), strict=True):
            if chosen.any():
                add_product_(sketch, _rows(mixed, chosen).T, _rows(inputs, chosen))
        if total is None:
            total = errors.new_zeros(errors.shape[1], inputs.shape[1])
        return add_product_(total, errors.T, inputs)

    @property
    def drifts(self) -> tuple[bool, bool]:
        """Whether any tokens came with a reference alone, and whether any came with a stream."""
        return self._input_drift is not None, self._output_drift is not None

    def sums(self, drifts: tuple[bool, bool], n: int) -> list[Tensor]:
        """The running sums, with these `drifts`, for other processes' to be added in place."""
        k = self._parts.shape[1]
        if drifts[0] and self._input_drift is None:
            self._input_drift = self._parts.new_zeros(k, k)
        if drifts[1] and self._output_drift is None:
            self._output_drift = self._parts.new_zeros(n, k)
        sums = self._parts, self._sketches, self._input_drift, self._output_drift
        return [total for total in sums if total is not None]

    @property
    def hessian(self) -> Tensor:
        """H = X̃ᵀX̃, [K, K]."""
        if self._hessian is None:
            for part in self._parts:
                part.triu_().add_(part.triu(1).T)
            self._hessian = self._parts[0] + self._parts[1]
        return self._hessian

    def repair(self, weight: Tensor, rows: slice, ridge: float) -> Tensor | None:
        """The change to these rows of W that best cancels E = (X - X̃)·Wᵀ + (R - R̃), if any does.

        That is a ridge regression of E on X̃. `ridge` is the least with which H factors well.
        """
        drift = None if self._output_drift is None else self._output_drift[rows]
        if self._input_drift is not None:
            inherited = matmul(weight[rows], self._input_drift)
            drift = inherited if drift is None else inherited.add_(drift)
        if drift is None:
            return None
        if ridge not in self._regressions:
            hessian = self.hessian  # which also fills in the parts' lower halves
            best, share = _best_regression(self._parts, self._sketches, ridge)
            self._regressions[ridge] = _cholesky(hessian, best) if share else None, share
        lower, share = self._regressions[ridge]
        return None if lower is None else torch.cholesky_solve(drift.T, lower).T.mul_(share)

    def factor(self, damping: float) -> Factor:
        """Factor H + d · mean(diag H) · I, where d is `damping` or as much more as helps."""
        if damping not in self._factors:
            diagonal = self.hessian.diagonal()
            # GPTQ's usual U, the upper Cholesky factor of H⁻¹, is the inverse of H's own factor
            # taken from the last column backwards. Working with that directly needs no inverse.
            order = diagonal.argsort(descending=True, stable=True)
            backwards = order.flip(0)
            # A few massive channels must not set a damping that drowns all the others.
            level = diagonal.clamp(max=_OUTLIER * diagonal[diagonal > 0].median()).mean().item()
            ladder = [damping if self.tokens >= len(order) else max(damping, 0.1)]
            while ladder[-1] < _MAX_DAMPING:
                ladder.append(max(4 * ladder[-1], 0.01))
            fitted, held = (_reordered(part, backwards) for part in self._parts)
            start, unseen = _best_damping(fitted, held, ladder, level)
            hessian = fitted.add_(held)
            for step in ladder[start:]:
                if (lower := _cholesky(hessian, step * level)) is not None:
                    break
            else:
                raise OverflowError("its inputs are too large for a float32 Hessian")
            roots = lower.diagonal().clone()
            feedback = lower.div_(roots).T.flip(0, 1).contiguous()
            pivots = roots.square().flip(0)
            self._factors[damping] = Factor(order, feedback, pivots, step * level, step, unseen)
        return self._factors[damping]


def _held_out(start: int, count: int) -> Tensor:
    """bool [count]: every fourth run of tokens. The first runs are short, in case there are few."""
    positions = torch.arange(start, start + count, device="cpu")
    runs = 2 ** (positions.clamp(min=2).double().log2().floor() - 1).long()
    return positions // runs.clamp(max=_HELD_OUT_RUN) % 4 == 3


def _best_damping(
    fitted: Tensor, held: Tensor, ladder: list[float], level: float
) -> tuple[int, float]:
    """The step of `ladder` that leaves the least error on held-out tokens, and `Factor.unseen`.

    GPTQ turns rounding errors e, which are as good as random, into weight errors L⁻¹·e. So random
    probes can stand in for a solve.
    """
    share = (fitted.trace() / (fitted.trace() + held.trace())).item()
    if not 0 < share < 1:
        return 0, 0.0
    # The grid search fits a massive channel's weights closely, so their errors are small.
    diagonal = fitted.diagonal() + held.diagonal()
    sizes = (_OUTLIER * level / diagonal).clamp(max=1).sqrt()
    probes = _normal(len(fitted), _PROBES).to(fitted) * sizes[:, None]
    best, least = 0, float("inf")
    for index, damping in enumerate(ladder):
        # The best ridge hardly depends on the number of tokens, so the whole's serves the part.
        if (lower := _cholesky(fitted, damping * level)) is None:
            continue
        errors = torch.linalg.solve_triangular(
            lower.T, probes * lower.diagonal()[:, None], upper=True
        )
        cost = (matmul(held, errors) * errors).sum().item()
        if cost > least:
            break
        if cost < 0.995 * least:
            best, least = index, cost
    return best, least / _PROBES / (1 - share) if least < float("inf") else 0.0


def _best_regression(parts: Tensor, sketches: Tensor, least: float) -> tuple[float, float]:
    """The ridge, and the share of the fit to take, that remove most error from the held-out tokens.

    `parts` are the fitted and the held-out tokens' H, and `sketches` a few mixes of their EᵀX̃.
    """
    best, most = (least, 0.0), 0.0
    for ridge in (least * step for step in _REPAIR_RIDGES):
        if (lower := _cholesky(parts[0], ridge)) is None:
            continue
        fit = torch.cholesky_solve(sketches[0].T, lower).T
        explained, size = (fit * sketches[1]).sum(), (matmul(fit, parts[1]) * fit).sum()
        share = (explained / size).nan_to_num(0, 0, 0).clamp(0, 1)
        if (gain := (share * (2 * explained - share * size)).item()) < most:
            break
        best, most = (ridge, share.item()), gain
    return best


@functools.lru_cache(maxsize=1)
def _normal(rows: int, columns: int) -> Tensor:
    """The same numbers at every call. They must not be written to."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), device="cpu")


def _cholesky(hessian: Tensor, ridge: float) -> Tensor | None:
    """The lower factor of hessian + ridge · I, unless that is too near singular for float32."""
    damped = hessian.clone()
    damped.diagonal().add_(ridge)
    lower, failed = torch.linalg.cholesky_ex(damped)
    sound = not failed and (lower.diagonal().square() > _MIN_PIVOT * damped.diagonal()).all()
    return lower if sound else None


def _reordered(matrix: Tensor, order: Tensor) -> Tensor:
    return matrix.index_select(0, order).index_select(1, order)


def _rows(matrix: Tensor, chosen: Tensor) -> Tensor:
    return matrix if chosen.all() else matrix[chosen]
