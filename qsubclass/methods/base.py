"""What a method is: a frozen config that says what data it needs, and solves one matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, check_grid, round_to_nearest
from qsubclass.kernels.dense import linear
from qsubclass.layouts import check_layout
from qsubclass.layouts.base import ACTIVATIONS, CALIBRATED, Activations, Layout, Scheme
from qsubclass.methods.factors import SKETCH_ROWS, Factor
from qsubclass.methods.grid import round_to_type
from qsubclass.methods.hessian import Statistics
from qsubclass.number_types import TYPES, type_named
from qsubclass.rotation import USUAL_BLOCK, Rotation, check_block, with_signs

_JUDGED_ROWS = 128


class Fit(NamedTuple):
    affine: Affine
    target: Tensor
    """The [N, K] values that the method aimed at, which may repair earlier layers' errors"""
    factor: Factor | None = None


class Solution(NamedTuple):
    affine: Affine
    squares: tuple[float, float, float]
    """The squared size of the error, of plain rounding's error, and of the target. With data these
    are at the layer's output, as held-out tokens show them; and without, on the weight."""
    damping: float | None = None
    """None if no data was used"""

    @staticmethod
    def cat(pieces: Sequence["Solution"]) -> "Solution":
        """Those of blocks of rows, as one."""
        squares: Any = tuple(map(sum, zip(*(piece.squares for piece in pieces), strict=True)))
        return Solution(Affine.cat([piece.affine for piece in pieces]), squares, pieces[0].damping)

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
    """None leaves them exact; "int8" and "fp8" round them as they come; "int8_static",
    "fp8_static" and "nvfp4" on a grid that calibration finds."""
    symmetric_inputs: bool = True
    """For "int8_static": whether that grid's zero point is 0."""
    type: str | None = None
    """The name of a number type; None for plain integers."""
    rotate: bool | int = False
    """Send the inputs through a Hadamard matrix first. A number is the size of its blocks."""

    def __post_init__(self) -> None:
        type = None if self.type is None else type_named(self.type)
        object.__setattr__(self, "type", type and type.name)
        for name in ("bits", "group_size"):  # NumPy's integers will do
            if isinstance(value := getattr(self, name), Integral) and not isinstance(value, bool):
                object.__setattr__(self, name, int(value))
        check_grid(self.bits, self.group_size, type)
        for name in ("symmetric", "signed_scales", "per_tensor", "symmetric_inputs"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.activations not in ACTIVATIONS:
            known = ", ".join(map(repr, ACTIVATIONS))
            raise ValueError(f"activations must be one of {known}, not {self.activations!r}")
        if not isinstance(self.rotate, bool):
            check_block(self.rotate)
        if self.rotate and self.activations in CALIBRATED:
            raise ValueError(f"activations={self.activations!r} cannot go with a rotation")
        if type and (self.per_tensor or not self.symmetric):
            raise ValueError(f"{type.name} has its own scales: leave out per_tensor and symmetric")
        if self.per_tensor and self.group_size != -1:
            raise ValueError(f"per_tensor needs group_size=-1, not {self.group_size}")
        check_layout(self.layout, self.scheme)

    @property
    def scheme(self) -> Scheme:
        block = USUAL_BLOCK if self.rotate is True else self.rotate or None
        return Scheme(
            self.bits, self.group_size, self.symmetric, self.activations, self.type, block
        )

    @property
    def spans_rows(self) -> bool:
        """Whether a row's scales depend on other rows."""
        return self.per_tensor or (self.type is not None and TYPES[self.type].shared_rows != 1)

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
        """Quantize these rows of a float32 weight [N, K]. `like` is their plain rounding.

        With a rotation, the weight and the statistics have been through it already.
        """

    def round(self, weight: Tensor) -> Affine:
        """Min/max rounding to this grid."""
        if rotation := self.rotation_for(weight):
            return replace(self._round_as_is(rotation.apply(weight.detach())), rotation=rotation)
        return self._round_as_is(weight)

    def rotation_for(self, weight: Tensor) -> Rotation | None:
        block = self.scheme.rotation
        return with_signs(block, weight.shape[1], weight.device) if block else None

    def _round_as_is(self, weight: Tensor) -> Affine:
        if self.type:
            return round_to_type(weight, TYPES[self.type], self.group_size)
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
            if not (self.wants_statistics and statistics and statistics.is_lit):
                statistics = None
            weight = weight.detach().float()
            rotation = self.rotation_for(weight)
            weight = rotation.apply(weight) if rotation else weight
            if statistics:
                statistics.turn_(rotation)
            whole = self._round_as_is(weight) if self.spans_rows else None
            first, end, _ = rows.indices(len(weight))
            height = rows_at_once(weight.shape[1]) * (1 if weight.is_cpu else 8)
            pieces = [
                self._solve_rows(weight, slice(start, min(start + height, end)), statistics, whole)
                for start in range(first, end, height)
            ]
            solution = Solution.cat(pieces)
            return solution._replace(affine=replace(solution.affine, rotation=rotation))

    def _solve_rows(
        self, weight: Tensor, rows: slice, statistics: Statistics | None, whole: Affine | None
    ) -> Solution:
        rounded = (
            whole.map(lambda tensor: tensor[rows]) if whole else self._round_as_is(weight[rows])
        )
        solved, target, factor = self.fit(weight, rows, statistics, rounded)
        if solved is not rounded:
            solved = _better_rows(solved, rounded, target, statistics, factor)
        damping = factor.damping if factor else 0.0 if statistics else None
        return Solution(solved, _squares(solved, rounded, target, statistics, factor), damping)


def rows_at_once(k: int) -> int:
    """A CPU solves a block of rows at a time, since each takes some ten working copies."""
    return max(1024, (1 << 22) // k)


def grid_of(type: str) -> dict[str, Any]:
    """The fields of a `Config` for this number type."""
    found = type_named(type)
    return {"type": found.name, "bits": found.bits, "group_size": found.group_size}


def _better_rows(
    solved: Affine,
    rounded: Affine,
    target: Tensor,
    statistics: Statistics | None,
    factor: Factor | None,
) -> Affine:
    def errors(affine: Affine) -> Tensor:
        difference = affine.stored_values().sub_(target)
        if factor and target.shape[1] > 2 * SKETCH_ROWS:
            ordered = difference.index_select(1, factor.order)
            return linear(ordered, factor.sketch, rough=True).square_().sum(1)
        return _row_errors(difference, statistics)

    better = errors(solved) <= errors(rounded)
    if better.all():
        return solved
    picks = torch.arange(len(target), device=target.device) + len(target) * better
    return Affine.cat([rounded, solved]).map(lambda rows: rows[picks])


def _squares(
    solved: Affine,
    rounded: Affine,
    target: Tensor,
    statistics: Statistics | None,
    factor: Factor | None,
) -> tuple[float, float, float]:
    """For `Solution`. With a Hessian, some of the rows stand for all."""
    step = -(-len(target) // _JUDGED_ROWS) if statistics else 1
    some = target[::step]
    differences = [
        one.map(lambda t: t[::step]).stored_values().sub_(some) for one in (solved, rounded)
    ]
    rows = torch.stack([_row_errors(one, statistics) for one in (*differences, some)])
    error, plain, size = (rows.cpu().double().mean(1) * len(target)).tolist()  # MPS has no float64
    return error * (factor.optimism if factor else 1), plain, size


def _row_errors(difference: Tensor, statistics: Statistics | None) -> Tensor:
    """[N]: d·H·dᵀ for each row d."""
    weighted = linear(difference, statistics.hessian, rough=True) if statistics else difference
    return (weighted * difference).sum(1).clamp_(min=0)
