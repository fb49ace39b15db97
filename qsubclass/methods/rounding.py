"""Plain rounding, which needs no data."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.layouts.base import Activations, Layout
from qsubclass.methods.base import Config, Fit, grid_of
from qsubclass.methods.hessian import Statistics


@dataclass(frozen=True, kw_only=True)
class RoundingConfig(Config):
    """Round each weight to the nearest point of a min/max grid."""

    method = "rounding"

    def fit(self, weight: Tensor, rows: slice, statistics: Statistics | None, like: Affine) -> Fit:
        return Fit(like, weight[rows])

    def without_data(self, weight: Tensor) -> Affine:
        return self.round(weight)  # measuring its error would take a second float copy


def rounding(
    type: str, *, activations: Activations = None, rotate: bool | int = False, **options: Any
) -> RoundingConfig:
    """Plain rounding to a named number type, such as "nf4" or "fp8"."""
    return RoundingConfig(**grid_of(type) | options, activations=activations, rotate=rotate)


def intx_weight_only(
    bits: int,
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    signed_scales: bool = True,
) -> RoundingConfig:
    """Plain rounding to 2, 3, 4, 5, 6 or 8 bits. Needs no calibration."""
    options: Any = {"symmetric": symmetric, "layout": layout, "activations": activations}
    return RoundingConfig(bits=bits, group_size=group_size, signed_scales=signed_scales, **options)


def int4_weight_only(
    group_size: int = 64,
    *,
    symmetric: bool = True,
    layout: Layout | None = None,
    activations: Activations = None,
    signed_scales: bool = True,
) -> RoundingConfig:
    """Plain rounding to 4 bits. Needs no calibration."""
    options: Any = {"symmetric": symmetric, "layout": layout, "activations": activations}
    return intx_weight_only(4, group_size, signed_scales=signed_scales, **options)


def int8_weight_only(
    group_size: int = -1,
    *,
    symmetric: bool = True,
    per_tensor: bool = False,
    layout: Layout | None = None,
) -> RoundingConfig:
    """int8 weights, by default with one scale an output channel, and exact activations."""
    return _int8(group_size, symmetric=symmetric, per_tensor=per_tensor, layout=layout)


def int8_dynamic(*, per_tensor: bool = False, layout: Layout | None = None) -> RoundingConfig:
    """W8A8, with one activation scale a token, found as it runs. Needs no calibration."""
    return _int8(activations="int8", per_tensor=per_tensor, layout=layout)


def int8_static(
    *, symmetric: bool = True, per_tensor: bool = False, layout: Layout | None = None
) -> RoundingConfig:
    """W8A8, with one calibrated activation grid a layer. `symmetric` describes that grid."""
    return _int8(
        activations="int8_static", symmetric_inputs=symmetric, per_tensor=per_tensor, layout=layout
    )


def _int8(group_size: int = -1, **options: Any) -> RoundingConfig:
    # A sign gains under 1% of range at 8 bits, and other W8A8 kernels assume positive scales.
    return RoundingConfig(bits=8, group_size=group_size, signed_scales=False, **options)
