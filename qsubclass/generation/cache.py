"""Lets a layer of transformers' `DynamicCache` be written in place, where it would copy itself.

For a while the layer's class becomes a subclass, whose `keys` and `values` are windows onto two
buffers with room to grow. `release` leaves it as the model's own code would have.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qsubclass.generation import upstream
from qsubclass.kernels.attention import SCALE_BYTES, narrow_rows, widen_rows

_LEAST_ROOM = 256

Heads = Sequence[tuple[int, int]]
"""(H, D) of the keys, and of the values"""


def narrowed(states: Tensor, dtype: torch.dtype) -> Tensor:
    return narrow_rows(states) if dtype == torch.int8 else states.to(dtype)


def widened(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return widen_rows(stored, dtype) if stored.dtype == torch.int8 else stored.to(dtype)


def stored_width(width: int, dtype: torch.dtype) -> int:
    return width + SCALE_BYTES * (dtype == torch.int8)


class Growing:
    """Holds positions `start` to `end` of two [B, H, capacity, D] buffers, or else `loose` tensors.

    Those are what was last assigned, as to reorder the cache. They are never written to.
    """

    _layer_type = None  # or transformers would make this class for every new cache
    usual: Any
    cumulative_length: int

    def begin(self, dtype: torch.dtype | None) -> None:
        own = vars(self)
        self.loose: list[Any] | None = [own.pop("keys"), own.pop("values")]
        self.buffers: list[Tensor] = []
        self.form: Any = None
        self.start = self.end = self.capacity = 0
        self.stored_dtype, self.window = dtype, upstream.window_of(self)

    keys = property(lambda self: self._read(0), lambda self, new: self._assign(0, new))
    values = property(lambda self: self._read(1), lambda self, new: self._assign(1, new))

    def _read(self, which: int) -> Any:
        if self.loose is not None:
            return self.loose[which]
        return widened(self.buffers[which][:, :, self.start : self.end], self.form[2])

    def _assign(self, which: int, states: Tensor | None) -> None:
        self.loose = [self.keys, self.values]
        self.loose[which] = states

    def held(self) -> int:
        if self.loose is None:
            return self.end - self.start
        return self.loose[0].shape[-2] if self.loose[0] is not None and self.loose[0].numel() else 0

    def extent(self) -> tuple[Any, ...]:
        """Two layers that agree in this take the same inputs, but for their buffers."""
        return self.start, self.end, self.capacity, self.window, self.form, self.stored_dtype

    def visible(self, count: int) -> int:
        """How many positions `count` new tokens attend to, themselves included."""
        held = self.held()
        return (min(held, self.window - 1) if self.window else held) + count

    def can_hold(self, form: tuple[int, Heads, torch.dtype]) -> bool:
        """Whether what it has is of this batch size, these heads and this dtype."""
        if self.loose is None or not self.held():
            return self.loose is not None or form == self.form
        batch, heads, dtype = form
        return all(
            (t.shape, t.dtype, t.is_cpu) == ((batch, h, self.held(), d), dtype, True)
            for t, (h, d) in zip(self.loose, heads, strict=True)
        )

    def has_room(self, count: int) -> bool:
        """Whether `extend` will leave what it holds where it is."""
        return self.loose is None and self.end + count < self.capacity

    def extend(self, count: int, form: tuple[int, Heads, torch.dtype]) -> list[Tensor]:
        """The buffers, in which the `count` positions before `end` are now to be written."""
        if not self.has_room(count):
            self._make_room(count, form)
        self.end += count
        if self.window:
            self.cumulative_length += count
            if not upstream.records_past(self):
                self.start = max(self.start, self.end - self.window + 1)
        return self.buffers

    def _make_room(self, count: int, form: tuple[int, Heads, torch.dtype]) -> None:
        (batch, heads, dtype), held = form, self.held()
        stored, needed = self.stored_dtype or dtype, held + count
        if self.loose is None:
            earlier = [buffer[:, :, self.start : self.end] for buffer in self.buffers]
        else:
            earlier = [narrowed(states, stored) for states in self.loose] if held else []
        capacity = needed + max(min(_LEAST_ROOM, self.window or _LEAST_ROOM), needed // 4)
        ours = {buffer.untyped_storage() for buffer in self.buffers}
        # Beam search assigns new tensors at every step, and those fit where the last ones were.
        reusable = form == self.form and needed < self.capacity <= capacity
        if not reusable or any(states.untyped_storage() in ours for states in earlier):
            shapes = [(batch, h, capacity, stored_width(d, stored)) for h, d in heads]
            with torch.inference_mode(False):  # or no later call outside that mode could write
                self.buffers = [torch.empty(shape, dtype=stored, device="cpu") for shape in shapes]
            self.capacity = capacity
        for buffer, states in zip(self.buffers, earlier, strict=False):
            buffer[:, :, :held] = states
        upstream.initialize(self, torch.empty(0, dtype=dtype, device="cpu"))
        self.loose, self.form, self.start, self.end = None, form, 0, held

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """For a block that is not compiled."""
        new, count = (keys, values), keys.shape[-2]
        form = len(keys), tuple((t.shape[1], t.shape[-1]) for t in new), keys.dtype
        plain = keys.dim() == values.dim() == 4 and keys.is_cpu and not keys.requires_grad
        alike = keys.dtype == values.dtype and (len(keys), count) == (len(values), values.shape[-2])
        if not (plain and alike and keys.numel() and self.held() and self.can_hold(form)):
            return self.usual.update(self, keys, values, *args, **kwargs)
        visible, results = self.visible(count), []
        for buffer, states in zip(self.extend(count, form), new, strict=True):
            buffer[:, :, self.end - count : self.end] = narrowed(states, buffer.dtype)
            results.append(widened(buffer[:, :, self.end - visible : self.end], keys.dtype))
        return results[0], results[1]

    def get_seq_length(self) -> int:
        return self.cumulative_length if self.window else self.held()

    def crop(self, count: Any) -> None:
        if self.loose is None and count <= 0 and self.usual.crop is upstream.plain_crop():
            self.end = max(self.start, self.end + int(count))
        else:
            self.usual.crop(self, count)


_OWN = ("loose", "buffers", "form", "start", "end", "capacity", "stored_dtype", "window")
KEY_FIELDS = frozenset({*_OWN, *upstream.KEY_FIELDS})
"""A layer's attributes that concern its keys and values. It may keep other state beside them."""


@functools.cache
def _growing(usual: type) -> type:
    # An object can change its class only to one with the same first base.
    ours = {name: value for name, value in vars(Growing).items() if not name.startswith("__")}
    return type(usual.__name__, (usual, Growing), ours | {"usual": usual})


def grow(layer: Any, dtype: torch.dtype | None) -> bool:
    """Make it a `Growing` layer, if we know how it appends. Returns whether it now is one."""
    if not isinstance(layer, Growing) and upstream.appends_plainly(layer):
        usual: Any = type(layer)
        layer.__class__ = _growing(usual)
        layer.begin(dtype)
    return isinstance(layer, Growing)


def release(layer: Growing, keep: bool = True) -> None:
    """Undo `grow`. The tensors that it is left with are never written again.

    Without `keep`, a narrow cache is dropped, since widening it would take more memory than it did.
    """
    keep = keep or layer.loose is not None or layer.buffers[0].dtype == layer.form[2]
    states = {"keys": layer.keys if keep else None, "values": layer.values if keep else None}
    for name in _OWN:
        delattr(layer, name)
    layer.__class__ = layer.usual
    vars(layer).update(states)
