"""The calls of our ops in a lowered program, each with the values of its weight."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qsubclass.affine import Affine
from qsubclass.formats.base import Header, Layer
from qsubclass.kernels import wide
from qsubclass.kernels.grouped import grouped_linear
from qsubclass.layouts import LAYOUTS, Layout, Scheme
from qsubclass.tensor.storage import Parts

Kind = Literal["linear", "embedding", "experts"]


@dataclass(frozen=True, eq=False)
class OpCall:
    node: Node
    kind: Kind
    name: str
    """The weight's name in the model"""
    inputs: tuple[Node, Node | None]
    """x and the bias; the indices and None; or x and the experts' ends"""
    parts: Parts
    layout: Layout
    scheme: Scheme
    n: int
    k: int

    @property
    def layer(self) -> Layer:
        kind = "expert" if self.kind == "experts" else self.kind
        return Layer(self.name, self.name, Header(self.n, self.k, self.scheme), kind)

    def unpack(self, parts: Parts | None = None) -> Affine:
        """The weight, or one expert's, on the CPU. Act-order columns stay sorted by group."""
        packed = (parts or self.parts).packed.map(Tensor.cpu)
        return self.layout.unpack(packed, self.n, self.k, self.scheme)


def quantized_calls(program: ExportedProgram) -> Iterator[OpCall]:
    """For a program that has been through `run_decompositions`."""
    linears = {layout.op: layout for layout in LAYOUTS.values()}
    lookups = {layout.embedding_op: layout for layout in LAYOUTS.values()}
    for module in program.graph_module.modules():
        for node in list(module.graph.nodes) if isinstance(module, GraphModule) else ():
            if node.target in (wide.wide_linear, wide.wide_embedding, wide.wide_grouped_linear):
                raise _not_plain(node)
            if node.target not in (grouped_linear, *linears, *lookups):
                continue
            if module is not program.graph_module:
                raise NotImplementedError(
                    f"{_module_name(node)!r} has a quantized weight inside torch.cond or a loop, "
                    "which cannot be exported. Move the layer out of it, or leave it float."
                )
            kind: Kind
            order = grid = second = None
            int8_inputs = False
            if node.target in linears:
                kind, layout = "linear", linears[node.target]
                x, codes, scales, zeros, second, grid, n, bits, group_size, int8_inputs = node.args
            elif node.target in lookups:
                kind, layout = "embedding", lookups[node.target]
                x, codes, scales, zeros, n, k, bits, group_size, _ = node.args
            else:
                x, second, layout_name, codes, scales, zeros, order, grid = node.args[:8]
                kind, layout = "experts", LAYOUTS[layout_name]
                n, bits, group_size, int8_inputs = node.args[8:]
            if kind != "embedding":
                k = int(x.meta["val"].shape[-1])
            state = _State(program, node)
            parts = Parts(*map_arg((codes, scales, zeros, order, grid), state.evaluate))
            activations: Any = ("int8_static" if grid else "int8") if int8_inputs else None
            scheme = Scheme(bits, group_size, zeros is None, activations)
            yield OpCall(node, kind, state.names[0], (x, second), parts, layout(), scheme, n, k)


def _not_plain(node: Node) -> ValueError:
    kind = next(arg for arg in node.args if isinstance(arg, str))
    what = f"the number type {kind}" if kind else "rotated inputs"
    return ValueError(
        f"{_module_name(node)!r} has {what}, which this runtime has no op for. Quantize it with "
        'gptq_int4(), or with gptq_auto(target="onnx") or gptq_auto(target="executorch").'
    )


class _State:
    """Computes a weight's parts from the program's state: they may be slices, or an expert's."""

    def __init__(self, program: ExportedProgram, user: Node) -> None:
        self.targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        self.tensors: dict[str, Any] = {**program.state_dict, **program.constants}
        self.user = user
        self.names: list[str] = []
        self.values: dict[Node, Any] = {}

    def evaluate(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _compute(self, node: Node) -> Any:
        if callable(node.target):
            args, kwargs = map_arg((node.args, node.kwargs), self.evaluate)
            return node.target(*args, **kwargs)
        target = self.targets.get(node.name)
        if target is None:
            raise NotImplementedError(
                f"{_module_name(self.user)!r} picks its quantized weight by the model's input, "
                "which cannot be exported. For a transformers model's experts, call "
                'model.set_experts_implementation("grouped_mm") first.'
            )
        self.names.append(re.sub(r"parametrizations\.(\w+)\.original\d+$", r"\1", target))
        if self.tensors[target].is_meta:
            raise ValueError(f"{self.names[-1]!r} is on the meta device, so it has no values")
        return self.tensors[target].detach()


def _module_name(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths and paths[-1] else "the model"
