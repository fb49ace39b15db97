"""Calls a function just before a module's attributes are next read or written.

Python has no hook for that on one object, and a subclass would change what `type(module)` says. So
while a pass runs, and no longer, `nn.Module` has a `__getattribute__`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

_pending: dict[int, Callable[[], None]] = {}
_watchers: list[None] = []
_lock = threading.Lock()


def _getattribute(module: nn.Module, name: str) -> Any:
    if action := _pending.pop(id(module), None):
        action()
    return object.__getattribute__(module, name)


def on_next(module: nn.Module, action: Callable[[], None]) -> None:
    _pending[id(module)] = action


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[None]:
    """`on_next` works for these modules within the block."""
    with _lock:
        _watchers.append(None)
        nn.Module.__getattribute__ = _getattribute  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _pending.pop(id(module), None)
            _watchers.pop()
            if not _watchers:
                del nn.Module.__getattribute__
