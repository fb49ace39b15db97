"""What the solver needs to know of a layer's inputs.

Rows are tokens. X̃ [T, K] is the layer's input in the model as quantized so far, and X the same in
the float model. If the layer's output is added to a residual stream, that is R̃ and R [T, N].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.linalg import linear, matmul

_MIN_BAND = 192
_MIN_PIVOT = 1e-6
_DAMPING_STEPS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
FEW = 0.1
ALPHA = 0.5
BETA = 0.5
TOKW = 0
ROBUST = 0


class Factor(NamedTuple):
    """The damped Hessian as Lᵀ·diag(pivots)·L, with its columns in the order of solving."""

    order: Tensor
    """int64 [K]: the columns by falling diag(H)"""
    feedback: Tensor
    """[K, K] L, unit lower triangular: how much of column i's error column j > i takes over"""
    pivots: Tensor
    """[K]: what a unit of squared rounding error costs in each column"""
    ridge: Tensor
    """[K]: what was added to H's diagonal, in H's own order"""
    damping: float

    def divide(self, rows: Tensor) -> Tensor:
        """rows [N, K] times the inverse of the damped Hessian, in H's own order."""
        solve = torch.linalg.solve_triangular
        result = rows[:, self.order]
        result = solve(self.feedback, result, upper=False, left=False, unitriangular=True)
        result /= self.pivots
        result = solve(self.feedback.T, result, upper=True, left=False, unitriangular=True)
        return result[:, self.order.argsort()]


class Statistics:
    """Running float32 sums over tokens. Weights that read the same input can share one."""

    def __init__(self, k: int, device: torch.device | None = None) -> None:
        self.tokens = 0
        self._upper = torch.zeros(k, k, dtype=torch.float32, device=device)
        self._input_drift: Tensor | None = None
        self._output_drift: Tensor | None = None
        self._hessian: Tensor | None = None
        self._factors: dict[float, Factor] = {}

    def add(self, inputs: Tensor, reference: Tensor | None = None) -> None:
        """H += X̃ᵀX̃ and D += (X - X̃)ᵀX̃, for `inputs` X̃ and `reference` X."""
        self.tokens += len(inputs)
        self._hessian, self._factors = None, {}
        band = max(_MIN_BAND, -(-inputs.shape[1] // 6))
        for start in range(0, inputs.shape[1], band):  # H is symmetric: skip its lower half
            columns = inputs.T[start:]
            self._upper[start : start + band, start:] += linear(columns[:band], columns)
        if reference is not None:
            drift = matmul((reference - inputs).T, inputs)
            self._input_drift = (
                drift if self._input_drift is None else self._input_drift.add_(drift)
            )

    def add_with_stream(
        self,
        weight: Tensor,
        inputs: Tensor,
        reference: Tensor,
        stream: Tensor,
        reference_stream: Tensor,
    ) -> None:
        """For a weight [N, K] that writes to a residual stream, whose error it can also repair."""
        error = linear(reference - inputs, weight).add_(
            reference_stream - stream, alpha=BETA / ALPHA
        )
        if TOKW:
            size = (
                reference_stream.square().sum(-1)
                + reference.square().sum(-1) * weight.square().sum(0).mean()
            )
            scale = (size / size.median()).clamp(min=0.1).pow(-TOKW / 2)[:, None]
            inputs, error = inputs * scale, error * scale
        self.add(inputs)
        drift = matmul(error.T, inputs)
        self._output_drift = drift if self._output_drift is None else self._output_drift.add_(drift)

    @property
    def drifts(self) -> tuple[bool, bool]:
        """Whether any tokens came with a reference alone, and whether any came with a stream."""
        return self._input_drift is not None, self._output_drift is not None

    def sums(self, drifts: tuple[bool, bool], n: int) -> list[Tensor]:
        """The running sums, with these `drifts`, for other processes' to be added in place."""
        k = len(self._upper)
        if drifts[0] and self._input_drift is None:
            self._input_drift = self._upper.new_zeros(k, k)
        if drifts[1] and self._output_drift is None:
            self._output_drift = self._upper.new_zeros(n, k)
        return [t for t in (self._upper, self._input_drift, self._output_drift) if t is not None]

    @property
    def hessian(self) -> Tensor:
        """H = X̃ᵀX̃, [K, K]."""
        if self._hessian is None:
            self._upper.triu_()
            self._hessian = self._upper = self._upper.add_(self._upper.triu(1).T)
        return self._hessian

    def drift(self, weight: Tensor, rows: slice) -> Tensor | None:
        """These rows of EᵀX̃ [N, K], for the inherited error E = (X - X̃)·Wᵀ + (R - R̃)."""
        known = None if self._output_drift is None else self._output_drift[rows]
        if self._input_drift is None:
            return known
        drift = matmul(weight[rows], self._input_drift)
        return drift if known is None else drift.add_(known)

    def factor(self, damping: float) -> Factor:
        """Factor H + damping · mean(diag H) · I, with more damping if H is too near singular."""
        if damping not in self._factors:
            k = len(self._upper)
            least = max(damping, min(1.0, FEW * k / self.tokens))
            attempts = (least, *(step for step in _DAMPING_STEPS if step > least))
            factors = (_factor(self.hessian, attempt) for attempt in attempts)
            factor = next((factor for factor in factors if factor is not None), None)
            if factor is None:
                raise OverflowError("its inputs are too large for a float32 Hessian")
            self._factors[damping] = factor
        return self._factors[damping]


def _factor(hessian: Tensor, damping: float) -> Factor | None:
    diagonal = hessian.diagonal()
    order = diagonal.argsort(descending=True, stable=True)
    level = diagonal.clamp(max=ROBUST * diagonal.median()).mean() if ROBUST else diagonal.mean()
    ridge = (damping * level).expand(len(diagonal))
    # GPTQ's usual U, the upper Cholesky factor of H⁻¹, is the inverse of H's own factor taken from
    # the last column backwards. Working with that directly needs no inverse.
    backwards = order.flip(0)
    damped = hessian[backwards][:, backwards]
    damped.diagonal().add_(ridge[backwards])
    lower, failed = torch.linalg.cholesky_ex(damped)
    roots = lower.diagonal().clone()
    if failed or not (roots.square() > _MIN_PIVOT * damped.diagonal()).all():
        return None
    feedback = lower.div_(roots).T.flip(0, 1).contiguous()
    return Factor(order, feedback, roots.square().flip(0), ridge, damping)
