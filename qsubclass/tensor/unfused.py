"""Training's products, which dequantize a few rows of the weight at a time.

No kernel is fused for an input's gradient, which sums over the weight's N outputs.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from qsubclass.diagnostics import warn_once
from qsubclass.kernels import dense
from qsubclass.kernels.lookup import FUSED_LAYOUTS
from qsubclass.tensor.storage import Parts, Spec
from qsubclass.tensor.subclass import AffineQuantizedTensor
from qsubclass.tensor.upstream import in_backward

_VALUES_AT_ONCE = 1 << 22


def over_outputs(a: Tensor, w: AffineQuantizedTensor, ends: Tensor | None = None) -> Tensor:
    """a [..., N] times w [..., N, K]. With `ends`, expert e takes rows ends[e - 1] to ends[e]."""
    if not in_backward():
        warn_once(
            "a product sums over a quantized weight's output axis, for which there is no fused "
            "kernel, so each call dequantizes the weight. For `x @ w`, quantize `w.t()`."
        )
    spec, parts = w.spec, w.parts
    if not _can_look_up(a, w) or a.shape[-1] != spec.n:
        return a @ w.dequantize() if ends is None else torch._grouped_mm(a, w.dequantize(), ends)
    if not spec.stacked:
        return _matrix_over_outputs(a, parts, spec)
    if ends is None:
        experts = map(parts.expert, range(len(a)))
        return torch.stack(
            [_matrix_over_outputs(rows, one, spec) for rows, one in zip(a, experts, strict=True)]
        )
    out, bounds = a.new_zeros(len(a), spec.k), [0, *ends.tolist()]
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            out[rows] = _matrix_over_outputs(a[rows], parts.expert(expert), spec)
    return out


def _matrix_over_outputs(a: Tensor, parts: Parts, spec: Spec) -> Tensor:
    dtype = dense.fastest_cpu_dtype(a.dtype)
    products = (
        dense.matmul(a[..., rows].to(dtype).contiguous(), block)
        for rows, block in _blocks(parts, spec, dtype)
    )
    total = next(products)
    for product in products:
        total = total.float().add_(product)
    return parts.restore(total.to(a.dtype))


def _can_look_up(a: Tensor, w: AffineQuantizedTensor) -> bool:
    """Whether the CPU's lookup kernel serves. A trace gets plain ops, which a compiler fuses."""
    return (
        type(a) is type(w.parts.codes) is Tensor
        and a.is_cpu
        and (a.dtype, a.device, a.layout) == (w.dtype, w.device, torch.strided)
        and w.packing.name in FUSED_LAYOUTS
    )


def _blocks(parts: Parts, spec: Spec, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Consecutive rows of one matrix, and their values, with the columns in packed order."""
    height = max(1, _VALUES_AT_ONCE // spec.k)
    for start in range(0, spec.n, height):
        rows = torch.arange(start, min(start + height, spec.n), device="cpu")
        yield slice(start, start + height), parts.look_up(rows, spec, dtype)
