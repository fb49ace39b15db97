"""Stores an updated weight in the form of the old one, and reports what is left of the update."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.diagnostics import table
from qsubclass.methods.updates import cast, requantize
from qsubclass.tensor import AffineQuantizedTensor

_TOLERANCE = 0.02
"""Rounding to nearest adds the least noise, so it is used wherever `kept` is this close to 1."""
_DRAWS = 16
"""Stochastic rounding keeps the update on average. A small tensor may need several tries."""
_MIN_KEPT, _MAX_NOISE = 0.9, 0.5


@dataclass(frozen=True)
class MergedWeight:
    """A weight W that was to gain the update D, and gained D' after rounding."""

    name: str
    bits: int | None
    """None if the weight is float."""
    update: float
    """‖D‖ / ‖W‖"""
    kept: float
    """⟨D', D⟩ / ‖D‖²: 1 if all of the update is there, 0 if none is."""
    noise: float
    """‖D' - kept · D‖ / ‖D‖"""

    @property
    def lost(self) -> bool:
        """Whether the update is largely gone, or buried in a narrow grid's noise."""
        narrow = self.bits is not None and self.bits < 8
        return self.kept < _MIN_KEPT or (narrow and self.noise > _MAX_NOISE)


@dataclass(frozen=True)
class MergeReport:
    """What `merge_adapters_` did. Printing it gives a table."""

    layers: tuple[MergedWeight, ...]
    """One for each tensor that an adapter changed."""

    @property
    def kept(self) -> float:
        """The least share that any weight kept."""
        return min((layer.kept for layer in self.layers), default=1.0)

    def __str__(self) -> str:
        rows = [
            [w.name, str(w.bits or "float"), f"{w.update:.2%}", f"{w.kept:.0%}", f"{w.noise:.2f}"]
            for w in self.layers
        ]
        return "\n".join(table([["Weight", "Bits", "Update", "Kept", "Noise"], *rows], left={0}))


def float_copy(weight: Tensor) -> Tensor:
    """The exact values, in float32 or better."""
    if isinstance(weight, AffineQuantizedTensor):
        return weight.dequantize(torch.float32)
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def store(
    name: str, old: Tensor, merged: Tensor, bits: int, generator: torch.Generator
) -> tuple[Tensor, MergedWeight] | None:
    """`merged`, packed at `bits` if `old` is packed, or else in its dtype. None if unchanged."""
    before = float_copy(old)
    update = merged - before
    if not update.any():
        return None
    if not merged.to(old.dtype).isfinite().all():
        raise ValueError(f"merged, {name!r} would hold NaN or infinity: its adapter has diverged")
    packed, size = isinstance(old, AffineQuantizedTensor), _norm(update)
    direction, relative = update.div_(size), size / (_norm(before) or math.nan)

    def rounded(noise: Tensor | None) -> tuple[Tensor, MergedWeight]:
        if isinstance(old, AffineQuantizedTensor):
            new: Tensor = _repacked(name, old, merged, bits, noise)
        else:
            new = cast(merged, old.dtype, noise)
        change = float_copy(new).sub_(before).div_(size)
        kept = (change * direction).sum().item()
        rest = _norm(change.sub_(direction, alpha=kept))
        return new, MergedWeight(name, bits if packed else None, relative, kept, rest)

    best = rounded(None)
    draws = 0 if packed and bits < 8 else _DRAWS  # on a narrow grid, more noise harms the model
    for _ in range(draws):
        if abs(best[1].kept - 1) < _TOLERANCE:
            break
        noise = torch.rand(merged.shape, generator=generator, device="cpu").to(merged) - 0.5
        best = min(best, rounded(noise), key=lambda result: abs(result[1].kept - 1))
    return best


def _norm(values: Tensor) -> float:
    return values.square().sum().sqrt().item()  # `norm` drifts on long float32 vectors


def _repacked(
    name: str, old: AffineQuantizedTensor, merged: Tensor, bits: int, noise: Tensor | None
) -> Tensor:
    spec = old.spec
    if spec.transposed:
        return _repacked(name, old.mT, merged.mT, bits, None if noise is None else noise.mT).mT  # type: ignore[arg-type]

    def matrix(weight: Any, at: Any) -> Affine:
        affine = requantize(weight.unpack(), merged[at], bits, None if noise is None else noise[at])
        return affine.within(spec.dtype)

    affine = [matrix(old[e], e) for e in range(len(old))] if spec.stacked else matrix(old, ...)
    pinned = (
        spec.pinned and spec.layout.objection(spec.scheme._replace(bits=bits, type=None)) is None
    )
    try:
        return AffineQuantizedTensor.from_affine(
            affine,
            dtype=spec.dtype,
            layout=spec.layout if pinned else None,
            activations=spec.scheme.activations,
            input_grid=old.parts.input_grid,
        )
    except ValueError as error:
        raise ValueError(f"{name!r} cannot be merged at bits={bits}: {error}") from None
