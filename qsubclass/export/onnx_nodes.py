"""Our ops as ONNX nodes. Only an export in progress imports this."""

import hashlib
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from onnxscript import opset18 as op
from torch import Tensor

from qsubclass.export.calls import OpCall
from qsubclass.export.onnx_blocks import Blocks, to_blocks
from qsubclass.export.upstream import record_onnx_node
from qsubclass.tensor.storage import Parts

_INT8_INPUTS = 4  # the `accuracy_level` at which onnxruntime rounds each block of inputs to int8


class Writer:
    """Writes one model's nodes, and keeps their initializers."""

    def __init__(self) -> None:
        self.initializers: dict[Any, ir.Value] = {}
        self.scales: dict[tuple[ir.Value, torch.dtype], ir.Value] = {}

    def translation(self, call: OpCall) -> Callable[..., ir.Value]:
        def translate(x: Any, second: Any = None) -> Any:
            if call.kind == "embedding":
                return self.embedding(call, x)
            if call.kind == "experts":
                return self.experts(call, x, second)
            return self.linear(call, call.name, call.parts, x, second)

        return translate

    def add_initializers(self, model: ir.Model) -> None:
        """Put ours in, and take out the layouts' own tensors, which nothing reads any more."""
        RemoveUnusedNodesPass()(model)
        for value in self.initializers.values():
            while value.name in model.graph.initializers:  # slices of one weight
                value.name += "_"
            model.graph.register_initializer(value)

    def linear(self, call: OpCall, name: str, parts: Parts, x: ir.Value, bias: Any) -> ir.Value:
        blocks, dtype = to_blocks(call.unpack(parts)), call.node.meta["val"].dtype
        work = _working_dtype(dtype, blocks) if parts.input_grid is None else torch.float32
        x, bias = (None if t is None else _cast(t, dtype, work) for t in (x, bias))
        if parts.order is not None:
            x = op.Gather(x, self.constant(f"{name}.order", parts.order), axis=-1)
        if parts.input_grid is not None:
            x = _round_inputs(x, *parts.input_grid.tolist())
        k = call.k
        if blocks.places is not None:
            k = int(blocks.places[-1]) + 1
            columns = torch.zeros(k, dtype=torch.int64)  # any column will do for the padding
            columns[blocks.places] = torch.arange(call.k)
            x = op.Gather(x, self.constant(f"{name}.columns", columns), axis=-1)
        codes = self.constant(f"{name}.codes", blocks.codes)
        inputs = [x, codes, *self.grids(name, blocks, work), None, bias]
        level = _INT8_INPUTS if call.scheme.activations == "int8" else 0
        y = _blocked_op("MatMulNBits", inputs, blocks, work, K=k, N=call.n, accuracy_level=level)
        return _cast(y, work, dtype)

    def embedding(self, call: OpCall, indices: ir.Value) -> ir.Value:
        name, dtype = call.name, call.node.meta["val"].dtype
        blocks = to_blocks(call.unpack())
        work = _working_dtype(dtype, blocks)
        codes = self.constant(f"{name}.codes", blocks.codes.flatten(1))
        # `Gather` refuses an index past the end, where the quantized op would give zeros.
        past = op.Div(indices, op.CastLike(op.Constant(value_int=call.n), indices))
        indices = op.Add(
            indices, op.CastLike(op.Gather(op.Constant(value_ints=[0]), past), indices)
        )
        inputs = [codes, indices, *self.grids(name, blocks, work)]
        axes = {"gather_axis": 0, "quantize_axis": 1}
        rows = _blocked_op("GatherBlockQuantized", inputs, blocks, work, **axes)
        if blocks.places is not None:
            rows = op.Gather(rows, self.constant(f"{name}.places", blocks.places), axis=-1)
        elif call.k % blocks.size:
            rows = op.Slice(rows, [0], [call.k], [-1])
        return _cast(rows, work, dtype)

    def experts(self, call: OpCall, x: ir.Value, ends: ir.Value) -> ir.Value:
        """Each expert multiplies only its own rows. Rows past the last end give zeros."""
        ends = op.Cast(ends, to=ir.DataType.INT64)
        end, products = op.Constant(value_ints=[0]), []
        for expert in range(len(call.parts.codes)):
            start, end = end, op.Gather(ends, op.Constant(value_ints=[expert]))
            rows, parts = op.Slice(x, start, end, [0]), call.parts.expert(expert)
            products.append(self.linear(call, f"{call.name}.{expert}", parts, rows, None))
        left = op.Concat(op.Sub(op.Shape(x, end=1), end), op.Constant(value_ints=[call.n]), axis=0)
        zeros = _cast(op.ConstantOfShape(left), torch.float32, call.node.meta["val"].dtype)
        return op.Concat(*products, zeros, axis=0)

    def grids(self, name: str, blocks: Blocks, dtype: torch.dtype) -> list[ir.Value | None]:
        """The scales and zero points. The file holds narrow scales; loading folds their cast."""
        stored = self.constant(f"{name}.scales", blocks.scales)
        if (stored, dtype) not in self.scales:
            self.scales[stored, dtype] = _cast(stored, blocks.scales.dtype, dtype)
        zeros = None if blocks.zeros is None else self.constant(f"{name}.zeros", blocks.zeros)
        return [self.scales[stored, dtype], zeros]

    def constant(self, name: str, tensor: Tensor) -> ir.Value:
        """Equal bytes are stored once, as those of a tied table or of a layer called twice are."""
        tensor = tensor.cpu().contiguous()
        key = tensor.dtype, hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest()
        if key not in self.initializers:
            self.initializers[key] = ir.val(name, const_value=TorchTensor(tensor, name))
        value = self.initializers[key]
        if tuple(value.shape) != tensor.shape:
            return op.Reshape(value, op.Constant(value_ints=list(tensor.shape)))
        return value


def _working_dtype(dtype: torch.dtype, blocks: Blocks) -> torch.dtype:
    """Scales must have the inputs' dtype, and onnxruntime's CPU kernels take no bfloat16."""
    return dtype if dtype == blocks.scales.dtype == torch.float16 else torch.float32


def _cast(value: ir.Value, source: torch.dtype, target: torch.dtype) -> ir.Value:
    return value if source == target else op.Cast(value, to=from_torch_dtype(target))


def _round_inputs(x: ir.Value, scale: float, zero: float) -> ir.Value:
    """`round_activations` on a static grid, in float32."""
    step, middle, low, high = (op.Constant(value_float=v) for v in (scale, zero, -128.0, 127.0))
    codes = op.Clip(op.Round(op.Add(op.Div(x, step), middle)), low, high)
    return op.Mul(op.Sub(codes, middle), step)


def _blocked_op(
    op_type: str, inputs: list[Any], blocks: Blocks, dtype: torch.dtype, **attributes: int
) -> ir.Value:
    while inputs[-1] is None:
        inputs = inputs[:-1]
    attributes |= {"bits": blocks.bits, "block_size": blocks.size}
    node = ir.node(op_type, inputs, attributes, domain="com.microsoft", version=1)
    record_onnx_node(node)
    node.outputs[0].dtype = from_torch_dtype(dtype)
    return node.outputs[0]
