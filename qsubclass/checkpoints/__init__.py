"""A `Source` to read each kind of container, and a `Sink` to write it."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from qsubclass.checkpoints.folder_source import FolderSource
from qsubclass.checkpoints.folders import HUB_OPTIONS, fetch_gguf, find_gguf
from qsubclass.checkpoints.native import NativeSource
from qsubclass.checkpoints.sink import Sink
from qsubclass.checkpoints.source import Source
from qsubclass.diagnostics import require
from qsubclass.formats import DEFAULT, UnfitError, format_named
from qsubclass.formats.native import Native
from qsubclass.runtimes.transformers import Transformers
from qsubclass.storage.reading import PathLike

# By name, since one needs an optional package.
_SINKS = {
    "folder": "folder_sink:FolderSink",
    "gguf": "gguf.sink:GgufSink",
    "native": "native_sink:NativeSink",
}


def open_source(name: PathLike, gguf_file: str | None = None, **options: Any) -> Source:
    """A folder, a file, or a model on the Hugging Face Hub. `options` are `FolderSource`'s."""
    if gguf_file is not None:
        name = fetch_gguf(name, gguf_file, **{k: v for k, v in options.items() if k in HUB_OPTIONS})
    if file := find_gguf(name):
        return pkgutil.resolve_name(f"{__name__}.gguf.source:GgufSource")(file)
    if (file := Path(name).expanduser()).is_file():
        return NativeSource(file)
    return FolderSource(name, **options)


def sink_class(format: str) -> type[Sink]:
    require("transformers", "transformers")
    return pkgutil.resolve_name(f"{__name__}.{_SINKS[format_named(format).container]}")


def open_sink(
    format: str | None,
    model: Any,
    tokenizer: Any = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> Sink:
    """A sink that must hold a tokenizer takes by default the one that lies with the model.

    Without a `format`: compressed-tensors where that holds the model, and otherwise our own.
    """
    if format is None:
        try:
            sink = open_sink(DEFAULT, model, tokenizer, tensors)
            sink.readers = [Transformers.title]
            return sink
        except UnfitError:
            format = Native.name
    cls = sink_class(format)
    model = cls.checked(model)
    if tokenizer is None and cls.needs_tokenizer:
        if not model.name_or_path:
            raise ValueError("this model came from no folder with a tokenizer: pass tokenizer=")
        try:
            tokenizer = open_source(model.name_or_path).tokenizer()
        except (OSError, ValueError) as error:
            raise ValueError(f"pass tokenizer=, since {error}") from None
    return cls(format_named(format), model, tokenizer, tensors)
