"""The one rule for an op that has no packed form.

One that reads a weight runs on its dequantized values, and warns. One that views it gives a
`FloatView`. One that writes to it is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qsubclass.diagnostics import warn_once
from qsubclass.tensor import upstream

# These take only a shape, a dtype and a device from their tensor.
_FACTORIES = {
    *(f"aten::new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    *(f"aten::{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")),
}


class Caller:
    """`integrations/callers.py` fills this in."""

    keeps_packed: Callable[[], bool] = bool
    """Whether it cuts or joins weights in order to keep them, and has no use for a float result"""


class NoPackedFormError(NotImplementedError):
    """Raised by an op's handler, this leaves the call to `fall_back`."""


class MisfitError(NoPackedFormError, ValueError):
    """The op has a packed form, but not for these groups or schemes."""


def unsupported(op: object) -> NoPackedFormError:
    return NoPackedFormError(
        f"{op} has no packed form for AffineQuantizedTensor. Call `.dequantize()` for a float "
        "tensor, or `qsubclass.dequantize_(model)` for float weights that can be changed. To merge "
        "LoRA adapters, call `qsubclass.merge_adapters_(model)`."
    )


class Encoded(Tensor):
    """A tensor that has no float storage: `dequantize()` computes its values."""


def fall_back(op: Any, args: Any, kwargs: Any, refusal: NoPackedFormError | None = None) -> Any:
    """Run `op` without a packed form. `refusal` is what its handler said, if it has one."""
    if any(isinstance(t, Encoded) for t in tree_leaves(upstream.written(op, args, kwargs))):
        raise refusal or unsupported(f"{op}, which writes to the weight,")
    if isinstance(refusal, MisfitError) and Caller.keeps_packed():
        raise refusal
    if op.is_view and isinstance(args[0], Encoded):
        return _view(op, args[0], args[1:], kwargs)
    if op.name().partition(".")[0] in _FACTORIES:
        blank = torch.empty((), dtype=args[0].dtype, device=args[0].device).expand(args[0].shape)
        return op(blank, *args[1:], **kwargs)
    args, kwargs = tree_map_only(Encoded, lambda w: read(w, op), (args, kwargs))
    return op(*args, **kwargs)


def read(w: Tensor, op: object) -> Tensor:
    """The values of `w`, for `op`."""
    if isinstance(w, FloatView):
        op = f"{w.steps[0].op} followed by {op}"
    warn_once(
        f"{op} has no packed form, so each call dequantizes the weight. If a model does this in "
        "every forward, leave that weight float."
    )
    return _strided_values(w)


def _strided_values(w: Tensor) -> Tensor:
    """The values with the strides that `w` reports, on which `view` and `as_strided` depend."""
    dense = w.dequantize()
    if isinstance(w, FloatView) or dense.stride() == w.stride() or 0 in w.stride():
        return dense
    return dense.new_empty_strided(w.shape, w.stride()).copy_(dense)


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int | None
    """Which of the op's results, if it has several."""

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self.op(tensor, *self.args, **self.kwargs)
        return result if self.output is None else result[self.output]


class FloatView(Encoded):
    """A view that packed codes cannot express, such as `w.view(-1)` or `w[0]`.

    It holds the weight and the view ops, and dequantizes when it is read. A float copy would take
    memory, miss later changes to the weight, and swallow writes that were meant for it.
    """

    weight: Tensor
    steps: tuple[Step, ...]

    def __new__(cls, weight: Tensor, steps: tuple[Step, ...], like: Tensor) -> "FloatView":
        self = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=weight.device,
        )
        self.weight, self.steps = weight, steps
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def dequantize(self) -> Tensor:
        dense = _strided_values(self.weight)
        for step in self.steps:
            dense = step(dense)
        return dense

    def tolist(self) -> Any:
        return read(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FloatView(shape={list(self.shape)}, of={self.weight!r})"

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec) if spec or not self.dim() else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    __torch_function__ = upstream.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = upstream.decompose(func, *args, **(kwargs or {}))
        return fall_back(func, args, kwargs or {}) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Step, ...]]:
        return ["weight"], self.steps

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], steps: tuple[Step, ...], shape: Sequence[int], stride: Any
    ) -> "FloatView":
        return FloatView(inner["weight"], steps, _outline(inner["weight"], steps))


def read_only_array(w: Tensor) -> Any:
    """`w.numpy()`. A float weight's array shares its memory, so writing to this copy must fail."""
    array = read(w, "numpy").numpy(force=True)
    array.flags.writeable = False
    return array


def _outline(weight: Tensor, steps: Sequence[Step]) -> Tensor:
    """The view's shape and strides, as a meta tensor."""
    outline = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")
    for step in steps:
        outline = step(outline)
    return outline


def _view(op: Any, w: Any, args: Any, kwargs: Any) -> Tensor | list[Tensor]:
    # A view shares its base's version counter, so it must be an inference tensor only if that is.
    with torch.inference_mode(w.is_inference()):
        weight, steps = (
            (w.weight, w.steps) if isinstance(w, FloatView) else (w.with_parts(w.parts), ())
        )
        like = op(_outline(weight, steps), *args, **kwargs)
        if isinstance(like, Tensor):
            return FloatView(weight, (*steps, Step(op, args, kwargs, None)), like)
        return [
            FloatView(weight, (*steps, Step(op, args, kwargs, index)), piece)
            for index, piece in enumerate(like)
        ]
