"""A layer of transformers' `DynamicCache` that grows in steps, so that it is written in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_LEAST_ROOM = 256


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are the first `length` positions of two [B, H, capacity, D] buffers.

    A sliding window's layer keeps every position too, and leaves the window to the mask.
    """

    def __init__(self, is_sliding: bool = False, dtype: torch.dtype | None = None) -> None:
        self.buffers: list[Any] = [None, None]
        self.length, self.is_sliding, self.stored_dtype = 0, is_sliding, dtype
        self.is_initialized = self._own = False

    keys = property(lambda self: self._filled(0), lambda self, new: self._assign(0, new))
    values = property(lambda self: self._filled(1), lambda self, new: self._assign(1, new))

    def _filled(self, which: int) -> Tensor | None:
        buffer = self.buffers[which]
        return buffer[:, :, : self.length] if self._own else buffer

    def _assign(self, which: int, states: Tensor | None) -> None:
        """As transformers does to reorder or reset a cache. Such a tensor is never written to."""
        self.buffers, self._own = [self.keys, self.values], False
        self.buffers[which] = states
        self.length = 0 if self.buffers[0] is None else self.buffers[0].shape[2]

    def extend(self, count: int, batch: int, like: Any, dtype: torch.dtype) -> list[Tensor]:
        """The buffers, once `length` has grown by `count`. `like` has each one's (H, D)."""
        old = self.buffers[0]
        if old is not None and old.shape[0] != batch:
            raise ValueError(f"the cache holds {old.shape[0]} sequences, but the input {batch}")
        filled, self.length = self.length, self.length + count
        if not self._own or old.shape[2] <= self.length or old.dtype != dtype or old.is_inference():
            capacity = self.length + max(_LEAST_ROOM, self.length // 4)
            with torch.inference_mode(False):  # or no later call outside that mode could write
                buffers = [torch.empty(batch, h, capacity, d, dtype=dtype) for h, d in like]
            for buffer, earlier in zip(buffers, self.buffers, strict=True):
                buffer[:, :, :filled] = 0 if earlier is None else earlier[:, :, :filled]
            self.buffers, self.device = buffers, buffers[0].device
            self.is_initialized = self._own = True
        return self.buffers

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """For a block that is not compiled."""
        if keys.requires_grad or not keys.is_cpu:  # the cache has left generate, for other uses
            pairs = zip((self.keys, self.values), (keys, values), strict=True)
            joined = [
                new if old is None else torch.cat([old.to(new), new], 2) for old, new in pairs
            ]
            self.keys, self.values = joined
            return self.keys, self.values
        new, (batch, _, count, _) = (keys, values), keys.shape
        like = [(states.shape[1], states.shape[3]) for states in new]
        buffers = self.extend(count, batch, like, self.stored_dtype or keys.dtype)
        for buffer, states in zip(buffers, new, strict=True):
            buffer[:, :, self.length - count : self.length] = states
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, count: Any) -> None:
        """Drop -count positions; or, as older releases of transformers ask, keep `count`."""
        count = int(count)
        self.length = max(0, self.length + count) if count <= 0 else min(self.length, count)
        if not self._own and self.buffers[0] is not None:
            self.buffers = [buffer[:, :, : self.length] for buffer in self.buffers]


def can_grow(cache: Any) -> bool:
    """Whether the cache holds nothing but keys and values, in memory."""
    known = (DynamicLayer, DynamicSlidingWindowLayer, GrowingLayer)
    dynamic = type(cache) is DynamicCache and not cache.offloading
    return dynamic and all(type(layer) in known for layer in cache.layers)


def growing_layer(cache: Any, index: int, dtype: torch.dtype | None) -> GrowingLayer:
    """The cache's layer, which is first replaced by a growing one of the same contents."""
    cache.layers += [GrowingLayer(dtype=dtype) for _ in range(index + 1 - len(cache.layers))]
    old = cache.layers[index]
    if type(old) is not GrowingLayer:
        new = cache.layers[index] = GrowingLayer(old.is_sliding, dtype)
        if length := old.get_seq_length():
            new.length = length - old.keys.shape[2]  # those that have left a sliding window
            new.update(old.keys, old.values)
    return cache.layers[index]
