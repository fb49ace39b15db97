"""`save` and `load_`: any module, as one safetensors file that no layout shows in.

Version 1. A quantized weight `w` of [N, K] is stored as `w` (int32 [N, K * bits/32], each row a
bit stream) and `w:scales` [N, G], with `w:zeros` (uint8 [N, G]), `w:g_idx` (int32 [K]) and
`w:input_grid` (float32 [2]) where it has them. A stack of experts adds a leading axis to each.
The header's metadata holds a JSON manifest: the weights' schemes, the names of tied tensors, and
which tensors are non-persistent buffers.
"""

import json
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass.affine import BITS, FLOAT_DTYPES, Affine, group_count
from qsubclass.bits import pack_bits, unpack_bits
from qsubclass.formats import atomic, state
from qsubclass.formats.base import FLOATS, WORDS, Header, Matrix, Stored, word_count
from qsubclass.formats.files import CheckpointError, TensorFiles, is_count
from qsubclass.formats.folders import PathLike
from qsubclass.formats.settings import Settings
from qsubclass.layouts import Layout, Scheme
from qsubclass.targets import unwrapped
from qsubclass.tensor import AffineQuantizedTensor

KEY, VERSION = "qsubclass", 1
PARTS = ("scales", "zeros", "g_idx", "input_grid")
BUFFER_BUDGET = 16 * 2**20
"""Bytes of non-persistent buffers that are saved, smallest first: rotary tables, not KV caches."""

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def save(model: nn.Module, file: PathLike) -> None:
    """Write `model`'s state, quantized weights included, to one safetensors file.

    Tied weights are stored once. Small non-persistent buffers are stored too, so that `load_` can
    fill a model built on the meta device. An existing file is replaced only on success.
    """
    model = unwrapped(model)
    tensors, buffers, room = state.saveable(model), {}, BUFFER_BUDGET
    transient = state.transient_buffers(model)
    for name, buffer in sorted(transient.items(), key=lambda item: item[1].nbytes):
        if type(buffer) is Tensor and not buffer.is_meta and buffer.nbytes <= room:
            buffers[name], room = buffer, room - buffer.nbytes
    with atomic.replacing_file(Path(file).expanduser()) as partial:
        atomic.write_tensors(partial, *encode(tensors, buffers))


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
    """
    model = unwrapped(model)
    saved = SavedModule(TensorFiles(Path(file).expanduser()))
    transient = state.transient_buffers(model)
    blank = [name for name, buffer in transient.items() if buffer.is_meta]
    if lost := [name for name in blank if name not in saved.buffers]:
        raise CheckpointError(
            f"{file} does not hold the non-persistent buffers {state.listed(lost)}, which are on "
            "the meta device: give them their values before loading"
        )
    tensors = saved.read_state(model, device, layout)
    home = next((tensor.device for tensor in tensors.values()), device or "cpu")
    moved = {name: buffer.to(device) for name, buffer in transient.items() if name not in blank}
    moved.update({name: saved.files.read(name).to(home) for name in blank})
    model.load_state_dict(tensors, assign=True)
    state.assign(model, moved)
    attributes = (
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    )
    if left := state.listed(attributes):
        warnings.warn(
            f"{left} stay on the meta device: they are neither parameters nor buffers, so no file "
            "holds them. Give them their values before running the model.",
            stacklevel=2,
        )


def encode(
    tensors: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Plain tensors and header metadata for a state dict and some non-persistent buffers."""
    plain, weights, aliases = dict(buffers or {}), {}, {}
    for name, *others in state.tied_names(tensors):
        aliases.update(dict.fromkeys(others, name))
        tensor = tensors[name]
        if not isinstance(tensor, AffineQuantizedTensor):
            plain[name] = tensor
            continue
        spec = tensor.spec
        weights[name] = {
            **spec.scheme._asdict(),
            "n": spec.n,
            "k": spec.k,
            "experts": len(tensor) if spec.stacked else None,
            "act_order": tensor.parts.order is not None,
            "transposed": spec.transposed,
            "dtype": str(spec.dtype).removeprefix("torch."),
        }
        matrices = [_encode_matrix(state.matrix_of(one)) for one in state.each_matrix(tensor)]
        for suffix, first in matrices[0].items():
            parts = [matrix[suffix] for matrix in matrices]
            plain[name + suffix] = torch.stack(parts) if spec.stacked else first
    manifest = {"weights": weights, "aliases": aliases, "buffers": list(buffers or ())}
    return plain, {KEY: json.dumps({"version": VERSION, **manifest})}


def _encode_matrix(matrix: Matrix) -> dict[str, Tensor]:
    affine = matrix.affine
    parts = {
        "": pack_bits(affine.codes, affine.bits),
        ":scales": affine.scales,
        ":zeros": None if affine.symmetric else affine.zeros,
        ":g_idx": affine.g_idx,
        ":input_grid": matrix.input_grid,
    }
    return {suffix: part.cpu() for suffix, part in parts.items() if part is not None}


class SavedWeight(NamedTuple):
    header: Header
    batch: tuple[int, ...]
    transposed: bool
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        n, k = self.header[:2]
        return (*self.batch, k, n) if self.transposed else (*self.batch, n, k)


class _StoredWeight(Stored):
    def key(self, part: str) -> str:
        return f"{self.name}:{part}" if part else self.name


class SavedModule:
    """A file of this format, its manifest checked against its header."""

    def __init__(self, files: TensorFiles) -> None:
        values = files.manifest(KEY, VERSION)
        if values is None:
            raise CheckpointError(
                f"{files.path} was not written by qsubclass.save(). For a transformers model, "
                "pass its folder to from_pretrained()."
            )
        manifest = Settings(values, f"{files.path}, metadata {KEY!r}")
        weights = manifest.section("weights")
        self.files = files
        self.buffers = manifest.names("buffers")
        self.aliases = {name: str(to) for name, to in manifest.section("aliases").values.items()}
        self.weights = {
            name: self._describe(name, weights.section(name)) for name in weights.values
        }
        for name in (*self.buffers, *self.aliases.values()):
            files.entry(name)

    def _describe(self, name: str, fields: Settings) -> SavedWeight:
        n, k, experts = fields.get("n"), fields.get("k"), fields.get("experts")
        batch = () if experts is None else (experts,)
        if not all(is_count(size) and size > 0 for size in (*batch, n, k)):
            raise fields.error("n, k and experts must be positive integers")
        scheme = Scheme(
            fields.choice("bits", BITS),
            fields.group_size() or -1,
            fields.choice("symmetric", (True, False)),
            fields.choice("activations", (None, "int8", "int8_static")),
        )
        stored, groups = _StoredWeight(self.files, name), group_count(k, scheme.group_size)
        header = Header(n, k, scheme, fields.choice("act_order", (True, False)))
        stored.expect(header, "", WORDS, *batch, n, word_count(k, scheme.bits))
        stored.expect(header, "scales", FLOATS, *batch, n, groups)
        if not scheme.symmetric or "zeros" in stored:
            stored.expect(header, "zeros", (torch.uint8,), *batch, n, groups)
        if header.act_order or "g_idx" in stored:
            stored.expect(header, "g_idx", WORDS, *batch, k)
        if scheme.activations == "int8_static" or "input_grid" in stored:
            stored.expect(header, "input_grid", (torch.float32,), *batch, 2)
        dtype = _DTYPES[fields.choice("dtype", _DTYPES)]
        return SavedWeight(header, batch, fields.choice("transposed", (True, False)), dtype)

    def keys_of(self, name: str) -> list[str]:
        """The stored tensors that make up a quantized weight."""
        stored = _StoredWeight(self.files, name)
        return [stored.key(part) for part in ("", *PARTS) if part in stored]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of everything in the saved state dict."""
        hidden = {key for name in self.weights for key in self.keys_of(name)}.union(self.buffers)
        shapes = {key: one.shape for key, one in self.files.entries.items() if key not in hidden}
        shapes.update({name: weight.shape for name, weight in self.weights.items()})
        return shapes | {name: shapes[to] for name, to in self.aliases.items() if to in shapes}

    def read_weight(self, name: str, place: state.Placement) -> AffineQuantizedTensor:
        (_, k, scheme, _), batch, transposed, _ = self.weights[name]
        stored = _StoredWeight(self.files, name, place.device)
        parts = [stored.read(part) if part in stored else None for part in ("", *PARTS)]
        matrices = []
        for index in range(batch[0]) if batch else [...]:
            words, scales, zeros, g_idx, grid = (None if t is None else t[index] for t in parts)
            assert words is not None and scales is not None
            codes = unpack_bits(words, scheme.bits, k)
            try:
                affine = Affine.checked(codes, scales, zeros, g_idx, scheme.bits, scheme.group_size)
                if grid is not None and grid[0] <= 0:
                    raise ValueError("the input scale must be positive")
            except ValueError as error:
                raise stored.error("", f"is damaged: {error}") from None
            matrices.append(Matrix(affine, scheme.activations, grid))
        try:
            return state.build(matrices, bool(batch), transposed, place)
        except ValueError as error:
            raise stored.error("", f"cannot be loaded: {error}") from None

    def check_fits(self, expected: Mapping[str, Any], optional: Iterable[str] = ()) -> None:
        """Raise unless the file and a model's state dict have the same names and shapes."""
        shapes = self.shapes()
        if missing := state.listed(sorted(expected.keys() - shapes.keys() - set(optional))):
            raise CheckpointError(f"{self.files.path}: the model's tensors {missing} are missing")
        if extra := state.listed(name for name in shapes if name not in expected):
            raise CheckpointError(f"{self.files.path}: the model has no place for {extra}")
        for name, shape in shapes.items():
            ours = expected[name]
            sized = not nn.parameter.is_lazy(ours) and not name.endswith("_extra_state")
            if sized and shape != tuple(ours.shape):
                raise self.files.error(
                    name, f"has shape {list(shape)}, but the model needs {list(ours.shape)}"
                )

    def read_state(
        self, model: nn.Module, device: torch.device | str | None, layout: Layout | None
    ) -> dict[str, Tensor]:
        """The state dict, for `load_state_dict(assign=True)`; tied names share one object."""
        expected = model.state_dict(keep_vars=True)
        self.check_fits(expected)
        names: dict[str, list[str]] = {}
        for name in expected:
            names.setdefault(self.aliases.get(name, name), []).append(name)
        tensors: Any = OrderedDict()
        tensors._metadata = getattr(expected, "_metadata", None)  # the modules' own versions
        for stored, group in names.items():
            old = expected[group[0]]
            where = torch.device(device or ("cpu" if old.is_meta else old.device))
            if stored in self.weights:
                pinned = isinstance(old, AffineQuantizedTensor) and old.spec.pinned
                chosen = layout or (old.packing if pinned else None)
                dtype, lookup = self.weights[stored].dtype, state.is_lookup(model, group)
                new: Tensor = self.read_weight(
                    stored, state.Placement(dtype, where, chosen, lookup)
                )
            else:
                new = self.files.read(stored).to(where)
                if old.is_floating_point() and not new.is_floating_point():
                    raise self.files.error(stored, f"is {new.dtype}, but must be floating point")
            tensors.update(dict.fromkeys(group, state.like(old, new)))
        return tensors
