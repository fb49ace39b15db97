"""Finds a model's repeated blocks, and how each is called, by running it on a few tokens."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qsubclass.diagnostics import progress
from qsubclass.generation import upstream
from qsubclass.generation.block import (
    CACHE,
    Call,
    Slot,
    StandIn,
    flatten_call,
    is_cache,
    unflatten_call,
)
from qsubclass.generation.cache import can_grow, growing_layer
from qsubclass.generation.fingerprint import CallRecorder
from qsubclass.generation.packages import Runner, load_package
from qsubclass.generation.weights import named_weights

# Two forwards, in which each size changes by a ratio of its own.
_PROBES = ({"B": 2, "T": 2, "L": 5}, {"B": 3, "T": 4, "L": 7})


class Planned(NamedTuple):
    call: Call
    run: Runner
    index: int  # type: ignore[assignment]
    """Its layer of the cache"""


def candidates(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost ModuleLists, by path."""
    for name, child in module._modules.items():
        if child is not None and isinstance(module, nn.ModuleList):
            yield prefix + name, child
        elif child is not None:
            yield from candidates(child, f"{prefix}{name}.")


def with_children(module: nn.Module, replacements: Mapping[str, Any]) -> Any:
    """A copy of `module` that has these descendants, and shares all else with it."""
    twin = object.__new__(_Blocks if type(module) is nn.ModuleList else type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    vars(twin).pop("generate", None)
    below: dict[str, dict[str, Any]] = {}
    for path, new in replacements.items():
        name, _, rest = path.partition(".")
        below.setdefault(name, {})[rest] = new
    for name, inner in below.items():
        twin._modules[name] = inner.get("") or with_children(twin._modules[name], inner)  # type: ignore[arg-type]
    return twin


class _Blocks(nn.ModuleList):
    def __getitem__(self, index: Any) -> Any:  # a slice need not become a new module, every step
        return list(self._modules.values())[index]


def plan_blocks(model: Any, cache_dtype: torch.dtype | None) -> dict[str, Planned]:
    """Each block that uses the cache, in the order of calls. Raises if the model is not so made."""
    first, second = (_probe(model, sizes, record=sizes is _PROBES[0]) for sizes in _PROBES)
    if not first or list(first) != list(second):
        raise NotImplementedError("it has no list of blocks that each use a key/value cache")
    kinds: dict[str, tuple[Call, list[str]]] = {}
    for path, seen in first.items():
        call = _call_of(seen, second[path], cache_dtype)
        source = Path(inspect.getfile(type(seen.block))).read_bytes()
        description = repr((transformers.__version__, source, call, seen.lines))
        kinds.setdefault(description, (call, []))[1].append(path)

    plan: dict[str, Planned] = {}
    bar = None

    def build(call: Call, block: nn.Module, file: Path) -> None:
        nonlocal bar
        bar = bar or progress("Compiling decoder blocks, once", len(kinds), "kind", at_once=True)
        call.build(block, file)
        bar.update()

    try:
        for description, (call, paths) in kinds.items():
            run = load_package(description, partial(build, call, first[paths[0]].block))
            plan |= {path: Planned(call, run, first[path].index) for path in paths}
    finally:
        if bar is not None:
            bar.close()
    return {path: plan[path] for path in first}


class _Probe(StandIn):
    """Runs a block, and notes its arguments, its use of the cache and the calls that it makes."""

    def __init__(self, block: nn.Module, path: str, seen: dict, past: int, record: bool) -> None:
        self.block, self._path, self._seen, self._record = block, path, seen, record
        self._past = past
        self.heads: tuple[tuple[int, int], ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_cache, (*args, *kwargs.values()))):
            return self.block(*args, **kwargs)
        if self._path in self._seen or not args:
            raise NotImplementedError(f"{self._path!r} is called twice, or by keywords alone")
        self._seen[self._path], self.hidden = self, args[0]
        self.leaves, self.structure = flatten_call(args[1:], kwargs)
        named = inspect.signature(self.block.forward).bind(*args, **kwargs).arguments
        self.mask = named.get("attention_mask")
        (self._cache,) = filter(is_cache, self.leaves)
        tensors = [leaf for leaf in (self.hidden, *self.leaves) if isinstance(leaf, Tensor)]
        self._recorder = CallRecorder([*tensors, *named_weights(self.block).values()])
        self._recorder.paused, self.lines = not self._record, self._recorder.lines
        leaves = [_OnlyUpdate(self._update) if is_cache(leaf) else leaf for leaf in self.leaves]
        rest, kwargs = unflatten_call(leaves, self.structure)
        with self._recorder:
            self.result = self.block(self.hidden, *rest, **kwargs)
        if not self.heads:
            raise NotImplementedError(f"{self._path!r} keeps no keys and values of its own")
        return self.result

    def _update(self, keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        layer = self._cache.layers[index]
        if self.heads or layer.length != self._past or keys.dim() != 4:
            raise NotImplementedError(f"{self._path!r} does not write one cache layer, once")
        self.index, self.dtype = index, keys.dtype
        self.heads = tuple((states.shape[1], states.shape[3]) for states in (keys, values))
        keys, values = keys.clone(), values.clone()  # so that the record shows what is stored
        paused, self._recorder.paused = self._recorder.paused, True
        stored = layer.update(keys, values)
        self._recorder.adopt(*stored)
        self._recorder.paused = paused
        return stored


class _OnlyUpdate(NamedTuple):
    """A block that wants more of a cache than this fails here, before anything is compiled."""

    update: Any


def _probe(model: Any, sizes: dict[str, int], record: bool) -> dict[str, _Probe]:
    batch, count, length = sizes["B"], sizes["T"], sizes["L"]
    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    if model.config.is_encoder_decoder or not can_grow(cache):
        raise NotImplementedError("it keeps more than its own keys and values between tokens")
    for index in range(len(cache.layers)):
        growing_layer(cache, index, None).length = length - count
    seen: dict[str, _Probe] = {}
    probes = {p: _Probe(block, p, seen, length - count, record) for p, block in candidates(model)}
    twin = with_children(model, probes)
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, 0] = 0  # without padding, there might be no mask
    ids = torch.ones(batch, count, dtype=torch.long)
    twin(**upstream.step_inputs(twin, ids, mask, cache), return_dict=True)
    return seen


def _call_of(a: _Probe, b: _Probe, cache_dtype: torch.dtype | None) -> Call:
    leaves: list[Any] = []
    for x, y in zip(a.leaves, b.leaves, strict=True):
        if isinstance(x, Tensor):
            leaves.append(_slot(x, y, is_mask=x.dtype == torch.bool and x is a.mask))
        elif is_cache(x):
            leaves.append(CACHE)
        elif isinstance(x, int | float | str | None) and x == y:
            leaves.append(x)
        else:
            raise NotImplementedError(f"its blocks take a {type(x).__name__} that may change")
    results, structure = pytree.tree_flatten(a.result)
    hidden = _slot(a.hidden, b.hidden)
    if hidden.axes[:2] != ((1, "B"), (1, "T")) or any(
        leaf is not None and not isinstance(leaf, Tensor) for leaf in results
    ):
        raise NotImplementedError("its blocks do not map [batch, tokens, ...] to tensors")
    return Call(
        hidden,
        tuple(leaves),
        a.structure,
        tuple(leaf is not None for leaf in results),
        None if isinstance(a.result, Tensor) else structure,
        a.heads,
        cache_dtype or a.dtype,
    )


def _slot(x: Tensor, y: Tensor, is_mask: bool = False) -> Slot:
    axes: list[tuple[int, str | None]] = []
    for m, n in zip(x.shape, y.shape, strict=True):
        names = [name for name in "BTL" if m * _PROBES[1][name] == n * _PROBES[0][name]]
        if m != n and not names:
            raise NotImplementedError(f"its blocks take a tensor of shape {list(x.shape)}")
        axes.append((m, None) if m == n else (m // _PROBES[0][names[0]], names[0]))
    return Slot(tuple(axes), x.dtype, is_mask)
