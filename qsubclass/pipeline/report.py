"""What `quantize_` did, as a table, as JSON or as a plot."""

import html
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from qsubclass.diagnostics import format_size, require, table
from qsubclass.models.info import active_experts
from qsubclass.pipeline.plan import Plan

_JSON_VERSION = 1
_MAX_ROWS, _MAX_NOTES = 12, 5
_HEAVY_HEADS = 0.4
_COLUMNS = ("layers", "count", "method", "bits", "layout", "error", "rounding", "size")


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One quantized weight."""

    name: str
    method: str
    """Such as "gptq" or "rounding"; "data-free" for one that wanted data and saw none"""
    bits: int
    group_size: int
    type: str | None = None
    """The number type; None for plain integers"""
    rotation: int | None = None
    """The block of the Hadamard matrix that its inputs go through"""
    activations: str | None
    layout: str
    shape: tuple[int, ...]
    """[out, in], or [experts, out, in]"""
    error: float
    """For "gptq", the output's relative error, on held-out tokens; otherwise the weight's"""
    rounding_error: float
    """The same for plain min/max rounding"""
    bytes: int
    float_bytes: int
    """What the weight took before"""
    damping: float | None
    """The damping that was used, which may be more than was asked for"""
    tokens: int
    """Calibration rows seen, without padding"""
    expert_tokens: tuple[int, ...] | None
    """Those of each expert. One with none was solved without data."""
    cost: float | None
    """For `gptq_auto`, what it was expected to add to the KL, or to the output's squared error"""


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `quantize_` did. `report["name"]` gives one layer."""

    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]
    """For each weight that was left as it was, why"""
    by_torchao: dict[str, str]
    """For each layer that was handed to torchao, its config's class"""
    calibration: str
    """One of "given", "self-sampled", "none" and "not needed" """
    float_bytes: int
    """What the parameters that are still float take"""
    seconds: float
    float_heads: dict[str, float]
    """For each output head left in float, its share of the weight bytes that one token reads"""
    disk_bytes: int
    """The size of the whole model's weights file; an estimate, unless a `Job` saved it"""

    @property
    def bytes(self) -> int:
        """What the weights that this call quantized now take."""
        return sum(layer.bytes for layer in self.layers)

    @property
    def float_share(self) -> float:
        """The share of the float model's bytes that was left in float."""
        before = self.float_bytes + sum(layer.float_bytes for layer in self.layers)
        return self.float_bytes / before if before else 0.0

    @property
    def widths(self) -> dict[int, int]:
        """For each width in bits, how many layers have it."""
        return dict(sorted(Counter(layer.bits for layer in self.layers).items()))

    def __getitem__(self, name: str) -> LayerReport:
        for layer in self.layers:
            if layer.name == name:
                return layer
        why = f": {self.skipped[name]}" if name in self.skipped else ""
        raise KeyError(f"no layer named {name!r} was quantized{why}")

    def __iter__(self) -> Any:
        return iter(self.layers)

    def to_json(self) -> str:
        """Everything, with a format version."""
        totals = {"bytes": self.bytes, "float_share": self.float_share, "widths": self.widths}
        layers = [
            {
                key: None if value != value else value
                for key, value in asdict(layer).items()
                if value is not None or key not in ("type", "rotation")
            }
            for layer in self.layers
        ]
        return json.dumps(
            {"version": _JSON_VERSION, **asdict(self), **totals, "layers": layers}, indent=1
        )

    def plot(self, axes: Any = None) -> Any:
        """Draw each layer's error beside plain rounding's, and under it its width and its cost.

        Given `axes`, it draws only the errors there. Returns the matplotlib figure.
        """
        lowest = axes
        if axes is None:
            pyplot = require("matplotlib.pyplot", "plot")
            _, (axes, lowest) = pyplot.subplots(
                2, sharex=True, figsize=(9, 6), layout="constrained"
            )
            self._plot_widths(lowest)
        positions = range(len(self.layers))
        errors = [layer.error for layer in self.layers]
        rounding = [layer.rounding_error for layer in self.layers]
        axes.vlines(positions, errors, rounding, color="0.85", zorder=1)
        axes.plot(positions, rounding, "x", color="0.45", markersize=4, label="plain rounding")
        axes.plot(positions, errors, "o", markersize=4, label="quantized")
        axes.set(ylabel="relative error", ylim=(0, None))
        axes.legend()
        marked = positions[:: len(positions) // 16 + 1]
        names = [self.layers[i].name for i in marked]
        lowest.set_xticks(marked, names, rotation=40, ha="right", fontsize=7, parse_math=False)
        lowest.set_xlabel("layer")
        return axes.figure

    def _plot_widths(self, axes: Any) -> None:
        """Bars of bits, and a dot for each cost that `gptq_auto` predicted."""
        bits = [layer.bits for layer in self.layers]
        axes.bar(range(len(bits)), bits, width=1, color="0.8")
        axes.set(ylabel="bits", yticks=list(self.widths))
        costs = {i: layer.cost for i, layer in enumerate(self.layers) if layer.cost is not None}
        if costs:
            right = axes.twinx()
            right.plot(list(costs), list(costs.values()), "o", color="C3", markersize=3)
            right.set_ylabel("predicted cost", color="C3")
            right.set_ylim(0, None)

    def to_text(self, head_fix: str | None = None) -> str:
        """What printing gives. `head_fix` replaces the call that is advised for a float head."""
        rows = [_COLUMNS, *self._rows()] if self.layers else []
        return "\n".join([*self._summary(), *table(rows, left=(0, 2, 4)), *self._notes(head_fix)])

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Any) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        rows = [tagged("th", _COLUMNS), *(tagged("td", row) for row in self._rows())]
        grid = f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        return tagged("p", self._summary()) + grid + tagged("p", self._notes())

    def _summary(self) -> list[str]:
        before = sum(layer.float_bytes for layer in self.layers)
        lines = [
            f"Quantized {len(self.layers)} weight{'s' * (len(self.layers) != 1)} from "
            f"{format_size(before)} to {format_size(self.bytes)}; {format_size(self.float_bytes)} "
            f"({self.float_share:.0%}) left in float. Calibration: {self.calibration}."
        ]
        megabytes = f" ({self.disk_bytes / 1e6:,.1f} MB)" * (self.disk_bytes >= 10**6)
        lines.append(f"The whole model takes {format_size(self.disk_bytes)}{megabytes} on disk.")
        if len(self.widths) > 1:
            widths = describe_widths((layer.bits, math.prod(layer.shape)) for layer in self.layers)
            lines.append(f"Widths: {widths}.")
        return lines

    def _rows(self) -> list[tuple[str, ...]]:
        """One row a layer if they fit a screen; otherwise layers that differ only in a number."""
        few = len(self.layers) <= _MAX_ROWS
        groups = self._grouped(lambda name: name if few else _pattern(name))
        if len(groups) > _MAX_ROWS:
            groups = self._grouped(lambda name: f"*.{_pattern(name).rpartition('.')[2]}")
        if len(groups) > _MAX_ROWS:
            groups = self._grouped(lambda name: "*")
        return [
            (
                name,
                str(len(layers)),
                method,
                _span([layer.bits for layer in layers]),
                _one_of({layer.layout.removesuffix("Layout") for layer in layers}),
                f"{math.fsum(layer.error for layer in layers) / len(layers):.4f}",
                f"{math.fsum(layer.rounding_error for layer in layers) / len(layers):.4f}",
                format_size(sum(layer.bytes for layer in layers)),
            )
            for (name, method), layers in groups.items()
        ]

    def _grouped(self, rename: Any) -> dict[tuple[str, ...], list[LayerReport]]:
        groups: dict[tuple[str, ...], list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            groups[rename(layer.name), layer.method].append(layer)
        return groups

    def _notes(self, head_fix: str | None = None) -> list[str]:
        names = defaultdict(list)
        for name, why in self.skipped.items():
            names[f"Skipped ({why})"].append(name)
        for name, config in self.by_torchao.items():
            names[f"By torchao ({config})"].append(name)
        for layer in self.layers:
            if layer.damping is not None and 0 in (layer.expert_tokens or ()):
                names["Some experts saw no data"].append(layer.name)
        notes = [
            f"{title}: {', '.join(some[:2])}" + (f" and {len(some) - 2} more" if some[2:] else "")
            for title, some in names.items()
        ]
        if len(notes) > _MAX_NOTES:
            notes = [*notes[:_MAX_NOTES], "More in .skipped"]
        return notes + self._head_advice(head_fix)

    def _head_advice(self, fix: str | None) -> list[str]:
        share = sum(self.float_heads.values())
        if share < _HEAVY_HEADS:
            return []
        rules = ", ".join(f"{json.dumps(name)}: int8_weight_only()" for name in self.float_heads)
        return [
            f"The float head is {share:.0%} of the weight bytes that a decode step reads. To speed "
            "it up, at little cost in accuracy:",
            f"  {fix}" if fix else f"  quantize_(model, {{{rules}}})",
        ]


def float_heads(model: nn.Module, plan: Plan) -> dict[str, float]:
    """`Report.float_heads`, for a model that has its quantized weights.

    A token reads one row of a lookup table, and only the experts that it is sent to.
    """
    active = active_experts(model)
    read: dict[int, float] = {}
    heads: dict[str, int] = {}
    for path, module in model.named_modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            sparse = active and weight.dim() == 3 and "expert" in path
            read[id(weight)] = weight.nbytes * (active / len(weight) if sparse else 1)  # type: ignore[operator]
            is_head = any(weight is head for head in plan.heads)
            if is_head and type(weight) is nn.Parameter and path in plan.skipped:
                heads[path] = weight.nbytes
    return {name: size / sum(read.values()) for name, size in heads.items()}


def describe_widths(layers: Iterable[tuple[int, int]]) -> str:
    """From each layer's bits and number of weights, a line such as "4 bits in 9 layers (75%)"."""
    sizes = defaultdict(list)
    for bits, size in layers:
        sizes[bits].append(size)
    total = sum(map(sum, sizes.values()))
    return ", ".join(
        f"{bits} bits in {len(some)} layer{'s' * (len(some) != 1)} ({sum(some) / total:.0%})"
        for bits, some in sorted(sizes.items())
    )


def _span(values: list[int]) -> str:
    return f"{min(values)}-{max(values)}" if len(set(values)) > 1 else str(values[0])


def _one_of(names: set[str]) -> str:
    return names.pop() if len(names) == 1 else "mixed"


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
