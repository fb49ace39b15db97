"""ExecuTorch, whose products run on XNNPACK. Its own kernels look up any table."""

from collections.abc import Iterator

import torch

from qsubclass.affine import Affine, group_width
from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Grid, Runtime


class ExecuTorch(Runtime):
    name, title = "executorch", "ExecuTorch"
    bits, group_sizes = (4, 8), (32, 64, 128, 256, -1)
    signed_scales, int8_inputs = False, True

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        return [g for g in super().grids(layer, format) if (g.bits == 8) == (g.group_size == -1)]

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        k, scheme = layer.header.k, layer.header.scheme
        bits, width = scheme.bits, group_width(k, scheme.group_size)
        if layer.kind == "expert":
            yield 'it is a stack of experts. Leave it float, with the config {"*.experts*": None}'
        if bits not in (4, 8):
            yield f"it has {bits} bits. Quantize it to 4 or 8"
        if bits == 8 and width < k:
            yield f"it has 8 bits in groups of {width}. Quantize it with group_size=-1"
        if bits == 4 and (width % 32 or k % width):
            yield (
                f"it has groups of {width} in rows of {k}. Quantize it with a group_size that is "
                "a multiple of 32 and divides the row, or with int8_weight_only()"
            )
        if scheme.activations == "int8_static":
            yield "it has a static input grid. Quantize it with int8_dynamic()"

    def to_values(self, affine: Affine, dtype: torch.dtype) -> Iterator[str]:
        """The same for what only the weight's values show."""
        scales = affine.scales.float()
        if dtype != torch.float32:
            yield f"it computes in {dtype}. Call model.float() before exporting"
        if (affine.zeros != 1 << affine.bits - 1).any():
            yield "it has zero points, which XNNPACK would drop. Quantize it with symmetric=True"
        if (scales < torch.finfo(torch.float32).tiny).any():
            yield "some of its scales are not positive. Quantize it with signed_scales=False"
        if affine.bits == 4 and not torch.equal(scales.bfloat16().float(), scales):
            yield "its scales do not fit bfloat16. Quantize the float model with gptq_int4()"
