"""One decoding step whose shapes and addresses never change, as a CUDA graph needs.

Blocks go through `torch.compile` one at a time, so alike blocks share one compilation. The rest of
the model is a few small kernels, which cost little inside a graph.

A layer of the cache holds either keys and values, which get buffers of a fixed size, or else a
state that its block changes in place, as a convolution's tail or a recurrent state is.
"""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, StaticLayer

from qsubclass.generation import upstream
from qsubclass.generation.blocks import candidates, twin_of
from qsubclass.generation.calls import copy_of, entries, is_cache, store, watched
from qsubclass.generation.loop import cache_in
from qsubclass.kernels.attention import decode_attention, in_place_of_sdpa


class StaticStep:
    """Maps `tokens` [B, 1] to logits, and writes their keys and values at index `length`.

    It reads no tensor on the host. To repeat a step, `load` again.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], capacity: int) -> None:
        """`inputs` are those of the last forward, with the cache that it has filled."""
        from qsubclass.compiler.backend import backend  # which imports Inductor

        name, cache = cache_in(inputs)
        self.batch, self.capacity, device = batch_of(cache), capacity, model.device
        self.tokens = torch.zeros(self.batch, 1, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.tokens)
        self.length = self.tokens.new_zeros(())
        self.mask = self.tokens.new_ones(self.batch, capacity)
        self.layers = [
            _Layer(layer, capacity, self.length) if _has_keys(layer) else with_own_state(layer)
            for layer in cache.layers
        ]
        self._state = _state_in(self.layers)
        self._inputs = inputs | {
            name: Cache(layers=self.layers),
            "input_ids": self.tokens,
            "position_ids": self.positions,
            "attention_mask": self.mask,
        }
        compiled = torch.compile(_call, backend=backend)
        self._twin = twin_of(model)
        for path, block in candidates(self._twin):
            vars(block)[upstream.DETOUR] = _Block(twin_of(model.get_submodule(path)), compiled)
        # A model may leave a window that all its layers have to the cache, and not mask it.
        windows = set(map(upstream.window_of, filter(_has_keys, cache.layers)))
        self._window = windows.pop() if len(windows) == 1 else None
        self._places = torch.arange(capacity, device=device)

    def __call__(self) -> Tensor:
        inputs = self._inputs
        if self._window:
            inside = self._places > self.length - self._window
            inputs = inputs | {"attention_mask": self.mask * inside}
        logits = self._twin(**inputs, return_dict=True).logits
        if any(self._state.get(path) is not now for path, now in _state_in(self.layers).items()):
            raise NotImplementedError("its blocks do not change their state in place")
        return logits

    def load(self, inputs: dict[str, Any]) -> None:
        """Go on from the last forward, which had these inputs."""
        _, cache = cache_in(inputs)
        length = int(cache.get_seq_length())
        self.length.fill_(length)
        self.positions.copy_(inputs["position_ids"][:, -1:] + 1)
        self.mask.fill_(1)  # causality hides what is yet to come
        if (mask := inputs.get("attention_mask")) is not None:
            self.mask[:, :length] = mask
        _copy_state(_state_in(cache.layers), self._state)
        keyed = (filter(_has_keys, layers) for layers in (self.layers, cache.layers))
        for ours, theirs in zip(*keyed, strict=True):
            for buffer, states in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                # A mask would not hide an earlier call's NaN. A window's cache has only its end.
                buffer.zero_()[:, :, length - states.shape[2] : length] = states

    def advance(self) -> None:
        self.length += 1
        self.positions += 1

    def unload(self, inputs: dict[str, Any], count: int) -> None:
        """Append the `count` positions that were written since `load` to the cache of `inputs`."""
        _, cache = cache_in(inputs)
        start = int(cache.get_seq_length())
        _copy_state(self._state, _state_in(cache.layers))
        for index, layer in enumerate(self.layers):
            if _has_keys(layer):
                new = (states[:, :, start : start + count] for states in (layer.keys, layer.values))
                cache.update(*new, index)


def _has_keys(layer: Any) -> bool:
    return hasattr(layer, "keys")


def batch_of(cache: Any) -> int:
    """Raises unless a static step can hold this cache."""
    keyed = list(filter(_has_keys, cache.layers))
    if not keyed or not all(upstream.has_only_keys(one) and one.get_seq_length() for one in keyed):
        raise NotImplementedError("a layer of its cache is empty, or holds keys beside other state")
    return len(keyed[0].keys)


def _state_in(layers: list[Any]) -> dict[Any, Any]:
    return entries([layer for layer in layers if not _has_keys(layer)], ())


def with_own_state(layer: Any) -> Any:
    """A copy on which a step leaves the layer as it was. Keys are joined, and never written."""
    twin = copy_of(layer)
    for path, value in _state_in([twin]).items():
        store([twin], path, value.clone() if isinstance(value, Tensor) else value)
    return twin


def _copy_state(source: dict[Any, Any], target: dict[Any, Any]) -> None:
    for path, value in source.items():
        if isinstance(value, Tensor) and value.shape == getattr(target.get(path), "shape", None):
            target[path].copy_(value)
        elif isinstance(value, Tensor) or value != target.get(path):
            raise NotImplementedError("its state changes its form")


class _Layer(StaticLayer):
    """[B, H, capacity, D] buffers. A sliding window's keep every position, and the mask chooses."""

    def __init__(self, like: Any, capacity: int, length: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.keys, self.values = (
            states.new_zeros(*states.shape[:2], capacity, states.shape[3])
            for states in (like.keys, like.values)
        )
        self.length, self.is_sliding, self.is_initialized = length, like.is_sliding, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys.index_copy_(2, self.length[None], keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.length[None], values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.length


class _Block:
    """Its first call runs uncompiled, to see which layers of the cache it takes."""

    def __init__(self, block: nn.Module, compiled: Any) -> None:
        self.block, self._compiled = block, compiled
        self._taken: dict[int, Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._taken is None:
            self._taken = {}
            with ExitStack() as watches:
                for cache in filter(is_cache, (*args, *kwargs.values())):
                    watches.enter_context(watched(cache, self._taken.__setitem__))
                return _call(self.block, *args, **kwargs)
        # A block with other state names its layer by number, so each would compile anew.
        if not all(map(_has_keys, self._taken.values())):
            return _call(self.block, *args, **kwargs)
        args, kwargs = tuple(map(self._view, args)), {k: self._view(v) for k, v in kwargs.items()}
        return self._compiled(self.block, *args, **kwargs)

    def _view(self, value: Any) -> Any:
        if is_cache(value) and self._taken and len(self._taken) == 1:
            return _OneLayer(value, *self._taken.values())
        return value


def _call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _UsedPartOnly():
        return block(*args, **kwargs)


class _UsedPartOnly(TorchFunctionMode):
    """Our attention skips what the mask hides, which is most of a static cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ours = func is F.scaled_dot_product_attention and in_place_of_sdpa(args, kwargs)
        return decode_attention(*ours) if ours else func(*args, **kwargs)


class _OneLayer:
    """Never reads the index that the block passes, on which Dynamo would specialize."""

    def __init__(self, cache: Any, layer: _Layer) -> None:
        self.cache, self.layer = cache, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values)
