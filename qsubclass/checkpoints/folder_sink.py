"""Writing a transformers model in one of the field's formats."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass import runtimes
from qsubclass.affine import BITS, group_count
from qsubclass.bits import word_count
from qsubclass.checkpoints import conversions
from qsubclass.checkpoints.conversions import Rows
from qsubclass.checkpoints.folder_writing import write_folder
from qsubclass.checkpoints.sink import Sink
from qsubclass.formats import check_holds
from qsubclass.formats.awq import ScaledActivation
from qsubclass.formats.base import (
    IRREGULAR_KEY,
    IRREGULAR_VERSION,
    FolderFormat,
    Header,
    Layer,
    Slot,
)
from qsubclass.formats.joined import share_zero_points
from qsubclass.formats.packing import each_matrix, header_of, matrix_of
from qsubclass.formats.sizes import safetensors_bytes
from qsubclass.models import info, upstream
from qsubclass.runtimes.transformers import scale_dtype
from qsubclass.tensor import AffineQuantizedTensor, modules

_SMALLEST_GROUP = 32  # that gptq_auto chooses


class _Weight(NamedTuple):
    tensor: AffineQuantizedTensor
    stored: list[str]
    """The names that it is saved under"""
    tied: bool


class FolderSink(Sink):
    format: type[FolderFormat]

    def prepare(self) -> None:
        model, format = self.model, self.format
        scaled = any(isinstance(module, ScaledActivation) for module in model.modules())
        if scaled and not format.scales_activations:
            raise ValueError("this model's activations carry AWQ scales: only format='awq' has any")
        floats, self._weights = {}, []
        for names in modules.tied_names(self.tensors):
            tensor, stored = self.tensors[names[0]], info.names_to_store(model, names)
            if isinstance(tensor, AffineQuantizedTensor):
                self._weights.append(_Weight(tensor, stored, len(names) > 1))
            else:
                floats.update(dict.fromkeys(stored, tensor.detach()))
        self._rows, self._irregular = _plan(model, self._weights)
        layers = list(self._rows)
        check_holds(format, layers)
        self._floats = upstream.to_checkpoint(model, floats)
        self._saved = runtimes.Saved(format.name, model, layers, _float_modules(model, layers))
        self.objections = runtimes.objections(self._saved) if layers else []

    def _slots(self) -> dict[str, Slot]:
        slots = ((layer.name, self.format.tensors(layer.header)) for layer in self._rows)
        return {f"{name}.{part}": slot for name, parts in slots for part, slot in parts.items()}

    def nbytes(self) -> int:
        metadata = json.dumps(json.dumps(self._irregular))
        return safetensors_bytes({**self._floats, **self.extras}, self._slots()) + len(metadata)

    def budget(self, size: int, float_dtype: torch.dtype) -> int:
        """`gptq_auto` counts each parameter once, as codes and 16-bit scales. The header and the
        format's other tensors come on top, at their worst, as the widths are not yet known."""
        parameters = (self.tensors[name] for name, _ in self.model.named_parameters())
        counted = sum(_bare_bytes(tensor, float_dtype) for tensor in parameters)
        zeros = sum(slot.nbytes for key, slot in self._slots().items() if key.endswith(".qzeros"))
        padding = sum(_most_padding(layer.header, bool(zeros)) for layer in self._rows)
        room = size - (self.nbytes() - counted - zeros) - padding
        # A group's zero point is one more code.
        return room * _SMALLEST_GROUP // (_SMALLEST_GROUP + 1) if zeros else room

    def write(self, folder: Path, max_shard_size: int) -> None:
        format, stored = self.format, {**self._floats, **self.extras}
        encoded = self._encode()
        copied = (key.removesuffix(".weight") for key, t in self.extras.items() if t.dim() == 2)
        settings = format.config(encoded, [*self._saved.float_modules, *copied])
        for objection in self.objections:
            settings |= objection.cure
        for layer, parts in encoded.items():
            stored.update({f"{layer.name}.{name}": part for name, part in parts.items()})
        manifest = {"version": IRREGULAR_VERSION, "weights": self._irregular}
        metadata = {IRREGULAR_KEY: json.dumps(manifest)} if self._irregular else {}

        side = {format.side_config: settings} if format.side_config else {}
        write_folder(folder, self, settings, stored, metadata, max_shard_size, side)

    def _encode(self) -> dict[Layer, dict[str, Tensor]]:
        matrices = [m for w in self._weights for _ in w.stored for m in each_matrix(w.tensor)]
        encoded = {}
        for layer, wanted in self._rows.items():
            if f"{layer.name}.weight" in self._floats:
                raise ValueError(f"{layer.name!r} is stored as one tensor, of which part is float")
            try:
                matrix = conversions.gather(wanted, lambda number: matrix_of(matrices[number]))
                affine = replace(matrix.affine, symmetric=layer.header.scheme.symmetric)
                dtype = scale_dtype(layer, affine, self.model.dtype, self.objections)
                parts = self.format.encode(matrix._replace(affine=affine), dtype)
            except ValueError as error:
                format = self.format.name
                raise ValueError(f"cannot save {layer.name!r}: format {format!r} {error}") from None
            encoded[layer] = {name: part.cpu() for name, part in parts.items()}
        return encoded


def _bare_bytes(tensor: Tensor, float_dtype: torch.dtype) -> int:
    if not isinstance(tensor, AffineQuantizedTensor):
        return tensor.numel() * float_dtype.itemsize
    header = header_of(tensor)
    return tensor.numel() * header.scheme.bits // 8 + 2 * tensor.numel() // header.k * header.groups


def _most_padding(header: Header, padded_zeros: bool) -> int:
    """What rounding up to whole words and groups can add to a layer, at any width."""
    n, k = header.n, header.k
    codes = max(4 * n * word_count(k, bits) - n * k * bits // 8 for bits in BITS)
    short_group = n * bool(k % _SMALLEST_GROUP)
    zeros = 4 * group_count(k, _SMALLEST_GROUP) * bool(n % 32) + short_group
    return codes + zeros * padded_zeros


def _plan(model: Any, weights: Sequence[_Weight]) -> tuple[dict[Layer, Rows], dict[str, Any]]:
    """The modules to write, and the manifest's entry for each tensor that is not a plain one."""
    probes = {}
    sources: list[tuple[str, _Weight]] = []
    for weight in weights:
        for name in weight.stored:
            spec = weight.tensor.spec
            experts = len(weight.tensor) if spec.stacked else None
            probes[name] = conversions.probe(len(sources), spec.n, experts, spec.transposed)
            sources += [(name, weight)] * (experts or 1)
    rows, irregular = {}, {}
    for key, converted in upstream.to_checkpoint(model, probes).items():
        matrices, stacked, transposed = conversions.trace(key, converted)
        name, weight = sources[matrices[0].numbers[0]]
        kind = _kind(model, name, weight)
        experts = len(matrices) if stacked else None
        if stacked or not key.endswith(".weight") or transposed != (kind == "conv1d"):
            irregular[key], kind = {"experts": experts, "transposed": transposed}, "other"
        for module, wanted in zip(conversions.module_names(key, experts), matrices, strict=True):
            symmetric = all(
                sources[number][1].tensor.spec.scheme.symmetric for number in wanted.numbers
            )
            scheme = weight.tensor.spec.scheme._replace(symmetric=symmetric)
            header = header_of(weight.tensor)._replace(n=len(wanted.rows), scheme=scheme)
            names = [name, *(sources[number][0] for number in wanted.numbers)]
            first, *joined = dict.fromkeys(one.removesuffix(".weight") for one in names)
            rows[Layer(module, first, header, kind, weight.tied, tuple(joined))] = wanted
    return dict(zip(share_zero_points(list(rows)), rows.values(), strict=True)), irregular


def _kind(model: Any, name: str, weight: _Weight) -> str:
    module = modules.holder(model, name)
    if weight.tensor.spec.stacked:
        return "expert"
    if isinstance(module, nn.Embedding):
        return "embedding"
    if isinstance(module, nn.Linear):
        return "head" if module is info.output_head(model) else "linear"
    return "conv1d" if modules.is_conv1d(module) else "other"


def _float_modules(model: Any, layers: Sequence[Layer]) -> list[str]:
    """Every name under which a reader might look for a linear layer that is not quantized."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    sources = {name for layer in layers for name in (layer.model_name, *layer.joined)}
    sources |= {f"{name}.weight" for name in sources}
    quantized = {id(tensors[name]) for name in sources & tensors.keys()}
    names, blanks = set(), {}
    for name, tensor in tensors.items():
        module = modules.holder(model, name)
        if id(tensor) in quantized or tensor.dim() < 2 or isinstance(module, nn.Embedding):
            continue
        blanks[name] = torch.empty(tensor.shape, device="meta")
        if isinstance(module, nn.Linear) and name.endswith(".weight"):
            names.add(name.removesuffix(".weight"))
    # Routers and experts are linear layers to a server, though not to transformers.
    keys = (key for key, blank in upstream.to_checkpoint(model, blanks).items() if blank.dim() == 2)
    names.update(key.removesuffix(".weight") for key in keys if key.endswith(".weight"))
    return sorted(names)
