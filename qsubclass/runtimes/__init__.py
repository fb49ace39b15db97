"""One file a runtime: what it objects to, and why."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from qsubclass.diagnostics import listed
from qsubclass.formats import DEFAULT, FORMATS, format_named
from qsubclass.formats.base import Layer
from qsubclass.formats.joined import joined_names
from qsubclass.formats.native import Native
from qsubclass.methods.budget import Budget
from qsubclass.runtimes.base import Grid, Objection, Runtime, Saved
from qsubclass.runtimes.executorch import ExecuTorch
from qsubclass.runtimes.gptqmodel import GptqModel
from qsubclass.runtimes.llama_cpp import LlamaCpp
from qsubclass.runtimes.marlin import Marlin
from qsubclass.runtimes.onnx import Onnx
from qsubclass.runtimes.pytorch import PyTorch
from qsubclass.runtimes.transformers import Transformers
from qsubclass.runtimes.vllm import Vllm

RUNTIMES: list[Runtime] = [
    Transformers(),
    GptqModel(),
    Marlin(),
    LlamaCpp(),
    Vllm(),
    Onnx(),
    ExecuTorch(),
]


def objections(saved: Saved) -> list[Objection]:
    """Those of every runtime that reads the format."""
    return [x for one in RUNTIMES if saved.format in one.formats for x in one.objections(saved)]


def to_any_widths(format: str) -> list[Objection]:
    """What a model will draw whose widths are chosen for a format, but for no runtime."""
    why = "needs one width for the layers that it fuses: see --target"
    picky = (one for one in RUNTIMES if one.joins and format == DEFAULT in one.formats)
    return [Objection(one.title, "", f"{one.title} {why}") for one in picky]


def readers(format: str, found: Iterable[Objection]) -> list[str]:
    refusing = {one.runtime for one in found if one.fatal and not one.cure}
    others = (one.title for one in RUNTIMES if format in one.formats)
    return [PyTorch.title, *(title for title in others if title not in refusing)]


def cautions(found: Iterable[Objection], most: int = 4) -> list[str]:
    """Each objection without a cure, once, and with the first few layers that draw it."""
    layers: dict[str, dict[str, None]] = {}
    for one in found:
        if not one.cure:
            layers.setdefault(one.message, {})[one.layer] = None
    return [f"{why} ({listed(at, most)})" if any(at) else why for why, at in layers.items()]


def warn_of(format: str, found: Iterable[Objection]) -> None:
    """One warning for each runtime."""
    by_runtime: dict[str, list[Objection]] = {}
    for one in found:
        by_runtime.setdefault(one.runtime, []).append(one)
    for some in filter(None, map(cautions, by_runtime.values())):
        warnings.warn(
            f"qsubclass can read this {format!r} checkpoint, but {'; and '.join(some)}.",
            stacklevel=2,
        )


class Target:
    """Where `gptq_auto`'s model must run. `name` is a runtime, a format or None."""

    def __init__(self, name: str | None, format: str | None = None, budget: Budget | None = None):
        by_name = {runtime.name: runtime for runtime in RUNTIMES}
        if name not in (None, *FORMATS, *by_name):
            known = ", ".join(map(repr, dict.fromkeys((*FORMATS, *by_name))))
            raise ValueError(f"target must be one of {known} or None, not {name!r}")
        named = [by_name[name]] if name in by_name else []
        usual = [name] if name in FORMATS else [f for one in named for f in one.formats]
        if usual and format not in (None, *usual):
            raise ValueError(f"target={name!r} cannot go with format={format!r}: use {usual[0]!r}")
        self.format = format_named(format or next(iter(usual), DEFAULT if name else Native.name))
        owners = [one for one in RUNTIMES if self.format.name in one.owns and one not in named]
        self.runtimes = named + owners or [PyTorch()]
        self.types: tuple[str, ...] = ()
        self.signed_scales = all(one.signed_scales for one in self.runtimes)
        if budget is None:
            return
        title, takers = f"target={name or format!r}", list[Any]([self.format, *self.runtimes])
        if budget.like.activations == "int8" and not all(one.int8_inputs for one in self.runtimes):
            raise ValueError(f"{title} has no place for int8 activations")
        if lacking := [t for t in budget.types if not all(t in one.types for one in takers)]:
            raise ValueError(f"{title} has no number type {lacking[0]}: leave it out of types")
        if budget.rotate and not all(one.rotates for one in takers):
            raise ValueError(f"{title} has no place for a rotation: leave out rotate")
        self.types = budget.types

    @property
    def is_ours(self) -> bool:
        """Whether only this library will read the model."""
        return self.format is Native

    def grids(self, layer: Layer) -> list[Grid]:
        """Those that the format holds, and that draw no objection."""
        format = self.format.name

        def is_taken(grid: Grid) -> bool:
            scheme = layer.header.scheme._replace(**grid._asdict())
            trial = layer._replace(header=layer.header._replace(scheme=scheme))
            objected = any(one.to_any_layer(trial, format) for one in self.runtimes)
            return not objected and not self.format.refusal(trial, [trial])

        if any(layer.kind in one.float_kinds for one in self.runtimes):
            return []
        tried = set.intersection(*(set(one.grids(layer, format)) for one in self.runtimes))
        return sorted(filter(is_taken, tried.union(map(Grid.of, self.types))), key=Grid.rank)

    def joined_name(self, name: str) -> str:
        """Equal for the weights that must get one grid."""
        if not any(one.joins for one in self.runtimes):
            return name
        return joined_names(re.sub(r"(?<![^.])experts\..*", "experts", name))[0]
