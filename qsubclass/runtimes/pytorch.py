"""This library's own kernels, which take every scheme."""

from typing import Any

from qsubclass.affine import BITS
from qsubclass.formats.base import Layer
from qsubclass.formats.native import Native
from qsubclass.number_types import TYPES
from qsubclass.runtimes.base import Grid, Runtime


class PyTorch(Runtime):
    name = title = "qsubclass"
    bits, group_sizes = BITS, (32, 64, 96, 128, 192, 256, -1)
    float_kinds = ()
    int8_inputs = True
    types, rotates = TYPES, True

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        """A short last group serves only where no group size divides the row."""
        k, rounded = layer.header.k, layer.header.scheme.activations
        sizes: Any = (32, 64) if rounded else self.group_sizes  # the inputs share those groups
        fitting = [size for size in sizes if k % size == 0 or (k % 32 and size < k)]
        plain = [Grid(bits, size) for bits in self.bits for size in fitting or [32]]
        if format != Native.name or not layer.header.scheme.symmetric:
            return plain
        rotated = layer.header.scheme.rotation
        sizes = (32, 64, 128) if rotated or not rounded else (32, 64)
        bells = [Grid(bits, size, f"bell{bits}") for bits in BITS for size in sizes]
        # Rotated weights are all bell-shaped, and with one kind a model's blocks share compiled
        # code. But in a short row, the outer float costs more than the levels gain.
        return bells if rotated and k >= 256 else bells + plain
