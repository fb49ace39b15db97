"""Reading a GGUF file as a transformers model's config and weights."""

import warnings
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.calibration.offload import trim_heap
from qsubclass.checkpoints import skeleton
from qsubclass.checkpoints.gguf import architectures, manifest, vocabulary
from qsubclass.checkpoints.gguf.reader import Reader
from qsubclass.checkpoints.gguf.tensors import Route
from qsubclass.checkpoints.loader import Loader
from qsubclass.checkpoints.source import LayerInfo, Source
from qsubclass.diagnostics import FallbackWarning
from qsubclass.formats.gguf import blocks
from qsubclass.formats.gguf.reading import FLOAT_TYPES, GgufFile
from qsubclass.storage.reading import CheckpointError


class GgufSource(Source):
    format, holds_tokenizer = blocks.Gguf.name, True
    advises_activations = True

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
        values["dtype"] = "float32"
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
        reader, inflated = Reader(file, config), Counter[str]()
        found = {name: reader.find(prefix + name, like) for name, like in loader.expected.items()}
        reader.check_all_found()  # so every shape is checked before any tensor is read
        for name, like in loader.expected.items():
            route, pieces = Route(prefix + name, config), found[name]
            if not pieces:
                if name.endswith(".bias"):  # llama.cpp takes each one as optional
                    loader.add_float(name, torch.zeros(like.shape, device="cpu"), name)
            elif reader.stays_packed(route, pieces, like):
                read = partial(reader.matrices, route, pieces, loader.device)
                loader.add_packed(name, read, pieces[0].key, route.is_transposed)
            else:
                inflated.update(
                    kind for p in pieces if (kind := file.types[p.key]) not in FLOAT_TYPES
                )
                loader.add_float(name, reader.floats(route, pieces, like.shape), pieces[0].key)
        trim_heap()
        if inflated:
            counts = ", ".join(f"{count} in {kind}" for kind, count in inflated.most_common())
            warnings.warn(
                f"{file.path}: some tensors have a type with no kernel here, so they become float "
                f"and take more memory: {counts}.",
                FallbackWarning,
                stacklevel=4,
            )
