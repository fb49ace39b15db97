"""Reading a GGUF file as a transformers model's config and weights."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import FLOAT_DTYPES, Affine
from qsubclass.calibration.offload import trim_heap
from qsubclass.checkpoints import skeleton
from qsubclass.checkpoints.gguf import architectures, manifest, rope, vocabulary
from qsubclass.checkpoints.loader import Loader
from qsubclass.checkpoints.source import LayerInfo, Source
from qsubclass.diagnostics import FallbackWarning, listed
from qsubclass.formats.base import Matrix
from qsubclass.formats.gguf import blocks
from qsubclass.formats.gguf.reading import FLOAT_TYPES, GgufFile
from qsubclass.storage.reading import CheckpointError


class GgufSource(Source):
    format, holds_tokenizer = blocks.Gguf.name, True

    def __init__(self, file: Path) -> None:
        self.name, self.path = str(file), file

    @cached_property
    def files(self) -> GgufFile:
        return GgufFile(self.path)

    def tokenizer(self) -> Any:
        return vocabulary.from_metadata(self.files)

    def config(self) -> Any:
        file = self.files
        ours, _ = manifest.from_metadata(file)
        values = architectures.from_metadata(file, ours.pop("model_type", None))
        sizes = values["head_dim"], values["max_position_embeddings"]
        values |= {"rope_parameters": rope.from_file(file, *sizes), "dtype": "float32"}
        values |= vocabulary.token_ids(file, values["vocab_size"])
        config = skeleton.native_config(values | ours, file.path)
        if config.dtype not in FLOAT_DTYPES:
            raise CheckpointError(f"{file.path}: a model cannot compute in {config.dtype}")
        return config

    def skeleton(self, dtype: Any = None, model_class: Any = None, **options: Any) -> Any:
        file, config = self.files, self.config()
        model = skeleton.from_config(config, file.path, dtype, config.dtype, model_class, options)
        if model.can_generate():
            generation = type(model.generation_config)
            ids = {key: getattr(config, key) for key in ("bos_token_id", "eos_token_id")}
            try:
                model.generation_config = generation(**ids | manifest.from_metadata(file)[1])
            except (ValueError, TypeError) as error:
                raise CheckpointError(
                    f"{file.path} has no valid generation config: {error}"
                ) from None
        model.name_or_path = model.config.name_or_path = str(file.path)
        return model

    def layers(self) -> list[LayerInfo]:
        file = self.files
        return [
            LayerInfo(key, file.shapes[key], blocks.TYPES[kind].scheme, file.entries[key].nbytes)
            for key, kind in file.types.items()
            if kind in blocks.TYPES
        ]

    def read_into(self, loader: Loader) -> None:
        file, model, config = self.files, loader.model, loader.model.config
        prefix = f"{model.base_model_prefix}." if model.base_model is model else ""
        found = _find(file, {prefix + name: t for name, t in loader.expected.items()}, config)
        inflated: Counter[str] = Counter()
        for name, like in loader.expected.items():
            if not (keys := found.get(prefix + name)):
                if name.endswith(".bias"):  # llama.cpp takes each one as optional
                    loader.add_float(name, torch.zeros(like.shape, device="cpu"), name)
            elif affines := _matrices(file, keys, config, like):
                matrices = (Matrix(one.map(lambda t: t.to(loader.device))) for one in affines)
                loader.add_packed(name, partial(list, matrices), keys[0])
            else:
                inflated.update(file.types[k] for k in keys if file.types[k] not in FLOAT_TYPES)
                loader.add_float(name, _join(map(file.read_float, keys), keys[0], config), keys[0])
        trim_heap()
        if inflated:
            counts = ", ".join(f"{count} in {kind}" for kind, count in inflated.most_common())
            warnings.warn(
                f"{file.path}: some tensors are not on a grid (q - z) * s, so they become "
                f"float and take more memory: {counts}.",
                FallbackWarning,
                stacklevel=4,
            )


def _find(file: GgufFile, expected: Mapping[str, Tensor], config: Any) -> dict[str, list[str]]:
    """The keys of each tensor. Checks all their shapes before any is read."""
    found = {}
    for name, like in expected.items():
        keys, shape = architectures.keys_of(name, config), list(like.shape)
        if len(keys) > 1 and (fused := keys[0].replace("_gate_", "_gate_up_")) in file.entries:
            keys = [fused]
        if len(keys) > 1:
            shape[-2] //= len(keys)
        if not keys or (keys[0] not in file.entries and _is_optional(keys[0])):
            continue
        for key in keys:
            file.entry(key)
            if list(file.shapes[key]) != shape:
                raise file.error(
                    key, f"has shape {list(file.shapes[key])}, but the file's sizes need {shape}"
                )
        found[name] = keys
    used = {architectures.HEAD, *rope.TENSORS, *(key for keys in found.values() for key in keys)}
    if spare := listed(key for key in file.entries if key not in used):
        raise CheckpointError(f"{file.path}: transformers' model has no place for {spare}")
    return found


def _is_optional(key: str) -> bool:
    return key == architectures.HEAD or key.endswith(".bias") or key.startswith("cls")


def _join(parts: Iterator[Tensor], key: str, config: Any) -> Tensor:
    first, *others = parts
    rows = torch.cat([first, *others], -2) if others else first
    return architectures.reorder_rows(rows, key, config, back=True)


def _matrices(file: GgufFile, keys: list[str], config: Any, like: Tensor) -> list[Affine] | None:
    """The matrix, or one an expert, if it can stay packed."""
    kind, *others = {file.types[key] for key in keys}
    if others or kind not in blocks.TYPES or like.dim() == 1:
        return None
    rows = _join(map(file.read, keys), keys[0], config).flatten(0, -2)
    try:
        affine = blocks.decode(rows, blocks.TYPES[kind])
    except ValueError as error:
        raise file.error(keys[0], str(error)) from None
    if affine is None:
        return None
    experts = (t.split(like.shape[-2]) for t in (affine.codes, affine.scales, affine.zeros))
    return [replace(affine, codes=q, scales=s, zeros=z) for q, s, z in zip(*experts, strict=True)]
