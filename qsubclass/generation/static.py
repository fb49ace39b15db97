"""One decoding step whose shapes and addresses never change, as a CUDA graph needs.

Blocks go through `torch.compile` one at a time, so alike blocks share one compilation. The rest of
the model is a few small kernels, which cost little inside a graph.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, StaticLayer

from qsubclass.generation import upstream
from qsubclass.generation.blocks import candidates, twin_of
from qsubclass.generation.calls import is_cache
from qsubclass.generation.loop import cache_in
from qsubclass.kernels.attention import decode_attention, in_place_of_sdpa


class StaticStep:
    """Maps `tokens` [B, 1] to logits, and writes their keys and values at index `length`.

    It reads no tensor on the host, and running it twice changes nothing more.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], capacity: int) -> None:
        """`inputs` are those of the last forward, with the cache that it has filled."""
        from qsubclass.compiler.backend import backend  # which imports Inductor

        name, cache = cache_in(inputs)
        if not all(upstream.has_only_keys(one) and one.get_seq_length() for one in cache.layers):
            raise NotImplementedError("its cache holds something else than each block's keys")
        self.batch, self.capacity, device = len(cache.layers[0].keys), capacity, model.device
        self.tokens = torch.zeros(self.batch, 1, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.tokens)
        self.length = self.tokens.new_zeros(())
        self.mask = self.tokens.new_ones(self.batch, capacity)
        self.layers = [_Layer(layer, capacity, self.length) for layer in cache.layers]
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
        windows = set(map(upstream.window_of, cache.layers))
        self._window = windows.pop() if len(windows) == 1 else None
        self._places = torch.arange(capacity, device=device)

    def __call__(self) -> Tensor:
        inputs = self._inputs
        if self._window:
            inside = self._places > self.length - self._window
            inputs = inputs | {"attention_mask": self.mask * inside}
        return self._twin(**inputs, return_dict=True).logits

    def load(self, inputs: dict[str, Any]) -> None:
        """Go on from the last forward, which had these inputs."""
        _, cache = cache_in(inputs)
        length = cache.get_seq_length()
        self.length.fill_(length)
        self.positions.copy_(inputs["position_ids"][:, -1:] + 1)
        self.mask.fill_(1)  # causality hides what is yet to come
        if (mask := inputs.get("attention_mask")) is not None:
            self.mask[:, :length] = mask
        for ours, theirs in zip(self.layers, cache.layers, strict=True):
            for buffer, states in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                # A mask would not hide an earlier call's NaN. A window's cache has only its end.
                buffer.zero_()[:, :, length - states.shape[2] : length] = states

    def advance(self) -> None:
        self.length += 1
        self.positions += 1

    def unload(self, inputs: dict[str, Any], count: int) -> None:
        """Append the `count` positions that were written since `load` to the cache of `inputs`."""
        _, cache = cache_in(inputs)
        start = cache.get_seq_length()
        for index, layer in enumerate(self.layers):
            new = (states[:, :, start : start + count] for states in (layer.keys, layer.values))
            cache.update(*new, index)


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
    """Its first call runs uncompiled, to see which layer of the cache is the block's own."""

    def __init__(self, block: nn.Module, compiled: Any) -> None:
        self.block, self._compiled = block, compiled
        self._written: list[int] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = _call if self._written is None else self._compiled
        args, kwargs = tuple(map(self._view, args)), {k: self._view(v) for k, v in kwargs.items()}
        return run(self.block, *args, **kwargs)

    def _view(self, value: Any) -> Any:
        if not is_cache(value):
            return value
        if self._written is None:
            self._written = []
            return _Watched(value, self._written)
        return _OneLayer(value, *self._written) if len(self._written) == 1 else value


def _call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _UsedPartOnly():
        return block(*args, **kwargs)


class _UsedPartOnly(TorchFunctionMode):
    """Our attention skips what the mask hides, which is most of a static cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ours = func is F.scaled_dot_product_attention and in_place_of_sdpa(args, kwargs)
        return decode_attention(*ours) if ours else func(*args, **kwargs)


class _CacheView:
    cache: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


class _Watched(_CacheView):
    def __init__(self, cache: Any, written: list[int]) -> None:
        self.cache, self.written = cache, written

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kw: Any) -> Any:
        self.written.append(layer_idx)
        return self.cache.update(keys, values, layer_idx)


class _OneLayer(_CacheView):
    """Never reads the index that the block passes, on which Dynamo would specialize."""

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, self.layer = cache, cache.layers[index]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values)
