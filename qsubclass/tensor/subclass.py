"""The tensor subclass: how to make one, read one, and how PyTorch's calls reach it."""

import copy
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import FLOAT_DTYPES, Affine, narrow_scales
from qsubclass.bits import compact
from qsubclass.layouts import Layout, Scheme, check_layout, fastest_layout
from qsubclass.layouts.base import CALIBRATED, Activations
from qsubclass.methods.base import Config
from qsubclass.tensor import storage
from qsubclass.tensor.dtensor import is_dtensor, quantize_shards
from qsubclass.tensor.fallback import Encoded, NoPackedFormError, fall_back
from qsubclass.tensor.storage import Parts, Spec
from qsubclass.tensor.upstream import decompose

Handler = Callable[..., Any]
ATEN_OPS: dict[Any, Handler] = {}
"""Handlers for `__torch_dispatch__`, by op; or by name, for one that torch defines only later."""
TORCH_FUNCTIONS: dict[Any, Handler] = {}
"""Handlers for `__torch_function__`. One that returns NotImplemented leaves the call to aten."""

NO_TORCHSCRIPT = (
    "TorchScript cannot hold quantized weights: use torch.export.export, whose program also runs "
    "from C++ with qsubclass.kernel_library(). For ONNX, call torch.onnx.export(..., dynamo=True), "
    "which is the default."
)
_PART_NAMES = tuple(f"_{field}" for field in Parts._fields)
_get_parts = operator.attrgetter(*_PART_NAMES)


def implements(*ops: Any, table: dict[Any, Handler] = ATEN_OPS) -> Callable[[Handler], Handler]:
    """Decorator: the function handles these ops, taking their arguments."""

    def register(handler: Handler) -> Handler:
        if taken := [op for op in ops if op in table]:
            raise ValueError(f"{taken[0]} has a handler already")
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register


class AffineQuantizedTensor(Encoded):
    """A frozen float weight, stored as codes and scales in some layout's packed order.

    It is an [N, K] matrix or an [E, N, K] stack of experts, or the transpose of either. Products
    with it run the layout's fused kernel. An op with no packed form reads the dequantized values
    and warns, or if it would write to them, raises. Make one with `from_float` or `from_codes`.
    """

    spec: Spec
    _write_back: Callable[[Parts], None] | None = None
    """For a slice that had to be repacked: passes a `copy_` on to the tensor that it came from."""

    def __new__(
        cls, parts: Parts, spec: Spec, shape: Sequence[int], stride: Sequence[int] | None = None
    ) -> "AffineQuantizedTensor":
        self = Tensor._make_wrapper_subclass(
            cls, shape, stride, dtype=spec.dtype, device=parts.codes.device
        )
        self.hold(parts, spec)
        return self

    def hold(self, parts: Parts, spec: Spec) -> None:
        """Each part is also an attribute, since PyTorch flattens a subclass by those."""
        vars(self).update(zip(_PART_NAMES, parts, strict=True), spec=spec)

    def __init__(self, *args: Any) -> None:
        pass

    # Making one

    @classmethod
    def from_float(cls, weight: Tensor, config: Config) -> "AffineQuantizedTensor":
        """Quantize an [N, K] or [E, N, K] weight without data; `weight` is left as it is.

        A DTensor gives a DTensor of quantized shards.
        """
        if not isinstance(config, Config):
            raise TypeError(
                "config must be one weight's, such as gptq_int4(). gptq_auto shares out a whole "
                "model's bits: call qsubclass.quantize_"
            )
        if is_dtensor(weight):
            local = functools.partial(cls.from_float, config=config)
            return quantize_shards(weight, local, config.scheme, config.spans_rows)  # type: ignore[return-value]
        if isinstance(weight, cls):
            raise ValueError("the weight is already quantized; `.dequantize()` it first")
        if weight.dim() not in (2, 3) or weight.numel() == 0:
            raise ValueError(f"the weight must be [N, K] or [E, N, K], not {list(weight.shape)}")
        check_dtype(weight.dtype)
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError("the weight holds NaN or infinity")
        if config.activations in CALIBRATED:
            raise ValueError("static activations need data: use quantize_(..., calibration=...)")
        matrices = [
            config.without_data(one).within(weight.dtype)
            for one in weight.reshape(-1, *weight.shape[-2:])
        ]
        affine = matrices if weight.dim() == 3 else matrices[0]
        return cls.from_affine(
            affine, dtype=weight.dtype, layout=config.layout, activations=config.activations
        )

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        g_idx: Tensor | None = None,
        *,
        bits: int,
        group_size: int,
        dtype: torch.dtype,
        layout: Layout | None = None,
    ) -> "AffineQuantizedTensor":
        """Pack W[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g] exactly, where g = g_idx[k].

        Codes and zeros are unsigned. No `zeros` means 2^(bits - 1); no `g_idx`, k // group_size.
        """
        affine = Affine.checked(codes, scales, zeros, g_idx, bits, group_size)
        return cls.from_affine(affine, dtype=dtype, layout=layout)

    @classmethod
    def from_affine(
        cls,
        affine: Affine | Sequence[Affine],
        *,
        dtype: torch.dtype,
        layout: Layout | None = None,
        activations: Activations = None,
        input_grid: Tensor | None = None,
    ) -> "AffineQuantizedTensor":
        """Pack one trusted matrix, or one an expert. `input_grid` is [2], or [E, 2]."""
        check_dtype(dtype)
        matrices = [affine] if isinstance(affine, Affine) else list(affine)
        if len({(Scheme.of(m)._replace(symmetric=True), m.codes.shape) for m in matrices}) != 1:
            raise ValueError("experts must agree in shape, bits, group size, type and rotation")
        if (activations in CALIBRATED) != (input_grid is not None):
            raise ValueError('input_grid goes with static activations, such as "int8_static"')
        first, stacked = matrices[0], not isinstance(affine, Affine)
        device, (n, k) = first.codes.device, first.codes.shape
        symmetric = all(matrix.symmetric for matrix in matrices)
        scheme = Scheme.of(first, activations)._replace(symmetric=symmetric)
        check_layout(layout, scheme)
        chosen = layout or fastest_layout(scheme, device)
        spec = Spec(chosen, layout is not None, scheme, dtype, n, k, stacked=stacked)

        scales = torch.stack([matrix.scales for matrix in matrices])
        scales = scales if first.type else narrow_scales(scales, dtype)
        experts = [
            storage.pack(replace(matrix, scales=scale, symmetric=symmetric), chosen, None)
            for matrix, scale in zip(matrices, scales, strict=True)
        ]
        parts = storage.stack(experts) if stacked else experts[0]
        batch = (len(matrices),) if stacked else ()
        if input_grid is not None:
            grid = input_grid.detach().to(device, torch.float32).expand(*batch, 2)
            parts = parts._replace(input_grid=grid.clone(memory_format=torch.contiguous_format))
        return cls(parts, spec, (*batch, n, k))

    # Reading one

    @property
    def packing(self) -> Layout:
        """The layout. (`Tensor.layout` is PyTorch's own, and says `strided`.)"""
        return self.spec.layout

    @property
    def parts(self) -> Parts:
        return Parts._make(_get_parts(self))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Bytes that the packed tensors take."""
        return sum(part.numel() * part.element_size() for part in self.parts if part is not None)

    def unpack(self) -> Affine:
        """A copy of the codes, scales, zeros and g_idx. They are [out, in] even if transposed."""
        if self.spec.stacked:
            raise ValueError("this weight is a stack of experts: unpack one, as `w[0].unpack()`")
        affine = storage.unpack(self.parts, self.spec)
        return affine.map(compact)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight as a plain tensor of the same shape, in its own dtype by default."""
        spec, parts = self.spec, self.parts
        if 0 in self.shape:
            return parts.codes.new_empty(self.shape, dtype=dtype or spec.dtype)
        experts = map(parts.expert, range(len(parts.codes))) if spec.stacked else [parts]
        matrices = [storage.unpack(one, spec).dequantize(dtype or spec.dtype) for one in experts]
        dense = torch.stack(matrices) if spec.stacked else matrices[0]
        return (dense.mT if spec.transposed else dense).expand(self.shape)

    def to_layout(self, layout: Layout | None) -> "AffineQuantizedTensor":
        """A copy with exactly the same values in another layout; None picks the fastest."""
        check_layout(layout, self.spec.scheme)
        chosen = layout or fastest_layout(self.spec.scheme, self.device)
        parts = storage.repack(self.parts, self.spec, chosen)
        if parts.input_grid is not None:
            parts = parts._replace(input_grid=parts.input_grid.clone())
        return self.with_parts(parts, layout=chosen, pinned=layout is not None)

    def with_parts(self, parts: Parts, **changes: Any) -> "AffineQuantizedTensor":
        """A tensor of this shape around other parts, with these fields of `spec` changed."""
        return AffineQuantizedTensor(
            parts, self.spec._replace(**changes), self.shape, self.stride()
        )

    def __repr__(self) -> str:  # type: ignore[override]
        scheme = self.spec.scheme._asdict()
        fields = {"shape": list(self.shape), **scheme, "layout": self.packing, "dtype": self.dtype}
        if self.device.type != "cpu":
            fields["device"] = str(self.device)
        shown = (f"{name}={value!r}" for name, value in fields.items() if value is not None)
        return f"AffineQuantizedTensor({', '.join(shown)})"

    # PyTorch's protocols

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.jit.is_tracing():
            raise NotImplementedError(NO_TORCHSCRIPT)
        if len(types) > 1 and any(map(_wraps_calls, types)):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_compiling() and func in TORCH_FUNCTIONS:
                result = TORCH_FUNCTIONS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := ATEN_OPS.get(func) or ATEN_OPS.get(func.name()):
            try:
                return handler(*args, **kwargs)
            except NoPackedFormError as refusal:
                return fall_back(func, args, kwargs, refusal)
        # Under inference_mode, composite ops such as `matmul` and `chunk` arrive whole.
        result = decompose(func, *args, **kwargs)
        return fall_back(func, args, kwargs) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], Spec]:
        return [name for name in _PART_NAMES if getattr(self, name) is not None], self.spec

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], spec: Spec, shape: Sequence[int], stride: Sequence[int]
    ) -> "AffineQuantizedTensor":
        return AffineQuantizedTensor(Parts._make(map(inner.get, _PART_NAMES)), spec, shape, stride)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for two tensors that the same compiled code can serve."""
        parts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in self.parts]
        return sys.intern(repr((self.spec, self.shape, self.stride(), self.device, parts)))

    def _stable_hash_for_caching(self) -> str:
        return self.signature

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.with_parts(copy.deepcopy(self.parts, memo))
        return torch.nn.Parameter(twin, False) if isinstance(self, torch.nn.Parameter) else twin


def _wraps_calls(cls: type) -> bool:
    """Whether another argument's type, such as MultiTensor, must see the call before we do."""
    return not issubclass(cls, AffineQuantizedTensor) and (
        not issubclass(cls, Tensor)
        or cls.__torch_function__.__func__ is not Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    )


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"a quantized weight can be float32, bfloat16 or float16, not {dtype}")
