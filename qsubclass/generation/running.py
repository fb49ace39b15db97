"""Calls a block's package in the block's place, whenever the call is one that it was built for."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from qsubclass.generation import upstream, weights
from qsubclass.generation.cache import Growing, grow
from qsubclass.generation.calls import (
    BATCH,
    TOKENS,
    Call,
    Place,
    Slot,
    entries,
    fitted,
    flatten,
    is_cache,
    is_holder,
    name_of,
    store,
    unflatten,
)
from qsubclass.generation.packages import Package, holds

_LONGEST_PROMPT = 2048  # past this, attention without a mask is faster, and needs no T x T memory
_PIECE_TOKENS = 512
_ONE_TENSOR = (Tensor,), (tuple, None, (list,))  # as a result, and no state that is replaced


@dataclass
class Planned:
    call: Call
    package: Package
    places: list[Place]
    follows: str | None
    """The block whose result it takes, with the very same other arguments"""
    takes_prompts: bool = True
    """Whether a prompt that comes without a mask is as `causal` says"""
    causal: bool = True
    """False in an encoder, where each token sees all the others"""
    is_tried: bool = False
    """Whether its package has been compared with the block"""


class Shared:
    """What the blocks of one call of `generate` have in common."""

    def __init__(self) -> None:
        self.checked: dict[Any, Any] = {}
        """By their ids, the arguments checked in this forward: most blocks get the same ones"""
        self.grown: WeakSet[Growing] = WeakSet()
        """Weakly, since a call may make many caches, as for the segments of a long recording"""
        self.runs_ahead = True
        """Until the model first does something else between two blocks"""


class Compiled:
    """Serves one call of `generate`, with the weights that the block has at its start."""

    def __init__(self, block: nn.Module, planned: Planned, shared: Shared) -> None:
        self._planned, self._shared, self._weights = planned, shared, weights.flatten(block)
        call = planned.call
        self._keyed = call.keyed
        self._is_plain = (call.results, call.result_structure) == _ONE_TENSOR
        only_keys = len(call.keys) == len(planned.places) == 1 and not call.state
        only_keys = only_keys and not call.lengths
        writes = any(getattr(leaf, "is_written", False) for leaf in call.leaves)
        self._is_simple = self._is_plain and only_keys and not (writes or planned.package.condition)
        self._is_stateless = self._is_plain and not (planned.places or writes or planned.causal)
        self.next: Compiled | None = None

    def sharing(self, shared: Shared) -> "Compiled":
        """A copy for another call, which another thread may be making."""
        twin = object.__new__(Compiled)
        vars(twin).update(vars(self), _shared=shared)
        return twin

    def precede(self, other: "Compiled") -> None:
        """Note that the model calls `other` next, on this block's result."""
        if self._is_simple and self._planned.call is other._planned.call:
            self.next = other

    def __call__(self, args: tuple, kwargs: dict) -> Any:
        """The block's result; or NotImplemented, with nothing changed."""
        planned, checked = self._planned, self._shared.checked
        call, values = planned.call, (*args, *kwargs.values())
        hidden = values[0]
        if type(hidden) is not Tensor or hidden.dim() != len(call.leaves[0].axes):
            return NotImplemented
        key = (
            call,
            hidden.shape,
            hidden.dtype,
            hidden.is_contiguous(),
            *kwargs,
            *map(id, values[1:]),
        )
        if self in checked and (result := self._take_guess(hidden, key)) is not None:
            return result
        if (read := checked.get(key)) is None:
            read = checked[key] = _Arguments(call, values, tuple(kwargs))
        if not read.fit or (found := self._find(read.holders)) is None:
            return NotImplemented
        batch, count = read.size
        sizes: dict[Any, int] = {BATCH: batch, TOKENS: count}
        if (layers := self._layers(found, sizes)) is None:
            return NotImplemented
        if (lengths := self._lengths(found, sizes)) is None:
            return NotImplemented
        if (state := self._state(found, sizes)) is None:
            return NotImplemented
        is_prompt = {visible for _, _, visible in layers} == {count} and not call.state
        is_whole = (is_prompt or not planned.causal) and planned.takes_prompts
        if (arguments := read.fitted(sizes, is_whole, planned.causal)) is None:
            return NotImplemented
        if condition := planned.package.condition:
            named = {name_of(axis): size for axis, size in arguments[1].items()}
            if not holds(condition, named):
                return NotImplemented

        inputs = [hidden.contiguous()]
        for layer, form, visible in layers:
            before = layer.has_room(count) and (type(layer), layer.extent())
            inputs += layer.extend(count, form)
            if (marker := checked.get(span := (layer.end, visible, 0))) is None:
                marker = checked[span] = torch.empty(span, dtype=torch.bool, device="cpu")
            inputs.append(marker)
        inputs += [*lengths, *arguments[0], *state]
        if self._is_stateless and not condition:
            return self._run_on_texts(inputs, batch, count)
        outputs = planned.package.run([*inputs, *self._weights])
        # An inference tensor does not tell whether the model has changed it in place.
        if self.next and before and self._shared.runs_ahead and not outputs[0].is_inference():
            self._run_ahead(outputs[0], key, read.holders, before, [marker, *arguments[0]])
        if self._is_plain:
            return outputs[0]
        given, leaves = [hidden, *read.leaves[1:]], iter(outputs)
        results = [
            next(leaves) if kind is Tensor else given[kind[0]] if type(kind) is tuple else kind
            for kind in call.results
        ]
        result, written = unflatten(call.result_structure, iter(results))
        for path, value in zip(call.writes, written, strict=True):
            store(found, path, value)
        return result

    def _run_on_texts(self, inputs: list[Tensor], batch: int, count: int) -> Tensor:
        """An encoder's block. It takes a few texts at a time, so that they stay in the cache."""
        run, weights = self._planned.package.run, self._weights
        if (pieces := min(batch, batch * count // _PIECE_TOKENS)) < 2:
            return run([*inputs, *weights])[0]
        slots = [leaf.axes for leaf in self._planned.call.leaves if isinstance(leaf, Slot)]
        split = [
            x.tensor_split(pieces, axes.index(BATCH)) if BATCH in axes else [x] * pieces
            for x, axes in zip(inputs, slots, strict=True)
        ]
        results = [
            run([*map(Tensor.contiguous, xs), *weights])[0] for xs in zip(*split, strict=True)
        ]
        return torch.cat(results, slots[0].index(BATCH))

    def _run_ahead(self, hidden: Tensor, key: Any, holders: Any, before: Any, shared: list) -> None:
        """Run the alike blocks that follow, as if the model will call each on the last result.

        After a package has streamed its weights through the caches, every line of Python starts
        cold, so as few as possible lie between two. Nothing is lost if the guess is wrong: a layer
        counts its new keys only once the model has made that very call.
        """
        (kind, extent), steps, block = before, [], self.next
        while block is not None:
            (layer,) = block._find(holders) or [None]
            if layer is None or type(layer) is not kind or layer.loose or layer.extent() != extent:
                break
            steps.append((block, layer, [*layer.buffers, *shared, *block._weights]))
            block = block.next
        run, results = self._planned.package.run, [hidden]
        for _, _, inputs in steps:
            results += run([results[-1], *inputs])
        count = self._planned.call.sizes_in(hidden)[1]
        for (block, layer, _), x, y in zip(steps, results, results[1:], strict=False):
            self._shared.checked[block] = x, x._version, key, layer, extent, count, y

    def _take_guess(self, hidden: Tensor, key: Any) -> Tensor | None:
        """What `_run_ahead` computed for this block, if this is the call that it expected."""
        expected, version, its_key, layer, extent, count, result = self._shared.checked.pop(self)
        same = hidden is expected and hidden._version == version and key == its_key
        if not same or layer.loose or layer.extent() != extent:
            self._shared.runs_ahead = False
            return None
        layer.extend(count, layer.form)
        return result

    def _layers(self, found: list[Any], sizes: dict[Any, int]) -> list[Any] | None:
        """(layer, form, visible positions) of each that the block appends to, if all fit."""
        layers, count = [], sizes[TOKENS]
        for keys in self._planned.call.keys:
            layer, form = found[keys.place], (sizes[BATCH], keys.heads, keys.dtype)
            if not isinstance(layer, Growing):
                if not grow(layer, keys.stored_dtype):
                    return None
                self._shared.grown.add(layer)
            visible, axis = layer.visible(count), keys.visible
            if (
                visible != (axis if type(axis) is int else sizes.setdefault(axis, visible))
                or layer.stored_dtype != keys.stored_dtype
                or not layer.can_hold(form)
            ):
                return None
            layers.append((layer, form, visible))
        return layers

    def _lengths(self, found: list[Any], sizes: dict[Any, int]) -> list[Tensor] | None:
        """An empty marker for each length that the block asks for, if all fit."""
        call, markers = self._planned.call, []
        for place, axis in call.lengths:
            layer, appends = found[place], any(keys.place == place for keys in call.keys)
            if not (isinstance(layer, Growing) or upstream.appends_plainly(layer)):
                return None
            length = layer.get_seq_length() + appends * sizes[TOKENS]
            if length != (axis if type(axis) is int else sizes.setdefault(axis, length)):
                return None
            markers.append(torch.empty(length, 0, dtype=torch.bool, device="cpu"))
        return markers

    def _find(self, holders: list[Any]) -> list[Any] | None:
        try:
            return [place.find(holders) for place in self._planned.places]
        except (IndexError, AttributeError):  # a cache without a config starts with no layers
            return None

    def _state(self, found: list[Any], sizes: dict[Any, int]) -> list[Tensor] | None:
        call, state = self._planned.call, entries(found, self._keyed)
        if not state and not call.state_structure[0]:
            return []
        for path, value in state.items():
            if type(value) is Tensor and not value.is_contiguous():  # once, and not at every step
                state[path] = value.contiguous()
                store(found, path, state[path])
        leaves: list[Any] = []
        if (tuple(state), flatten(list(state.values()), leaves)) != call.state_structure:
            return None
        return fitted(call.state, leaves, sizes)


class _Arguments:
    """A call's arguments, which this keeps alive, and so their ids too."""

    def __init__(self, call: Call, values: tuple, names: tuple[str, ...]) -> None:
        self.leaves: list[Any] = []
        self.fit = flatten(values, self.leaves) == call.structure and names == call.names
        self.holders = list(filter(is_holder, self.leaves))
        self.fit = self.fit and all(map(upstream.parts_of, filter(is_cache, self.holders)))
        self._call, self._values, self.size = call, values, call.sizes_in(values[0])
        self._fitted: dict[Any, Any] = {}

    def fitted(self, sizes: dict[Any, int], is_whole: bool, causal: bool) -> Any:
        """The tensors after the hidden states, and every size; or None.

        `is_whole`: whether several tokens that come without a mask may be given one.
        """
        key = is_whole, *sizes.items()
        if key not in self._fitted:
            self._fitted[key] = self._fit(dict(sizes), is_whole, causal)
        return self._fitted[key]

    def _fit(self, sizes: dict[Any, int], is_whole: bool, causal: bool) -> Any:
        count, pairs = self.size[1], zip(self._call.leaves, self.leaves, strict=True)
        lacks_mask = any(leaf is None and getattr(slot, "is_mask", False) for slot, leaf in pairs)
        if lacks_mask and count > 1 and not (is_whole and count <= _LONGEST_PROMPT):
            return None
        tensors = fitted(self._call.leaves, self.leaves, sizes, causal=causal and count > 1)
        return None if tensors is None else (tensors[1:], sizes)
