"""The processes that calibrate one model together, over torch.distributed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from qsubclass.methods.base import Solution
from qsubclass.pipeline.plan import Task
from qsubclass.pipeline.solver import Inputs, Solved, Solver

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


class SharedSolver(Solver):
    """Sums every rank's statistics, and solves this rank's share of each matrix's rows."""

    def __init__(self, device: torch.device | None, ranks: Ranks) -> None:
        super().__init__(device)
        self._ranks = ranks
        self._summed: WeakSet[Inputs] = WeakSet()

    def solve(self, task: Task, part: int) -> Solved:
        inputs, n = self.take(task, part), len(task.weight.matrix(part))
        if inputs not in self._summed:
            self._summed.add(inputs)
            self._sum(inputs, n)
        rows = self._ranks.share(n)
        if task.config.per_tensor:  # that scale depends on every row, so one rank takes them all
            rows = slice(0, n if self._ranks.rank == 0 else 0)
        mine = self._solve_rows(task, part, inputs, rows) if rows.stop > rows.start else None
        shares = [share for share in self._ranks.gather(mine) if share is not None]
        return Solved(Solution.cat(shares), inputs.tokens, inputs.extremes)

    def _sum(self, inputs: Inputs, n: int) -> None:
        statistics = inputs.statistics
        drifts = statistics.drifts if statistics else (False, False)
        states = self._ranks.gather((inputs.tokens, *inputs.extremes, *drifts))
        tokens, lows, highs, references, streams = zip(*states, strict=True)
        inputs.tokens, inputs.extremes = sum(tokens), (min(lows), max(highs))
        if statistics:
            statistics.tokens = inputs.tokens
            self._ranks.sum_(statistics.sums((any(references), any(streams)), n))


@contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankFailed(f"another rank has died or cannot be reached: {error}") from error
