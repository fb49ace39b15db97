"""Rewrites our ops as those that ExecuTorch keeps packed: torchao's, and its own lookups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from qsubclass.affine import Affine, group_width, narrow_scales
from qsubclass.bits import pack_bytes, pad_to
from qsubclass.diagnostics import require, warn_once
from qsubclass.export.calls import OpCall, quantized_calls
from qsubclass.runtimes.executorch import ExecuTorch

_LOOKUPS = {2: "embedding_2bit", 4: "embedding_4bit", 8: "embedding_byte"}

Lowering = tuple[Callable[..., Tensor], dict[str, Tensor]]
"""A function of a call's inputs and then of these tensors, and the tensors by name."""


def for_executorch(program: ExportedProgram) -> ExportedProgram:
    """A copy of `program` for `to_edge_transform_and_lower` with `XnnpackPartitioner`.

    Every code and scale is kept, and a weight that XNNPACK would misread is a `ValueError`.
    XNNPACK rounds each product's inputs to int8, with one scale and zero point a token.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"for_executorch takes what torch.export.export returns, not a {type(program).__name__}"
        )
    require("executorch.exir", "executorch")  # defines the lookups, and imports torchao's ops
    program = program.run_decompositions({})
    for call in quantized_calls(program):
        function, tensors = (_lookup if call.kind == "embedding" else _linear)(call)
        buffers = [_add_buffer(program, call, *item) for item in tensors.items()]
        call.node.target, call.node.args = function, (*call.inputs, *buffers)
    _drop_unused_state(program)
    return program.run_decompositions({})  # which traces through those functions


def refuse_plain_lowering(lower: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ExecuTorch's own error comes much later, and says only that an out variant is missing."""
    programs = (x for x in (*args, *kwargs.values()) if isinstance(x, ExportedProgram))
    nodes = (node for program in programs for node in program.graph.nodes)
    if any(getattr(node.target, "namespace", None) == "qsubclass" for node in nodes):
        raise NotImplementedError(
            "ExecuTorch has no kernels for qsubclass's ops: lower "
            "qsubclass.for_executorch(program) in place of the program"
        )
    return lower(*args, **kwargs)


def _linear(call: OpCall) -> Lowering:
    """Quantize and dequantize around `linear`: the pattern that XNNPACK's partitioner fuses."""
    runtime, dtype = ExecuTorch(), call.node.meta["val"].dtype
    refusal = next(runtime.to_layer(call.layer, ""), None)
    if refusal := refusal or next(runtime.to_values(call.unpack(), dtype), None):
        raise ValueError(
            f"XNNPACK cannot run {call.name!r}: {refusal}. "
            'gptq_auto(target="executorch") chooses only what it runs.'
        )
    if call.scheme.activations is None:
        warn_once(
            "XNNPACK rounds the inputs of every quantized layer to int8, and this model's were "
            "exact. Compare the lowered program's results with the model's."
        )
    from torchao.quantization import quant_primitives as ao

    affine, middle = call.unpack(), 1 << call.scheme.bits - 1
    group = 1, group_width(call.k, affine.group_size)

    def linear(x: Tensor, bias: Any, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        token, int8 = (*[1] * (x.dim() - 1), call.k), (torch.int8, -128, 127)
        grid = ao.choose_qparams_affine(
            x, ao.MappingType.ASYMMETRIC, token, *int8, zero_point_dtype=torch.int8
        )
        x = ao.dequantize_affine(ao.quantize_affine(x, token, *grid, *int8), token, *grid, *int8)
        weight = ao.dequantize_affine(codes, group, scales, zeros, torch.int8, -middle, middle - 1)
        return F.linear(x, weight, bias)

    codes, zeros = _signed(affine.codes, affine), _signed(affine.zeros, affine)
    return linear, {"codes": codes, "scales": affine.scales.float(), "zeros": zeros}


def _lookup(call: OpCall) -> Lowering:
    """ExecuTorch's own kernels compute (q - z) * s, at 2, 4 or 8 bits, for any z and s."""
    affine, dtype = call.unpack(), call.node.meta["val"].dtype
    k = affine.scales.shape[1] * group_width(call.k, affine.group_size)  # in whole groups
    bits = min(b for b in _LOOKUPS if b >= affine.bits and k * b % 8 == 0)
    middle = 1 << bits - 1
    codes = _signed(pad_to(affine.codes, call.n, k), affine)
    if bits < 8:
        fields = (codes + middle).to(torch.uint8)
        if bits == 4:  # the first of a pair goes in the high half
            fields = fields.unflatten(1, (-1, 2)).flip(2).flatten(1)
        codes = pack_bytes(fields, bits)
    scales = narrow_scales(affine.scales, torch.float16)
    if scales.dtype != torch.float16 or not affine.symmetric:
        scales = scales.float()  # zero points must have both the scales' dtype and the result's
    tensors = {"rows": codes, "row_scales": scales}
    if not affine.symmetric:
        tensors["row_zeros"] = _signed(affine.zeros, affine).float()
    op = getattr(torch.ops.quantized_decomposed, _LOOKUPS[bits])

    def lookup(
        indices: Tensor, _: None, codes: Tensor, scales: Tensor, zeros: Any = None
    ) -> Tensor:
        rows = op.dtype(
            codes, scales, zeros, -middle, middle - 1, indices.long(), dtype=torch.float
        )
        return (rows if k == call.k else rows[..., : call.k].contiguous()).to(dtype)

    return lookup, tensors


def _signed(values: Tensor, affine: Affine) -> Tensor:
    return (values.short() - (1 << affine.bits - 1)).to(torch.int8)


def _add_buffer(program: ExportedProgram, call: OpCall, suffix: str, tensor: Tensor) -> Node:
    """A new input of the graph, unless an earlier call has added the same one."""
    name, specs = f"{call.name}_{suffix}", program.graph_signature.input_specs
    inputs = program.graph.find_nodes(op="placeholder")
    while name in program.state_dict:  # a layer that is called again, or another slice of it
        if torch.equal(program.state_dict[name], tensor):
            return inputs[[spec.target for spec in specs].index(name)]
        name += "_"
    position = sum(spec.kind != InputKind.USER_INPUT for spec in specs)
    last = inputs[position - 1]
    with program.graph.inserting_after(last):
        node = program.graph.placeholder(f"b_{name}")
    node.target, program.state_dict[name] = node.name, tensor.contiguous()
    fake_mode = call.node.meta["val"].fake_mode
    node.meta["val"] = fake_mode.from_tensor(program.state_dict[name], static_shapes=True)
    specs.insert(position, InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True))
    return node


def _drop_unused_state(program: ExportedProgram) -> None:
    """The layouts' own tensors, which nothing reads any more."""
    program.graph.eliminate_dead_code()
    specs = program.graph_signature.input_specs
    inputs = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec in list(specs):
        if ".original" in (spec.target or "") and not inputs[spec.arg.name].users:
            program.graph.erase_node(inputs[spec.arg.name])
            program.state_dict.pop(spec.target, None)
            specs.remove(spec)
    program.graph_module.recompile()
