"""What a runtime is: the formats that it reads, what it objects to, and what suits it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from qsubclass.formats.base import Layer
from qsubclass.number_types import TYPES

SERVED_GROUPS = (32, 64, 128, -1)
"""The group sizes of Marlin's kernels, ours included."""

_UNNAMED = "other readers know only the quantized weights of linear layers: leave the rest float"


class Grid(NamedTuple):
    bits: int
    group_size: int
    type: str | None = None

    def rank(self) -> tuple[int, int, str]:
        return self.bits, self.group_size, self.type or ""

    @classmethod
    def of(cls, type: str) -> "Grid":
        return cls(TYPES[type].bits, TYPES[type].group_size, type)


class Saved(NamedTuple):
    """A transformers model as it is about to be written. It may be on the meta device."""

    format: str
    model: Any
    layers: Sequence[Layer]
    float_modules: Sequence[str] = ()


class Objection(NamedTuple):
    runtime: str
    layer: str
    """Empty if it is about the whole model"""
    message: str
    """The cause, and after a colon the way out"""
    fatal: bool = True
    """False if the runtime still runs the model, and differs only in some uses"""
    cure: Mapping[str, Any] = MappingProxyType({})
    """Keys of the quantization config that would meet it"""


class Runtime:
    """Warnings, the dry run, refusals and `gptq_auto` all ask one of these."""

    name: ClassVar[str]
    """For `gptq_auto(target=...)`"""
    title: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ()
    """The checkpoint formats that it reads, its usual one first"""
    owns: ClassVar[tuple[str, ...]] = ()
    """The formats that were made for it. As a `target`, each stands for this runtime."""
    types: ClassVar[Collection[str]] = ()
    """The number types that it runs, beside plain integers"""
    rotates: ClassVar[bool] = False

    # What `gptq_auto` tries for it, before any objection.
    bits: ClassVar[tuple[int, ...]] = (2, 3, 4, 8)
    group_sizes: ClassVar[tuple[int, ...]] = SERVED_GROUPS
    float_kinds: ClassVar[tuple[str, ...]] = ("embedding",)
    joins: ClassVar[bool] = False
    """Whether q, k and v get one grid; and gate and up; and a layer's experts"""
    signed_scales: ClassVar[bool] = True
    int8_inputs: ClassVar[bool] = False

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        """Those that are worth trying. Here, the ones with whole groups."""
        sizes = [size for size in self.group_sizes if layer.header.k % size == 0]
        return [Grid(bits, size) for bits in self.bits for size in sizes]

    def needs_one_grid(self, saved: Saved) -> bool:
        """Whether it takes this model only if every layer has the same scheme."""
        return False

    def to_any_layer(self, layer: Layer, format: str) -> list[str]:
        """`to_layer`, which is asked only about what the runtime has declared."""
        scheme = layer.header.scheme
        way_out = f"quantize with gptq_int4(), or with gptq_auto(target={self.name!r})"
        if scheme.type and scheme.type not in self.types:
            return [f"{self.title} has no number type {scheme.type}: {way_out}"]
        if scheme.rotation and not self.rotates:
            return [f"{self.title} does not rotate inputs: {way_out}"]
        return list(self.to_layer(layer, format))

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        """Why it would refuse or misread this layer."""
        yield from ()

    def to_model(self, saved: Saved) -> Iterator[tuple[str, str]]:
        """The same for what no one layer shows: a module's name, and why."""
        yield from ()

    def objections(self, saved: Saved) -> list[Objection]:
        found = [(x.name, why) for x in saved.layers for why in self.to_any_layer(x, saved.format)]
        found += [(layer.name, _UNNAMED) for layer in saved.layers if layer.kind == "other"]
        return [Objection(self.title, *one) for one in (*found, *self.to_model(saved))]
