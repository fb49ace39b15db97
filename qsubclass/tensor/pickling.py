"""The pickled form of a quantized tensor: a version, plain values and plain tensors.

Saved files name `qsubclass.tensor.pickling.rebuild`, so that function can never move.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from qsubclass.layouts import LAYOUTS, Scheme, fastest_layout
from qsubclass.tensor.storage import Parts, Spec, repack

if TYPE_CHECKING:
    from qsubclass.tensor.subclass import AffineQuantizedTensor

VERSION = 1


def state_of(tensor: "AffineQuantizedTensor") -> dict[str, Any]:
    spec = tensor.spec
    return {
        **spec._asdict(),
        "layout": (spec.layout.name, asdict(spec.layout)),
        "scheme": tuple(spec.scheme),
        "parts": tensor.parts._asdict(),
        "shape": tuple(tensor.shape),
        "stride": tensor.stride(),
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }


def rebuild(version: int, state: dict[str, Any]) -> torch.Tensor:
    from qsubclass.tensor.subclass import AffineQuantizedTensor

    if version > VERSION:
        raise ValueError(
            f"this quantized tensor has format version {version}, but this qsubclass reads up to "
            f"{VERSION}: upgrade qsubclass"
        )
    name, fields = state["layout"]
    if name not in LAYOUTS:
        raise ValueError(f"unknown layout {name!r}: import the module that registers it first")
    spec = Spec._make(state[field] for field in Spec._fields)
    spec = spec._replace(layout=LAYOUTS[name](**fields), scheme=Scheme(*state["scheme"]))
    parts = Parts(**state["parts"])
    if not spec.pinned and not parts.codes.is_meta:  # `map_location` may have changed the device
        layout = fastest_layout(spec.scheme, parts.codes.device)
        if layout != spec.layout:
            parts, spec = repack(parts, spec, layout), spec._replace(layout=layout)
    tensor = AffineQuantizedTensor(parts, spec, state["shape"], state["stride"])
    return torch.nn.Parameter(tensor, requires_grad=False) if state["parameter"] else tensor


torch.serialization.add_safe_globals([rebuild])
