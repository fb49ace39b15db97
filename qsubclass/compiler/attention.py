"""Cuts the cost of CPU attention, which rivals that of the linears once weights are 4 bits.

Grouped-query models copy their whole key and value cache several times over for every token, and a
static cache is mostly masked out. Both are memory traffic that the result does not need.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.compiler.upstream import call, is_call, set_args
from qsubclass.kernels.attention import decode_attention, widen_rows

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def simplify_attention(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        # The second result, the softmax's normalizer, is read only for training.
        if not all(is_call(user, operator.getitem) and user.args[1] == 0 for user in node.users):
            continue
        _read_heads_once(node)
        query, key, _, *rest = node.args
        if not any(rest) and _is_decode_step(query, key, node.kwargs.get("attn_mask")):
            _use_decode_kernel(graph, node)
    for node in graph.find_nodes(op="call_function", target=decode_attention):
        _read_heads_once(node)
        query, key, value, *rest = node.args
        if _is_widened(key) and _is_widened(value):  # the kernel reads a narrow cache as it is
            set_args(node, query, key.args[0], value.args[0], *rest)  # type: ignore[union-attr]


def _read_heads_once(node: Any) -> None:
    query, key, value, *rest = node.args
    keys, values = _before_repeat(key), _before_repeat(value)
    if keys and values and _same(_shape(keys)[:3], _shape(values)[:3]):
        set_args(node, query, keys, values, *rest)


def _is_widened(node: Any) -> bool:
    if is_call(node, widen_rows):
        return True
    if not is_call(node, torch.ops.prims.convert_element_type.default):
        return False
    narrow = node.args[0].meta["val"].dtype in (torch.float16, torch.bfloat16)
    return narrow and node.meta["val"].dtype == torch.float32


def _shape(node: Any) -> torch.Size:
    return node.meta["val"].shape


def _same(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(tuple(a), tuple(b)))


def _before_repeat(node: Any) -> fx.Node | None:
    """x, if `node` is x [B, H, S, D] with each head repeated: unsqueeze, expand, clone, view."""
    chain = [node]
    for ops in [
        (aten.view.default, aten._unsafe_view.default, aten.reshape.default),
        (aten.clone.default,),
        (aten.expand.default,),
        (aten.unsqueeze.default,),
    ]:
        if not is_call(chain[-1], *ops):
            return None
        chain.append(chain[-1].args[0])
    repeated, _, expanded, unsqueezed, x = chain
    if len(_shape(x)) != 4 or len(_shape(expanded)) != 5 or unsqueezed.args[1] != 2:
        return None
    (batch, heads, length, width), copies = _shape(x), _shape(expanded)[2]
    if (
        _same(_shape(expanded), (batch, heads, copies, length, width))
        and _same(_shape(repeated), (batch, heads * copies, length, width))
        and statically_known_true(x.meta["val"].stride(-1) == 1)
    ):
        return x
    return None


def _is_decode_step(query: Any, key: Any, mask: Any) -> bool:
    q = query.meta["val"]
    return (
        q.dtype in FLOAT_DTYPES
        and type(q.shape[3]) is int
        and _same((q.shape[0], q.shape[2]), (_shape(key)[0], 1))
        and (
            mask is None
            or (
                mask.meta["val"].dtype == q.dtype
                and len(_shape(mask)) == 4
                and _same(_shape(mask)[2:], (1, _shape(key)[2]))
            )
        )
    )


def _use_decode_kernel(graph: fx.Graph, node: fx.Node) -> None:
    scale = node.kwargs.get("scale")
    if scale is None:
        scale = _shape(node.args[0])[3] ** -0.5
    with graph.inserting_before(node):
        result = call(graph, decode_attention, *node.args[:3], node.kwargs.get("attn_mask"), scale)
    for user in list(node.users):
        user.replace_all_uses_with(result)
        graph.erase_node(user)
    graph.erase_node(node)
