"""Writing a transformers model as one file that llama.cpp runs."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor

from qsubclass import runtimes
from qsubclass.checkpoints.folders import GGUF
from qsubclass.checkpoints.gguf import architectures, manifest, rope, vocabulary
from qsubclass.checkpoints.sink import Sink
from qsubclass.formats import check_holds
from qsubclass.formats.base import Layer
from qsubclass.formats.gguf import blocks, writing
from qsubclass.formats.gguf.writing import Info
from qsubclass.formats.packing import each_matrix, header_of
from qsubclass.storage.writing import replacing_file
from qsubclass.tensor import AffineQuantizedTensor, modules

_SLACK = 256  # a loaded model's generation config may spell out more than its skeleton's
_FILE_TYPES = {"F32": "ALL_F32", **{k: f"MOSTLY_{k}_S" for k in ("Q3_K", "Q4_K", "Q5_K")}}


class GgufSink(Sink):
    """Raises if llama.cpp would compute anything else than the model does."""

    file, needs_tokenizer = GGUF, True

    def prepare(self) -> None:
        model, tensors = self.model, self.tensors
        name = architectures.architecture_of(model).name
        packed = {key: t for key, t in tensors.items() if isinstance(t, AffineQuantizedTensor)}
        layers = [
            Layer(key.removesuffix(".weight"), key, header_of(t)) for key, t in packed.items()
        ]
        check_holds(self.format, layers)
        self.objections = runtimes.objections(runtimes.Saved(self.format.name, model, layers))
        rope_keys, self.tables = rope.to_file(model.config)
        self.infos = {key: Info("F32", tuple(table.shape)) for key, table in self.tables.items()}
        self._names: list[str] = []
        for names in modules.tied_names(tensors):
            keys = [key for one in names for key in self._keys(one)]
            tied = architectures.EMBEDDING in keys  # llama.cpp then takes that as the head
            for one in names:
                if not tied or self._keys(one) != [architectures.HEAD]:
                    self._add(one)

        counts: Counter[str] = Counter()
        for info in self.infos.values():
            counts[info.type] += math.prod(info.shape)
        commonest = max(counts, key=lambda kind: (kind in blocks.TYPES, counts[kind]))
        sizes = architectures.to_metadata(model.config) | rope_keys
        file_type = gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")]
        self.metadata = {
            writing.ARCHITECTURE: name,
            "general.name": Path(model.name_or_path).name.removesuffix(".gguf") or name,
            "general.file_type": int(file_type),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"{name}.{key}": value for key, value in sizes.items()},
            **manifest.to_metadata(model),
            **vocabulary.to_metadata(
                self.tokenizer, model.config.vocab_size, model.generation_config
            ),
        }

    def _keys(self, name: str) -> list[str]:
        return architectures.keys_of(name, self.model.config)

    def _add(self, name: str) -> None:
        tensor, keys = self.tensors[name], self._keys(name)
        if not keys:
            raise ValueError(f"cannot save {name!r}: llama.cpp's model has no such tensor")
        if isinstance(tensor, AffineQuantizedTensor):
            kind = blocks.type_for(header_of(tensor)).name
        elif tensor.dim() == 1 or architectures.is_router(keys[0]):
            kind = "F32"
        else:
            kind = writing.float_type(tensor.detach(), name)
        shape = list(tensor.shape)
        if len(keys) > 1:
            shape[-2] //= len(keys)
        self.infos |= dict.fromkeys(keys, Info(kind, tuple(shape)))
        self._names.append(name)

    def nbytes(self) -> int:
        return writing.file_bytes(self.metadata, self.infos) + _SLACK

    def budget(self, size: int, float_dtype: torch.dtype) -> int:
        counted = sum(info.nbytes for key, info in self.infos.items() if key not in self.tables)
        padding = writing.ALIGNMENT * len(self.infos)  # at its worst: the types are not yet known
        floats = (
            t for t in map(self.tensors.get, self._names) if type(t) is Tensor and t.dim() > 1
        )
        wider = sum(tensor.nbytes - tensor.numel() * float_dtype.itemsize for tensor in floats)
        return size - (self.nbytes() - counted) - padding - wider

    def write(self, folder: Path, max_shard_size: int = 0) -> None:
        with replacing_file(folder / self.file, follow_links=False) as scratch:
            writing.write(scratch, self.metadata, self.infos, self.data())
        if any(folder.glob("*.safetensors")):
            warnings.warn(
                f"{folder} holds safetensors too, which are read first: to load what was just "
                f"written, name {folder / self.file}",
                stacklevel=3,
            )

    def data(self) -> Iterator[Tensor]:
        """The values of each of `infos`."""
        yield from self.tables.values()
        for name in self._names:
            tensor, keys = self.tensors[name], self._keys(name)
            if isinstance(tensor, AffineQuantizedTensor):
                kind = blocks.TYPES[self.infos[keys[0]].type]
                try:
                    rows = [blocks.encode(one.unpack(), kind).cpu() for one in each_matrix(tensor)]
                except ValueError as error:
                    cause = f"format 'gguf' {error}: leave this layer float"
                    raise ValueError(f"cannot save {name!r}: {cause}") from None
                tensor = torch.stack(rows) if tensor.spec.stacked else rows[0]
            parts = tensor.chunk(len(keys), -2) if len(keys) > 1 else [tensor]
            for key, part in zip(keys, parts, strict=True):
                yield architectures.reorder_rows(part, key, self.model.config)
