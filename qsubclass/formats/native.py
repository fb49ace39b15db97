"""The format of `save`: any state dict, as one safetensors file that no layout shows in.

Version 1. A quantized weight `w` of [N, K] is stored as `w` (int32 [N, K * bits/32], each row a
bit stream) and `w:scales` [N, G], with `w:zeros` (uint8 [N, G]), `w:g_idx` (int32 [K]) and
`w:input_grid` (float32 [2]) where it has them. A stack of experts adds a leading axis to each.
The header's metadata holds a JSON manifest: the weights' schemes, the names of tied tensors, and
which tensors are non-persistent buffers.

Version 2 is for a file that has a number type or a rotation. With a type, `w:floats` and `w:bytes`
hold what `scale_bytes.encode` gives, in place of the scales. A rotation adds `w:signs`.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass import scale_bytes
from qsubclass.affine import BITS, FLOAT_DTYPES, Affine, check_grid
from qsubclass.bits import pack_bits, unpack_bits, word_count
from qsubclass.diagnostics import listed
from qsubclass.formats.base import Format, Header, Matrix, Slot, Stored, halves, words
from qsubclass.formats.packing import Placement, build, each_matrix, matrix_of
from qsubclass.formats.settings import Settings
from qsubclass.layouts import Scheme
from qsubclass.layouts.base import ACTIVATIONS, CALIBRATED, SMALL_FLOATS
from qsubclass.number_types import TYPES
from qsubclass.rotation import BLOCKS, Rotation
from qsubclass.storage.reading import CheckpointError, TensorFiles, is_count
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.modules import tied_names

KEY, VERSION = "qsubclass", 2
PARTS = ("scales", "zeros", "g_idx", "input_grid", "floats", "bytes", "signs")

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


class Native(Format):
    name, container = KEY, "native"
    types, rotates, activations = TYPES, True, [one for one in ACTIVATIONS if one]

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        n, k, scheme = header.n, header.k, header.scheme
        slots = {"": words(n, word_count(k, scheme.bits)), "scales": halves(n, header.groups)}
        if scheme.type:
            type, _ = TYPES[scheme.type], slots.pop("scales")
            floats, data = type.stored_counts(k, header.groups)
            stored = {
                "floats": Slot(type.floats, (n, floats)),
                "bytes": Slot(torch.uint8, (n, data)),
            }
            slots |= {part: slot for part, slot in stored.items() if slot.nbytes}
        if scheme.rotation:
            slots["signs"] = Slot(torch.int8, (k,))
        if not scheme.symmetric:
            slots["zeros"] = Slot(torch.uint8, (n, header.groups))
        if header.act_order:
            slots["g_idx"] = words(k)
        if scheme.activations in CALIBRATED:
            slots["input_grid"] = Slot(torch.float32, (2,))
        return slots


def encode(
    tensors: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Plain tensors and header metadata for a state dict and some non-persistent buffers."""
    plain, weights, aliases = dict(buffers or {}), {}, {}
    for name, *others in tied_names(tensors):
        aliases.update(dict.fromkeys(others, name))
        tensor = tensors[name]
        if not isinstance(tensor, AffineQuantizedTensor):
            plain[name] = tensor
            continue
        spec = tensor.spec
        weights[name] = {
            **spec.scheme.stated(),
            "n": spec.n,
            "k": spec.k,
            "experts": len(tensor) if spec.stacked else None,
            "act_order": tensor.parts.order is not None,
            "transposed": spec.transposed,
            "dtype": str(spec.dtype).removeprefix("torch."),
        }
        matrices = [_encode_matrix(matrix_of(one)) for one in each_matrix(tensor)]
        for suffix, first in matrices[0].items():
            parts = [matrix[suffix] for matrix in matrices]
            plain[name + suffix] = torch.stack(parts) if spec.stacked else first
    manifest = {"weights": weights, "aliases": aliases, "buffers": list(buffers or ())}
    is_wide = any(
        one.keys() & {"type", "rotation"} or one["activations"] in SMALL_FLOATS
        for one in weights.values()
    )
    return plain, {KEY: json.dumps({"version": VERSION if is_wide else 1, **manifest})}


def _encode_matrix(matrix: Matrix) -> dict[str, Tensor]:
    affine = matrix.affine
    parts = {
        "": pack_bits(affine.codes, affine.bits),
        ":scales": None if affine.type else affine.scales,
        ":zeros": None if affine.symmetric else affine.zeros,
        ":g_idx": affine.g_idx,
        ":input_grid": matrix.input_grid,
        ":signs": affine.rotation.signs if affine.rotation else None,
    }
    if affine.type:
        parts[":floats"], parts[":bytes"] = scale_bytes.encode(affine)
    return {suffix: t.cpu() for suffix, t in parts.items() if t is not None and t.numel()}


def _decode_matrix(tensors: Mapping[str, Tensor], header: Header) -> Affine:
    """Raises ValueError for values that cannot be right."""
    scheme = header.scheme
    codes = unpack_bits(tensors[""], scheme.bits, header.k)
    if scheme.type:
        stored = (tensors.get(part, codes[:, :0]) for part in ("floats", "bytes"))
        type, scales = TYPES[scheme.type], scale_bytes.StoredScales(*stored)
        if scales.floats.numel() and scales.floats.dtype != type.floats:
            raise ValueError(f"the floats of {type.name} must be {type.floats}")
        affine = scale_bytes.check(scale_bytes.decode(type, codes, scales, scheme.group_size))
        if "g_idx" in tensors:
            rest = affine.scales, None, tensors["g_idx"], scheme.bits, scheme.group_size
            affine = replace(affine, g_idx=Affine.checked(codes, *rest).g_idx)
    else:
        grids = tensors["scales"], tensors.get("zeros"), tensors.get("g_idx")
        affine = Affine.checked(codes, *grids, scheme.bits, scheme.group_size)
    if not scheme.rotation:
        return affine
    if not (tensors["signs"].abs() == 1).all():
        raise ValueError("a rotation's signs must be 1 or -1")
    return replace(affine, rotation=Rotation(scheme.rotation, tensors["signs"]))


class SavedWeight(NamedTuple):
    header: Header
    batch: tuple[int, ...]
    transposed: bool
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        n, k = self.header.n, self.header.k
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
            fields.choice("activations", ACTIVATIONS),
            fields.choice("type", (None, *TYPES)),
            fields.choice("rotation", (None, *BLOCKS)),
        )
        header = Header(n, k, scheme, fields.choice("act_order", (True, False)))
        try:
            check_grid(scheme.bits, scheme.group_size, TYPES[scheme.type] if scheme.type else None)
            if (scheme.rotation and header.act_order) or (scheme.type and not scheme.symmetric):
                raise ValueError("a rotation cannot go with act-order, nor a type with zero points")
        except ValueError as error:
            raise fields.error(str(error)) from None
        _StoredWeight(self.files, name).expect_all(header, Native.tensors(header), *batch)
        dtype = _DTYPES[fields.choice("dtype", _DTYPES)]
        return SavedWeight(header, batch, fields.choice("transposed", (True, False)), dtype)

    def keys_of(self, name: str) -> list[str]:
        """The stored tensors that make up a quantized weight."""
        parts = Native.tensors(self.weights[name].header)
        return list(map(_StoredWeight(self.files, name).key, parts))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of everything in the saved state dict."""
        hidden = {key for name in self.weights for key in self.keys_of(name)}.union(self.buffers)
        shapes = {key: one.shape for key, one in self.files.entries.items() if key not in hidden}
        shapes.update({name: weight.shape for name, weight in self.weights.items()})
        return shapes | {name: shapes[to] for name, to in self.aliases.items() if to in shapes}

    def read_weight(self, name: str, place: Placement) -> AffineQuantizedTensor:
        header, batch, transposed, _ = self.weights[name]
        stored, scheme = _StoredWeight(self.files, name, place.device), header.scheme
        tensors = {part: stored.read(part) for part in Native.tensors(header)}
        matrices = []
        for index in range(batch[0]) if batch else [...]:
            one = {part: tensor[index] for part, tensor in tensors.items()}
            grid = one.get("input_grid")
            try:
                affine = _decode_matrix(one, header)
                if grid is not None and grid[0] <= 0:
                    raise ValueError("the input scale must be positive")
            except ValueError as error:
                raise stored.error("", f"is damaged: {error}") from None
            matrices.append(Matrix(affine, scheme.activations, grid))
        try:
            return build(matrices, bool(batch), transposed, place)
        except ValueError as error:
            raise stored.error("", f"cannot be loaded: {error}") from None

    def check_shape(self, name: str, needed: tuple[int, ...]) -> None:
        """Raise unless a quantized weight has that shape."""
        if (shape := self.weights[name].shape) != needed:
            raise self.files.error(
                name, f"has shape {list(shape)}, but the model needs {list(needed)}"
            )

    def check_fits(self, expected: Mapping[str, Any], left_out: Collection[str] = ()) -> None:
        """Raise unless the file and a model's state dict have the same names and shapes."""
        shapes = {name: shape for name, shape in self.shapes().items() if name not in left_out}
        if missing := listed(sorted(expected.keys() - shapes.keys())):
            raise CheckpointError(f"{self.files.path}: the model's tensors {missing} are missing")
        if extra := listed(name for name in shapes if name not in expected):
            raise CheckpointError(f"{self.files.path}: the model has no place for {extra}")
        for name, shape in shapes.items():
            ours = expected[name]
            sized = not nn.parameter.is_lazy(ours) and not name.endswith("_extra_state")
            if sized and shape != tuple(ours.shape):
                raise self.files.error(
                    name, f"has shape {list(shape)}, but the model needs {list(ours.shape)}"
                )
