"""The measure step: which tokens matter to each task, and what its errors will cost."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn

from qsubclass.bits import round_up
from qsubclass.calibration.batches import Batch
from qsubclass.calibration.gradients import Gradients, measure_gradients
from qsubclass.calibration.offload import OffloadBudget
from qsubclass.calibration.samples import Sample
from qsubclass.calibration.scheduler import Pass
from qsubclass.calibration.weights import MatrixId, Weight
from qsubclass.diagnostics import first_line, progress, warn_once
from qsubclass.methods.costs import amplification, coherent_cost, cost_at_4_bits
from qsubclass.methods.hessian import Statistics
from qsubclass.pipeline.allocate import Options
from qsubclass.pipeline.memory import count_tokens
from qsubclass.pipeline.plan import Plan, Task
from qsubclass.pipeline.ranks import Ranks

_TOKENS, _LEAST_BATCHES = 2048, 4
_MOST_COLUMNS = 1024
"""In one Hessian. So few tokens could not pin down a wider one, so a layer may have several."""


class Findings(TypedDict):
    """By the weights' names. It is JSON, and the same on every rank."""

    tokens: dict[str, list[tuple[int, float]]]
    """How many times the tokens at these positions count"""
    costs: dict[str, list[float]]
    """An automatic task's cost at 4 bits, for each of its group sizes"""
    other_uses: dict[str, str]
    """The op that reads a weight which is neither a linear map nor a table"""


def informed(plan: Plan, findings: Findings) -> Plan:
    """The plan with its tokens' weights, and without the automatic tasks that have other uses."""
    tasks = [
        replace(task, token_weights=dict(findings["tokens"].get(task.weight.name, ())))
        if task.config.wants_token_weights
        else task
        for task in plan.tasks
    ]
    uses = {t: findings["other_uses"].get(t.weight.name) for t in tasks if not t.weight.read}
    reasons = {task: other_use(op) for task, op in uses.items() if op and task.automatic}
    return replace(plan, tasks=tasks).without(reasons)


def other_use(op: str) -> str:
    return f"the model reads it with {op}, not as a linear map"


def measure(
    model: nn.Module,
    plan: Plan,
    batches: list[Batch],
    device: torch.device | None,
    budget: OffloadBudget,
    ranks: Ranks,
) -> Findings:
    some = _spread(batches, _TOKENS // ranks.count)
    mine = _measure(model, plan, some, device, budget, ranks) if some else {}
    everyone, merged = ranks.gather(mine), dict[str, Any](tokens={}, costs={}, other_uses={})
    for kind, values in merged.items():
        for name in dict.fromkeys(name for found in everyone for name in found.get(kind, ())):
            known = [found[kind][name] for found in everyone if name in found.get(kind, ())]
            values[name] = (
                list(map(fmean, zip(*known, strict=True))) if kind == "costs" else known[0]
            )
    return cast(Findings, merged)


def _spread(batches: list[Batch], tokens: int) -> list[Batch]:
    """Batches from all over the data, with about so many tokens."""
    share = tokens / max(count_tokens(batches), 1)
    count = min(len(batches), max(_LEAST_BATCHES, round(share * len(batches))))
    return [batches[index * len(batches) // count] for index in range(count)]


def _measure(
    model: nn.Module,
    plan: Plan,
    batches: list[Batch],
    device: torch.device | None,
    budget: OffloadBudget,
    ranks: Ranks,
) -> dict[str, Any]:
    weights = [task.weight for task in plan.tasks]
    try:
        with progress("Measuring gradients", len(batches), "batch", ranks.rank > 0) as bar:
            ticking = (batch for batch in batches if bar.update() or True)
            gradients = measure_gradients(model, ticking, weights, device, budget)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, NotImplementedError) as error:
        cause = first_line(error)
        warn_once(
            f"the model has no usable gradient ({cause}), so its layers are judged by the errors "
            "of their own outputs, which is less accurate."
        )
        gradients = None
    found = gradients.products if gradients else {}
    tokens = {w: found[w, 0].token_weights() for w in weights if w.parts == 1 and (w, 0) in found}
    result: dict[str, Any] = {"tokens": {w.name: list(tokens[w].items()) for w in tokens}}
    auto = {t.weight: t for t in plan.tasks if t.automatic}
    if not auto:
        return result

    linear = [task.weight for task in plan.tasks if not task.is_table]
    with progress("Measuring costs", sum(w.parts for w in linear), "matrix", ranks.rank > 0) as bar:
        observer = _Costs(auto, Options(plan), gradients, tokens, device, bar.update)
        calibration = Pass(
            model, batches, linear, observer, heads=plan.heads, device=device, budget=budget
        )
        calibration.run()
    unused = {
        w.name: op
        for w, op in calibration.tracker.other_uses.items()
        if w not in calibration.reached
    }
    for weight, task in auto.items():
        if gradients and weight in gradients.lookups:
            observer.add_lookup(task, gradients.lookups[weight] / (2 * gradients.outputs))
        elif gradients and task.is_table and weight in gradients.other_uses:
            unused[weight.name] = gradients.other_uses[weight]
    return result | {"costs": observer.costs, "other_uses": unused}


@dataclass
class _Costs:
    """Observes the float model: it factors each Hessian as GPTQ would, and solves nothing."""

    tasks: dict[Weight, Task]
    options: Options
    gradients: Gradients | None
    token_weights: dict[Weight, dict[int, float]]
    device: torch.device | None
    advance: Callable[[], object]
    costs: dict[str, list[float]] = field(default_factory=dict)
    """By name, in the order of `group_sizes`"""
    _open: dict[MatrixId, list[Statistics]] = field(default_factory=dict)
    _last: tuple[Any, list[Statistics]] | None = None
    _pulls: dict[MatrixId, list[Tensor]] = field(default_factory=dict)
    _lookups: dict[Weight, tuple[Tensor, float]] = field(default_factory=dict)
    """Of a tied table: its values as they will be stored, and its `amplification`"""

    def observe(self, matrix: MatrixId, samples: Iterable[Sample], as_before: bool) -> None:
        weight, by_position = matrix[0], self.token_weights.get(matrix[0], {})
        if as_before and self._last is not None and self._last[0] == by_position:
            self._open[matrix] = self._last[1]
            for sample in samples:
                self._pull(matrix, sample)
            return
        self._last = None
        if weight in self.tasks:
            spans = _spans(weight.matrix(0).shape[1])
            if matrix not in self._open:
                device = self.device or weight.device
                self._open[matrix] = [Statistics(span.stop - span.start, device) for span in spans]
            for sample in samples:
                inputs = sample.weighted(by_position).inputs
                for statistics, span in zip(self._open[matrix], spans, strict=True):
                    statistics.add(inputs[:, span].contiguous())
                self._pull(matrix, sample)
            self._last = by_position, self._open[matrix]

    def _pull(self, matrix: MatrixId, sample: Sample) -> None:
        """Keep Σ_t x_t·(g_t's mixes), if the backward pass saw the same tokens."""
        gradient = self.gradients.products.get(matrix) if self.gradients else None
        uses = gradient.mixed.get(sample.batch, []) if gradient else []
        if len(uses) == 1 and len(mixed := uses[0]) == len(sample.inputs):
            pull = sample.inputs.T @ mixed.to(sample.inputs) / mixed.shape[1] ** 0.5
            self._pulls.setdefault(matrix, []).append(pull)

    def settle(self, matrix: MatrixId) -> None:
        self.advance()
        pieces, task = self._open.pop(matrix, []), self.tasks.get(matrix[0])
        pulls = self._pulls.pop(matrix, [])
        if task is None or not any(statistics.is_lit for statistics in pieces):
            return
        gradient = self.gradients.products.get(matrix) if self.gradients else None
        if self.gradients and not (gradient and gradient.by_output.any()):
            return
        like, weight = self.options.like(task), self.replacement(matrix).float()
        stored, columns, size, unseen, coherent, amplified = [], [], 0.0, 0.0, 0.0, 0.0
        pulled = torch.cat(pulls, 1) if pulls else None
        for statistics, span in zip(pieces, _spans(weight.shape[1]), strict=True):
            values, pull = weight[:, span], None if pulled is None else pulled[span]
            if not statistics.is_lit:
                stored.append(values)
                columns.append(torch.zeros_like(values[0]))
                continue
            if rotation := like.rotation_for(values):
                values, pull = (
                    rotation.apply(values),
                    None if pull is None else rotation.apply(pull.T).T,
                )
            statistics.turn_(rotation)
            factor = statistics.factor(self.options.budget.like.damping)
            pivots = (factor.pivots - factor.ridge).maximum(factor.pivots / 50)  # damping is free
            stored.append(values)
            columns.append(pivots[factor.order.argsort()])
            unseen += factor.unseen
            coherent += 0 if pull is None else coherent_cost(factor, pull)
            if self.gradients is None:
                size += ((values @ statistics.hessian) * values).sum().item()
            elif matrix[0] in self.gradients.lookups:
                amplified += amplification(factor) * len(pivots) / weight.shape[1]
        pivots, weight = torch.cat(columns), torch.cat(stored, 1)
        # The pivots read low on two counts. They come from the very tokens that were fitted. And
        # they take tokens' errors to be independent, which those of alike frames of audio are not.
        factors = [unseen / (fitted := pivots.sum().item())]
        if self.gradients and gradient:
            rows = gradient.of_a_token(self.token_weights.get(matrix[0], ()))
            if independent := rows.sum().item() * fitted:
                factors.append(coherent / independent)
            rows = rows / (2 * self.gradients.outputs)
        else:
            rows = torch.full_like(weight[:, 0], 1 / max(size, 1e-30))
        if amplified:
            self._lookups[matrix[0]] = weight, amplified
        self._add(task, weight, rows * math.prod(max(x, 1) for x in factors), pivots)

    def replacement(self, matrix: MatrixId) -> Tensor:
        return matrix[0].values(matrix[1]).to(self.device or matrix[0].device)

    def add_lookup(self, task: Task, rows: Tensor) -> None:
        if task.weight in self._lookups:
            table, amplified = self._lookups.pop(task.weight)
        else:
            table, amplified = self.replacement((task.weight, 0)), 1.0
            if rotation := self.options.like(task).rotation_for(table):
                table = rotation.apply(table)
        share = amplified / table.shape[1]
        self._add(task, table, rows, torch.full(table.shape[1:], share, device=table.device))

    def _add(self, task: Task, values: Tensor, rows: Tensor, columns: Tensor) -> None:
        sizes = self.options.group_sizes(task)
        new = cost_at_4_bits(values, rows.to(columns), columns, sizes).values()
        old = self.costs.get(task.weight.name, [0.0] * len(new))
        self.costs[task.weight.name] = [a + b for a, b in zip(old, new, strict=True)]


def _spans(k: int) -> list[slice]:
    """Runs of columns, of about one length, that cut through no usual block."""
    length = round_up(-(-k // -(-k // _MOST_COLUMNS)), 256)
    return [slice(start, min(start + length, k)) for start in range(0, k, length)]
