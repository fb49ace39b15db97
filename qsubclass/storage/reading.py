"""Reading safetensors and JSON files that anyone may have written.

Tensors are read, not mapped, so a packed copy does not leave its source resident, and a loaded
model does not depend on its files.
"""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

PathLike = str | os.PathLike[str]

WORDS, INDICES = (torch.int32,), (torch.int32, torch.int64)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MAX_JSON_BYTES = 100_000_000
"""For an index or a config. It is safetensors' own limit for a header."""

_DTYPES = {
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or uses a variant that is not supported."""


class Entry(NamedTuple):
    """What a file's header says of a tensor."""

    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_object(text: bytes | str, where: object) -> dict[str, Any]:
    """A JSON object. Given bytes, `json` itself deals with a BOM and with UTF-16."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{file} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    return parse_object(file.read_bytes(), file)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


class TensorFiles:
    """The tensors of one safetensors file, or of the shards that a `.json` index lists."""

    def __init__(self, path: Path, more_shards: Sequence[Path] = ()) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self._metadata: dict[str, Any] = {}
        self._readers: dict[Path, Any] = {}
        if path.suffix != ".json":
            for file in (path, *more_shards):
                self._add(file)
            return
        weight_map = read_weight_map(path)
        for shard in sorted(set(weight_map.values())):
            if not (path.parent / shard).is_file():
                raise CheckpointError(f"{path} lists the shard {shard}, which is missing")
            self._add(path.parent / shard)
        for name, shard in weight_map.items():
            if name not in self.entries:
                raise CheckpointError(
                    f"{path.parent / shard}: tensor {name!r} is in the index, but is missing"
                )

    def _add(self, file: Path) -> None:
        try:
            reader = self._readers[file] = safe_open(file, "pt", backend="pread")
        except SafetensorError as error:
            raise CheckpointError(
                f"{file} is truncated or damaged ({error}). Fetch it again: with `git lfs pull`, "
                "if it is a Git LFS pointer. If it is a pickle archive, it will not be read."
            ) from None
        self._metadata.update(reader.metadata() or {})
        for name in reader.offset_keys():
            header = reader.get_slice(name)
            if name in self.entries:
                raise self.error(name, f"is in {file.name} as well")
            if header.get_dtype() not in _DTYPES:
                raise self.error(name, f"has the unsupported dtype {header.get_dtype()}")
            self.entries[name] = Entry(file, _DTYPES[header.get_dtype()], tuple(header.get_shape()))

    @property
    def disk_bytes(self) -> int:
        """The size of the files, with their headers."""
        return sum(file.stat().st_size for file in {entry.file for entry in self.entries.values()})

    def error(self, name: str, cause: str) -> CheckpointError:
        file = self.entries[name].file if name in self.entries else self.path
        return CheckpointError(f"{file}: tensor {name!r} {cause}")

    def entry(
        self,
        name: str,
        dtypes: Sequence[torch.dtype] | None = None,
        shape: Sequence[int] | None = None,
        reason: str = "",
    ) -> Entry:
        """The tensor's entry, if it is as expected. `reason` says what calls for that shape."""
        if name not in self.entries:
            raise self.error(name, "is missing")
        entry = self.entries[name]
        if dtypes is not None and entry.dtype not in dtypes:
            raise self.error(name, f"is {entry.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape is not None and entry.shape != tuple(shape):
            raise self.error(
                name, f"has shape {list(entry.shape)}, but {reason} needs {list(shape)}"
            )
        return entry

    def read(self, name: str) -> Tensor:
        try:
            with torch.device("cpu"):
                return self._readers[self.entry(name).file].get_tensor(name)
        except SafetensorError as error:
            raise self.error(name, f"could not be read: {error}") from None

    def manifest(self, key: str, newest: int) -> dict[str, Any] | None:
        """The versioned JSON object that this library left under `key` in the header, if any."""
        if key not in self._metadata:
            return None
        manifest = parse_object(str(self._metadata[key]), f"{self.path}: metadata {key!r}")
        version = manifest.get("version")
        if not is_count(version):
            raise CheckpointError(f"{self.path}: metadata {key!r} has no valid version")
        if manifest["version"] > newest:
            raise CheckpointError(
                f"{self.path} has format version {version}, but this qsubclass reads up to "
                f"version {newest}: upgrade qsubclass"
            )
        return manifest


def read_weight_map(index: Path) -> dict[str, str]:
    """The shard of each tensor. Only names are judged: a hub cache's files are all symlinks."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no 'weight_map' from tensors to shards")
    for name, shard in weight_map.items():
        path = PureWindowsPath(str(shard))  # splits at both kinds of slash, and knows drives
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{index} puts tensor {name!r} in {shard!r}, outside its folder")
        if path.suffix != ".safetensors":
            raise CheckpointError(
                f"{index} puts tensor {name!r} in {shard!r}, which is not a .safetensors file"
            )
    return weight_map
