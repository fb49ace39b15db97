"""Filling a transformers model that is on the meta device, from any source."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsubclass.checkpoints import heads, skeleton
from qsubclass.diagnostics import listed
from qsubclass.formats.base import Matrix
from qsubclass.formats.packing import Placement, build
from qsubclass.layouts import Layout
from qsubclass.layouts.base import Activations
from qsubclass.models import info, upstream
from qsubclass.storage.reading import CheckpointError, TensorFiles
from qsubclass.tensor import modules


class Loader:
    """Collects the model's tensors by name, and puts them in once all are there."""

    resize = False
    """Whether a float tensor of another shape than the model's is made anew, not refused"""
    partial = False
    """Whether the caller chose the class, which may lack some quantized layers"""
    activations: Activations = None
    exact_inputs = False
    """These two as in `Placement`"""

    def __init__(
        self, model: Any, files: TensorFiles, device: torch.device, layout: Layout | None
    ) -> None:
        self._resized: list[str] = []
        self.model, self.files, self.device, self.layout = model, files, device, layout
        self.expected: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.loaded: dict[str, Tensor] = {}
        self.ties = {name: names for names in modules.tied_names(self.expected) for name in names}

    def placement(self, name: str) -> Placement:
        dtype = upstream.loaded_dtype(self.model, name, self.expected[name].dtype)
        lookup = modules.is_lookup(self.model, self.ties.get(name, ()))
        return Placement(
            dtype, self.device, self.layout, lookup, self.activations, self.exact_inputs
        )

    def check(self, name: str, shape: tuple[int, ...], key: str) -> None:
        if name in self.loaded:
            raise self.files.error(key, f"gives {name!r}, which the checkpoint holds twice")
        if shape != self.expected[name].shape:
            raise self.files.error(
                key,
                f"makes {name!r} a {list(shape)} tensor, but the model that config.json describes "
                f"needs {list(self.expected[name].shape)}; or a sibling of it is missing",
            )

    def add_float(self, name: str, tensor: Tensor, key: str) -> None:
        if self.resize and tensor.shape != self.expected[name].shape:
            self._resized.append(name)
            return
        self.check(name, tuple(tensor.shape), key)
        dtype = self.placement(name).dtype
        if dtype.is_floating_point and (not tensor.is_floating_point() or tensor.itemsize == 1):
            raise self.files.error(key, f"is {tensor.dtype}, and no scale says what it stands for")
        cast = tensor.to(self.device, dtype)
        narrowed = dtype == torch.float16 != tensor.dtype and cast.numel()
        if narrowed and cast.abs().amax().isinf() and tensor.abs().amax().isfinite():
            raise self.files.error(key, "overflows float16: pass dtype=torch.bfloat16")
        self.loaded[name] = cast

    def add_packed(
        self, name: str, matrices: Callable[[], list[Matrix]], key: str, transposed: bool = False
    ) -> None:
        stacked = self.expected[name].dim() == 3
        try:
            self.loaded[name] = build(matrices(), stacked, transposed, self.placement(name))
        except CheckpointError:
            raise
        except ValueError as error:
            raise self.files.error(key, f"cannot become the model's {name!r}: {error}") from None

    def install(self) -> None:
        """Restore ties, compute what no checkpoint holds, and raise if anything else is missing."""
        model, loaded = self.model, self.loaded
        for name in self.expected:
            present = [loaded[other] for other in self.ties.get(name, ()) if other in loaded]
            if present and (name not in loaded or _same_values(loaded[name], present[0])):
                loaded[name] = present[0]
        absent = [name for name in self.expected if name not in loaded]
        optional = upstream.optional_names(model)
        resized = [tied for name in self._resized for tied in self.ties.get(name, [name])]
        fresh = {*heads.new_names(model, absent), *resized}
        if lost := listed(name for name in absent if name not in optional and name not in fresh):
            raise CheckpointError(f"{self.files.path}: the model's tensors {lost} are missing")
        if untrained := listed(name for name in absent if name in fresh):
            warnings.warn(
                f"{self.files.path} does not hold this {type(model).__name__}'s {untrained}: they "
                "are newly initialized, so train them before use",
                stacklevel=3,
            )
        skeleton.initialize_(model, [*absent, *modules.transient_buffers(model)], self.device)
        finished = {id(new): modules.like(self.expected[name], new) for name, new in loaded.items()}
        modules.assign(model, {name: finished[id(new)] for name, new in loaded.items()})
        info.untie_config_(model, model.config)
        for name, source in list(model.all_tied_weights_keys.items()):
            if loaded.get(name) is not loaded.get(source):
                del model.all_tied_weights_keys[name]


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a is b or (type(a) is type(b) and torch.equal(a, b))
