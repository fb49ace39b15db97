"""Between a checkpoint's unpacked matrices and the packed tensor that a model holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from qsubclass.affine import consecutive_groups
from qsubclass.diagnostics import warn_once
from qsubclass.formats.base import Header, Matrix, describe_scheme
from qsubclass.layouts import Layout, Scheme
from qsubclass.layouts.base import LAYOUTS, Activations
from qsubclass.tensor import AffineQuantizedTensor


def each_matrix(weight: AffineQuantizedTensor) -> Sequence[Any]:
    """The weight itself, or its experts."""
    return weight.unbind() if weight.spec.stacked else [weight]


def header_of(weight: AffineQuantizedTensor) -> Header:
    spec = weight.spec
    return Header(spec.n, spec.k, spec.scheme, weight.parts.order is not None)


def matrix_of(weight: AffineQuantizedTensor) -> Matrix:
    return Matrix(weight.unpack(), weight.spec.scheme.activations, weight.parts.input_grid)


class Placement(NamedTuple):
    """How the caller wants a loaded weight."""

    dtype: torch.dtype
    device: torch.device
    layout: Layout | None = None
    lookup: bool = False
    """Whether an embedding uses it. Such a table takes `layout` only if that can hold it."""
    activations: Activations = None
    """For a weight that was stored with none"""
    exact_inputs: bool = False
    """Whether to leave out the activations that it was stored with"""

    def inputs(self, matrix: Matrix) -> Matrix:
        if matrix.activations and not self.exact_inputs:
            return matrix
        scheme = Scheme.of(matrix.affine, self.activations)
        held = any(layout().objection(scheme) is None for layout in LAYOUTS.values())
        if not held:
            warn_once(f"no kernel rounds the inputs of {describe_scheme(scheme)}: they stay exact.")
        return Matrix(matrix.affine, self.activations if held else None)


def build(
    matrices: Sequence[Matrix], stacked: bool, transposed: bool, place: Placement
) -> AffineQuantizedTensor:
    """Pack one matrix, or a stack of experts."""
    matrices = [place.inputs(matrix) for matrix in matrices]
    affines = [matrix.affine for matrix in matrices]
    first, activations, grid = matrices[0]
    if any(matrix.activations != activations for matrix in matrices):
        raise ValueError("its experts differ in how their inputs are quantized")
    if any(affine.g_idx is not None for affine in affines):  # a stack has it for all or for none
        unshuffled = consecutive_groups(first.codes.shape[1], first.group_size, first.codes.device)
        affines = [a if a.g_idx is not None else replace(a, g_idx=unshuffled) for a in affines]
    if stacked and grid is not None:
        grid = torch.stack([m.input_grid for m in matrices if m.input_grid is not None])
    layout = place.layout
    scheme = Scheme.of(first, activations)
    if place.lookup and layout is not None and layout.objection(scheme):
        layout = None
    weight = AffineQuantizedTensor.from_affine(
        affines if stacked else affines[0],
        dtype=place.dtype,
        layout=layout,
        activations=activations,
        input_grid=grid,
    )
    return weight.mT if transposed else weight  # type: ignore[return-value]
