"""Every size on disk: the sum of the tensors that a format names, and of a header."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from qsubclass.formats import usual_format
from qsubclass.formats.base import Format, Header, Layer, Slot
from qsubclass.formats.native import Native
from qsubclass.formats.packing import header_of
from qsubclass.models.info import is_pretrained
from qsubclass.tensor import AffineQuantizedTensor


def matrix_bytes(header: Header, format: type[Format]) -> int:
    return sum(slot.nbytes for slot in format.tensors(header).values())


def weight_bytes(weight: AffineQuantizedTensor, format: type[Format]) -> int:
    return math.prod(weight.shape[:-2]) * matrix_bytes(header_of(weight), format)


def safetensors_bytes(floats: Mapping[str, Tensor], packed: Mapping[str, Slot]) -> int:
    """A file's size, with its header at its longest, whatever widths the `packed` end up with."""
    total = sum(t.nbytes for t in floats.values()) + sum(slot.nbytes for slot in packed.values())
    shapes = {key: list(tensor.shape) for key, tensor in floats.items()}
    entries = {
        key: {"dtype": "BF16", "shape": shape, "data_offsets": [total, total]}
        for key, shape in (shapes | {key: [99999, 99999] for key in packed}).items()
    }
    return total + len(json.dumps(entries, separators=(",", ":"))) + 128


def model_bytes(model: nn.Module) -> int:
    """About what `save_pretrained` writes for a transformers model, and `save` for any other."""
    weights = (w for w in model.parameters() if isinstance(w, AffineQuantizedTensor))
    layers = [Layer("", "", header_of(weight)) for weight in weights]
    format = usual_format(layers) if is_pretrained(model) else Native
    floats: dict[str, Tensor] = {}
    packed: dict[str, Slot] = {}

    def add(name: str, tensor: Any) -> None:
        if isinstance(tensor, AffineQuantizedTensor):
            for part, (dtype, shape) in format.tensors(header_of(tensor)).items():
                packed[f"{name}.{part}"] = Slot(dtype, (*tensor.shape[:-2], *shape))
        elif hasattr(tensor, "__tensor_flatten__"):
            for inner in tensor.__tensor_flatten__()[0]:
                add(f"{name}.{inner}", getattr(tensor, inner))
        elif isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            floats[name] = tensor.to_dense() if tensor.is_sparse else tensor

    state = model.state_dict(keep_vars=True)
    for name in {id(tensor): name for name, tensor in state.items()}.values():
        add(name.removesuffix(".weight"), state[name])
    return safetensors_bytes(floats, packed)
