"""compressed-tensors checkpoints. Their codes and zero points are signed: q - 2^(bits - 1).

pack-quantized: weight_packed, int32 [N, K * bits/32], each row a bit stream of unsigned codes;
weight_zero_point, int32 [N * bits/32, G], each column a stream; weight_shape; weight_g_idx.
int-quantized: weight, int8 [N, K]; weight_zero_point, int8, shaped like the scale.
Both: weight_scale, [N, G] or [1]; for static inputs, input_scale and input_zero_point, [1].
`compressed_floats.py` has FP8 and FP4.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qsubclass.bits import pack_bits, unpack_bits, word_count
from qsubclass.formats import compressed_floats
from qsubclass.formats.base import (
    FolderFormat,
    Header,
    Layer,
    Matrix,
    Slot,
    Stored,
    halves,
    words,
)
from qsubclass.formats.config_groups import FLOAT_INPUTS, Group, is_w8a8, write_group
from qsubclass.formats.settings import Settings
from qsubclass.layouts.base import SMALL_FLOATS, Scheme
from qsubclass.storage.reading import FLOATS, INDICES, WORDS, TensorFiles

_INT8 = (torch.int8,)
_UNSUPPORTED = ("kv_cache_scheme", "transform_config", "sparsity_config", "moe_sparsity_config")


class CompressedTensors(FolderFormat):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors")
    markers = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
    parts = (
        *markers,
        "weight",
        "weight_g_idx",
        "input_scale",
        "input_zero_point",
        *compressed_floats.PARTS,
    )
    types, activations = FLOAT_INPUTS, ("int8", "int8_static", *SMALL_FLOATS)

    def configure(self, settings: Settings) -> None:
        for key in _UNSUPPORTED:
            section = settings.section(key)
            # Sparse weights that are stored dense are just weights.
            if section.values and str(section.get("format")).lower() != "dense":
                raise settings.error(f"{key} is set, which is not supported")
        groups = settings.section("config_groups")
        self._groups = [Group.read(groups.section(name), settings) for name in groups.values]
        self._ignored = settings.names("ignore")
        self._by_target: dict[str, Group] = {}
        for group in self._groups:
            for target in group.targets:
                self._by_target.setdefault(target, group)
        self._patterns = {  # sorted, as compressed-tensors' own matcher takes them
            target: settings.pattern(target[3:])
            for target in (*sorted(self._by_target), *self._ignored)
            if target.startswith("re:")
        }

    def modules(self, files: TensorFiles) -> list[str]:
        split = (key.rpartition(".") for key, one in files.entries.items() if one.dtype in _INT8)
        unscaled = {module for module, _, part in split if part == "weight"}
        return sorted(unscaled.union(super().modules(files)))

    def _group(self, stored: Stored) -> Group:
        """An exact name outranks a pattern, and that a class."""
        name = stored.name
        matches = [name, *(key for key, regex in self._patterns.items() if regex.match(name))]
        if any(match in self._ignored for match in matches):
            raise stored.error("weight_scale", "belongs to a module that the config ignores")
        for target in (*matches, "Embedding" if "embed_tokens" in name else "Linear", "Linear"):
            if target in self._by_target:
                return self._by_target[target]
        if len(self._groups) == 1:  # its targets may be classes, or names that transformers changed
            return self._groups[0]
        raise stored.error("weight_scale", "belongs to a module that no config group targets")

    def describe(self, stored: Stored) -> Header:
        group = self._group(stored)
        scheme = group.scheme
        if scheme.type:
            return compressed_floats.describe(stored, group)
        for part in ("weight_global_scale", "input_global_scale"):
            if part in stored:
                raise stored.error(part, "belongs to a variant for floats, but these are integers")
        if group.packed:
            header = _packed_header(stored, scheme)
        else:
            header = Header(*stored.size("weight", _INT8), scheme, "weight_g_idx" in stored)
        n, k, groups = header.n, header.k, header.groups
        _expect_grid(stored, header, "weight_scale", FLOATS, group.per_tensor)
        if "weight_zero_point" in stored or not scheme.symmetric:
            if stored.entry("weight_zero_point").dtype in _INT8:
                _expect_grid(stored, header, "weight_zero_point", _INT8, group.per_tensor)
            else:
                height = _stream_words(n, scheme.bits, stored.size("weight_zero_point", WORDS)[0])
                stored.expect(header, "weight_zero_point", WORDS, height, groups)
        if "weight_g_idx" in stored or (group.shuffled and groups > 1):
            stored.expect(header, "weight_g_idx", INDICES, k)
        if scheme.activations == "int8_static":
            _expect_grid(stored, header, "input_scale", FLOATS, True)
            if not group.symmetric_inputs or "input_zero_point" in stored:
                _expect_grid(stored, header, "input_zero_point", (*_INT8, *INDICES), True)
        elif "input_scale" in stored:
            raise stored.error("input_scale", "is there, but the config has no static inputs")
        return header

    def decode(self, stored: Stored, header: Header) -> Matrix:
        n, k, scheme, _ = header
        if scheme.type:
            return compressed_floats.decode(stored, header, self._group(stored))
        shape = (n, header.groups)

        def per_row(grid: Tensor) -> Tensor:
            return grid.reshape(1, 1).repeat(shape) if grid.numel() == 1 else grid.reshape(shape)

        if "weight_packed" in stored:
            codes = _unpack(stored.read("weight_packed"), scheme.bits, k)
        else:
            codes = _unsigned(stored, "weight", scheme.bits)
        zeros = None
        if "weight_zero_point" in stored and stored.entry("weight_zero_point").dtype in _INT8:
            zeros = per_row(_unsigned(stored, "weight_zero_point", scheme.bits))
        elif "weight_zero_point" in stored:
            zeros = _unpack(stored.read("weight_zero_point").t(), scheme.bits, n).t()
        scales = per_row(stored.read("weight_scale"))
        affine = stored.affine(scheme, codes, scales, zeros, "weight_g_idx")
        grid = _input_grid(stored) if scheme.activations == "int8_static" else None
        return Matrix(affine, scheme.activations, grid)

    @classmethod
    def shape_refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        scheme = layer.header.scheme
        is_float = scheme.type or scheme.activations in SMALL_FLOATS
        return compressed_floats.refusal(layer.header) if is_float else None

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        if header.scheme.type:
            return compressed_floats.tensors(header)
        n, k, scheme, groups = header.n, header.k, header.scheme, header.groups
        if is_w8a8(scheme):
            slots, zeros = {"weight": Slot(torch.int8, (n, k))}, Slot(torch.int8, (n, groups))
        else:
            slots = {"weight_packed": words(n, word_count(k, scheme.bits))}
            slots["weight_shape"] = Slot(torch.int64, (2,))
            zeros = words(word_count(n, scheme.bits), groups)
        slots["weight_scale"] = halves(n, groups)
        if not scheme.symmetric:
            slots["weight_zero_point"] = zeros
        if header.act_order:
            slots["weight_g_idx"] = words(k)
        if scheme.activations == "int8_static":
            slots["input_scale"] = Slot(torch.float32, (1,))
            slots["input_zero_point"] = Slot(torch.int8, (1,))
        return slots

    @classmethod
    def encode(cls, matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
        affine, activations, grid = matrix
        if affine.type:
            tensors = compressed_floats.encode(matrix)
            narrow = tensors.keys() & {"weight_scale", "input_scale"} if affine.bits == 8 else ()
            return tensors | {name: _in_dtype(tensors[name], dtype) for name in narrow}
        tensors = {"weight_scale": _in_dtype(affine.scales, dtype)}
        if is_w8a8(Scheme(affine.bits, affine.group_size, activations=activations)):
            tensors["weight"] = (affine.codes ^ 128).to(torch.int8)
            zeros = (affine.zeros ^ 128).to(torch.int8)
        else:
            tensors["weight_packed"] = pack_bits(affine.codes, affine.bits)
            tensors["weight_shape"] = torch.tensor(affine.codes.shape)
            zeros = pack_bits(affine.zeros.t(), affine.bits).t()
        if not affine.symmetric:
            tensors["weight_zero_point"] = zeros
        if affine.g_idx is not None:
            tensors["weight_g_idx"] = affine.g_idx
        if grid is not None:
            tensors["input_scale"] = _in_dtype(grid[:1], dtype)
            tensors["input_zero_point"] = grid[1:].to(torch.int8)
            if not torch.equal(tensors["input_zero_point"].float(), grid[1:]):
                raise ValueError(f"needs an int8 input zero point, not {grid[1].item()}")
        return tensors

    @classmethod
    def config(
        cls, encoded: dict[Layer, dict[str, Tensor]], float_modules: list[str]
    ) -> dict[str, Any]:
        compressed_floats.share_global_scales_(encoded)
        plain = [tensors for layer, tensors in encoded.items() if not layer.header.scheme.type]
        per_tensor = _collapse_uniform_grids([tensors for tensors in plain if "weight" in tensors])
        static = [tensors for tensors in plain if "input_scale" in tensors]
        symmetric_inputs = not any(tensors["input_zero_point"].any() for tensors in static)
        for tensors in static if symmetric_inputs else ():
            del tensors["input_zero_point"]

        members: dict[tuple[Scheme, bool], list[Layer]] = {}
        for layer in encoded:
            members.setdefault((layer.header.scheme, layer.header.act_order), []).append(layer)
        groups = [
            write_group(layers, len(members) == 1, per_tensor, symmetric_inputs)
            for layers in members.values()
        ]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": float_modules,
            "kv_cache_scheme": None,
        }


# Reading


def _packed_header(stored: Stored, scheme: Scheme) -> Header:
    _, width = stored.size("weight_packed", WORDS)
    stored.files.entry(stored.key("weight_shape"), INDICES, (2,), "a matrix")
    n, k = stored.read("weight_shape").tolist()
    if min(n, k) < 1:
        raise stored.error("weight_shape", f"must be positive, not {[n, k]}")
    header = Header(n, k, scheme, "weight_g_idx" in stored)
    stored.expect(header, "weight_packed", WORDS, n, _stream_words(k, scheme.bits, width))
    return header


def _expect_grid(
    stored: Stored, header: Header, part: str, dtypes: tuple[torch.dtype, ...], single: bool
) -> None:
    """One value, or one for each row and group. Old writers leave out axes of length 1."""
    shape = (1,) if single else (header.n, header.groups)
    found = stored.entry(part).shape
    alike = math.prod(found) == math.prod(shape) and (single or found == shape[:1])
    stored.expect(header, part, dtypes, *(found if alike else shape))


def _stream_words(count: int, bits: int, found: int) -> int:
    """Words that `count` values take. Old releases let no value straddle two."""
    return found if found == -(-count // (32 // bits)) else word_count(count, bits)


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    if packed.shape[-1] == word_count(count, bits):
        return unpack_bits(packed, bits, count)
    return unpack_bits(packed[..., None], bits, 32 // bits).flatten(1)[:, :count]


def _unsigned(stored: Stored, part: str, bits: int) -> Tensor:
    values = stored.read(part).view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and values.max() >= 1 << bits:
        raise stored.error(part, f"holds values that do not fit the config's {bits} bits")
    return values


def _input_grid(stored: Stored) -> Tensor:
    scale = stored.read("input_scale").item()
    zero = stored.read("input_zero_point").item() if "input_zero_point" in stored else 0
    if scale <= 0:
        raise stored.error("input_scale", f"must be positive, not {scale}")
    if not -128 <= zero <= 127:
        raise stored.error("input_zero_point", f"must lie in -128..127, not at {zero}")
    return torch.tensor([scale, zero], dtype=torch.float32, device=stored.device)


# Writing


def _in_dtype(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless that would change them."""
    cast = scales.to(dtype)
    return cast if torch.equal(cast.float(), scales.float()) else scales


def _collapse_uniform_grids(modules: list[dict[str, Tensor]]) -> bool:
    """If every module's rows share one scale and zero point, keep just that, and say so."""
    names = ("weight_scale", "weight_zero_point")
    grids = [(tensors, name) for tensors in modules for name in names if name in tensors]
    if not all((tensors[name] == tensors[name][0]).all() for tensors, name in grids):
        return False
    for tensors, name in grids:
        tensors[name] = tensors[name][0]
    return True
