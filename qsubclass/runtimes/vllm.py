"""vLLM 0.35. It gives the layers that it joins one scheme, and does not check that all loaded."""

from collections.abc import Iterator

from qsubclass.formats.base import Layer
from qsubclass.formats.config_groups import FLOAT_INPUTS, is_w8a8
from qsubclass.formats.joined import fused_name, joined_layers, joined_names
from qsubclass.runtimes.base import SERVED_GROUPS, Runtime, Saved

_UNEVEN = (
    "vLLM joins q, k and v, gate and up, and a layer's experts, and needs one scheme for each: "
    "give these siblings one config, or leave them all float"
)


class Vllm(Runtime):
    name, title = "vllm", "vLLM"
    formats = ("compressed-tensors", "gptq", "gptq_v2", "awq", "marlin")
    joins = True
    types = FLOAT_INPUTS

    def to_layer(self, layer: Layer, format: str) -> Iterator[str]:
        if format == "marlin":
            yield "vLLM cannot read it: use format='gptq'"
            return
        yield from _any_format(layer)
        yield from {"compressed-tensors": _compressed_tensors, "awq": _awq}.get(format, _gptq)(
            layer
        )

    def to_model(self, saved: Saved) -> Iterator[tuple[str, str]]:
        joined = joined_layers(saved.layers)
        floats = [name for name in saved.float_modules if joined_names(name) in joined]
        partly_float = set(map(joined_names, floats))
        mixed = [
            layer.name
            for names, parts in joined.items()
            if names in partly_float or len({part.header.scheme for part in parts}) > 1
            for layer in parts
        ]
        for name in sorted((*mixed, *floats)):
            yield name, _UNEVEN


def _any_format(layer: Layer) -> Iterator[str]:
    _, k, scheme, act_order = layer.header
    if act_order:
        yield "vLLM no longer reads act-order: use act_order=False"
    if k % scheme.group_size:
        yield "vLLM needs input widths that are a multiple of the group size"
    if layer.tied and layer.kind in ("embedding", "head"):
        yield "vLLM does not read a quantized tied head: leave it float"


def _compressed_tensors(layer: Layer) -> Iterator[str]:
    scheme = layer.header.scheme
    if scheme.type:
        if layer.kind == "embedding":
            yield "vLLM reads only integer embeddings: leave this one float"
        if layer.kind == "expert" and scheme.bits == 8 and scheme.activations != "fp8":
            yield "vLLM reads FP8 experts only with activations='fp8'"
        if (
            scheme.type == "fp8_block"
            and layer.header.n % 128
            and fused_name(layer.name) != layer.name
        ):
            yield "vLLM fuses FP8 blocks only if the outputs are a multiple of 128: use 'fp8'"
        return
    if layer.kind == "embedding" and not layer.tied and not scheme.symmetric:
        yield "vLLM reads only symmetric embeddings: use symmetric=True"
    if is_w8a8(scheme) and not scheme.symmetric:
        yield "vLLM reads W8A8 only with symmetric weights: use symmetric=True"
    dynamic_w8a8 = is_w8a8(scheme) and scheme.activations == "int8"
    if layer.kind == "expert" and scheme.activations and not dynamic_w8a8:
        yield "vLLM gives experts int8 activations only as int8_dynamic() does: use that, or none"


def _gptq(layer: Layer) -> Iterator[str]:
    scheme = layer.header.scheme
    if not scheme.symmetric:
        yield (
            "vLLM never reads GPTQ's zero points, so it refuses the model or gives wrong results: "
            "use symmetric=True, or format='compressed-tensors'"
        )
    if scheme.group_size not in SERVED_GROUPS:
        yield "vLLM reads GPTQ only at group sizes 32, 64, 128 and -1"
    if scheme.bits not in (4, 8):
        yield "vLLM reads only 4- and 8-bit GPTQ: use format='compressed-tensors'"
    yield from _embeddings(layer)


def _awq(layer: Layer) -> Iterator[str]:
    if layer.kind == "expert" and layer.header.scheme.group_size not in (32, 64, 128):
        yield "vLLM reads AWQ experts only at group sizes 32, 64 and 128"
    yield from _embeddings(layer)


def _embeddings(layer: Layer) -> Iterator[str]:
    if layer.kind == "embedding" and not layer.tied:
        yield "vLLM reads a quantized embedding only with format='compressed-tensors'"
