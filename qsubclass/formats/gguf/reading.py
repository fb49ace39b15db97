"""Reading a GGUF file that anyone may have written.

The header is parsed here because the `gguf` package's reader trusts the counts in it, so a damaged
file can keep it busy until memory runs out, and because it takes seconds over a vocabulary.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsubclass.diagnostics import require
from qsubclass.storage.reading import CheckpointError, Entry, TensorFiles

MAGIC = b"GGUF"
FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
MAX_HEADER_BYTES, MAX_ENTRIES, MAX_VALUES = 2**28, 2**16, 2**22
"""Of one file: its header, its keys or its tensors, and the items of all its arrays."""

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Metadata:
    """A file's keys and values."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self._metadata = path, values

    def is_array(self, key: str) -> bool:
        return isinstance(self._metadata.get(key), list)

    def __contains__(self, key: str) -> bool:
        return key in self._metadata

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """A metadata value of this type. Without a default, it must be there."""
        value = self._metadata.get(key, default)
        if value is None:
            raise CheckpointError(f"{self.path}: the key {key!r} is missing")
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise CheckpointError(
                f"{self.path}: {key} must be one {kind.__name__}, not {value!r:.60}"
            )
        return value

    def array(self, key: str, kind: type, default: list | None = None) -> list:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise CheckpointError(f"{self.path}: {key} must be an array of {kind.__name__}")
        return values


class GgufFile(Metadata, TensorFiles):
    """The metadata and tensors of one file, or of the shards that `llama-gguf-split` makes.

    A tensor of a block type is read as uint8 [..., bytes a row].
    """

    def __init__(self, path: Path) -> None:
        self.path, self.entries = path, {}
        self.types: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        """In weights, and in PyTorch's order"""
        self._offsets: dict[str, int] = {}
        self._metadata = self._open(path)
        count = self.get("split.count", int, 1)
        if count > 1:
            named = SHARD.fullmatch(path.name)
            if not named or (int(named[2]), int(named[3])) != (1, count):
                raise CheckpointError(
                    f"{path} is one of {count} shards: name the first, *-00001-of-{count:05}.gguf"
                )
            for number in range(2, count + 1):
                shard = path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")
                if not shard.is_file():
                    raise CheckpointError(f"the shard {shard} is missing")
                self._open(shard)

    def read(self, name: str) -> Tensor:
        entry = self.entry(name)
        data = torch.empty(entry.nbytes, dtype=torch.uint8, device="cpu")
        with entry.file.open("rb") as stream:
            stream.seek(self._offsets[name])
            if stream.readinto(data.numpy().data) != entry.nbytes:
                raise self.error(name, "is cut short")
        return data.view(entry.dtype).view(entry.shape)

    def read_float(self, name: str) -> Tensor:
        """A tensor of any type as its values."""
        if self.types[name] in FLOAT_TYPES:
            return self.read(name)
        gguf = require("gguf", "gguf")
        try:
            kind = gguf.GGMLQuantizationType[self.types[name]]
            values = torch.from_numpy(gguf.dequantize(self.read(name).numpy(), kind))
        except NotImplementedError:
            raise self.error(name, f"has the unsupported type {self.types[name]}") from None
        if not all(map(math.isfinite, values.aminmax())):
            raise self.error(name, "is not finite: it holds NaN or infinity")
        return values

    def _open(self, file: Path) -> dict[str, Any]:
        size = file.stat().st_size
        with file.open("rb") as stream:
            if stream.read(4) != MAGIC:
                raise CheckpointError(
                    f"{file} is not a GGUF file. Fetch it again: with `git lfs pull`, if it is a "
                    "Git LFS pointer."
                )
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _Header(file, data)
                metadata, tensors = header.parse()
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise header.error("general.alignment is not a power of two")
        start = end = header.at + -header.at % alignment
        for offset, name, code, shape in sorted(tensors):
            if name in self.entries:
                raise self.error(name, "is there twice")
            self._describe(file, name, code, shape)
            if start + offset < end or offset % alignment:
                raise self.error(name, "overlaps another, or is not aligned")
            self._offsets[name], end = start + offset, start + offset + self.entries[name].nbytes
            if end > size:
                raise header.error(f"tensor {name!r} ends at byte {end:,}, of {size:,}")
        return metadata

    def _describe(self, file: Path, name: str, code: int, shape: tuple[int, ...]) -> None:
        gguf = require("gguf", "gguf")
        if code not in gguf.GGML_QUANT_SIZES:
            raise self.error(name, f"has type {code}, which this release of `gguf` does not know")
        kind, (width, size) = gguf.GGMLQuantizationType(code).name, gguf.GGML_QUANT_SIZES[code]
        if 0 in shape or shape[-1] % width:
            raise self.error(name, f"has shape {list(shape)}, which {kind} cannot hold")
        self.types[name], self.shapes[name] = kind, shape
        if kind in FLOAT_TYPES:
            self.entries[name] = Entry(file, FLOAT_TYPES[kind], shape)
        else:
            self.entries[name] = Entry(file, torch.uint8, (*shape[:-1], shape[-1] // width * size))


class _Header:
    """Checks each count against a limit, or the bytes that are left, before it uses it."""

    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self.file, self.data, self.at = file, data, len(MAGIC)
        self.end, self.values_left = min(len(data), MAX_HEADER_BYTES), MAX_VALUES

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file} is truncated or damaged: {cause}")

    def parse(self) -> tuple[dict[str, Any], list[tuple[int, str, int, tuple[int, ...]]]]:
        """The metadata, and each tensor's offset, name, type and shape."""
        (version,) = self.numbers("I")
        if version not in (2, 3):
            raise CheckpointError(
                f"{self.file} has GGUF version {version}; only little-endian 2 and 3 are read"
            )
        tensor_count, key_count = self.numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self.error(f"it claims more than {MAX_ENTRIES:,} tensors or keys")
        metadata, tensors = {}, []
        for _ in range(key_count):
            key = self.string()
            if key in metadata:
                raise self.error(f"the key {key!r:.60} is there twice")
            metadata[key] = self.value()
        for _ in range(tensor_count):
            name, (rank,) = self.string(), self.numbers("I")
            if not 1 <= rank <= 4:
                raise self.error(f"tensor {name!r:.60} has {rank} dimensions")
            shape, (code,), (offset,) = self.numbers("Q", rank), *map(self.numbers, "IQ")
            tensors.append((offset, name, code, shape[::-1]))
        return metadata, tensors

    def take(self, count: int) -> bytes:
        if count > self.end - self.at:
            raise self.error(f"its header runs past byte {self.end:,}")
        self.at += count
        return self.data[self.at - count : self.at]

    def numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(f"<{letter}")))

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        (code,) = self.numbers("I")
        if code != _ARRAY:
            return self.items(code, 1)[0]
        (code,), (count,) = self.numbers("I"), self.numbers("Q")
        self.values_left -= count
        if self.values_left < 0:
            raise self.error(f"its arrays claim more than {MAX_VALUES:,} items")
        return self.items(code, count)

    def items(self, code: int, count: int) -> list[Any]:
        if code == _STRING:
            return [self.string() for _ in range(count)]
        if code not in _SCALARS:
            raise self.error(f"a value has the type {code}")
        return list(self.numbers(_SCALARS[code], count))
