"""GPTQModel 7.6, and AutoGPTQ and AutoAWQ before it."""

from collections.abc import Iterator

from qsubclass.formats.base import Layer
from qsubclass.runtimes.base import Grid, Runtime


class GptqModel(Runtime):
    name, title = "gptqmodel", "GPTQModel"
    formats = owns = ("gptq", "gptq_v2", "awq")
    joins = True  # such files are usually served by vLLM

    def grids(self, layer: Layer, format: str) -> list[Grid]:
        # An AWQ file has one group size for the whole model.
        return [Grid(4, 64)] if format == "awq" else super().grids(layer, format)

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        header = layer.header
        if format == "awq":
            if layer.kind in ("head", "embedding", "conv1d"):
                yield "AutoAWQ and GPTQModel take only the nn.Linear layers inside a model's blocks"
            return
        if header.n % 32 or header.k % 32:
            yield "AutoGPTQ and GPTQModel need input and output widths that are multiples of 32"
        if layer.kind == "embedding":
            yield "GPTQModel does not read a quantized embedding or tied head: leave it float"
        if format == "gptq" and not header.scheme.symmetric:
            yield (
                "GPTQModel refuses asymmetric 'gptq' files that it did not write, and a zero point "
                "of 0 cannot be saved in one; 'gptq_v2' has neither limit"
            )
