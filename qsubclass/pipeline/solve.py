"""The solve step: a calibration pass feeds the solver. It does not touch the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qsubclass.calibration.offload import OffloadBudget
from qsubclass.calibration.samples import Sample
from qsubclass.calibration.scheduler import Pass
from qsubclass.calibration.weights import MatrixId, Weight
from qsubclass.diagnostics import listed, progress, warn_once
from qsubclass.pipeline.data import Data
from qsubclass.pipeline.journal import ResumingSolver
from qsubclass.pipeline.measure import other_use
from qsubclass.pipeline.plan import Plan, Task
from qsubclass.pipeline.ranks import Ranks
from qsubclass.pipeline.solver import Solved, Solver
from qsubclass.tensor.dtensor import is_dtensor


def solve(
    model: nn.Module,
    plan: Plan,
    data: Data,
    solver: Solver | ResumingSolver,
    device: torch.device | None,
    budget: OffloadBudget,
    ranks: Ranks,
) -> tuple[Plan, dict[str, list[Solved]]]:
    """The plan without what turns out to be no linear map, and each task's matrices by name."""
    total = sum(task.weight.parts for task in plan.tasks)
    with progress("Quantizing", total, "matrix", hide=ranks.rank > 0) as bar:
        observer = _Observer({t.weight: t for t in plan.tasks}, solver, device, bar.update)
        if calibrated := data.source in ("given", "self-sampled"):
            # What needs no data is solved first, so that the other layers can repair its error.
            ready = [t for t in plan.tasks if not t.needs_data and t.weight.transposed is not None]
            for task in ready:
                observer.finish(task)
            done = set(ready)
            calibration = Pass(
                model,
                data.batches,
                [task.weight for task in plan.tasks if task not in done],
                observer,
                settled=[task.weight for task in ready],
                heads=plan.heads,
                references=any(task.wants_references for task in plan.tasks),
                device=device,
                budget=budget,
                gather=ranks.gather,
            )
            calibration.run()
            plan = plan.without(_other_uses(plan, calibration))
        solutions = {task.weight.name: observer.finish(task) for task in plan.tasks}
    needy = (t.weight.name for t in plan.tasks if t.config.wants_statistics and t.needs_data)
    unseen = [name for name in needy if all(s.solution.damping is None for s in solutions[name])]
    if calibrated and unseen:
        warn_once(f"no calibration data reached {listed(unseen, 1)}: solved without data.")
    return plan, solutions


@dataclass
class _Observer:
    """Hands what the pass sees to the solver, and keeps the results."""

    tasks: dict[Weight, Task]
    solver: Solver | ResumingSolver
    device: torch.device | None
    advance: Callable[[], object]
    solved: dict[MatrixId, Solved] = field(default_factory=dict)

    def observe(self, matrix: MatrixId, samples: Iterable[Sample], as_before: bool) -> None:
        self.solver.observe(self.tasks[matrix[0]], matrix[1], samples, as_before)

    def settle(self, matrix: MatrixId) -> None:
        if matrix not in self.solved:
            self.advance()
        self.solved[matrix] = self.solver.solve(self.tasks[matrix[0]], matrix[1])

    def replacement(self, matrix: MatrixId) -> Tensor:
        weight, part = matrix
        k = weight.matrix(part).shape[1]
        return self.solved[matrix].affine(k, self.device or weight.device).dequantize()

    def finish(self, task: Task) -> list[Solved]:
        """The task's matrices. Those that no batch reached are solved now, without data."""
        self.solver.release()
        weight = task.weight
        weight.transposed = task.transposed
        parts = () if is_dtensor(weight.tensor) else range(weight.parts)  # `pack` rounds shards
        for part in parts:
            if (weight, part) not in self.solved:
                self.settle((weight, part))
        return [self.solved[weight, part] for part in parts]


def _other_uses(plan: Plan, calibration: Pass) -> dict[Task, str]:
    reasons = {}
    for task in plan.tasks:
        weight, op = task.weight, calibration.tracker.other_uses.get(task.weight)
        write = calibration.tracker.writes.get(weight)
        if (op or write) and weight.read:
            raise ValueError(
                f"the model reads {weight.name!r} with {op or write}, so it cannot be streamed: "
                f"leave it out with a config such as {{{weight.name!r}: None, '*': ...}}"
            )
        if write:
            reasons[task] = f"the model changes it with {write}"
        elif op and task.needs_data and weight not in calibration.reached:
            reasons[task] = other_use(op)
    return reasons
