"""Answers for code that takes a tensor to be an array of floats in memory."""

from typing import Any

from torch import Tensor

from qsubclass.tensor import upstream
from qsubclass.tensor.fallback import Encoded, read, read_only_array
from qsubclass.tensor.subclass import TORCH_FUNCTIONS, implements

NO_DLPACK = "a quantized weight has no floats in memory to share: export `weight.dequantize()`"


@implements(Tensor.tolist, table=TORCH_FUNCTIONS)
def tolist(w: Tensor) -> Any:
    return read(w, "tolist").tolist()


@implements(Tensor.numpy, table=TORCH_FUNCTIONS)
def numpy(w: Tensor, *, force: bool = False) -> Any:
    return read_only_array(w)


@implements(Tensor.__array__, table=TORCH_FUNCTIONS)
def array(w: Tensor, dtype: Any = None) -> Any:
    values = read_only_array(w)
    return values if dtype is None else values.astype(dtype)


@implements(Tensor.storage, table=TORCH_FUNCTIONS)
def storage(w: Tensor) -> Any:
    """safetensors asks for this once it has found no bytes behind `untyped_storage`."""
    raise RuntimeError(
        "a quantized weight is several packed tensors, and has no one storage. To write "
        "safetensors, call `qsubclass.save_pretrained(model, folder)` for a transformers model, or "
        "`qsubclass.save(model, path)` for any other. torch.save takes a state dict."
    )


def _refuse_dlpack(w: Tensor, *args: Any, **options: Any) -> Any:
    raise BufferError(NO_DLPACK)


def _can_share_data(old: Tensor, new: Tensor) -> bool:
    """`plain.data = weight` asks this in C++, and would then point at a storage that is empty."""
    if isinstance(old, Encoded) != isinstance(new, Encoded):
        return False
    return upstream.can_share_data_as_usual(old, new)


Encoded.__dlpack__ = _refuse_dlpack  # type: ignore[method-assign, assignment]
_library = upstream.ask_subclasses_about_sharing(_can_share_data)
