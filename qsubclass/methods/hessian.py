"""What the solver needs to know of a layer's inputs.

Rows are tokens. X̃ [T, K] is the layer's input in the model as quantized so far, and X the same in
the float model. If the layer's output is added to a residual stream, that is R̃ and R [T, N].
"""

import torch
from torch import Tensor

from qsubclass.kernels.dense import add_product_, linear, matmul
from qsubclass.methods.factors import (
    Factor,
    Ridges,
    cholesky,
    choose_ridges,
    factorize,
    is_well_damped,
    normal,
    solve,
)
from qsubclass.rotation import Rotation

_MIN_BAND, _TILE = 144, 256
_HELD_OUT_RUN = 512  # neighbouring tokens are alike, so they are held out together
_SKETCH = 32
_TURNS_INPUTS = 2048  # from this width, it is quicker to rotate the inputs than their sums


class Statistics:
    """Running float32 sums over tokens. Weights that read the same input can share one.

    The Hessian is summed in two parts, so that one can judge what is learnt from the other.
    `rotation` is the one that `turn_` will probably be asked for.
    """

    def __init__(
        self, k: int, device: torch.device | None = None, rotation: Rotation | None = None
    ) -> None:
        self.tokens = 0
        self._parts = torch.zeros(2, k, k, dtype=torch.float32, device=device)
        self._input_drift: Tensor | None = None
        self._output_drift: Tensor | None = None
        self._sketches = torch.zeros(2, _SKETCH, k, dtype=torch.float32, device=device)
        self._rotation = rotation if k >= _TURNS_INPUTS else None
        self._forget()

    def _forget(self) -> None:
        self._hessian: Tensor | None = None
        self._ridges: dict[float, Ridges] = {}
        self._factor: tuple[tuple[float, int], Factor] | None = None
        self._regressions: dict[float, Tensor | None] = {}
        self._corrections: dict[float, Tensor] = {}

    def add(self, inputs: Tensor, reference: Tensor | None = None) -> None:
        """H += X̃ᵀX̃ and D += (X - X̃)ᵀX̃, for `inputs` X̃ and `reference` X."""
        turned = self._add_squares(inputs)
        if reference is not None:
            errors = self._turned(reference - inputs)
            self._input_drift = self._add_drift(self._input_drift, errors, turned)

    def _turned(self, rows: Tensor) -> Tensor:
        return self._rotation.apply(rows) if self._rotation else rows

    def _add_squares(self, inputs: Tensor) -> Tensor:
        """Returns the inputs as they were added: after the rotation."""
        inputs = self._turned(inputs)
        self._forget()
        held = _held_out(self.tokens, len(inputs))
        self.tokens += len(inputs)
        band = max(_MIN_BAND, inputs.shape[1] // 16)
        for part, chosen in zip(self._parts, (~held, held), strict=True):
            rows = _rows(inputs, chosen)
            for start in range(0, rows.shape[1] if len(rows) else 0, band):
                columns = rows[:, start:]  # H is symmetric: skip its lower half
                total = part[start : start + band, start:]
                add_product_(total, columns.T[:band], columns, rough=True)
        return inputs

    def add_with_stream(
        self,
        weight: Tensor,
        inputs: Tensor,
        reference: Tensor,
        stream: Tensor,
        reference_stream: Tensor,
    ) -> None:
        """For a weight [N, K] that writes to a residual stream, whose error it can also repair."""
        turned = self._add_squares(inputs)
        error = linear(reference - inputs, weight, rough=True).add_(reference_stream).sub_(stream)
        self._output_drift = self._add_drift(self._output_drift, error, turned)

    def _add_drift(self, total: Tensor | None, errors: Tensor, inputs: Tensor) -> Tensor:
        """total + errorsᵀ·inputs, for the tokens just added. Each part sketches its own share."""
        held = _held_out(self.tokens - len(inputs), len(inputs))
        mixed = errors @ normal(errors.shape[1], _SKETCH).to(errors)
        for sketch, chosen in zip(self._sketches, (~held, held), strict=True):
            if chosen.any():
                add_product_(sketch, _rows(mixed, chosen).T, _rows(inputs, chosen))
        if total is None:
            total = errors.new_zeros(errors.shape[1], inputs.shape[1])
        return add_product_(total, errors.T, inputs, rough=True)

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
    def is_lit(self) -> bool:
        """Whether any input was other than zero."""
        return bool(self._parts.diagonal(dim1=1, dim2=2).any())

    @property
    def hessian(self) -> Tensor:
        """H = X̃ᵀX̃, [K, K]."""
        if self._hessian is None:
            self._mirror()
            self._hessian = self._parts[0] + self._parts[1]
        return self._hessian

    def _mirror(self) -> None:
        """Fill in the parts' lower halves."""
        for start in range(0, self._parts.shape[1], _TILE):
            end = start + _TILE
            corner = self._parts[:, start:end, start:end]
            corner.copy_(corner.triu() + corner.triu(1).mT)
            self._parts[:, end:, start:end] = self._parts[:, start:end, end:].mT

    def turn_(self, rotation: Rotation | None) -> None:
        """Make these the statistics of the inputs after `rotation`; or with None, as they came."""
        old = self._rotation
        if old is rotation or (old and old.same_as(rotation)):
            return

        def turn_rows(matrix: Tensor) -> None:
            for rows in matrix.split(_TILE):
                plain = old.restore(rows) if old else rows
                rows.copy_(rotation.apply(plain) if rotation else plain)

        self._mirror()
        squares = [*self._parts, *([] if self._input_drift is None else [self._input_drift])]
        for matrix in (*squares, *(square.T for square in squares), *self._sketches):
            turn_rows(matrix)
        if self._output_drift is not None:
            turn_rows(self._output_drift)
        self._rotation = rotation
        self._forget()

    def ridges(self, damping: float) -> Ridges:
        if damping not in self._ridges:
            self._mirror()
            sketches = self._sketches if any(self.drifts) else None
            self._ridges[damping] = choose_ridges(self._parts, sketches, self.tokens, damping)
        return self._ridges[damping]

    def repair(self, weight: Tensor, rows: slice, damping: float) -> Tensor | None:
        """The change to these rows of W that best cancels E = (X - X̃)·Wᵀ + (R - R̃), if any does.

        That is a ridge regression of E on X̃.
        """
        ridges = self.ridges(damping)
        if not ridges.share:
            return None
        if damping not in self._regressions:
            self._regressions[damping] = cholesky(self.hessian, ridges.for_repair)
        if (lower := self._regressions[damping]) is None:
            return None
        rough = is_well_damped(self.hessian, ridges.for_repair)
        if (
            self._output_drift is None
            and self._input_drift is not None
            and len(weight) > len(lower)
        ):
            if damping not in self._corrections:  # which tall weights, and their siblings, repay
                correction = solve(lower, self._input_drift, rough)
                self._corrections[damping] = correction.mul_(ridges.share)
            return matmul(weight[rows], self._corrections[damping], rough=True)
        drift = None if self._output_drift is None else self._output_drift[rows]
        if self._input_drift is not None:
            inherited = matmul(weight[rows], self._input_drift, rough=True)
            drift = inherited if drift is None else inherited.add_(drift)
        return None if drift is None else solve(lower, drift, rough).mul_(ridges.share)

    def factor(self, damping: float, width: int = 1) -> Factor:
        """Factor H + d · mean(diag H) · I, where d is `damping` or as much more as helps.

        Each run of `width` columns is solved together.
        """
        if self._factor is None or self._factor[0] != (damping, width):
            self._factor, ridges = None, self.ridges(damping)
            self._factor = (damping, width), factorize(self.hessian, ridges, width)
        return self._factor[1]


def _held_out(start: int, count: int) -> Tensor:
    """bool [count]: every fourth run of tokens. The first runs are short, in case there are few."""
    positions = torch.arange(start, start + count, device="cpu")
    runs = 2 ** (positions.clamp(min=2).double().log2().floor() - 1).long()
    return positions // runs.clamp(max=_HELD_OUT_RUN) % 4 == 3


def _rows(matrix: Tensor, chosen: Tensor) -> Tensor:
    return matrix if chosen.all() else matrix[chosen]
