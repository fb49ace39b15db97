"""onnxruntime's `MatMulNBits` and `GatherBlockQuantized`, which pad any other grid."""

from collections.abc import Iterator

from qsubclass.affine import group_width
from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Grid, Runtime


class Onnx(Runtime):
    name, title = "onnx", "onnxruntime"
    bits, group_sizes, float_kinds = (2, 4, 8), (32, 64, 128, 256), ()
    int8_inputs = True

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        longest = 64 if layer.header.scheme.activations else 256  # the inputs share those groups
        return [grid for grid in super().grids(layer, format) if grid.group_size <= longest]

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        width = group_width(layer.header.k, layer.header.scheme.group_size)
        if width < 8 and layer.header.groups > 1:
            yield (
                f"has groups of {width}, which onnxruntime's blocks of 16 would more than double. "
                "Quantize it with a group_size that is a multiple of 16"
            )
