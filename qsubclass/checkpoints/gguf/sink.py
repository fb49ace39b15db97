"""Writing a transformers model as one file that llama.cpp runs."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from qsubclass import runtimes
from qsubclass.checkpoints.folders import GGUF
from qsubclass.checkpoints.gguf import architectures, hadamard, manifest, rope, vocabulary
from qsubclass.checkpoints.gguf.tensors import CUT_HEADS, EMBEDDING, HEAD, Route
from qsubclass.checkpoints.sink import Sink
from qsubclass.formats import check_holds
from qsubclass.formats.base import Layer
from qsubclass.formats.gguf import blocks, writing
from qsubclass.formats.gguf.writing import Info
from qsubclass.formats.packing import each_matrix, header_of
from qsubclass.formats.small_floats import under_one_outer
from qsubclass.number_types import TYPES
from qsubclass.storage.writing import replacing_file
from qsubclass.tensor import AffineQuantizedTensor, modules

_SLACK = 256  # a loaded model's generation config may spell out more than its skeleton's
_FILE_TYPES = {"F32": "ALL_F32", **{k: f"MOSTLY_{k}_S" for k in ("Q3_K", "Q4_K", "Q5_K")}}
_FILE_TYPES["MXFP4"] = "MOSTLY_MXFP4_MOE"


class GgufSink(Sink):
    """Raises if llama.cpp would compute anything else than the model does."""

    file, needs_tokenizer = GGUF, True

    def prepare(self) -> None:
        model, config = self.model, self.model.config.get_text_config()
        family, tensors = architectures.family_of(model), _text_tensors(model, self.tensors)
        sizes = architectures.to_metadata(config)
        rope_keys, self.tables = rope.to_file(config)
        self.infos = {key: Info("F32", tuple(table.shape)) for key, table in self.tables.items()}
        self._routes: list[tuple[Route, Tensor]] = []
        for names in modules.tied_names(tensors):
            routes = [Route(name, config) for name in names]
            tied = any(route.keys == [EMBEDDING] for route in routes)  # then that is the head too
            self._routes += [(r, tensors[r.name]) for r in routes if not tied or r.keys != [HEAD]]
        if unknown := [route.name for route, _ in self._routes if not route.keys]:
            raise ValueError(f"cannot save {unknown[0]!r}: llama.cpp's model has no such tensor")
        packed = [(r, t) for r, t in self._routes if isinstance(t, AffineQuantizedTensor)]
        layers = [_layer(route, weight) for route, weight in packed]
        check_holds(self.format, layers)
        self.objections = runtimes.objections(runtimes.Saved(self.format.name, model, layers))
        rotations: dict[str, Any] = {}
        for route, tensor in self._routes:
            self._describe(route, tensor)
        for route, weight in packed:
            first, *others = (one.parts.rotation(one.spec) for one in each_matrix(weight))
            if first and not all(map(first.same_as, others)):
                raise ValueError(f"cannot save {route.name!r}: its experts' rotations differ")
            rotations |= dict.fromkeys(route.keys, first) if first else {}

        counts: Counter[str] = Counter()
        for info in self.infos.values():
            counts[info.type] += math.prod(info.shape)
        commonest = max(counts, key=lambda kind: (kind in blocks.TYPES, counts[kind]))
        file_type = gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")]
        name = Path(model.name_or_path).name.removesuffix(".gguf") or family.name
        words, name = vocabulary.to_metadata(
            self.tokenizer, config.vocab_size, model.generation_config, name
        )
        self.metadata = {
            writing.ARCHITECTURE: family.name,
            "general.name": name,
            "general.file_type": int(file_type),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"{family.name}.{key}": value for key, value in (sizes | rope_keys).items()},
            **hadamard.to_metadata(rotations, self.infos, family),
            **manifest.to_metadata(model),
            **words,
        }

    def _describe(self, route: Route, tensor: Tensor) -> None:
        if isinstance(tensor, AffineQuantizedTensor):
            kind = blocks.type_for(header_of(tensor)).name
        elif route.stays_float32(tensor):
            kind = "F32"
        else:
            kind = writing.float_type(tensor.detach(), route.name)
        shape = list(route.file_shape(tensor.shape))
        if len(route.keys) > 1:
            shape[route.row_axis] //= len(route.keys)
        for key in route.keys:
            for one, info in {key: Info(kind, tuple(shape)), **_extras(key, tensor)}.items():
                if self.infos.setdefault(one, info) is not info:
                    raise ValueError(
                        f"cannot save {route.name!r}: llama.cpp has one {one} for two uses"
                    )

    def nbytes(self) -> int:
        return writing.file_bytes(self.metadata, self.infos) + _SLACK

    def budget(self, size: int, float_dtype: torch.dtype) -> int:
        counted = sum(info.nbytes for key, info in self.infos.items() if key not in self.tables)
        padding = writing.ALIGNMENT * len(self.infos)  # at its worst: the types are not yet known
        floats = (t for r, t in self._routes if type(t) is Tensor and not r.stays_float32(t))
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
        for route, tensor in self._routes:
            if not isinstance(tensor, AffineQuantizedTensor):
                values = route.to_file(tensor.detach())
                yield from values.chunk(2, route.row_axis) if route.keys[1:] else [values]
                continue
            try:
                yield from _blocks(route, tensor, blocks.TYPES[self.infos[route.keys[0]].type])
            except ValueError as error:
                cause = f"format 'gguf' {error}: leave this layer float"
                raise ValueError(f"cannot save {route.name!r}: {cause}") from None


def _text_tensors(model: Any, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Those of a multimodal model's text model, by the names that they have in that alone."""
    if model.config.get_text_config() is model.config:
        return tensors
    paths = {module: f"{path}." for path, module in model.named_modules()}
    parts = {paths[model.get_decoder()]: "model.", paths[model.get_output_embeddings()]: "lm_head."}
    return {
        new + name.removeprefix(old): tensor
        for name, tensor in tensors.items()
        for old, new in parts.items()
        if name.startswith(old)
    }


def _layer(route: Route, weight: AffineQuantizedTensor) -> Layer:
    header, name = header_of(weight), route.name.removesuffix(".weight")
    if route.stays_float32(weight) or weight.spec.transposed != route.is_transposed:
        raise ValueError(f"cannot save {name!r}: llama.cpp takes it only as floats, so leave it so")
    if route.columns() is not None and not header.scheme.rotation:
        scheme = header.scheme
        run = max(scheme.group_size, TYPES[scheme.type].block if scheme.type else 0)
        if not header.act_order and route.config.linear_value_head_dim % run:
            raise ValueError(f"cannot save {name!r}: format 'gguf' {CUT_HEADS}. Give it iq4_nl.")
        header = header._replace(act_order=False)
    return Layer(name, route.name, header, "embedding" if "embd" in route.kind else "linear")


def _extras(key: str, tensor: Tensor) -> dict[str, Info]:
    """The tensors that follow an NVFP4 weight: its outer floats, and its inputs'."""
    if not isinstance(tensor, AffineQuantizedTensor) or tensor.spec.scheme.type != "nvfp4":
        return {}
    ends = ("scale", "input_scale") if tensor.spec.scheme.activations else ("scale",)
    return {
        key.removesuffix("weight") + end: Info("F32", (len(each_matrix(tensor)),)) for end in ends
    }


def _blocks(
    route: Route, weight: AffineQuantizedTensor, kind: blocks.BlockType
) -> Iterator[Tensor]:
    """Each key's bytes, and then its `_extras`."""
    rows: list[list[Tensor]] = [[] for _ in route.keys]
    outers: list[list[Tensor]] = [[] for _ in route.keys]
    for matrix in each_matrix(weight):
        whole = route.matrix_to_file(matrix.unpack())
        for index in range(len(route.keys)):
            part = whole.map(lambda tensor, index=index: tensor.chunk(len(route.keys))[index])  # type: ignore[misc]
            if kind.name == "NVFP4":
                part = under_one_outer(part)
                outers[index].append(part.outer_by_group()[0, 0, 0])
            rows[index].append(blocks.encode(part, kind).cpu())
    for encoded, floats in zip(rows, outers, strict=True):
        yield torch.stack(encoded) if weight.spec.stacked else encoded[0]
        if floats:
            yield torch.stack(floats)
        if (grid := weight.parts.input_grid) is not None:
            yield grid.view(-1, 2)[:, 0]
