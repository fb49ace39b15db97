"""Our own format: `save` and `load_` for any module, and a transformers model's tensors."""

import re
import warnings
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qsubclass.checkpoints import heads
from qsubclass.checkpoints.loader import Loader
from qsubclass.checkpoints.source import LayerInfo, Source
from qsubclass.diagnostics import listed
from qsubclass.formats.native import KEY, SavedModule, encode
from qsubclass.formats.packing import Placement
from qsubclass.layouts import Layout
from qsubclass.storage import writing
from qsubclass.storage.reading import CheckpointError, PathLike, TensorFiles
from qsubclass.tensor import AffineQuantizedTensor, modules

BUFFER_BUDGET = 16 * 2**20
"""Bytes of non-persistent buffers that are saved, smallest first: rotary tables, not KV caches."""
_CACHE = re.compile(r"cache|(^|[._])(kv|past|mask|freqs|rope|cos|sin|state)($|[._])")


def save(model: nn.Module, file: PathLike) -> None:
    """Write `model`'s state, quantized weights included, to one safetensors file.

    Tied weights are stored once. Small non-persistent buffers are stored too, so that `load_` can
    fill a model built on the meta device. An existing file is replaced only on success.
    """
    model = modules.unwrapped(model)
    tensors, buffers, room = modules.saveable(model), {}, BUFFER_BUDGET
    transient = modules.transient_buffers(model)
    for name, buffer in sorted(transient.items(), key=lambda item: item[1].nbytes):
        if type(buffer) is Tensor and not buffer.is_meta and buffer.nbytes <= room:
            buffers[name], room = buffer, room - buffer.nbytes
    with writing.replacing_file(Path(file).expanduser()) as partial:
        writing.write_tensors(partial, *encode(tensors, buffers))


def load_(
    model: nn.Module,
    file: PathLike,
    *,
    device: torch.device | str | None = None,
    layout: Layout | None = None,
) -> None:
    """Replace `model`'s state by that of a file from `save`. After an error it is as it was.

    The model may be float, quantized or on the meta device. Tensors get the file's dtypes, and go
    to `device`: by default where the model's are, or the CPU for meta ones. Quantized weights get
    `layout`: by default the one that the weight they replace was given, or else the fastest.

    A decoder's cache may have another size than when it was saved, or be absent on either side.
    The model's then stays as it is, and a warning names what was left out.
    """
    model = modules.unwrapped(model)
    saved = SavedModule(TensorFiles(Path(file).expanduser()))
    transient = modules.transient_buffers(model)
    blank = [name for name, buffer in transient.items() if buffer.is_meta]
    sizes = {name: saved.files.entry(name).shape for name in saved.buffers}
    if lost := [name for name in blank if sizes.get(name) != tuple(transient[name].shape)]:
        raise CheckpointError(
            f"{file} does not hold the non-persistent buffers {listed(lost)}, which are on "
            "the meta device: give them their values before loading"
        )
    caches = _unlike_caches(saved, model)
    tensors = _read_state(saved, model, caches, device, layout)
    home = next((tensor.device for tensor in tensors.values()), device or "cpu")
    moved = {name: buffer.to(device) for name, buffer in transient.items() if name not in blank}
    moved.update({name: saved.files.read(name).to(home) for name in blank})
    model.load_state_dict(tensors, assign=True)
    modules.assign(model, moved)
    if caches:
        warnings.warn(
            f"load_ left out {listed(caches)}: these buffers have another size in {file} than in "
            "the model, or are in only one of them. The model's own stay as they were.",
            stacklevel=2,
        )
    attributes = (
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    )
    if left := listed(attributes):
        warnings.warn(
            f"{left} stay on the meta device: they are neither parameters nor buffers, so no file "
            "holds them. Give them their values before running the model.",
            stacklevel=2,
        )


def _unlike_caches(saved: SavedModule, model: nn.Module) -> list[str]:
    """The buffers that depend on how the model was set up to run, and on which the two differ."""
    state, shapes = model.state_dict(keep_vars=True), saved.shapes()
    buffers = dict(model.named_buffers(remove_duplicate=False))

    def differs(name: str) -> bool:
        if name not in state:
            return _could_be_cache(name) and name not in saved.weights
        ours = buffers.get(name)
        if type(ours) is not Tensor or ours.is_meta:
            return False
        return shapes[name] != tuple(ours.shape) if name in shapes else _could_be_cache(name)

    return list(filter(differs, shapes | state))


def _could_be_cache(name: str) -> bool:
    """A file does not say which of its tensors were buffers, so only their names can."""
    return bool(_CACHE.search(name)) and not name.endswith(("weight", "bias"))


def _read_state(
    saved: SavedModule,
    model: nn.Module,
    caches: list[str],
    device: torch.device | str | None,
    layout: Layout | None,
) -> dict[str, Tensor]:
    """The state dict, for `load_state_dict(assign=True)`; tied names share one object."""
    expected = model.state_dict(keep_vars=True)
    own = {name: expected.pop(name).to(device) for name in caches if name in expected}
    saved.check_fits(expected, caches)
    names: dict[str, list[str]] = {}
    for name in expected:
        names.setdefault(saved.aliases.get(name, name), []).append(name)
    tensors: Any = OrderedDict(own)
    tensors._metadata = getattr(expected, "_metadata", None)  # the modules' own versions
    for stored, group in names.items():
        old = expected[group[0]]
        where = torch.device(device or ("cpu" if old.is_meta else old.device))
        if stored in saved.weights:
            pinned = isinstance(old, AffineQuantizedTensor) and old.spec.pinned
            chosen = layout or (old.packing if pinned else None)
            dtype, lookup = saved.weights[stored].dtype, modules.is_lookup(model, group)
            new: Tensor = saved.read_weight(stored, Placement(dtype, where, chosen, lookup))
        else:
            new = saved.files.read(stored).to(where)
            if old.is_floating_point() and not new.is_floating_point():
                raise saved.files.error(stored, f"is {new.dtype}, but must be floating point")
        tensors.update(dict.fromkeys(group, modules.like(old, new)))
    return tensors


class NativeSource(Source):
    """A file from `save`. It has tensors alone, so it can be inspected but is no model."""

    format = KEY

    def __init__(self, file: Path) -> None:
        self.name, self.path = str(file), file

    @cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self.path)

    def layers(self) -> list[LayerInfo]:
        return native_layers(self.files)

    def config(self, *args: Any, **options: Any) -> NoReturn:
        raise NotADirectoryError(
            f"{self.path} is a file: name the model's folder, or use load_() for a file from save()"
        )

    tokenizer = skeleton = read_into = config


def native_layers(files: TensorFiles) -> list[LayerInfo]:
    saved, layers = SavedModule(files), []
    for name, (header, batch, *_) in saved.weights.items():
        size = sum(files.entries[key].nbytes for key in saved.keys_of(name))
        layers.append(LayerInfo(name, (*batch, header.n, header.k), header.scheme, size))
    return layers


def read_native(loader: Loader) -> None:
    saved = SavedModule(loader.files)
    names, shapes = heads.stored_names(loader.model, saved), saved.shapes()
    first: dict[str, str] = {}
    for name, alias in names.items():
        key = saved.aliases.get(alias, alias)
        if key in first and first[key] in loader.loaded:
            loader.check(name, shapes[key], key)
            loader.loaded[name] = loader.loaded[first[key]]
        elif key in saved.weights:
            loader.check(name, shapes[key], key)
            loader.loaded[name] = saved.read_weight(key, loader.placement(name))
        else:
            loader.add_float(name, loader.files.read(key), key)
        first.setdefault(key, name)
    if spare := listed(sorted(shapes.keys() - names.values())):
        warnings.warn(f"{loader.files.path}: the model does not use {spare}", stacklevel=3)
