"""Offloads a suspended forward's activations: to the CPU, and past a budget, to disk."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from qsubclass.calibration.upstream import view_base

_MOST_SAVED = 1 << 30
_Location = UntypedStorage | tuple[int, int]  # a copy on the CPU, or (offset, size) in the file


@dataclass
class OffloadBudget:
    """The CPU memory that all suspended forwards share."""

    free_bytes: int | None = None  # None for no limit
    folder: str | os.PathLike | None = None  # for what does not fit; by default a temporary one


def trim_heap() -> None:
    """Give freed memory back to the system: glibc keeps its fragments, and they add up."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class _SpillFile:
    """It has no name, so even a kill leaves nothing behind."""

    def __init__(self, budget: OffloadBudget) -> None:
        self._folder = Path(budget.folder or tempfile.gettempdir()).expanduser()
        self._file: Any = None

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def write(self, storage: UntypedStorage) -> tuple[int, int]:
        # A copy, since handing NumPy a storage fixes its size for good.
        data = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
        data.untyped_storage().copy_(storage)
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data.numpy().data)
            self._file.flush()
        except OSError as error:
            raise OSError(f"activations could not be spilled to {self._folder}: {error}") from error
        return offset, len(data)

    def read(self, place: tuple[int, int]) -> UntypedStorage:
        data = torch.empty(place[1], dtype=torch.uint8, device="cpu")
        self._file.seek(place[0])
        self._file.readinto(data.numpy().data)
        return data.untyped_storage()

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()


class Offloader:
    """Moves one forward's activations away and back.

    It empties and refills their storages in place, so the forward's references and views hold.
    """

    def __init__(self, budget: OffloadBudget) -> None:
        self._budget = budget
        self._taken = 0  # bytes of the budget
        self._tracked: WeakSet[UntypedStorage] = WeakSet()
        self._offloaded: WeakKeyDictionary[UntypedStorage, _Location] = WeakKeyDictionary()
        self._file = _SpillFile(budget)

    def track(self, tensor: Tensor, inputs: list[Tensor]) -> None:
        """Offload an op's result from now on, unless its memory is that of an input."""
        if (tensor.is_cuda or self._budget.free_bytes is not None) and _has_storage(tensor):
            storage = tensor.untyped_storage()
            if not any(_has_storage(t) and t.untyped_storage() is storage for t in inputs):
                self._tracked.add(storage)

    def offload(self) -> None:
        budget = self._budget
        for storage in [one for one in self._tracked if one.resizable() and one.nbytes()]:
            if budget.free_bytes is not None:
                if storage.nbytes() > budget.free_bytes:
                    self._offloaded[storage] = self._file.write(storage)
                    storage.resize_(0)
                    continue
                budget.free_bytes -= storage.nbytes()
                self._taken += storage.nbytes()
            if storage.device.type != "cpu":
                self._offloaded[storage] = storage.cpu()
                storage.resize_(0)
        if self._file.is_open:
            trim_heap()

    def restore(self) -> None:
        for storage in list(self._offloaded):
            values = self._values(storage)
            storage.resize_(values.nbytes())
            storage.copy_(values)
            del self._offloaded[storage]
        if self._budget.free_bytes is not None:
            self._budget.free_bytes += self._taken
            self._taken = 0
        self._file.close()

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor's values, wherever they now are."""
        if not _has_storage(tensor) or tensor.untyped_storage() not in self._offloaded:
            return tensor
        values = self._values(tensor.untyped_storage())
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _values(self, storage: UntypedStorage) -> UntypedStorage:
        place = self._offloaded[storage]
        return place if isinstance(place, UntypedStorage) else self._file.read(place)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


class Shelf:
    """Keeps tensors for later: in memory while there is `room`, and then on disk."""

    def __init__(self, budget: OffloadBudget, room: int | None) -> None:
        self._room, self._file = room, _SpillFile(budget)

    def put(self, tensor: Tensor) -> Any:
        weight = isinstance(tensor, nn.Parameter) or isinstance(view_base(tensor), nn.Parameter)
        if weight or not tensor.is_cpu or type(tensor) is not Tensor or self._room is None:
            return tensor
        self._room -= tensor.nbytes
        if self._room >= 0:
            return tensor.detach()
        values = tensor.detach().clone()  # dense, and in the order that a backward expects
        return self._file.write(values.untyped_storage()), values.to("meta")

    def take(self, kept: Any) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        place, like = kept
        values = torch.empty(0, dtype=like.dtype, device="cpu")
        return values.set_(self._file.read(place), 0, like.shape, like.stride())

    def close(self) -> None:
        self._file.close()


@contextmanager
def saved_within(budget: OffloadBudget) -> Iterator[None]:
    """What autograd saves for a backward pass in this block waits on disk, past the budget.

    It is read only once, so even a large budget keeps little of it.
    """
    if budget.free_bytes is None:
        yield
        return
    shelf = Shelf(budget, min(budget.free_bytes, _MOST_SAVED))
    with closing(shelf), saved_tensors_hooks(shelf.put, shelf.take):
        yield
