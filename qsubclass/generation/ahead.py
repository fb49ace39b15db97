"""Traces a block's own forward, and compiles it with AOTInductor for any value of its sizes."""

import copy
import warnings
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from qsubclass.compiler import upstream
from qsubclass.compiler.backend import Passes
from qsubclass.generation import weights
from qsubclass.generation.blocks import twin_of
from qsubclass.generation.cache import narrowed, stored_width, widened
from qsubclass.generation.calls import (
    BATCH,
    HOLDER,
    Call,
    Keys,
    Place,
    Slot,
    copy_of,
    entries,
    flatten,
    is_cache,
    name_of,
    store,
    unflatten,
)
from qsubclass.generation.packages import CONDITION, Package, holds
from qsubclass.generation.probe import Seen
from qsubclass.generation.upstream import parts_of, window_of
from qsubclass.kernels.attention import decode_attention, in_place_of_sdpa
from qsubclass.kernels.cpu.merged import merged_blocked_linear, merged_wide_linear

_SETTINGS = {
    # One package is built, for the host: a header is not reused, and probes of the compiler's
    # instruction sets would take as long as the build.
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
    "cpp.vec_isa_ok": True,
    "aot_inductor.compile_wrapper_opt_level": "Og",  # the wrapper only makes calls
    "size_asserts": False,
    "alignment_asserts": False,
    "aot_inductor.custom_ops_to_c_shims": {
        op: upstream.direct_call(op)
        for op in (merged_blocked_linear, merged_wide_linear, decode_attention)
    },
    "post_grad_custom_pre_pass": Passes(),
}


# How far along the line through the two probes' sizes to trace, and where to try its guards.
_TRACED, _CHECKED = 19, (0, 1, 10_000)


def build(call: Call, seen: Seen, file: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own calls
        graph, fakes, condition = trace(call, seen)
        notes = {"aot_inductor.metadata": {CONDITION: condition}}
        upstream.compile_ahead(graph, fakes, _SETTINGS | notes | _threads(call), file)


def _threads(call: Call) -> dict[str, Any]:
    """A decoder's kernels between the products are too short to share among threads."""
    is_encoder = not (call.keys or call.state)
    return {"cpp.dynamic_threads": True, "cpp.threads": 2} if is_encoder else {"cpp.threads": 1}


def interpreted(call: Call, seen: Seen) -> Package:
    """For a machine without a compiler: the same graph, with our passes, run from Python."""
    graph, _, condition = trace(call, seen)
    Passes()(graph.graph)
    graph.graph.set_codegen(fx.graph.CodeGen())  # which takes its inputs as they come
    graph.recompile()
    return Package(lambda inputs: list(graph.forward(*inputs)), condition)


def trace(call: Call, seen: Seen) -> tuple[fx.GraphModule, list[Any], str]:
    """The graph of the function that `calls.py` describes, its fake inputs, and its condition."""
    slots = [leaf for leaf in (*call.leaves, *call.state) if isinstance(leaf, Slot)]
    inputs: list[Any] = [(slot.axes, slot.dtype) for slot in slots]
    inputs[1:1] = [((length.axis, 0), torch.bool) for length in call.lengths]
    inputs[1:1] = (one for keys in call.keys for one in _inputs_for(keys))
    inputs += [(tuple(t.shape), t.dtype) for t in weights.flatten(seen.block)]
    names = {a: name_of(a) for axes, _ in inputs for a in axes if type(a) is tuple}
    named = [([(1, names[a]) if a in names else (a, None) for a in axes], d) for axes, d in inputs]

    def sizes(far: int) -> dict[str, int]:
        return {name: axis[0] + far * (axis[1] - axis[0]) for axis, name in names.items()}

    function = partial(_as_function, call, seen)
    graph, fakes, guards = upstream.trace_symbolically(function, named, sizes(_TRACED))
    # Most guards only say how the sizes are related. The others are the block's own branches.
    branches = [
        guard
        for guard in dict.fromkeys(guards)
        if "%" in guard or not all(holds(guard, sizes(far)) for far in _CHECKED)
    ]
    ours = [name for axis, name in names.items() if len(axis) == 3]
    if any(name in guard for guard in branches for name in ours):
        raise NotImplementedError("its code branches on where its keys lie")
    return graph, fakes, " and ".join(f"({guard})" for guard in branches)


def _inputs_for(keys: Keys) -> list[Any]:
    """The two buffers, and an empty marker of shape [where their visible part ends, its length]."""
    least, most = (keys.visible,) * 2 if isinstance(keys.visible, int) else keys.visible
    end, capacity = ((least + more, most + 2 * more, keys.place) for more in (3, 9))
    dtype = keys.stored_dtype
    buffers = [((BATCH, h, capacity, stored_width(d, dtype)), dtype) for h, d in keys.heads]
    return [*buffers, ((end, keys.visible, 0), torch.bool)]


def _as_function(call: Call, seen: Seen, hidden: Tensor, *rest: Tensor) -> list[Tensor]:
    given, found = iter(rest), list(map(copy_of, seen.before))
    count = call.sizes_in(hidden)[1]
    for place in set(call.keyed):
        del found[place].keys, found[place].values  # a block that reads them too soon must fail
    visible = {k.place: _append_to(found[k.place], count, *islice(given, 3)) for k in call.keys}
    for place, _ in call.lengths:
        _count_in(found[place], next(given).shape[0], count, visible.get(place))
    leaves = [hidden, *(next(given) if isinstance(x, Slot) else x for x in call.leaves[1:])]
    state = iter([next(given) if isinstance(x, Slot) else x for x in call.state])
    paths, structure = call.state_structure
    for path, value in zip(paths, unflatten(structure, state), strict=True):
        store(found, path, value)
    at = [index for index, leaf in enumerate(call.leaves) if leaf is HOLDER]
    for number, index in enumerate(at):
        leaves[index] = _holder_of(seen.leaves[index], number, seen.places, found)

    values = unflatten(call.structure, iter(leaves))
    positional = len(values) - len(call.names)
    kwargs = dict(zip(call.names, values[positional:], strict=True))
    block = twin_of(seen.block)
    named, schemes = weights.unflatten(block, given)
    with FusedCalls(schemes):
        result = torch.func.functional_call(block, named, values[:positional], kwargs)
    after, results = entries(found, call.keyed), list[Any]()
    flatten((result, [after[path] for path in call.writes]), results)
    return [x.contiguous() for x, kind in zip(results, call.results, strict=True) if kind is Tensor]


def _holder_of(like: Any, number: int, places: list[Place], found: list[Any]) -> Any:
    """A dict, or a cache that has only the layers that the block was seen to take."""
    mine = {p: one for p, one in zip(places, found, strict=True) if p.holder == number}
    if not is_cache(like):
        return mine[Place(number)]
    cache = copy.copy(like)
    for name, usual in parts_of(like).items():
        part = copy.copy(usual) if name else cache
        part.layers = [mine.get(Place(number, name, i)) for i in range(len(usual.layers))]
        if name:
            setattr(cache, name, part)
    return cache


def _append_to(layer: Any, count: int, *tensors: Tensor) -> int:
    """Make the layer's `update` write to these buffers. Returns how many keys it will give."""
    *buffers, marker = tensors
    end, visible = marker.shape[:2]

    def update(*states: Any, **options: Any) -> tuple[Tensor, Tensor]:
        positions = torch.arange(count) + (end - count)
        for name, buffer, new in zip(("keys", "values"), buffers, states, strict=False):
            buffer.index_copy_(2, positions, narrowed(new, buffer.dtype))
            setattr(layer, name, widened(buffer.narrow(2, end - visible, visible), new.dtype))
        return layer.keys, layer.values

    layer.update = update
    return visible


def _count_in(layer: Any, total: int, count: int, visible: int | None) -> None:
    """Make the layer say that it has seen `total` tokens, once it has any `count` new ones."""

    def awaits_keys() -> bool:
        return visible is not None and not hasattr(layer, "keys")

    def length() -> int:
        return total - count if awaits_keys() else total

    def mask_sizes(query_length: int) -> tuple[Any, Any]:
        if visible is not None and awaits_keys():
            return visible - count + query_length, total - visible
        held = torch.sym_min(total, window - 1) if (window := window_of(layer)) else total
        return held + query_length, total - held

    layer.get_seq_length, layer.get_mask_sizes = length, mask_sizes


class FusedCalls(TorchFunctionMode):
    """While tracing, sends attention and blocked linears to the ops that suit a package."""

    def __init__(self, schemes: dict[int, Tensor]) -> None:
        super().__init__()
        self._schemes = schemes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (call := weights.blocked_call(func, args, kwargs)) and id(call[1]) in self._schemes:
            return weights.linear(*call, self._schemes[id(call[1])])
        if func is F.conv1d and (result := _grouped_convolution(*args, **kwargs)) is not None:
            return result
        if func is F.scaled_dot_product_attention and (ours := in_place_of_sdpa(args, kwargs)):
            return decode_attention(*ours)
        return func(*args, **kwargs)


def _grouped_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """A short convolution as products, which Inductor can fuse, at any batch size."""
    stride, padding, dilation = (
        n[0] if type(n) in (tuple, list) else n for n in (stride, padding, dilation)
    )
    if (stride, dilation) != (1, 1) or groups == 1 or type(padding) is not int:
        return None
    x, w = F.pad(input.float(), (padding, padding)), weight.float()
    channels, width, taps = weight.shape

    def term(tap: int) -> Tensor:
        some = x.narrow(-1, tap, x.shape[-1] - taps + 1)
        if (channels, width) == (groups, 1):
            return some * w[:, :, tap]
        matrices = w[:, :, tap].unflatten(0, (groups, -1))
        return (matrices[..., None] * some.unflatten(-2, (groups, 1, -1))).sum(-2).flatten(-3, -2)

    total = reduce(torch.add, map(term, range(taps)))
    return (total if bias is None else total + bias[:, None]).to(input.dtype)
