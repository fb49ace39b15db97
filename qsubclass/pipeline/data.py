"""A run's calibration data: the user's, the model's own text, or none."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from qsubclass.calibration.batches import Batch, Call, is_empty, read_batches
from qsubclass.calibration.multitensor import tensors_in
from qsubclass.calibration.recording import record
from qsubclass.calibration.sequences import with_decoder_inputs
from qsubclass.calibration.text import text_batches
from qsubclass.diagnostics import warn_once
from qsubclass.layouts.base import CALIBRATED
from qsubclass.models.info import fitting_length
from qsubclass.pipeline.memory import count_tokens, estimate, machine_memory
from qsubclass.pipeline.plan import Plan
from qsubclass.pipeline.ranks import Ranks

Sampler = Callable[[Ranks], list[Tensor]]


class Data(NamedTuple):
    batches: list[Batch]
    """This rank's, which may be none even though others have some"""
    source: str
    """As `Report.calibration` gives it"""


def read_data(
    model: nn.Module,
    plan: Plan,
    calibration: Any,
    tokenizer: Any,
    sampler: Sampler | None,
    ranks: Ranks,
    memory: int | None = None,
) -> Data:
    needy = [task for task in plan.tasks if task.needs_data or task.wants_gradients]
    if not needy:
        return Data([], "not needed")
    if len(set(ranks.gather(calibration is None))) > 1:
        raise ValueError("calibration= must be given on every rank or on none; it may be []")
    if calibration is not None:
        if callable(calibration) and not isinstance(calibration, Iterable):
            calibration = _recorded(model, plan, calibration, memory)
        elif tokenizer is not None:
            calibration = text_batches(calibration, tokenizer, length=fitting_length(model, 512))
        batches = read_batches(calibration)
        if all(ranks.gather(is_empty(batches))):
            raise ValueError(
                "calibration is empty: pass at least one batch (a generator can be read only "
                "once), or leave calibration= out"
            )
        return Data(with_decoder_inputs(model, batches, quiet=ranks.rank > 0), "given")
    if sampler:
        return Data(read_batches(sampler(ranks)), "self-sampled")
    if any(task.weight.read for task in plan.tasks):
        raise ValueError(
            "a streamed model cannot sample its own text: pass calibration=, or load the "
            "model and call quantize_"
        )
    for task in needy:
        if task.config.activations in CALIBRATED:
            raise ValueError(
                f"{task.weight.name!r} has static activation scales, which need data: pass "
                "calibration=..., or use int8_dynamic()"
            )
    warn_once(
        "GPTQ has no data, so it falls back to its data-free solution. For full accuracy, pass "
        "calibration= a few batches of the model's inputs."
    )
    return Data([], "none")


def _recorded(model: nn.Module, plan: Plan, function: Any, memory: int | None) -> list[Call]:
    """As many of the function's calls as leave their activations room in memory."""
    if any(task.weight.read for task in plan.tasks):
        raise ValueError("a streamed model cannot be used before it is quantized: pass batches")
    needs = estimate(model, plan.tasks, 1, True)

    def cost(call: Call) -> int:
        inputs = sum(tensor.nbytes for tensor in tensors_in((call.args, call.kwargs)))
        return inputs + needs.lanes * count_tokens([Batch(0, call.args, call.kwargs)])

    return record(model, function, cost, (memory or machine_memory() or 1 << 33) - needs.least)
