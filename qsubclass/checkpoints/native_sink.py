"""Writing a transformers model's folder with the tensors of `save`, which hold any weight."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsubclass.checkpoints.folder_writing import write_folder
from qsubclass.checkpoints.sink import Sink
from qsubclass.formats import native
from qsubclass.formats.base import Slot
from qsubclass.formats.packing import header_of
from qsubclass.formats.sizes import safetensors_bytes, weight_bytes
from qsubclass.models import info
from qsubclass.tensor import AffineQuantizedTensor, modules

_MANIFEST_BYTES = 300
"""What the manifest says of a weight, at most, beside its name"""


def stored_tensors(model: Any, tensors: Any) -> dict[str, Tensor]:
    """The state dict without the names that transformers ties as it loads."""
    kept = (
        name for names in modules.tied_names(tensors) for name in info.names_to_store(model, names)
    )
    return {name: tensors[name].detach() for name in kept}


class NativeSink(Sink):
    stops_transformers = True

    def prepare(self) -> None:
        self.objections, self._stored = [], stored_tensors(self.model, self.tensors)

    def nbytes(self) -> int:
        floats, slots = dict(self.extras), {}
        manifest = 100 + len(json.dumps(json.dumps(list(self.extras))))
        for name, tensor in self._stored.items():
            if not isinstance(tensor, AffineQuantizedTensor):
                floats[name] = tensor
                continue
            manifest += len(json.dumps(json.dumps(name))) + _MANIFEST_BYTES
            for part, (dtype, shape) in native.Native.tensors(header_of(tensor)).items():
                slots[f"{name}:{part}"] = Slot(dtype, (*tensor.shape[:-2], *shape))
        return safetensors_bytes(floats, slots) + manifest

    def budget(self, size: int, float_dtype: torch.dtype) -> int:
        """`gptq_auto` counts weights as they lie in memory, which is never less than here."""
        counted = 0
        for name, _ in self.model.named_parameters():
            tensor = self.tensors[name]
            if isinstance(tensor, AffineQuantizedTensor):
                counted += weight_bytes(tensor, native.Native)
            else:
                counted += tensor.numel() * float_dtype.itemsize
        return size - (self.nbytes() - counted)

    def write(self, folder: Path, max_shard_size: int) -> None:
        tensors, metadata = native.encode(self._stored, self.extras)
        settings = {"quant_method": native.KEY}
        write_folder(folder, self, settings, tensors, metadata, max_shard_size)
