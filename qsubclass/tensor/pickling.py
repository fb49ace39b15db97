"""The pickled form of a quantized tensor: a version, plain values and plain tensors.

Saved files name `qsubclass.tensor.pickling.rebuild`, so that function can never move. Each stored
field is spelt out here, so that `Spec`, `Scheme` and `Parts` can change and the files still open.
"""

import copyreg
from dataclasses import asdict
from typing import Any

import torch

from qsubclass.layouts import LAYOUTS, Scheme, fastest_layout
from qsubclass.layouts.base import SMALL_FLOATS
from qsubclass.number_types import type_named
from qsubclass.tensor.storage import Parts, Spec, repack
from qsubclass.tensor.subclass import AffineQuantizedTensor

VERSION = 2
"""It adds number types, rotation and float activations. A weight with none is saved as 1."""
_SPEC = ("pinned", "dtype", "n", "k", "transposed", "stacked")
_SCHEME: dict[int, tuple[str, ...]] = {1: ("bits", "group_size", "symmetric", "activations")}
_PARTS: dict[int, tuple[str, ...]] = {1: ("codes", "scales", "zeros", "order", "input_grid")}
_SCHEME[2], _PARTS[2] = (*_SCHEME[1], "type", "rotation"), (*_PARTS[1], "signs")


def _version_of(scheme: Scheme) -> int:
    return VERSION if scheme.is_wide or scheme.activations in SMALL_FLOATS else 1


def _reduce(tensor: AffineQuantizedTensor) -> tuple[Any, ...]:
    spec, version = tensor.spec, _version_of(tensor.spec.scheme)
    state = {
        **{field: getattr(spec, field) for field in _SPEC},
        "layout": (spec.layout.name, asdict(spec.layout)),
        "scheme": tuple(getattr(spec.scheme, field) for field in _SCHEME[version]),
        "parts": {field: getattr(tensor.parts, field) for field in _PARTS[version]},
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    return rebuild, (version, state)


def rebuild(version: int, state: dict[str, Any]) -> torch.Tensor:
    if version > VERSION:
        raise ValueError(
            f"this quantized tensor has format version {version}, but this qsubclass reads up to "
            f"{VERSION}: upgrade qsubclass"
        )
    name, fields = state["layout"]
    if name not in LAYOUTS:
        raise ValueError(f"unknown layout {name!r}: import the module that registers it first")
    scheme = Scheme(**dict(zip(_SCHEME[version], state["scheme"], strict=True)))
    if scheme.type is not None:
        type_named(scheme.type)
    spec = Spec(LAYOUTS[name](**fields), scheme=scheme, **{field: state[field] for field in _SPEC})
    parts = Parts(**state["parts"])
    if not spec.pinned and not parts.codes.is_meta:  # `map_location` may have changed the device
        layout = fastest_layout(spec.scheme, parts.codes.device)
        if layout != spec.layout:
            parts, spec = repack(parts, spec, layout), spec._replace(layout=layout)
    tensor = AffineQuantizedTensor(parts, spec, state["shape"], state["stride"])
    return torch.nn.Parameter(tensor, requires_grad=False) if state["parameter"] else tensor


copyreg.pickle(AffineQuantizedTensor, _reduce)
torch.serialization.add_safe_globals([rebuild])
