"""Multiplying a weight in place, where its scales can take the factor exactly."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsubclass import scale_bytes
from qsubclass.affine import Affine
from qsubclass.tensor import storage
from qsubclass.tensor.fallback import Encoded, unsupported
from qsubclass.tensor.subclass import AffineQuantizedTensor, implements
from qsubclass.tensor.upstream import has_values

aten = torch.ops.aten
_WIDE_RANGE = (torch.bfloat16, torch.float32)


@implements(aten.mul_.Tensor, aten.mul_.Scalar)
def mul_(w: Tensor, factor: Any) -> Tensor:
    return _rescale(w, factor, torch.mul)


@implements(aten.div_.Tensor, aten.div_.Scalar)
def div_(w: Tensor, factor: Any) -> Tensor:
    return _rescale(w, factor, torch.div)


def _rescale(w: Tensor, factor: Any, op: Any) -> Tensor:
    """s[n, g] = op(s[n, g], factor[n]). Nothing is written unless every new scale is exact."""
    what = f"aten.{op.__name__}_"
    if not isinstance(w, AffineQuantizedTensor) or isinstance(factor, Encoded):
        raise unsupported(f"{what} by a quantized weight")
    spec, checked = w.spec, has_values(w.parts.scales)
    power_of_two = isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5
    if not (checked or w.is_meta or (power_of_two and w.parts.scales.dtype in _WIDE_RANGE)):
        raise unsupported(f"{what} in a traced graph, where its exactness cannot be checked,")
    if not isinstance(factor, Tensor):
        factor = torch.full((), factor, dtype=torch.float64)
    work = torch.device("cpu") if w.device.type == "mps" else w.device  # MPS has no float64
    factors = factor.to(work).double().expand(w.shape)
    factors = factors.mT if spec.transposed else factors
    if (spec.k > 1 and factors.stride(-1)) or w.dim() != 2 + spec.stacked:
        raise unsupported(f"{what} by anything but one number an output row")
    rows = iter(factors[..., :1] if spec.stacked else factors[None, :, :1])

    def rescale(affine: Affine) -> Affine:
        if affine.type:
            return _rescale_type(affine, op(torch.ones((), dtype=torch.float64), next(rows)), what)
        exact = op(affine.scales.to(work).double(), next(rows))
        scales = exact.to(affine.scales.dtype)
        if checked:
            all_zero = affine.reach().to(work) == 0
            if not (exact.isfinite() & (all_zero | (scales == exact))).all():
                raise unsupported(
                    f"{what} by a factor that {scales.dtype} scales cannot take exactly, as they "
                    "do a power of two,"
                )
            scales = torch.where(all_zero, affine.scales.to(work), scales)
        return replace(affine, scales=scales.to(w.device))

    return w.copy_(w.with_parts(storage.repack(w.parts, spec, spec.layout, rescale)))


def _rescale_type(affine: Affine, factors: Tensor, what: str) -> Affine:
    scaled = affine.scaled(factors.to(affine.scales))
    if affine.scales.is_meta:
        return scaled
    exact = affine.scales.to(factors) * factors
    if not (torch.equal(scaled.scales.to(exact), exact) and scale_bytes.is_exact(scaled)):
        raise unsupported(
            f"{what} by a factor that the scales of {affine.type} cannot take exactly"
        )
    return scaled
