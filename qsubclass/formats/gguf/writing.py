"""Writing a GGUF file, one tensor at a time, and counting its bytes beforehand."""

import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.bits import compact
from qsubclass.diagnostics import require
from qsubclass.formats.gguf.blocks import TYPES
from qsubclass.formats.gguf.reading import FLOAT_TYPES

ALIGNMENT = 32
ARCHITECTURE = "general.architecture"


class Info(NamedTuple):
    """What the header says of a tensor."""

    type: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        if self.type in FLOAT_TYPES:
            return math.prod(self.shape) * FLOAT_TYPES[self.type].itemsize
        return math.prod(self.shape[:-1]) * TYPES[self.type].row_bytes(self.shape[-1])


def float_type(tensor: Tensor, name: str) -> str:
    """The smallest that holds the values. Of a meta tensor, only the dtype is known."""
    for kind, dtype in FLOAT_TYPES.items():
        if dtype == tensor.dtype or (
            not tensor.is_meta and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
        ):
            return kind
    raise ValueError(f"cannot save {name!r}: no GGUF type holds these {tensor.dtype} values")


def file_bytes(metadata: Mapping[str, Any], tensors: Mapping[str, Info]) -> int:
    def size(value: Any) -> int:
        if isinstance(value, list):
            return 12 + sum(map(size, value))
        if isinstance(value, str):
            return 8 + len(value.encode())
        return 1 if isinstance(value, bool) else 4

    header = 24 + sum(size(key) + 4 + size(value) for key, value in metadata.items())
    header += sum(size(name) + 16 + 8 * len(info.shape) for name, info in tensors.items())
    return sum(n + -n % ALIGNMENT for n in (header, *(info.nbytes for info in tensors.values())))


def write(
    file: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Info], data: Iterable[Tensor]
) -> None:
    """`data` gives each of `tensors` in turn: its blocks, or values that its type holds.

    An int is stored as a uint32, or in a list as an int32; a float as a float32.
    """
    gguf = require("gguf", "gguf")
    with closing(gguf.GGUFWriter(file, metadata[ARCHITECTURE])) as writer:
        for key, value in metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif key != ARCHITECTURE:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, info in tensors.items():
            kind = gguf.GGMLQuantizationType[info.type]
            writer.add_tensor_info(name, info.shape, None, info.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for info, tensor in zip(tensors.values(), data, strict=True):
            tensor = tensor.detach().to("cpu", FLOAT_TYPES.get(info.type, torch.uint8))
            writer.write_tensor_data(compact(tensor).view(torch.uint8).numpy())
