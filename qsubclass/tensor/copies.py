"""Copies, casts, moves between devices, and assignment."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.diagnostics import warn_once
from qsubclass.layouts import fastest_layout, plain_products
from qsubclass.tensor import storage, upstream
from qsubclass.tensor.fallback import unsupported
from qsubclass.tensor.storage import Parts
from qsubclass.tensor.subclass import (
    TORCH_FUNCTIONS,
    AffineQuantizedTensor,
    implements,
)

aten = torch.ops.aten


@implements(aten.clone.default, aten._to_copy.default)
def to_copy(
    w: AffineQuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    non_blocking: bool = False,
    **unused: Any,
) -> Tensor:
    """A new dtype changes what products take and return, never a code or a scale."""
    spec, parts = w.spec._replace(dtype=dtype or w.dtype), w.parts
    if spec.dtype not in FLOAT_DTYPES:
        raise unsupported(f"A cast to {spec.dtype}")
    device = device or w.device
    layout = spec.layout
    if not spec.pinned and device.type not in ("meta", w.device.type):
        layout = fastest_layout(spec.scheme, device)
    if layout != spec.layout and device.type == "cpu":  # repack on the accelerator, either way
        parts, spec = storage.repack(parts, spec, layout), spec._replace(layout=layout)
    parts = parts.map(lambda part: part.to(device, non_blocking=non_blocking, copy=True))
    if layout != spec.layout:
        parts, spec = storage.repack(parts, spec, layout), spec._replace(layout=layout)
    stride = torch.empty_strided(w.shape, w.stride(), device="meta")
    stride = stride.clone(memory_format=memory_format or torch.preserve_format)
    return AffineQuantizedTensor(parts, spec, w.shape, stride.stride())


@implements(aten._assert_tensor_metadata.default)
def assert_metadata(
    w: Tensor, size: Any = None, stride: Any = None, *args: Any, **how: Any
) -> None:
    """An exported program checks this before each cast. It needs no values."""
    blank = torch.empty((), dtype=w.dtype, device=w.device).expand(w.shape)
    aten._assert_tensor_metadata(blank, size, None, *args, **how)


@implements(aten.empty_like.default)
def empty_like(
    w: AffineQuantizedTensor, *, device: torch.device | None = None, **how: Any
) -> Tensor:
    """Room for a weight of the same scheme, as `Module.to_empty` wants."""
    device = device or w.device
    blank = to_copy(w, device=torch.device("meta"), dtype=how.get("dtype"))
    if not w.spec.pinned:
        layout = fastest_layout(w.spec.scheme, device)
        blank = blank.with_parts(storage.repack(blank.parts, blank.spec, layout), layout=layout)
    # Zeros, since `order` is used as an index.
    return blank.with_parts(blank.parts.map(lambda part: torch.zeros_like(part, device=device)))


@implements(aten.copy_.default)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, AffineQuantizedTensor):
        raise unsupported("Copying a float tensor into a quantized one")
    if not isinstance(target, AffineQuantizedTensor):
        warn_once(
            "a quantized weight was copied into a float tensor, which dequantizes it. To keep "
            "weights packed, call load_state_dict(..., assign=True)."
        )
        return target.copy_(source.dequantize(), non_blocking)
    if target.is_meta or target.numel() == source.numel() == 0:
        return target
    parts = _in_form_of(target, source)
    if target._write_back is not None:
        target._write_back(parts)
    for old, new in zip(target.parts, parts, strict=True):
        if old is not None and new is not None:
            old.copy_(new, non_blocking)
            plain_products.forget(old)
    return target


def _in_form_of(target: AffineQuantizedTensor, source: AffineQuantizedTensor) -> Parts:
    """The source's values as parts that fit the target's exactly."""
    ours, theirs = target.spec, source.spec
    scale_dtype = target.parts.scales.dtype

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"cannot copy {source!r} into {target!r}: {reason}. Replace the weight instead, as "
            "load_state_dict(..., assign=True) does."
        )

    if target.shape != source.shape or ours.transposed != theirs.transposed:
        raise refuse("their shapes or orientations differ")
    # An asymmetric target has room for symmetric values, but not the reverse.
    symmetric = ours.scheme.symmetric and theirs.scheme.symmetric
    if ours.scheme != theirs.scheme._replace(symmetric=symmetric):
        raise refuse("their schemes differ")
    if (target.parts.order is None) != (source.parts.order is None):
        raise refuse("only one has act-order")
    alike = ours.layout == theirs.layout and ours.scheme == theirs.scheme
    if alike and scale_dtype == source.parts.scales.dtype:
        return source.parts

    def convert(affine: Any) -> Any:  # a number type has one layout, so this is a plain weight
        scales = affine.scales.to(scale_dtype)
        if not torch.equal(scales.float(), affine.scales.float()):
            raise refuse(f"its scales do not fit {scale_dtype}")
        return replace(affine, scales=scales, symmetric=symmetric)

    return storage.repack(source.parts, theirs, ours.layout, convert)


@implements(aten.is_pinned.default)
def is_pinned(w: AffineQuantizedTensor, device: torch.device | None = None) -> bool:
    return w.parts.codes.is_pinned()


@implements(aten._pin_memory.default)
def pin_memory(w: AffineQuantizedTensor, device: torch.device | None = None) -> Tensor:
    return w.with_parts(w.parts.map(Tensor.pin_memory))


@implements(aten.equal.default)
def equal(a: Tensor, b: Tensor) -> bool:
    """Without a warning: transformers compares tied weights as it loads them."""
    dense = (w.dequantize() if isinstance(w, AffineQuantizedTensor) else w for w in (a, b))
    return torch.equal(*dense)


@implements(upstream.can_assign_data, table=TORCH_FUNCTIONS)
def can_assign_data(old: Tensor, new: Tensor) -> bool:
    return type(old) is type(new) and upstream.can_assign_data(old, new)


@implements(Tensor.data.__set__, table=TORCH_FUNCTIONS)  # type: ignore[attr-defined]
def set_data(target: Tensor, source: Tensor) -> None:
    """PyTorch's own setter would swap the wrapper's metadata and leave the parts behind."""
    if not (
        isinstance(target, AffineQuantizedTensor) and isinstance(source, AffineQuantizedTensor)
    ):
        raise unsupported("Assigning `.data` between a quantized and a float tensor")
    source.__class__ = AffineQuantizedTensor
    target.data = source
    vars(target).pop("signature", None)
    target.hold(source.parts, source.spec)
    target._write_back = source._write_back


@implements(Tensor.requires_grad_, table=TORCH_FUNCTIONS)
def stay_frozen(w: Tensor, requires_grad: bool = True) -> Tensor:
    """Codes have no gradient. Raising here would break `load_state_dict(assign=True)`."""
    return w


@implements(Tensor.requires_grad.__set__, table=TORCH_FUNCTIONS)  # type: ignore[attr-defined]
def set_requires_grad(w: Tensor, requires_grad: bool) -> None:
    """See `stay_frozen`."""


@implements(Tensor.share_memory_, table=TORCH_FUNCTIONS)
def share_memory_(w: AffineQuantizedTensor) -> Tensor:
    w.parts.map(Tensor.share_memory_)
    return w
