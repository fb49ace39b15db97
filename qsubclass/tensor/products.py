"""Matrix products and lookups: every form of `linear` ends in the layout's fused op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.diagnostics import warn_once
from qsubclass.kernels.fp8 import fp8_linear
from qsubclass.kernels.grouped import multiply_experts
from qsubclass.kernels.wide import wide_grouped_linear, wide_linear
from qsubclass.layouts.base import SMALL_FLOATS, Scheme
from qsubclass.tensor import unfused
from qsubclass.tensor.fallback import Encoded, unsupported
from qsubclass.tensor.storage import Parts, Spec
from qsubclass.tensor.subclass import TORCH_FUNCTIONS, AffineQuantizedTensor, implements
from qsubclass.tensor.upstream import any_autocast, decompose, in_forward_ad, in_func_transform

aten = torch.ops.aten


def fused_linear(x: Tensor, w: AffineQuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] times the stored [N, K] matrix, transposed, whichever way `w` faces."""
    spec = w.spec
    if x.dtype != spec.dtype or x.dim() == 0 or x.shape[-1] != spec.k:
        raise _mismatch(x, w)
    if x.layout is not torch.strided:
        x = _densified(x)
    if bias is not None and (bias.shape != (spec.n,) or bias.dtype != x.dtype):
        return fused_linear(x, w).add_(bias)
    return _product(x, w.parts, spec, bias)


def _product(x: Tensor, parts: Parts, spec: Spec, bias: Tensor | None) -> Tensor:
    scheme = spec.scheme
    rounds = scheme.activations is not None and _may_round_inputs()
    if rounds and x.is_cuda and _is_all_fp8(scheme) and not torch.compiler.is_exporting():
        return fp8_linear(x, parts.codes, parts.scales, parts.input_grid, spec.n, bias)
    int8_inputs, x = rounds and spec.int8_inputs, parts.prepare(x, spec, not rounds)
    if spec.is_wide:
        return wide_linear(x, *parts.wide_arguments(spec), int8_inputs, bias)
    tensors = (
        parts.codes,
        parts.scales,
        parts.zeros,
        bias,
        parts.input_grid if int8_inputs else None,
    )
    return spec.layout.op(x, *tensors, spec.n, scheme.bits, scheme.group_size, int8_inputs)


def _is_all_fp8(scheme: Scheme) -> bool:
    plain = scheme.type == "fp8" and not scheme.rotation
    return plain and scheme.activations in ("fp8", "fp8_static")


def _mismatch(x: Tensor, w: AffineQuantizedTensor) -> RuntimeError:
    return RuntimeError(
        f"a quantized {w.spec.dtype} weight with {w.spec.k} inputs cannot multiply a {x.dtype} "
        f"input of shape {list(x.shape)}"
    )


def _densified(x: Tensor) -> Tensor:
    warn_once(
        f"a quantized weight has no kernel for a {x.layout} input, which is made dense first."
    )
    return x.to_dense()


def _may_round_inputs() -> bool:
    """A tangent arrives here just as an input does, and rounding it would spoil the derivative."""
    if in_forward_ad():
        warn_once("under forward-mode differentiation, activations are not rounded.")
    return not in_forward_ad()


@implements(aten.linear.default)
def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_plain_linear(x, w, bias):
        return fused_linear(x, w, bias)  # type: ignore[arg-type]
    return decompose(aten.linear.default, x, w, bias)


def _is_plain_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    return (
        isinstance(w, AffineQuantizedTensor)
        and not w.spec.transposed
        and w.dim() == 2
        and not isinstance(x, Encoded)
        and not isinstance(bias, Encoded)
    )


@implements(aten.mm.default, aten.bmm.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, Encoded) and isinstance(b, Encoded):
        raise unsupported("A product of two quantized tensors")
    if not isinstance(b, AffineQuantizedTensor):
        return matmul(b.mT, a.mT).mT.contiguous()
    if a.layout is not torch.strided:
        a = _densified(a)
    if a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if not b.spec.transposed:
        return unfused.over_outputs(a, b)
    if not b.spec.stacked:
        return fused_linear(a, b)
    experts, rows, _ = a.shape
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=a.device) * rows
    return grouped_mm(a.flatten(0, 1), b, ends).unflatten(0, (experts, rows))


@implements(aten.mv.default)
def mv(w: Tensor, x: Tensor) -> Tensor:
    return matmul(w, x.unsqueeze(1)).squeeze(1)


@implements(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if isinstance(bias, Encoded):  # as when peft adds an update to fused experts
        raise unsupported("Adding a product to a quantized weight")
    if beta == alpha == 1 and _is_plain_addmm(bias, a, b):
        return fused_linear(a, b, bias)  # type: ignore[arg-type]
    product = matmul(a, b) * alpha
    return product if beta == 0 else product.add_(bias, alpha=beta)


def _is_plain_addmm(bias: Tensor, a: Tensor, b: Tensor) -> bool:
    return (
        isinstance(b, AffineQuantizedTensor)
        and b.spec.transposed
        and a.dim() == b.dim() == 2
        and not isinstance(a, Encoded)
        and not isinstance(bias, Encoded)
    )


# transformers traces its experts through an op of its own, unless they are bfloat16.
@implements(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def grouped_mm(
    x: Tensor,
    w: AffineQuantizedTensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    plain = bias is None and out_dtype in (None, x.dtype)
    if plain and not isinstance(x, Encoded) and offs is None:
        return matmul(x, w)
    if not plain or isinstance(x, Encoded) or x.dim() != 2 or not w.spec.stacked:
        raise unsupported("_grouped_mm of anything but [T, K] float rows and stacked experts")
    spec = w.spec
    if not spec.transposed:
        return unfused.over_outputs(x, w, offs)
    if x.dtype != spec.dtype or x.shape[-1] != spec.k:
        raise _mismatch(x, w)
    assert offs is not None
    rounds = spec.scheme.activations is not None and _may_round_inputs()
    int8_inputs = rounds and spec.int8_inputs
    if spec.scheme.activations in SMALL_FLOATS or (spec.scheme.rotation and not spec.is_wide):
        x = w.parts.prepare_experts(x, offs, spec, not rounds)
    if spec.is_wide:
        return wide_grouped_linear(x, offs, *w.parts.wide_arguments(spec), int8_inputs)
    parts = w.parts if int8_inputs else w.parts._replace(input_grid=None)
    scheme = spec.n, spec.scheme.bits, spec.scheme.group_size, int8_inputs
    return multiply_experts(
        x, offs, spec.layout.name, *parts.packed, parts.order, parts.input_grid, *scheme
    )


@implements(aten.embedding.default)
def embedding(w: AffineQuantizedTensor, indices: Tensor, *backward_options: Any) -> Tensor:
    spec = w.spec
    if spec.transposed or w.dim() != 2:
        raise unsupported("An embedding on a transposed weight, or on a stack of them,")
    return w.parts.restore(w.parts.look_up(indices, spec, spec.dtype))


# In eager mode `linear` reaches `__torch_dispatch__` as two calls, `t` and `mm`, which cost more
# than a small kernel does. Where autograd has nothing to record and no transform is at work,
# these shortcuts skip both.


def _needs_aten(x: Tensor, bias: Tensor | None) -> bool:
    if type(x) is not Tensor or in_func_transform() or in_forward_ad():
        return True
    return torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )


def _autocast(w: AffineQuantizedTensor) -> AffineQuantizedTensor:
    """`w` in autocast's dtype. Autocast's own cast would copy the packed weight on every call."""
    device = w.parts.codes.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return w
    return w.with_parts(w.parts, dtype=torch.get_autocast_dtype(device))


@implements(F.linear, table=TORCH_FUNCTIONS)
def eager_linear(input: Tensor, weight: Any, bias: Tensor | None = None, **out: Any) -> Any:
    if out or not _is_plain_linear(input, weight, bias):
        return NotImplemented
    if any_autocast():
        return F.linear(input, _autocast(weight), bias)
    return NotImplemented if _needs_aten(input, bias) else fused_linear(input, weight, bias)


@implements(F.embedding, table=TORCH_FUNCTIONS)
def eager_embedding(input: Tensor, weight: Any, *args: Any, **options: Any) -> Any:
    if _needs_aten(input, None) or args or options.get("max_norm") is not None:
        return NotImplemented
    is_table = weight.dim() == 2 and not weight.spec.transposed
    return embedding(weight, input) if is_table else NotImplemented


@implements(torch.addmm, table=TORCH_FUNCTIONS)
def eager_addmm(*args: Any, **options: Any) -> Any:
    if options or len(args) != 3 or not _is_plain_addmm(*args):
        return NotImplemented
    bias, x, w = args
    if any_autocast():
        return torch.addmm(bias, x, _autocast(w))
    return NotImplemented if _needs_aten(x, bias) else fused_linear(x, w, bias)
