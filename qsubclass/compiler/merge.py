"""Merges linears that read one input (q, k, v; gate, up) into one call.

The merged ops take the weights where they lie, so there is no second copy to keep or to go stale.
The CPU's prepares the input once, which with int8 activations means quantizing it once. CUDA's
makes one launch of several.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from qsubclass.compiler.upstream import call, is_call
from qsubclass.kernels.cpu import merged
from qsubclass.kernels.cpu.merged import MAX_WEIGHTS, Part
from qsubclass.kernels.cuda import has_decoder, merged_linear
from qsubclass.kernels.wide import wide_linear
from qsubclass.layouts import LAYOUTS, CpuBlockedLayout

aten = torch.ops.aten


Linear = tuple[Part, tuple[Any, ...]]
"""A product's weight, and what another's must share with it to be merged."""


def merge_linears(graph: fx.Graph) -> None:
    _merge_siblings(graph, _cpu_linear, _merge_on_cpu)
    _merge_siblings(graph, _cuda_linear, _merge_on_cuda)


def _merge_siblings(
    graph: fx.Graph,
    match: Callable[[fx.Node], Linear | None],
    merge: Callable[..., list[fx.Node]],
) -> None:
    siblings: dict[Any, dict[fx.Node, Part]] = defaultdict(dict)
    for node in graph.nodes:
        if (single := match(node)) is None:
            continue
        x, (part, scheme) = node.args[0], single
        # Merging moves a call up to its first sibling, where a computed bias may not exist yet.
        if all(arg is x or arg.op == "placeholder" for arg in node.all_input_nodes):
            siblings[_origin(x), scheme][node] = part
    for (_, scheme), parts in siblings.items():
        for start in range(0, len(parts) - 1, MAX_WEIGHTS):
            nodes = list(parts)[start : start + MAX_WEIGHTS]
            with graph.inserting_before(nodes[0]):
                results = merge(graph, nodes[0].args[0], [parts[node] for node in nodes], scheme)
            for node, result in zip(nodes, results, strict=True):
                node.replace_all_uses_with(result)
                graph.erase_node(node)


def _cpu_linear(node: fx.Node) -> Linear | None:
    """A product with one blocked weight, and its scheme as the merged ops take it."""
    args: Any = node.args
    if is_call(node, CpuBlockedLayout.op) and node.meta["val"].is_cpu:
        return Part(*(*args[1:5], args[6])), args[7:]
    if is_call(node, wide_linear) and node.meta["val"].is_cpu:
        _, codes, scales, zeros, signs, n, *scheme, bias = args
        return Part(codes, scales, zeros, bias, n, None, signs), merged.wide_scheme(*scheme)
    if is_call(node, merged.merged_blocked_linear, merged.merged_wide_linear):
        parts, usual = merged.read_arguments(node.target, args[1:])
        return (parts[0], usual) if len(parts) == 1 and node.meta["val"].is_cpu else None
    return None


def _cuda_linear(node: fx.Node) -> Linear | None:
    """A weight-only product in Triton, and its layout, bits, group size and kind of grid."""
    layout = next((name for name, layout in LAYOUTS.items() if is_call(node, layout.op)), None)
    if layout is None or not has_decoder(layout, node.meta["val"].device):
        return None
    args: Any = node.args
    _, codes, scales, zeros, bias, _, n, bits, group_size, int8_inputs = args
    scheme = layout, bits, group_size, zeros is None, scales.meta["val"].dtype
    return None if int8_inputs else (Part(codes, scales, zeros, bias, n), scheme)


def _origin(x: Any) -> Any:
    """Equal for two nodes that hold the same values: each linear flattens or casts x anew."""
    reshapes = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
    if is_call(x, *reshapes, aten.clone.default, torch.ops.prims.convert_element_type.default):
        return _origin(x.args[0]), x.meta["val"].dtype, str(x.meta["val"].shape)
    return x


def _merge_on_cpu(
    graph: fx.Graph, x: fx.Node, parts: list[Part], scheme: tuple[Any, ...]
) -> list[fx.Node]:
    joined = call(graph, merged.merged_op(scheme), *merged.merged_arguments(x, parts, *scheme))
    pieces, start = [], 0
    for part in parts:
        piece = call(graph, aten.slice.Tensor, joined, -1, start, start + part.n)
        # The op promised a contiguous result. Inductor fuses this copy into its reader.
        pieces.append(call(graph, aten.clone.default, piece, memory_format=torch.contiguous_format))
        start += part.n
    return pieces


def _merge_on_cuda(
    graph: fx.Graph, x: fx.Node, parts: list[Part], scheme: tuple[Any, ...]
) -> list[fx.Node]:
    layout, bits, group_size, *_ = scheme
    codes, scales, zeros, biases, sizes, *_ = map(list, zip(*parts, strict=True))
    weights = codes, scales, zeros, biases, sizes
    joined = call(graph, merged_linear, x, layout, *weights, bits, group_size)
    return [call(graph, operator.getitem, joined, i) for i in range(len(parts))]
