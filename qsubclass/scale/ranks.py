"""The processes that calibrate one model together, over torch.distributed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank raised an exception, or was lost."""


class _Failure(NamedTuple):
    message: str


class Ranks:
    """A process group; without one, this process alone.

    Every exchange begins with a `gather`. So that is where the others wait when one rank fails,
    and it can hand them its error in place of what they expect.
    """

    def __init__(self, group: Any = None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be a group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD, not {group!r}"
            )
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _connection():
            dist.all_gather_object(values, value, self._group)
        for rank, one in enumerate(values):
            if isinstance(one, _Failure):
                raise RankFailed(f"rank {rank} failed with {one.message}")
        return values

    def sum_(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.count == 1:
            return
        on_gpu = dist.get_backend(self._group) == "nccl"
        staged = [(tensor, tensor.to("cuda" if on_gpu else "cpu")) for tensor in tensors]
        self.gather(None)
        with _connection():
            for tensor, copy in staged:
                dist.all_reduce(copy, group=self._group)
                tensor.copy_(copy)

    def share(self, size: int) -> slice:
        """This rank's part of `size` things. It may be empty."""
        return slice(size * self.rank // self.count, size * (self.rank + 1) // self.count)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Either every rank gets through this block, or every rank raises."""
        try:
            yield
        except RankFailed:
            raise
        except BaseException as error:
            with suppress(RankFailed):
                self.gather(_Failure(f"{type(error).__name__}: {error}"))
            raise
        self.gather(None)


@contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankFailed(f"another rank has died or cannot be reached: {error}") from error
