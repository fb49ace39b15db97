"""The original Marlin kernel."""

from collections.abc import Iterator

from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Runtime


class Marlin(Runtime):
    name, title = "marlin", "Marlin"
    formats = owns = ("marlin",)
    bits, group_sizes, float_kinds = (4,), (128,), ("embedding", "head")

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        if layer.kind == "embedding":
            yield "no other Marlin reader takes a quantized embedding or tied head"
