"""The entries of compressed-tensors' `config_groups`, to and from schemes."""

import re
from typing import Any, NamedTuple

from qsubclass.affine import BITS
from qsubclass.diagnostics import warn_once
from qsubclass.formats.base import Layer
from qsubclass.formats.fp8 import read_block
from qsubclass.formats.settings import Settings
from qsubclass.formats.small_floats import scheme_of
from qsubclass.layouts.base import Activations, Scheme
from qsubclass.number_types import TYPES

_PACKED, _BYTES = "pack-quantized", "int-quantized"
_FP4 = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized"}
_FP8 = ("float-quantized", "naive-quantized")
FLOAT_INPUTS = {
    "nvfp4": ("nvfp4",),
    "mxfp4": (),
    "fp8": ("fp8", "fp8_static"),
    "fp8_block": ("fp8",),
}
"""The number types that the format holds, and the activations that go with each"""


class Group(NamedTuple):
    targets: list[str]
    scheme: Scheme
    packed: bool
    per_tensor: bool
    shuffled: bool
    """Whether its modules have a `weight_g_idx`."""
    symmetric_inputs: bool
    block: list[int] | None = None
    """The rows and columns that share a scale of FP8's"""

    @classmethod
    def read(cls, group: Settings, config: Settings) -> "Group":
        weights = group.section("weights")
        if group.get("output_activations"):
            raise group.error("output_activations is set, which is not supported")
        if weights.choice("type", ("int", "float"), "int") == "float":
            scheme, block = _float_scheme(group)
            formats = [_FP4[scheme.type]] if scheme.type in _FP4 else _FP8
            group.choice("format", formats, config.get("format"))
            return cls(group.names("targets"), scheme, scheme.bits == 4, False, False, True, block)
        return cls(
            group.names("targets"),
            _scheme(group),
            group.choice("format", (_PACKED, _BYTES), config.get("format")) == _PACKED,
            _strategy(weights) == "tensor",
            str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
            group.section("input_activations").flag("symmetric", True),
        )


def _strategy(fields: Settings) -> str:
    implied = {None: "tensor", -1: "channel"}.get(fields.group_size(), "group")
    return fields.choice("strategy", ("tensor", "channel", "group", "token"), implied)


def _scheme(group: Settings) -> Scheme:
    weights = group.section("weights")
    if not weights.values:
        raise group.error("a group without quantized weights is not supported")
    strategy = weights.choice("strategy", ("tensor", "channel", "group"), _strategy(weights))
    group_size = weights.group_size() if strategy == "group" else -1
    if group_size is None:
        raise weights.error("strategy is 'group', but group_size is missing")
    bits, symmetric = weights.choice("num_bits", BITS, 8), weights.flag("symmetric", True)
    return Scheme(bits, group_size, symmetric, _activations(group, group_size))


def _activations(group: Settings, group_size: int) -> Activations:
    inputs = group.section("input_activations")
    if not inputs.values:
        return None
    inputs.choice("type", ("int",), "int")
    inputs.choice("num_bits", (8,), 8)
    if not inputs.flag("dynamic", False):
        inputs.choice("strategy", ("tensor",), _strategy(inputs))
        return "int8_static"
    inputs.choice("symmetric", (True,), True)
    strategy = inputs.choice("strategy", ("token", "group", "tensor"), _strategy(inputs))
    if {"token": -1, "group": inputs.group_size()}.get(strategy) != group_size:
        warn_once(
            f"{inputs.where}: the strategy is {strategy!r}, but activations will get one scale for "
            "each token and weight group, so outputs differ slightly from other readers'."
        )
    return "int8"


def _float_scheme(group: Settings) -> tuple[Scheme, list[int] | None]:
    weights, inputs = group.section("weights"), group.section("input_activations")
    weights.choice("symmetric", (True,), True)
    if str(weights.get("actorder")).lower() in ("group", "dynamic", "true"):
        raise weights.error("act-order is not supported for float types")
    block = None
    if weights.choice("num_bits", (4, 8), 8) == 4:
        strategy = weights.choice("strategy", ("tensor_group", "group"))
        type = "nvfp4" if strategy == "tensor_group" else "mxfp4"
        weights.choice("group_size", (TYPES[type].group_size,))
    else:
        strategy = weights.choice("strategy", ("tensor", "channel", "block", "group"), "tensor")
        if strategy in ("block", "group"):
            given = (
                [1, weights.group_size()]
                if strategy == "group"
                else weights.get("block_structure", [])
            )
            block = read_block(
                Settings({"block_structure": given}, weights.where), "block_structure"
            )
        type = "fp8_block" if block else "fp8"
    activations: Activations = None
    if inputs.values:
        inputs.choice("type", ("float",))
        bits, dynamic = inputs.choice("num_bits", (4, 8), 8), inputs.get("dynamic")
        activations = "nvfp4" if bits == 4 else "fp8" if dynamic else "fp8_static"
        if type == "mxfp4" or (type == "nvfp4") != (bits == 4):
            warn_once(f"{inputs.where}: these activations have no kernel here, so they stay exact.")
            activations = None
    return scheme_of(type, activations, block[1] if block else None), block


def is_w8a8(scheme: Scheme) -> bool:
    """Whether the scheme is written as int-quantized rather than pack-quantized."""
    return bool(scheme.activations) and (scheme.bits, scheme.group_size, scheme.type) == (
        8,
        -1,
        None,
    )


def write_group(
    layers: list[Layer], only_group: bool, per_tensor: bool, symmetric_inputs: bool
) -> dict[str, Any]:
    """The entry for layers that share a scheme."""
    _, _, scheme, act_order = layers[0].header
    if scheme.type:
        return {"targets": _targets(layers, only_group), **_float_fields(scheme)}
    return {
        "targets": _targets(layers, only_group),
        "format": _BYTES if is_w8a8(scheme) else _PACKED,
        "weights": _weight_fields(scheme, act_order, per_tensor and is_w8a8(scheme)),
        "input_activations": _input_fields(scheme, symmetric_inputs),
        "output_activations": None,
    }


def _float_fields(scheme: Scheme) -> dict[str, Any]:
    weights: dict[str, Any] = {"num_bits": scheme.bits, "type": "float", "symmetric": True}
    size, rounded = scheme.group_size, scheme.activations
    if scheme.type == "nvfp4":
        weights |= {"strategy": "tensor_group", "group_size": size}
        weights["scale_dtype"] = "torch.float8_e4m3fn"
        inputs = weights | {"dynamic": "local"}
    elif scheme.type == "mxfp4":
        inputs = weights = weights | {
            "strategy": "group",
            "group_size": size,
            "scale_dtype": "torch.uint8",
        }
    elif scheme.type == "fp8_block":
        inputs = weights | {"strategy": "group", "group_size": size, "dynamic": True}
        weights |= {"strategy": "block", "block_structure": [TYPES[scheme.type].shared_rows, size]}
    else:
        inputs = weights | {"strategy": "token" if rounded == "fp8" else "tensor"}
        inputs["dynamic"], weights["strategy"] = rounded == "fp8", "channel"
    return {
        "format": _FP4.get(str(scheme.type), _FP8[not rounded]),
        "weights": weights | {"dynamic": False},
        "input_activations": inputs if rounded else None,
        "output_activations": None,
    }


def _targets(layers: list[Layer], only_group: bool) -> list[str]:
    targets = set()
    for layer in layers:
        if only_group and layer.kind in ("linear", "expert"):  # to vLLM, a head is not a Linear
            targets.add("Linear")
        elif layer.kind == "expert":  # transformers finds the experts' group by such a pattern
            pattern = re.sub(r"(.*\\\.)\d+\b", r"\1\\d+", re.escape(layer.name))
            targets.add(f"re:{pattern}$")
        else:
            targets.update((layer.name, layer.model_name, *layer.joined))
    return sorted(targets, key=lambda name: (name == "Linear", name))  # or a name goes unmatched


def _weight_fields(scheme: Scheme, act_order: bool, per_tensor: bool) -> dict[str, Any]:
    fields = _grid_fields(scheme.bits, scheme.group_size, "tensor" if per_tensor else "channel")
    order = "group" if act_order else None
    return {**fields, "symmetric": scheme.symmetric, "dynamic": False, "actorder": order}


def _input_fields(scheme: Scheme, symmetric: bool) -> dict[str, Any] | None:
    if scheme.activations == "int8_static":
        return {**_grid_fields(8, -1, "tensor"), "symmetric": symmetric, "dynamic": False}
    if scheme.activations == "int8":
        return {**_grid_fields(8, scheme.group_size, "token"), "symmetric": True, "dynamic": True}
    return None


def _grid_fields(bits: int, group_size: int, ungrouped: str) -> dict[str, Any]:
    grouped = group_size != -1
    return {
        "num_bits": bits,
        "type": "int",
        "strategy": "group" if grouped else ungrouped,
        "group_size": group_size if grouped else None,
    }
