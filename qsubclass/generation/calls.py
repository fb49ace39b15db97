"""One block as a function of plain tensors: what goes into its package, and what comes out.

A block's state is whatever it reads and writes in the *holders* among its arguments: the layers of
a cache, and dicts. A package takes the hidden states; two buffers and a marker for each layer that
the block appends keys to; a marker for each length that it asks for; the other arguments; the rest
of the state; and the weights. It returns the block's results, and the state that it replaced.
What it changes in place is so changed.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.generation import upstream
from qsubclass.generation.cache import KEY_FIELDS, Heads

HOLDER = "<holder>"
UNREAD = "<unread>"
"""A tensor that the block never looks at, such as another kind of block's shared keys"""
Axis = int | tuple[int, int]
"""A length; or a size that varies, named by what it was in the two probes"""
BATCH, TOKENS = (2, 3), (2, 4)


def name_of(axis: tuple[int, ...]) -> str:
    return "_".join(map(str, ("s", *axis)))


@dataclass(frozen=True)
class Slot:
    """A tensor that the block is given."""

    axes: tuple[Axis, ...]
    dtype: torch.dtype
    is_mask: bool = False
    """Whether the model passes None when there is no padding"""
    is_written: bool = False


class Place(NamedTuple):
    """Where a block finds some of its state: a dict among its arguments, or a layer of a cache."""

    holder: int
    """Which of the call's holders"""
    part: str | None = None
    """The attribute of an encoder-decoder's cache"""
    index: int | None = None  # type: ignore[assignment]

    def find(self, holders: Sequence[Any]) -> Any:
        holder = holders[self.holder]
        if self.index is None:
            return holder
        return (getattr(holder, self.part) if self.part else holder).layers[self.index]


class Keys(NamedTuple):
    """What a block appends to a layer."""

    place: int
    heads: Heads
    dtype: torch.dtype
    stored_dtype: torch.dtype
    visible: Axis


class Length(NamedTuple):
    """A layer that the block asks how many tokens it has seen."""

    place: int
    axis: Any
    """Of their number once the block has run"""


@dataclass(frozen=True, eq=False)
class Call:
    """How the model calls a kind of block. Each leaf is a Slot, HOLDER, UNREAD or a constant."""

    names: tuple[str, ...]
    """Of the keyword arguments"""
    structure: Any
    leaves: tuple[Any, ...]
    """Of the arguments. The first is the hidden states."""
    keys: tuple[Keys, ...]
    lengths: tuple[Length, ...]
    state_structure: Any
    state: tuple[Any, ...]
    writes: tuple[tuple[Any, ...], ...]
    """The entries of the state that it replaces"""
    result_structure: Any
    results: tuple[Any, ...]
    """Of (its result, those entries): Tensor for an output, (i,) for leaf i, or a constant"""

    @property
    def keyed(self) -> list[int]:
        """The places whose keys and values are no part of `state`"""
        return [keys.place for keys in self.keys] + [length.place for length in self.lengths]

    def sizes_in(self, hidden: Tensor) -> tuple[int, int]:
        """How many sequences these hidden states are, and how many tokens of each."""
        axes, shape = self.leaves[0].axes, hidden.shape
        return shape[axes.index(BATCH)], shape[axes.index(TOKENS)] if TOKENS in axes else 1


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def is_holder(value: Any) -> bool:
    return isinstance(value, dict | UserDict) or is_cache(value)


def is_layer(place: Any) -> bool:
    return not isinstance(place, dict | UserDict)


def flatten(values: Sequence[Any], leaves: list[Any]) -> Any:
    """Add what nested tuples and lists hold to `leaves`. Ten times faster than a pytree."""
    structure: list[Any] = [type(values)]
    for value in values:
        if type(value) is tuple or type(value) is list:
            structure.append(flatten(value, leaves))
        else:
            structure.append(None)
            leaves.append(value)
    return tuple(structure)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    kind, *members = structure
    return kind([next(leaves) if one is None else unflatten(one, leaves) for one in members])


def entries(found: Sequence[Any], appended: Sequence[int]) -> dict[tuple[Any, ...], Any]:
    """The state in these places, by (place, key, ...), without the keys that are appended to."""
    state: dict[tuple[Any, ...], Any] = {}
    for number, one in enumerate(found):
        if number in appended and upstream.has_only_keys(one):
            continue
        hidden = KEY_FIELDS if number in appended else ()
        for key, value in mapping_of(one).items():
            if type(value) is dict:
                for inner, item in value.items():
                    state[number, key, inner] = item
            elif key not in hidden:
                state[number, key] = value
    return state


def copy_of(place: Any) -> Any:
    """A layer or a dict with the same tensors, in containers of its own."""
    twin = copy.copy(place)
    if is_layer(place):
        for key, value in vars(place).items():
            if type(value) is dict:
                vars(twin)[key] = {k: list(v) if type(v) is list else v for k, v in value.items()}
    return twin


class _Layers(list):
    """A cache's layers, which tell when one is taken."""

    taken: Callable[[int, Any], None]

    def __getitem__(self, index: Any) -> Any:
        for one in range(len(self))[index] if type(index) is slice else [range(len(self))[index]]:
            self.taken(one, super().__getitem__(one))
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


@contextmanager
def watched(cache: Any, taken: Callable[[int, Any], None]) -> Iterator[None]:
    """Meanwhile, `taken` gets each layer that is taken from the cache, after its index."""
    layers, cache.layers = cache.layers, _Layers(cache.layers)
    cache.layers.taken = taken
    try:
        yield
    finally:
        cache.layers = layers


def mapping_of(place: Any) -> Any:
    return vars(place) if is_layer(place) else place


def store(found: Sequence[Any], path: tuple[Any, ...], value: Any) -> None:
    mapping = mapping_of(found[path[0]])
    (mapping[path[1]] if len(path) == 3 else mapping)[path[-1]] = value


def fitted(
    slots: Sequence[Any], leaves: Sequence[Any], sizes: dict[Any, int], causal: bool = False
) -> list[Tensor] | None:
    """The tensors among `leaves` as a package takes them; None unless all are what it expects.

    A package checks nothing itself. `sizes` gains those that these are the first to show.
    """
    tensors: list[Any] = []
    absent = []
    for slot, leaf in zip(slots, leaves, strict=True):
        if type(slot) is not Slot:
            if slot is not leaf and not _stands_for(slot, leaf):
                return None
            continue
        if leaf is None and slot.is_mask:
            absent.append((len(tensors), slot))
        elif (leaf := _fitted(slot, leaf, sizes)) is None:
            return None
        tensors.append(leaf)
    for index, slot in absent:
        shape = [axis if type(axis) is int else sizes.get(axis) for axis in slot.axes]
        additive = slot.dtype.is_floating_point
        if None in shape or (additive and causal):
            return None
        mask = torch.full(shape, not additive, dtype=slot.dtype, device="cpu")  # type: ignore[arg-type]
        tensors[index] = mask.tril_() if causal and mask.dim() == 4 else mask
    return tensors


def _stands_for(slot: Any, value: Any) -> bool:
    if slot is HOLDER:
        return is_holder(value)
    if slot is UNREAD:
        return value is None or isinstance(value, Tensor)
    return type(slot) is type(value) and slot == value


def _fitted(slot: Slot, leaf: Any, sizes: dict[Any, int]) -> Tensor | None:
    if type(leaf) is not Tensor or leaf.dtype != slot.dtype or not leaf.is_cpu:
        return None
    given, shape = leaf.shape, []
    if len(given) != len(slot.axes):
        return None
    for axis, size in zip(slot.axes, given, strict=True):
        wanted = axis if type(axis) is int else sizes.setdefault(axis, size)
        if (wanted != size and not (size == 1 and axis == BATCH)) or (not size and axis):
            return None
        shape.append(wanted)
    if given == tuple(shape) and leaf.is_contiguous():
        return leaf
    return None if slot.is_written else leaf.expand(shape).contiguous()
