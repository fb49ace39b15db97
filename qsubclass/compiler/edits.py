"""Graph editing that the passes share."""

from typing import Any

from torch import fx
from torch._guards import detect_fake_mode
from torch._ops import OpOverload


def call(graph: fx.Graph, op: OpOverload, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node at the insertion point, with the fake result that Inductor expects on it."""
    node = graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
    fake_mode = detect_fake_mode(fake_args)
    assert fake_mode is not None
    with fake_mode:
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in ops
