"""Sums up one matrix's inputs, and solves it. `ranks` and `journal` each wrap this."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.bits import pack_bits, unpack_bits
from qsubclass.calibration.samples import Sample
from qsubclass.layouts.base import CALIBRATED
from qsubclass.methods.base import Solution
from qsubclass.methods.hessian import Statistics
from qsubclass.pipeline.plan import Task


@dataclass(eq=False)
class Inputs:
    """What has been seen of a matrix's inputs. Matrices that read the same ones share it."""

    statistics: Statistics | None
    tokens: int = 0
    extremes: tuple[float, float] = (0.0, 0.0)


class Solved(NamedTuple):
    """One matrix's `Affine`. It waits on the CPU, its codes bit-packed, until all are solved."""

    solution: Solution
    tokens: int = 0
    extremes: tuple[float, float] = (0.0, 0.0)

    def affine(self, k: int, device: torch.device) -> Affine:
        stored = self.solution.affine.to(device)
        return replace(stored, codes=unpack_bits(stored.codes, stored.bits, k))


class Solver:
    """A matrix is a task and the number of one of its parts."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._inputs: dict[tuple[Task, int], Inputs] = {}
        self._last: tuple[object, Inputs] | None = None

    def observe(self, task: Task, part: int, samples: Iterable[Sample], as_before: bool) -> None:
        """Add to the matrix's statistics. `as_before`: the samples are those of the last call."""
        sums = task.config.wants_statistics
        static = task.config.activations in CALIBRATED
        wants = (sums, task.wants_references, static, task.token_weights)
        if as_before and self._last is not None and self._last[0] == wants:
            self._inputs[task, part] = self._last[1]
            return
        self.release()
        weight = self._weight(task, part).float()
        if (task, part) not in self._inputs:
            rotation = task.config.rotation_for(weight)
            statistics = Statistics(weight.shape[1], weight.device, rotation) if sums else None
            self._inputs[task, part] = Inputs(statistics)
        inputs = self._inputs[task, part]
        for sample in samples:
            inputs.tokens += len(sample.inputs)
            if static:
                low, high = (bound.item() for bound in sample.inputs.aminmax())
                inputs.extremes = (min(low, inputs.extremes[0]), max(high, inputs.extremes[1]))
            if inputs.statistics is None:
                continue
            sample = sample.weighted(task.token_weights)
            if not task.wants_references:
                inputs.statistics.add(sample.inputs)
            elif sample.stream is None:
                inputs.statistics.add(sample.inputs, sample.reference)
            else:
                inputs.statistics.add_with_stream(weight, *sample[1:5])  # type: ignore[arg-type]
        self._last = (wants, inputs)

    def release(self) -> None:
        """Free the last statistics, which the next matrix then cannot share."""
        self._last = None

    def take(self, task: Task, part: int) -> Inputs:
        """What was observed of the matrix since it was last taken."""
        return self._inputs.pop((task, part), Inputs(None))

    def solve(self, task: Task, part: int) -> Solved:
        inputs = self.take(task, part)
        return Solved(
            self._solve_rows(task, part, inputs, slice(None)), inputs.tokens, inputs.extremes
        )

    def _solve_rows(self, task: Task, part: int, inputs: Inputs, rows: slice) -> Solution:
        weight = self._weight(task, part)
        try:
            solution = task.config.solve(weight, inputs.statistics, rows)
        except OverflowError as error:
            raise ValueError(f"{task.label(part)}: {error}") from None
        affine = replace(solution.affine, codes=pack_bits(solution.affine.codes, task.config.bits))
        return solution._replace(affine=affine if weight.is_meta else affine.to("cpu"))

    def _weight(self, task: Task, part: int) -> Tensor:
        values = task.weight.values(part)
        return values if values.is_meta else values.to(self._device or task.weight.device)
