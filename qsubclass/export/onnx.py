"""Teaches `torch.onnx.export` our ops."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from qsubclass.export.calls import OpCall, quantized_calls
from qsubclass.kernels.grouped import grouped_linear
from qsubclass.runtimes.onnx import Onnx


def translate_our_ops(
    translate: Callable[..., Any], program: ExportedProgram, *, registry: Any, **options: Any
) -> Any:
    """`program` is the exporter's own copy. One without our ops goes through untouched."""
    if not (calls := list(quantized_calls(program))):
        return translate(program, registry=registry, **options)
    from qsubclass.export.onnx_nodes import Writer

    writer = Writer()
    for call in calls:
        if refusal := next(Onnx().to_layer(call.layer, ""), None):
            raise ValueError(f"{call.name!r} {refusal}.")
        # Each call becomes a function of its own, so that its translation knows the weight.
        call.node.target, call.node.args = _with_weight(call), call.inputs
        registry.register_op(call.node.target, writer.translation(call))
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    result = translate(program, registry=registry, **options)
    writer.add_initializers(result.model)
    return result


def _with_weight(call: OpCall) -> Callable[..., Tensor]:
    """The call as a function of its inputs alone, which `verify=True` compares with ONNX's."""
    op: Any = call.node.target
    parts, args = call.parts, call.node.args

    def quantized(x: Tensor, second: Tensor | None) -> Tensor:
        if call.kind == "linear":
            return op(x, *parts.packed, second, parts.input_grid, *args[6:])
        if call.kind == "embedding":
            return op(x, *parts.packed, *args[4:])
        return grouped_linear(
            x, second, call.layout.name, *parts.packed, parts.order, parts.input_grid, *args[8:]
        )

    return quantized
