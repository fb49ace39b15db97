"""Reading safetensors and JSON files that anyone may have written.

Every declared size is checked against the file's real size before anything is allocated. Tensors
are read, not mapped, so a packed copy does not leave its source resident, and a loaded model does
not depend on its files.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_JSON_BYTES = 100_000_000
"""For a header, an index or a config. It is safetensors' own limit for a header."""

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or uses a variant that is not supported."""


class Entry(NamedTuple):
    """Where a tensor lies."""

    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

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

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self._metadata: dict[str, Any] = {}
        if path.suffix != ".json":
            self._add(path)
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
        header, start, size = _read_header(file)
        metadata = header.pop("__metadata__", None)
        self._metadata.update(metadata if isinstance(metadata, dict) else {})
        entries = {name: _entry(file, name, fields, start) for name, fields in header.items()}
        # Tensors that tile the file cannot add up to more than it holds.
        for name in sorted(entries, key=lambda name: (entries[name].offset, entries[name].nbytes)):
            entry = entries[name]
            if name in self.entries:
                raise self.error(name, f"is in {file.name} as well")
            self.entries[name] = entry
            if entry.offset != start:
                raise self.error(name, "overlaps its neighbour or leaves a gap: a damaged header")
            start += entry.nbytes
            if start > size:
                raise self.error(name, f"ends at byte {start:,} of {size:,}: the file is truncated")
        if start != size:
            raise CheckpointError(f"{file} is damaged: {size - start:,} bytes follow its tensors")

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
        entry = self.entry(name)
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        with entry.file.open("rb") as stream:
            stream.seek(entry.offset)
            if stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != entry.nbytes:
                raise self.error(name, "is cut short: the file changed while it was being read")
        return tensor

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


def _read_header(file: Path) -> tuple[dict[str, Any], int, int]:
    """The header, the offset of the data, and the file's size."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        lead = stream.read(8)
        length = int.from_bytes(lead, "little")
        if lead == b"version ":
            raise CheckpointError(f"{file} is a Git LFS pointer: fetch it with `git lfs pull`")
        if lead.startswith(b"PK\x03\x04"):
            raise CheckpointError(f"{file} is a pickle archive, not a safetensors file")
        if length > MAX_JSON_BYTES:
            raise CheckpointError(
                f"{file} is damaged or is not a safetensors file: it declares a header of "
                f"{length:,} bytes, and the limit is {MAX_JSON_BYTES:,}"
            )
        if 8 + length > size:
            raise CheckpointError(f"{file} is truncated: its {size:,} bytes end inside the header")
        return parse_object(stream.read(length), f"{file}: the header"), 8 + length, size


def _entry(file: Path, name: str, fields: Any, start: int) -> Entry:
    try:
        dtype, shape, (begin, end) = str(fields["dtype"]), fields["shape"], fields["data_offsets"]
        valid = len(shape) <= 32 and all(map(is_count, (*shape, begin, end)))
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise CheckpointError(f"{file}: tensor {name!r} has a damaged header entry")
    if dtype not in _DTYPES:
        raise CheckpointError(f"{file}: tensor {name!r} has the unsupported dtype {dtype}")
    entry = Entry(file, _DTYPES[dtype], tuple(shape), start + begin)
    if entry.nbytes != end - begin or not is_count(math.prod(filter(None, shape))):
        raise CheckpointError(
            f"{file}: tensor {name!r} declares {dtype} {shape}, but has {end - begin:,} bytes"
        )
    return entry
