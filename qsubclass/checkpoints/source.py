"""What a source is: a model's config, tokenizer and tensors, wherever they are kept."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from qsubclass.checkpoints.loader import Loader
from qsubclass.diagnostics import format_size, printable, table, warn_once
from qsubclass.formats.base import describe_scheme
from qsubclass.layouts import Layout, Scheme
from qsubclass.layouts.base import Activations
from qsubclass.pipeline.report import describe_widths
from qsubclass.storage.reading import CheckpointError, TensorFiles


class LayerInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """[N, K], or [E, N, K] for experts that are stored together"""
    scheme: Scheme
    nbytes: int


@dataclass(frozen=True)
class Summary:
    """A checkpoint's format, its quantized layers, and the bytes of everything else."""

    format: str
    layers: list[LayerInfo]
    float_bytes: int
    disk_bytes: int

    @property
    def quantized_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def __str__(self) -> str:
        rows = [("layer", "shape", "scheme", "bytes")] + [
            (printable(name), " x ".join(map(str, shape)), describe_scheme(scheme), f"{nbytes:,}")
            for name, shape, scheme, nbytes in self.layers
        ]
        widths = describe_widths((one.scheme.bits, math.prod(one.shape)) for one in self.layers)
        summary = [
            f"{self.format}: {format_size(self.disk_bytes)} on disk. {len(self.layers)} quantized "
            f"layers take {format_size(self.quantized_bytes)}, and other tensors "
            f"{format_size(self.float_bytes)}.",
            f"Widths: {widths or 'none'}.",
        ]
        return "\n".join([*summary, *table(rows, left=(0, 1, 2))])


class Source(ABC):
    name: str
    """What the user called it"""
    path: Path
    format: str | None
    """None for a float model"""
    holds_tokenizer: ClassVar[bool] = False
    """Whether the tokenizer is inside, and not in files that can be copied"""
    advises_activations = False
    """As a `FolderReader`'s"""

    @property
    @abstractmethod
    def files(self) -> TensorFiles:
        """The tensors' headers. From the Hub, this is what fetches the weights."""

    @abstractmethod
    def config(self) -> Any:
        """transformers' config."""

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def skeleton(self, dtype: Any = None, model_class: Any = None, **options: Any) -> Any:
        """The model on the meta device. `options` override fields of its config."""

    @abstractmethod
    def read_into(self, loader: Loader) -> None: ...

    @abstractmethod
    def layers(self) -> list[LayerInfo]:
        """The quantized ones, from headers alone."""

    def check_quantized(self) -> None:
        if self.format is None:
            raise CheckpointError(
                f"{self.name} is not quantized: its config.json has no quantization_config. Load "
                "it with transformers, and call qsubclass.quantize_."
            )

    def check_quantizable(self) -> None:
        """Raise if it holds plain integers, which `convert` keeps as they are. Warn of others."""
        layers = self.layers() if self.format else []
        if layers and not (self.holds_tokenizer or any(layer.scheme.type for layer in layers)):
            raise ValueError(
                f"{self.name} is already quantized: load it with from_pretrained, or change its "
                "format with `qsubclass convert`"
            )
        if layers:
            warn_once(
                f"{self.name} was rounded already, so the result has two roundings' errors. Start "
                "from the float model if there is one."
            )

    def unused(self, model: Any) -> list[str]:
        """The float tensors that `model` passes over as it loads, and so cannot save again."""
        return []

    def load(
        self,
        dtype: Any = None,
        device: Any = "cpu",
        layout: Layout | None = None,
        model_class: Any = None,
        ignore_mismatched_sizes: bool = False,
        activations: Activations = None,
        as_stored: bool = False,
        **options: Any,
    ) -> Any:
        """The model in eval mode, one packed weight at a time.

        `as_stored` keeps even the activations that the source only advises, to be saved again.
        """
        with torch.inference_mode(False), torch.no_grad():
            model = self.skeleton(dtype, model_class, **options)
            loader = Loader(model, self.files, torch.device(device), layout)
            loader.resize, loader.partial = ignore_mismatched_sizes, model_class is not None
            loader.activations = activations
            loader.exact_inputs = self.advises_activations and not as_stored
            self.read_into(loader)
            loader.install()
        return model.eval()

    def summary(self) -> Summary:
        def natural(layer: LayerInfo) -> list[str]:
            return [part.zfill(9) * part.isdigit() or part for part in layer.name.split(".")]

        layers, entries = sorted(self.layers(), key=natural), self.files.entries.values()
        rest = sum(entry.nbytes for entry in entries) - sum(layer.nbytes for layer in layers)
        return Summary(str(self.format), layers, rest, self.files.disk_bytes)
