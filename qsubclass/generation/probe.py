"""Finds what a model's blocks are called with, and what state they keep, by running a copy."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass.generation import upstream
from qsubclass.generation.blocks import twin_of
from qsubclass.generation.calls import (
    BATCH,
    HOLDER,
    TOKENS,
    UNREAD,
    Axis,
    Call,
    Keys,
    Length,
    Place,
    Slot,
    copy_of,
    entries,
    flatten,
    is_cache,
    is_holder,
    is_layer,
    watched,
)
from qsubclass.generation.fingerprint import CallRecorder, state_of
from qsubclass.generation.weights import named_weights
from qsubclass.tensor import AffineQuantizedTensor


class Script(NamedTuple):
    """The forwards of one probe."""

    batch: int
    counts: tuple[int, ...]
    """The tokens of the prompt, and of each step"""
    encoded: int
    padded: bool


# From the first to the second, each size changes by a ratio of its own.
SMALL, LARGE = Script(2, (5, 1, 2), 7, True), Script(3, (10, 1, 4), 13, True)
UNPADDED = Script(1, (6, 1, 1), 7, False)
LONG = Script(2, (100, 1, 2), 121, True)
"""For a package whose condition none of the others meets"""
PROMPT, STEP, LONG_STEP = range(3)
_COUNTS = ("get_seq_length", "get_mask_sizes")

Handler = Callable[[str, int, nn.Module, tuple, dict], Any]
"""Runs a block, given its path, the number of the forward, the block and its arguments."""


def run(model: Any, paths: list[str], encoded: Any, script: Script, handler: Handler) -> None:
    """Take a copy of the model through a script. `encoded` is like its encoder's output, if any."""
    twin, forward = twin_of(model), [0]
    for module in twin.modules():
        module._buffers = {k: b if b is None else b.clone() for k, b in module._buffers.items()}

    def call(path: str, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return handler(path, forward[0], block, args, kwargs)

    for path in paths:
        block = twin.get_submodule(path)
        vars(block)[upstream.DETOUR] = partial(call, path, block)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 16, (script.batch, sum(script.counts)), generator=random, device="cpu")

    def mask(length: int) -> Tensor:
        ones = torch.ones(script.batch, length, dtype=torch.long, device="cpu")
        ones[0, 0] = not script.padded
        return ones

    prompt = {"input_ids": ids[:, : script.counts[0]], "attention_mask": mask(script.counts[0])}
    if encoded is not None:
        like = encoded[0]
        states = torch.randn(script.batch, script.encoded, like.shape[-1], generator=random)
        prompt = {f"decoder_{name}": value for name, value in prompt.items()}
        prompt["encoder_outputs"] = type(encoded)(last_hidden_state=states.to(like))
        if model.main_input_name == "input_ids":
            prompt["attention_mask"] = mask(script.encoded)
    if model.can_generate():
        forwards = upstream.forwards(twin, prompt, ids, script.counts)
    else:  # an encoder, to which each is a text of its own
        forwards = (twin(input_ids=ids[:, :n], attention_mask=mask(n)) for n in script.counts)
    try:
        for _ in forwards:
            forward[0] += 1
    except Exception:
        if forward[0] != LONG_STEP:  # some models take only one token at a time
            raise
    finally:
        for path in paths:
            del vars(twin.get_submodule(path))[upstream.DETOUR]  # a cycle, which holds the weights


def split_call(args: tuple, kwargs: dict) -> tuple[Any, list[Any]]:
    leaves: list[Any] = []
    return flatten((*args, *kwargs.values()), leaves), leaves


@dataclass
class Seen:
    """One call of one block."""

    block: nn.Module
    names: tuple[str, ...]
    structure: Any
    leaves: list[Any]
    recorder: CallRecorder
    size: tuple[int, int]
    """Sequences, and tokens of each"""
    places: list[Place] = field(default_factory=list)
    found: list[Any] = field(default_factory=list)
    before: list[Any] = field(default_factory=list)
    """A copy of each place, as it was when the block first took it"""
    appended: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)
    """Of the layers that it asked for theirs, after the call"""
    versions: dict[int, int | None] = field(default_factory=dict)
    fault: str | None = None
    result: Any = None
    outputs: list[Tensor] = field(default_factory=list)
    state: dict[Any, Any] = field(default_factory=dict)
    after: dict[Any, Any] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)

    def run(self, args: tuple, kwargs: dict) -> None:
        holders, watches = list(filter(is_holder, self.leaves)), ExitStack()
        self._note(self.leaves)
        for number, holder in enumerate(holders):
            if not is_cache(holder):
                self._take(Place(number), holder)
            elif not (found := upstream.parts_of(holder)):
                self.fault = f"it takes a {type(holder).__name__}"
            else:
                for name, part in found.items():
                    taken = partial(self._take_layer, Place(number, name))
                    watches.enter_context(watched(part, taken))
        own = state_of([self.block], quick=True)
        try:
            with watches, self.recorder:
                self.result = upstream.call_plainly(self.block, *args, **kwargs)
        finally:
            for one in filter(is_layer, self.found):
                for name in ("update", *_COUNTS):
                    vars(one).pop(name, None)
        if own != state_of([self.block], quick=True):
            self.fault = "it keeps its state on itself"
        self.state = entries(self.before, list(self.appended))
        self.after = entries(self.found, list(self.appended))
        self.lengths = {number: self.found[number].get_seq_length() for number in self.lengths}
        tensors: list[Any] = []
        flatten([self.leaves, list(self.state.values())], tensors)
        self.written = {
            id(t) for t in tensors if isinstance(t, Tensor) and t._version != self.versions[id(t)]
        }

    def _note(self, values: list[Any]) -> list[Tensor]:
        leaves: list[Any] = []
        flatten(values, leaves)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.versions |= {id(t): t._version for t in tensors if id(t) not in self.versions}
        return tensors

    def _take_layer(self, cache: Place, index: int, layer: Any) -> None:
        self._take(cache._replace(index=index), layer)

    def _take(self, place: Place, one: Any) -> None:
        if place in self.places:
            return
        number = len(self.places)
        self.places.append(place)
        self.found.append(one)
        self.before.append(copy_of(one))
        with self.recorder.pause():
            tensors = self._note(list(entries([one], ()).values()))
            if upstream.appends_plainly(one):
                one.update = partial(self._update, number, one)
                for name in _COUNTS:
                    setattr(one, name, partial(self._count, number, getattr(type(one), name), one))
            self.recorder.expect(*tensors)

    def _update(self, number: int, layer: Any, keys: Tensor, values: Tensor, *a: Any, **k: Any):  # type: ignore[no-untyped-def]
        keys, values = keys.clone(), values.clone()  # so that the record shows what is stored
        with self.recorder.pause():
            stored = type(layer).update(layer, keys, values, *a, **k)
            plain = keys.dim() == values.dim() == 4 and keys.dtype == values.dtype
            if number in self.appended or not plain or keys.shape[::2] != self.size:
                self.fault = "it does not append one key for each token"
            heads = tuple((states.shape[1], states.shape[-1]) for states in (keys, values))
            self.appended[number] = heads, keys.dtype, stored[0].shape[-2]
            self.recorder.expect(*stored)
        return stored

    def _count(self, number: int, method: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.recorder.paused:
            self.lengths[number] = 0
        with self.recorder.pause():
            return method(*args, **kwargs)


def observe(model: Any, paths: list[str], encoded: Any, script: Script) -> dict[Any, list[Seen]]:
    """Every call, by (path, number of the forward)."""
    calls: dict[Any, list[Seen]] = {}

    def watch(path: str, forward: int, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        structure, leaves = split_call(args, kwargs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        recorder = CallRecorder([*tensors, *named_weights(block).values()])
        recorder.silent = script is not SMALL or forward == PROMPT
        seen = Seen(
            block,
            tuple(kwargs),
            structure,
            leaves,
            recorder,
            (script.batch, script.counts[forward]),
        )
        if forward == PROMPT:
            seen.result = upstream.call_plainly(block, *args, **kwargs)
        else:
            seen.run(args, kwargs)
        seen.outputs = copies_in(seen.result)
        calls.setdefault((path, forward), []).append(seen)
        return seen.result

    run(model, paths, encoded, script, watch)
    return calls


def copies_in(result: Any) -> list[Tensor]:
    leaves: list[Any] = []
    flatten([result], leaves)
    return [leaf.clone() for leaf in leaves if isinstance(leaf, Tensor)]


def call_of(a: Seen, b: Seen, unpadded: Seen, cache_dtype: torch.dtype | None) -> Call:
    """From a block's calls in each script. Raises if no package could stand in for it."""
    if fault := a.fault or b.fault:
        raise NotImplementedError(fault)
    for name, weight in named_weights(a.block).items():
        if type(weight) not in (Tensor, nn.Parameter, AffineQuantizedTensor) or not weight.is_cpu:
            raise NotImplementedError(f"its {name} is a {type(weight).__name__} on {weight.device}")
    if (a.names, a.structure, a.places) != (b.names, b.structure, b.places):
        raise NotImplementedError("its arguments change from call to call")
    if not isinstance(a.leaves[0], Tensor) or a.structure[1] is not None or a.leaves[0].dim() < 2:
        raise NotImplementedError("its first argument is not the hidden states")
    same_form = (unpadded.names, unpadded.structure) == (a.names, a.structure)
    bare = unpadded.leaves if same_form else a.leaves
    leaves = [_slot(a, *leaf) for leaf in zip(a.leaves, b.leaves, bare, strict=True)]
    if BATCH not in leaves[0].axes or (a.size[1] > 1) != (TOKENS in leaves[0].axes):
        raise NotImplementedError("its hidden states are not by sequence and token")
    keys = [
        Keys(number, heads, dtype, cache_dtype or dtype, _axis(visible, b.appended[number][2]))
        for number, (heads, dtype, visible) in a.appended.items()
    ]
    lengths = _lengths(a, b)
    measured = {length.place for length in lengths} - a.appended.keys()
    for seen in (a, b):
        unseen = seen.state.keys() - entries(seen.before, [*seen.appended, *measured]).keys()
        for path in unseen:
            del seen.state[path], seen.after[path]
    states: tuple[list[Any], list[Any]] = [], []
    structures = [
        (tuple(seen.state), flatten(list(seen.state.values()), state))
        for seen, state in zip((a, b), states, strict=True)
    ]
    if structures[0] != structures[1] or a.state.keys() - a.after.keys():
        raise NotImplementedError("its state changes its form")
    state = [_slot(a, x, y, x) for x, y in zip(*states, strict=True)]

    writes = [path for path in a.after if not _is_kept(a, path)]
    results: tuple[list[Any], list[Any]] = [], []
    for seen, found in zip((a, b), results, strict=True):
        structure = flatten((seen.result, [seen.after[path] for path in writes]), found)
    given = {id(leaf): (i,) for i, leaf in enumerate(a.leaves) if is_holder(leaf)}
    given |= {id(leaf): (i,) for i, leaf in enumerate(a.leaves) if isinstance(leaf, Tensor)}
    outputs = [
        given.get(id(x)) or (Tensor if isinstance(x, Tensor) else _constant(x, y))
        for x, y in zip(*results, strict=True)
    ]
    return Call(
        *(a.names, a.structure, tuple(leaves), tuple(keys), lengths, structures[0]),
        *(tuple(state), tuple(writes), structure, tuple(outputs)),
    )


def _lengths(a: Seen, b: Seen) -> tuple[Length, ...]:
    """Not of another block's layer whose keys it also reads: those have their length."""
    lengths = []
    for number, m in a.lengths.items():
        stored = [a.state[at] for at in ((number, "keys"), (number, "values")) if at in a.state]
        if number in a.appended or a.recorder.read.isdisjoint(map(id, stored)):
            n, slides = b.lengths[number], upstream.window_of(a.found[number])
            # Past a window, it is no longer the number of the keys, as it is in the probes.
            lengths.append(Length(number, (m + 5, n + 10, number) if slides else _axis(m, n)))
    return tuple(lengths)


def _is_kept(seen: Seen, path: Any) -> bool:
    old: list[Any] = []
    new: list[Any] = []
    if path not in seen.state or flatten([seen.state[path]], old) != flatten(
        [seen.after[path]], new
    ):
        return False
    return all(x is y for x, y in zip(old, new, strict=True))


def _slot(seen: Seen, x: Any, y: Any, unpadded: Any) -> Any:
    if is_holder(x):
        return HOLDER
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return _constant(x, y)
    if id(x) not in seen.recorder.read and x is not seen.leaves[0]:
        return UNREAD
    axes = tuple(_axis(m, n) for m, n in zip(x.shape, y.shape, strict=True))
    return Slot(axes, x.dtype, unpadded is None, id(x) in seen.written)


def _axis(m: int, n: int) -> Axis:
    if n < m or (m < 2 and n != m):
        raise NotImplementedError("it takes a tensor whose size follows no rule")
    return m if m == n else (m, n)


def _constant(x: Any, y: Any) -> Any:
    plain = isinstance(x, int | float | str | torch.dtype | torch.device | None)
    if not plain or type(x) is not type(y) or x != y:
        raise NotImplementedError(f"it takes or returns a {type(x).__name__} that may change")
    return x
