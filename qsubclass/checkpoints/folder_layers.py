"""Reading the tensors of a folder in one of the field's formats into a transformers model."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from qsubclass.calibration.offload import trim_heap
from qsubclass.checkpoints import conversions
from qsubclass.checkpoints.loader import Loader
from qsubclass.diagnostics import listed
from qsubclass.formats.awq import ScaledActivation
from qsubclass.formats.base import IRREGULAR_KEY, IRREGULAR_VERSION, FolderReader, Header, Stored
from qsubclass.formats.settings import Settings
from qsubclass.models import upstream
from qsubclass.storage.reading import CheckpointError, TensorFiles, is_count
from qsubclass.tensor import modules

_CHURN_LIMIT = 2**25
"""Weights unpacked between two calls of `trim_heap`."""


def describe_all(format: FolderReader, files: TensorFiles) -> dict[str, Header]:
    """Every quantized module, checked against the config."""
    headers = {name: format.describe(Stored(files, name)) for name in format.modules(files)}
    if not headers:
        raise CheckpointError(
            f"{files.path}: the config says {format.name!r}, but no tensor is named "
            f"*.{format.markers[0]}"
        )
    return headers


def keys_of(format: FolderReader, stored: Stored) -> list[str]:
    return [stored.key(part) for part in format.parts if part in stored]


def read_layers(loader: Loader, format: FolderReader) -> None:
    files, headers = loader.files, describe_all(format, loader.files)
    layers = [Stored(files, name, loader.device) for name in headers]
    claimed = {key for stored in layers for key in keys_of(format, stored)}
    others = [key for key in files.entries if key not in claimed]
    if format.scales_activations:
        _scale_activations(loader, [key for key in others if key.endswith(".scales")])
    converter = conversions.Converter(loader.model, files)
    # Floats go first: casting the embedding needs room, which is free before the rest arrive.
    for name, tensor, key in converter.run(others, files.read):
        loader.add_float(name, tensor, key)
    spare_floats, converter.unplaced = converter.unplaced, []

    probes = dict(_probes(loader.files, {name: header.n for name, header in headers.items()}))
    decode = lambda i: format.decode(layers[i], headers[layers[i].name])  # noqa: E731
    churn = 0
    for name, converted, key in converter.run(list(probes), probes.__getitem__):
        rows, stacked, transposed = conversions.trace(key, converted)
        transposed = transposed or modules.is_conv1d(modules.holder(loader.model, name))
        first = layers[rows[0].numbers[0]]
        key = next(first.key(part) for part in format.parts if part in first)
        n, k = len(rows[0].rows), headers[first.name].k
        loader.check(name, (len(rows),) * stacked + ((k, n) if transposed else (n, k)), key)
        matrices = (conversions.gather(one, decode) for one in rows)
        loader.add_packed(name, partial(list, matrices), key, transposed)
        churn += n * k * len(rows)
        if churn > _CHURN_LIMIT:
            churn = 0
            trim_heap()

    spare = [key for key in converter.unplaced if not upstream.may_be_spare(loader.model, key)]
    if spare and not loader.partial:
        raise CheckpointError(
            f"{files.path}: the model that config.json describes has no place for the "
            f"quantized {listed(spare)}"
        )
    for key in spare_floats:
        module, _, part = key.rpartition(".")
        if module in headers and f"{module}.weight" not in converter.unplaced:
            _add_stray(loader, key, part, converter.rename(f"{module}.weight")[0])
        elif not upstream.may_be_spare(loader.model, key):
            spare.append(key)
    if spare:
        warnings.warn(f"{files.path}: the model does not use {listed(spare)}", stacklevel=3)


def _probes(files: TensorFiles, heights: dict[str, int]) -> Iterator[tuple[str, Tensor]]:
    """A probe for each tensor that the checkpoint would hold if it were float."""
    probes = {
        name: conversions.probe(i, n, None, False) for i, (name, n) in enumerate(heights.items())
    }
    values = files.manifest(IRREGULAR_KEY, IRREGULAR_VERSION)
    irregular = Settings(values or {}, f"{files.path}, metadata").section("weights")
    for key in irregular.values:
        fields = irregular.section(key)
        experts = fields.get("experts")
        if experts is not None and not (is_count(experts) and 0 < experts <= len(heights)):
            raise fields.error(f"experts={experts!r} is not a number of stored matrices")
        names = conversions.module_names(key, experts)
        if lost := listed(module for module in names if module not in probes):
            raise CheckpointError(f"{files.path}: the tensors of {lost} are missing")
        if len({heights[module] for module in names}) > 1:
            raise CheckpointError(f"{files.path}: the experts of {key!r} differ in shape")
        stack = torch.stack([probes.pop(module) for module in names])
        stack = stack if experts else stack[0]
        yield key, stack.mT if fields.flag("transposed", False) else stack
    yield from ((f"{module}.weight", probe) for module, probe in probes.items())


def _add_stray(loader: Loader, key: str, part: str, weight: str) -> None:
    """A quantized module's tensor that neither its format nor the model has."""
    if part != "bias":
        raise loader.files.error(key, "belongs to a variant of the format that is not supported")
    bias, module = loader.files.read(key), modules.holder(loader.model, weight)
    if not bias.any():  # old AutoGPTQ gave every layer one
        return
    if not isinstance(module, nn.Linear):
        raise loader.files.error(key, "is not zero, but the model has no place for it")
    like = torch.empty(module.out_features, dtype=module.weight.dtype, device="meta")
    name = weight.removesuffix("weight") + "bias"
    loader.expected[name] = module.bias = nn.Parameter(like)
    loader.add_float(name, bias, key)


def _scale_activations(loader: Loader, keys: list[str]) -> None:
    for key in keys:
        act = modules.holder(loader.model, key)
        if act is None or next(act.parameters(), None) is not None:
            continue
        width = loader.files.entry(key).nbytes // loader.files.entry(key).dtype.itemsize
        scaled = ScaledActivation(act, width, loader.model.config.dtype)
        loader.model.set_submodule(key.removesuffix(".scales"), scaled)
        loader.expected[key] = scaled.scales
