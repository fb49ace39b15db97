"""One run: plan, measure and allocate, solve, pack, and only then change the model."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from qsubclass.diagnostics import announce, parse_size, usable_device
from qsubclass.formats.sizes import model_bytes
from qsubclass.pipeline import duration, journal, memory
from qsubclass.pipeline.allocate import allocate, check_budget
from qsubclass.pipeline.data import Sampler, read_data
from qsubclass.pipeline.install import check_installable, install
from qsubclass.pipeline.measure import informed, measure
from qsubclass.pipeline.pack import pack
from qsubclass.pipeline.plan import Filter, Plan, check_loaded, make_plan, warn_of_surprises
from qsubclass.pipeline.ranks import Ranks, SharedSolver
from qsubclass.pipeline.report import Report, float_heads
from qsubclass.pipeline.solve import solve
from qsubclass.pipeline.solver import Solver
from qsubclass.storage.reading import PathLike


@dataclass
class Options:
    """The arguments of `quantize_` that say how to do the work."""

    device: Any = None
    calibration: Any = None
    tokenizer: Any = None
    memory: Any = None
    work_dir: PathLike | None = None
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        self.memory = None if self.memory is None else parse_size(self.memory)
        self.device = None if self.device is None else usable_device(self.device)


class Stream(Protocol):
    """The source of a model that is on the meta device."""

    def attach(self, plan: Plan) -> None:
        """Give the plan's weights a way to read their values on demand."""

    def load_the_rest(self) -> None:
        """Replace every other tensor of the model by its values."""


def run(
    model: nn.Module,
    config: Any,
    filter_fn: Filter | None,
    options: Options,
    sampler: Sampler | None = None,
    stream: Stream | None = None,
) -> Report:
    """Quantize `model` in place. `sampler` writes calibration text where none is given."""
    started, ranks, device = time.perf_counter(), options.ranks, options.device
    # Tensors made under inference_mode could not be used outside it, nor have writes counted.
    with ranks.together(), torch.inference_mode(False), torch.no_grad():
        plan = _planned(model, config, filter_fn, stream)
        warn_of_surprises(plan)
        data = read_data(
            model, plan, options.calibration, options.tokenizer, sampler, ranks, options.memory
        )
        budget = memory.check(model, plan, data.batches, device, options.memory, options.work_dir)
        where, tokens = device or next(model.parameters()).device, memory.count_tokens(data.batches)
        if ranks.count == 1 and data.batches and (length := duration.forecast(plan, tokens, where)):
            announce(f"Quantizing {len(plan.tasks)} weights should take {length} here.")
        if stream:  # only now, since the run is known to fit
            stream.load_the_rest()
            plan = _planned(model, config, filter_fn, stream)
        if data.batches:
            check_loaded(model, plan)
        solver = SharedSolver(device, ranks) if ranks.count > 1 else Solver(device)
        resumed = journal.resuming(solver, model, plan, data.batches, options.work_dir, ranks)
        if isinstance(resumed, journal.ResumingSolver) and resumed.version == 1:
            plan = replace(plan, chooses_as_version_1=True)

        if any(task.wants_gradients for task in plan.tasks):
            step = partial(measure, model, plan, data.batches, device, budget, ranks)
            findings = step() if resumed is solver else resumed.remembered(step)  # type: ignore[union-attr]
            plan = informed(plan, findings)
            if plan.budgets:
                plan = allocate(model, plan, findings["costs"])
        plan, solutions = solve(model, plan, data, resumed, device, budget, ranks)
        warn_of_surprises(plan)  # the pass may have left more weights float
        packed = [pack(task, solutions.pop(task.weight.name)) for task in plan.tasks]

    float_bytes = install(model, plan, [tensor for tensor, _ in packed])
    return Report(
        layers=tuple(layer for _, layer in packed),
        skipped=plan.skipped,
        by_torchao={place.name: type(config).__name__ for place, config in plan.for_torchao},
        calibration=data.source,
        float_bytes=float_bytes,
        seconds=time.perf_counter() - started,
        float_heads=float_heads(model, plan),
        disk_bytes=model_bytes(model),
    )


def _planned(
    model: nn.Module, config: Any, filter_fn: Filter | None, stream: Stream | None
) -> Plan:
    plan = make_plan(model, config, filter_fn)
    check_installable(model, plan)
    plan = check_budget(model, plan)
    if stream:
        stream.attach(plan)
    return plan
