"""One guard a quantized weight, in place of Dynamo's five or more.

Before every compiled call, Dynamo flattens each tensor subclass twice in Python and checks the
wrapper and each inner tensor. All of that follows from the weight's `signature`, a cached string.
"""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import TracingContext

from qsubclass.tensor import AffineQuantizedTensor

_IMPLIED = ("TENSOR_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH", "EQUALS_MATCH")


def collapse_weight_guards(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    context = TracingContext.try_get()
    if context is None:
        return
    covered = set()
    for node, weight in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        source = getattr(node.meta.get("grapharg"), "source", None)
        if not isinstance(weight, AffineQuantizedTensor) or source is None or _is_dynamic(node):
            continue
        names, _ = weight.__tensor_flatten__()
        covered |= {source, SubclassAttrListSource(source), *(AttrSource(source, n) for n in names)}
        install_guard(AttrSource(source, "signature").make_guard(GuardBuilder.EQUALS_MATCH))
    guards = context.guards_context.dynamo_guards
    for guard in list(guards):
        if guard.originating_source in covered and guard.create_fn_name() in _IMPLIED:
            guards.inner.remove(guard)


def _is_dynamic(node: fx.Node) -> bool:
    traced = node.meta["example_value"]
    tensors = (traced, *(part for part in traced.parts if part is not None))
    return not all(type(size) is int for tensor in tensors for size in tensor.shape)
