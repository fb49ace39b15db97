"""This library's own kernels, which take every scheme."""

from qsubclass.affine import BITS
from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Grid, Runtime


class PyTorch(Runtime):
    name = title = "qsubclass"
    bits, group_sizes = BITS, (32, 64, 96, 128, 192, 256, -1)
    float_kinds = ()
    int8_inputs = True

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        """A short last group serves only where no group size divides the row."""
        k, rounded = layer.header.k, layer.header.scheme.activations
        sizes = (32, 64) if rounded else self.group_sizes  # the inputs share those groups
        fitting = [size for size in sizes if k % size == 0 or (k % 32 and size < k)]
        return [Grid(bits, size) for bits in self.bits for size in fitting or [32]]
