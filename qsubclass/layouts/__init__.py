"""One file a layout, and the choice among them."""

import torch

from qsubclass.diagnostics import warn_once
from qsubclass.layouts.base import LAYOUTS, Layout, Packed, Scheme, register_layout
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.fragment import FragmentLayout
from qsubclass.layouts.int8 import Int8PerChannelLayout
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.layouts.plain import PlainLayout
from qsubclass.layouts.tiled import TensorCoreTiledLayout

__all__ = ["Layout", "Packed", "Scheme", "register_layout"]

_FASTEST_FIRST: dict[str, tuple[Layout, ...]] = {
    "cpu": (Int8PerChannelLayout(), CpuBlockedLayout(), PlainLayout()),
    "cuda": (
        Int8PerChannelLayout(),
        MarlinLayout(),
        TensorCoreTiledLayout(),
        FragmentLayout(),
        PlainLayout(),
    ),
}


def check_layout(layout: Layout | None, scheme: Scheme) -> None:
    """Raise, with the valid choices, unless `layout` holds the scheme. None stands for any."""
    if layout is not None and not isinstance(layout, Layout):
        raise TypeError(f"layout must be a value such as PlainLayout(), or None, not {layout!r}")
    if layout is not None and layout.objection(scheme) is None:
        return
    refusals = {cls.__name__: cls().objection(scheme) for cls in LAYOUTS.values()}
    valid = [name for name, refusal in refusals.items() if refusal is None]
    asked = ", ".join(f"{field}={value!r}" for field, value in scheme.stated().items())
    if not valid:
        choices = "".join(f"\n  {name} {refusal}" for name, refusal in refusals.items())
        raise ValueError(f"no layout can hold {asked}:{choices}")
    if layout is not None:
        raise ValueError(
            f"{type(layout).__name__} cannot hold {asked}: it {layout.objection(scheme)}. "
            f"Layouts that can: {', '.join(valid)}."
        )


def fastest_layout(scheme: Scheme, device: torch.device) -> Layout:
    """The layout that a weight gets when its user names none."""
    check_layout(None, scheme)
    layouts = _FASTEST_FIRST.get(device.type, _FASTEST_FIRST["cpu"])
    if scheme.type or (scheme.rotation and device.type != "cuda"):
        layouts = (CpuBlockedLayout(), *layouts)  # whose kernels also rotate
    for layout in layouts:
        if layout.objection(scheme) is None:
            return layout
    warn_once(
        f"activations={scheme.activations!r} has no {device.type} kernel at {scheme.bits} bits "
        f"with group_size={scheme.group_size}, so activations stay exact there."
    )
    return fastest_layout(scheme._replace(activations=None), device)
