"""What a method is: a frozen config that says what data it needs, and solves one matrix."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, check_grid, round_to_nearest
from qsubclass.kernels.dense import matmul
from qsubclass.layouts import check_layout
from qsubclass.layouts.base import Activations, Layout, Scheme
from qsubclass.methods.hessian import Statistics


class Fit(NamedTuple):
    affine: Affine
    target: Tensor
    """The [N, K] values that the method aimed at, which may repair earlier layers' errors"""
    damping: float = 0.0


class Solution(NamedTuple):
    affine: Affine
    squares: tuple[float, float, float]
    """The squared size of the error, of plain rounding's error, and of the target. With data these
    are measured at the layer's output, and without, on the weight."""
    damping: float | None = None
    """None if no data was used"""

    @property
    def error(self) -> float:
        return math.sqrt(self.squares[0] / (self.squares[2] or 1.0))

    @property
    def rounding_error(self) -> float:
        return math.sqrt(self.squares[1] / (self.squares[2] or 1.0))


class Request:
    """What a user may ask for a weight. transformers takes it as a `quantization_config`."""

    quant_method: ClassVar[str] = "qsubclass"

    def to_dict(self) -> dict[str, Any]:
        """What a model's config records. The weights' own file says how each is quantized."""
        return {"quant_method": self.quant_method}


@dataclass(frozen=True, kw_only=True)
class Config(Request, ABC):
    """One weight's grid. A subclass adds a method: its options, its needs and `fit`."""

    method: ClassVar[str]
    """Its name in a report"""
    wants_statistics: ClassVar[bool] = False
    """Whether `fit` uses the `Statistics` of the layer's inputs"""

    bits: int = 4
    group_size: int = 64
    """Input columns that share a scale; -1 for whole rows. The last group may be short."""
    symmetric: bool = True
    signed_scales: bool = True
    """Let a symmetric scale be negative, which puts the grid's long side where it is needed."""
    per_tensor: bool = False
    """One scale for the whole weight. Needs `group_size=-1`."""
    layout: Layout | None = None
    """None picks the fastest for the weight's device, and follows it when it moves."""
    activations: Activations = None
    """None leaves them exact; "int8" rounds them as they come; "int8_static" on a fixed grid."""
    symmetric_inputs: bool = True
    """For "int8_static": whether that grid's zero point is 0."""

    def __post_init__(self) -> None:
        check_grid(self.bits, self.group_size)
        for name in ("symmetric", "signed_scales", "per_tensor", "symmetric_inputs"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.activations not in (None, "int8", "int8_static"):
            raise ValueError(
                f'activations must be None, "int8" or "int8_static", not {self.activations!r}'
            )
        if self.per_tensor and self.group_size != -1:
            raise ValueError(f"per_tensor needs group_size=-1, not {self.group_size}")
        check_layout(self.layout, self.scheme)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.symmetric, self.activations)

    @property
    def wants_references(self) -> bool:
        """Whether the statistics should also compare the inputs with the float model's."""
        return False

    @property
    def wants_token_weights(self) -> bool:
        """Whether a backward pass should find the tokens that count more in the statistics."""
        return False

    @abstractmethod
    def fit(self, weight: Tensor, rows: slice, statistics: Statistics | None, like: Affine) -> Fit:
        """Quantize these rows of a float32 weight [N, K]. `like` is their plain rounding."""

    def round(self, weight: Tensor) -> Affine:
        """Min/max rounding to this grid."""
        options = {"signed_scales": self.signed_scales, "per_tensor": self.per_tensor}
        return round_to_nearest(
            weight, self.bits, self.group_size, symmetric=self.symmetric, **options
        )

    def without_data(self, weight: Tensor) -> Affine:
        return self.solve(weight).affine

    @torch.no_grad()
    def solve(
        self, weight: Tensor, statistics: Statistics | None = None, rows: slice = slice(None)
    ) -> Solution:
        """`fit`, but no row ends up with a larger error than plain rounding gives it."""
        if weight.is_meta:
            return Solution(self.round(weight[rows]), (math.nan,) * 3)
        with torch.autocast(weight.device.type, enabled=False):
            if not (self.wants_statistics and statistics and statistics.hessian.diagonal().any()):
                statistics = None
            weight, hessian = weight.detach().float(), statistics.hessian if statistics else None
            rounded = self.round(weight[rows])
            solved, target, damping = self.fit(weight, rows, statistics, rounded)
            rounding_errors = errors = _row_errors(rounded.dequantize().sub_(target), hessian)
            if solved is not rounded:
                errors = _row_errors(solved.dequantize().sub_(target), hessian)
                better = errors <= rounding_errors
                picks = torch.arange(len(target), device=target.device) + len(target) * better
                solved = Affine.cat([rounded, solved]).map(lambda rows: rows[picks])
                errors = torch.where(better, errors, rounding_errors)
            squares = torch.stack([errors, rounding_errors, _row_errors(target, hessian)])
            totals = squares.cpu().double().sum(1)  # MPS has no float64
            return Solution(solved, tuple(totals.tolist()), damping if statistics else None)


def _row_errors(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """[N]: d·H·dᵀ for each row d."""
    weighted = difference if hessian is None else matmul(difference, hessian.T)
    return (weighted * difference).sum(1).clamp_(min=0)
