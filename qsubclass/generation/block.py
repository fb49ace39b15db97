"""One decoder block as a function of plain tensors, and the stand-in that calls its package.

A package takes: the hidden states; the cache's keys and values; a [1, 1, T, L] tensor;
the call's other tensors, such as the mask and rotary tables; and the block's weights. Its sizes are
B sequences, T new tokens, L tokens of context with those, and a capacity of C.
"""

import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qsubclass.diagnostics import warn_once
from qsubclass.generation import weights
from qsubclass.generation.cache import GrowingLayer, growing_layer
from qsubclass.generation.packages import Runner

CACHE = "the cache"
_SIZES = [
    {"B": 2, "T": 3, "L": 77, "C": 301},
    {"B": 2, "T": 2, "L": 2, "C": 258},
    {"B": 100, "T": 30_000, "L": 100_000, "C": 125_000},
]


@dataclass(frozen=True)
class Slot:
    """A tensor argument. Each axis is (factor, size's name), or (its length, None)."""

    axes: tuple[tuple[int, str | None], ...]
    dtype: torch.dtype
    is_mask: bool = False

    def shape(self, sizes: dict[Any, int]) -> tuple[int, ...]:
        return tuple(factor * sizes.get(name, 1) for factor, name in self.axes)


@dataclass(frozen=True, eq=False)
class Call:
    """How the model calls a block."""

    hidden: Slot
    leaves: tuple[Any, ...]
    """Of the other (args, kwargs): a Slot, CACHE or a constant each"""
    structure: Any
    results: tuple[bool, ...]
    """Which leaves of the result are tensors; the others are None"""
    result_structure: Any
    heads: tuple[tuple[int, int], ...]
    """(H, D) of the keys, and of the values"""
    cache_dtype: torch.dtype

    def tensors(self, args: tuple, kwargs: dict, sizes: dict[Any, int]) -> list[Tensor] | None:
        """The package's inputs among these arguments; None unless they are what it expects."""
        leaves, structure = flatten_call(args, kwargs)
        if structure != self.structure:
            return None
        count, length = sizes["T"], sizes["L"]
        everything = torch.ones(1, 1, count, length, dtype=torch.bool)
        found = [everything]
        for leaf, slot in zip(leaves, self.leaves, strict=True):
            if not isinstance(slot, Slot):
                if slot is not CACHE and (isinstance(leaf, Tensor) or leaf != slot):
                    return None
                continue
            if leaf is None and slot.is_mask:  # transformers leaves out one that is just causal
                leaf = everything if count == 1 else everything.tril_(length - count)
            shape = slot.shape(sizes)
            if not isinstance(leaf, Tensor) or leaf.dtype != slot.dtype or not leaf.is_cpu:
                return None
            if leaf.shape != shape:
                if leaf.shape != (1, *shape[1:]):
                    return None
                leaf = leaf.expand(shape)
            found.append(leaf.contiguous())
        return found

    def build(self, block: nn.Module, file: Path) -> None:
        """Trace the block's own forward, and write its package."""
        from qsubclass.generation.ahead import FusedCalls, Input, build_package

        def function(hidden: Tensor, keys: Tensor, values: Tensor, context: Tensor, *rest: Any):  # type: ignore[no-untyped-def]
            given, cache = iter(rest), _TracedCache(keys, values, context.shape[3])
            leaves = [
                next(given) if isinstance(slot, Slot) else cache if slot is CACHE else slot
                for slot in self.leaves
            ]
            args, kwargs = unflatten_call(leaves, self.structure)
            named, schemes = weights.unflatten(block, given)
            with FusedCalls(schemes):
                result = torch.func.functional_call(block, named, (hidden, *args), kwargs)
            return [leaf.contiguous() for leaf in pytree.tree_leaves(result) if leaf is not None]

        slots = [slot for slot in self.leaves if isinstance(slot, Slot)]
        inputs = [
            Input(self.hidden.axes, self.hidden.dtype),
            *(
                Input([(1, "B"), (h, None), (1, "C"), (d, None)], self.cache_dtype)
                for h, d in self.heads
            ),
            Input([(1, None), (1, None), (1, "T"), (1, "L")], torch.bool),
            *(Input(slot.axes, slot.dtype) for slot in slots),
            *(Input([(n, None) for n in t.shape], t.dtype) for t in weights.flatten(block)),
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own calls
            build_package(function, inputs, _SIZES, file)


class _TracedCache:
    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        self._buffers, self._length = (keys, values), length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        positions = torch.arange(keys.shape[2]) + (self._length - keys.shape[2])
        results = []
        for buffer, states in zip(self._buffers, (keys, values), strict=True):
            buffer.index_copy_(2, positions, states.to(buffer.dtype))
            results.append(buffer[:, :, : self._length].to(states.dtype))
        return results


class StandIn:
    """Takes a block's place in a copy of the model. Its attributes are the block's."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)


class CompiledBlock(StandIn):
    """Serves one call of `generate`, with the weights that the block has at its start.

    The blocks of a step mostly get the very same mask and tables. `shared` remembers those that
    were checked, by their ids, until the first block is called again.
    """

    def __init__(
        self, block: nn.Module, call: Call, run: Runner, index: int, shared: dict, first: bool
    ) -> None:
        self.block, self._call, self._run, self._index = block, call, run, index
        self._shared, self._first, self._weights = shared, first, weights.flatten(block)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if self._first:
            self._shared.clear()
        key = call, hidden.shape, hidden.dtype, *map(id, args), *map(id, kwargs.values())
        if (checked := self._shared.get(key)) is None:
            checked = self._shared[key] = self._check(hidden, args, kwargs)
        cache, tensors, batch, count, length, _ = checked
        layer = cache.layers[self._index] if self._index < len(cache.layers) else None
        if type(layer) is not GrowingLayer:
            layer = growing_layer(cache, self._index, call.cache_dtype)
        if tensors is None or layer.length + count != length:
            warn_once(
                f"{type(self.block).__name__} got other arguments than it was compiled for, so it "
                "runs uncompiled on them. The results are right, but slower."
            )
            return self.block(hidden, *args, **kwargs)
        buffers = layer.extend(count, batch, call.heads, call.cache_dtype)
        results = self._run([hidden.contiguous(), *buffers, *tensors, *self._weights])
        if call.result_structure is None:
            return results[0]
        leaves = [results.pop(0) if is_tensor else None for is_tensor in call.results]
        return pytree.tree_unflatten(leaves, call.result_structure)

    def _check(self, hidden: Tensor, args: tuple, kwargs: dict) -> tuple[Any, ...]:
        (cache,) = (value for value in (*args, *kwargs.values()) if is_cache(value))
        batch, count = hidden.shape[:2]
        sizes = {"B": batch, "T": count, "L": cache.get_seq_length(self._index) + count}
        expected = self._call.hidden
        fits = hidden.shape == expected.shape(sizes) and hidden.dtype == expected.dtype
        tensors = self._call.tensors(args, kwargs, sizes) if fits else None
        return cache, tensors, batch, count, sizes["L"], (args, kwargs)  # which keeps the ids


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def flatten_call(args: tuple, kwargs: dict) -> tuple[list[Any], tuple[Any, ...]]:
    """Each argument, or the members of one that is a tuple. Ten times faster than a pytree."""
    leaves: list[Any] = []
    lengths = []
    for value in (*args, *kwargs.values()):
        leaves += value if type(value) is tuple else [value]
        lengths.append(len(value) if type(value) is tuple else None)
    return leaves, (tuple(kwargs), tuple(lengths))


def unflatten_call(leaves: list[Any], structure: tuple[Any, ...]) -> tuple[list[Any], dict]:
    (names, lengths), rest = structure, iter(leaves)
    values = [next(rest) if n is None else tuple(islice(rest, n)) for n in lengths]
    positional = len(values) - len(names)
    return values[:positional], dict(zip(names, values[positional:], strict=True))
