"""Inductor, with our passes and cheaper guards.

Plain `torch.compile` gets those for a graph with a quantized weight. `backend="qsubclass"` gets
them for any graph, and also changes some of Inductor's settings.
"""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qsubclass.compiler import upstream
from qsubclass.compiler.attention import simplify_attention
from qsubclass.compiler.dense import stream_dense_weights
from qsubclass.compiler.merge import merge_linears
from qsubclass.tensor import AffineQuantizedTensor

_FEW_ROWS = 8


class Passes(CustomGraphPass):
    """Runs on the functional ATen graph, where weights are already plain packed tensors."""

    def __call__(self, graph: fx.Graph) -> None:
        merge_linears(graph)
        simplify_attention(graph)
        stream_dense_weights(graph)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's. Weights stay graph inputs, so reloads are seen."""
    # The guards have just checked every input, and the kernels check their own.
    settings: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False}
    if _is_cpu_decode_step(module.graph):
        # Built with the kernels, at -O3, the wrapper's one long function takes minutes.
        settings |= {"cpp_wrapper": True, "cpp_wrapper_build_separate": True}
    return compile_with(upstream.inductor(mode, options, settings), module, example_inputs)


def compile_with(
    inductor: Any, module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any
) -> Callable[..., Any]:
    """Call an Inductor backend, with our additions."""
    _collapse_weight_guards(module.graph, example_inputs)
    ours, key = copy.copy(inductor), "post_grad_custom_pre_pass"
    theirs = inductor.config.get(key, getattr(inductor_config, key))
    ours.config, ours.has_our_passes = inductor.config | {key: _after(theirs)}, True
    return ours(module, example_inputs, **options)


def _after(theirs: Any) -> Any:
    """The user's passes, if there are any, and then ours."""
    if theirs is None:
        return Passes()
    passes = [*theirs, Passes()] if isinstance(theirs, list | tuple) else [theirs, Passes()]
    if hasattr(custom_graph_pass, "get_custom_graph_passes"):  # older Inductors take no list
        return passes
    return lambda graph: [run(graph) for run in passes]


def _is_cpu_decode_step(graph: fx.Graph) -> bool:
    """Whether calls are so short that Inductor's C++ wrapper repays its longer compile."""
    products = [
        user.meta.get("example_value")
        for node in graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("example_value"), AffineQuantizedTensor)
        for user in node.users
    ]
    return bool(products) and all(
        isinstance(y, torch.Tensor)
        and y.device.type == "cpu"
        and not y.requires_grad
        and statically_known_true(math.prod(y.shape[:-1]) <= _FEW_ROWS)
        for y in products
    )


def _collapse_weight_guards(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    """One guard a quantized weight, in place of five or more.

    Before every call, Dynamo flattens each tensor subclass twice in Python and checks the wrapper
    and each inner tensor. All of that follows from the weight's `signature`, a cached string.
    """
    weights = [
        (node, weight.__tensor_flatten__()[0])
        for node, weight in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True)
        if isinstance(weight, AffineQuantizedTensor) and not _is_dynamic(node)
    ]
    upstream.guard_only("signature", weights)


def _is_dynamic(node: fx.Node) -> bool:
    traced = node.meta["example_value"]
    tensors = (traced, *(part for part in traced.parts if part is not None))
    return not all(type(size) is int for tensor in tensors for size in tensor.shape)
