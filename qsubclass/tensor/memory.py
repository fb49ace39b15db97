"""Answers for code that takes a tensor to be an array of floats in memory."""

from typing import Any

from torch import Tensor

from qsubclass.tensor.fallback import read, read_only_array
from qsubclass.tensor.subclass import TORCH_FUNCTIONS, implements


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
