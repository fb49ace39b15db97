"""A run's calibration data: the user's, the model's own text, or none."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from qsubclass.calibration.batches import Batch, is_empty, read_batches
from qsubclass.calibration.sequences import with_decoder_inputs
from qsubclass.calibration.text import text_batches
from qsubclass.diagnostics import warn_once
from qsubclass.models.info import fitting_length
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
) -> Data:
    needy = [task for task in plan.tasks if task.needs_data or task.wants_gradients]
    if not needy:
        return Data([], "not needed")
    if len(set(ranks.gather(calibration is None))) > 1:
        raise ValueError("calibration= must be given on every rank or on none; it may be []")
    if calibration is not None:
        if tokenizer is not None:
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
        if task.config.activations == "int8_static":
            raise ValueError(
                f"{task.weight.name!r} has static activation scales, which need data: pass "
                "calibration=..., or use int8_dynamic()"
            )
    warn_once(
        "GPTQ has no data, so it falls back to its data-free solution. For full accuracy, pass "
        "calibration= a few batches of the model's inputs."
    )
    return Data([], "none")
