"""What a job will write and take, from shapes alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsubclass.diagnostics import format_size
from qsubclass.pipeline.pack import blank
from qsubclass.pipeline.plan import Plan
from qsubclass.storage.reading import TensorFiles
from qsubclass.tensor import modules


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What `Job.run` would do. It prints as `--dry-run` does."""

    format: str
    weights: int
    widths: str
    disk_bytes: int
    source_bytes: int
    memory_bytes: int
    least_memory_bytes: int
    """With the activations on disk"""
    streamed: bool
    readers: list[str]
    cautions: list[str]

    def __str__(self) -> str:
        lines = [
            f"Would quantize {self.weights} weights, and save them as {self.format}.",
            f"Size: about {format_size(self.disk_bytes)} on disk, from "
            f"{format_size(self.source_bytes)}.",
            f"Widths: {self.widths}.",
            f"Memory: about {format_size(self.memory_bytes)}, or "
            f"{format_size(self.least_memory_bytes)} with activations on disk."
            + " The model would be streamed."
            * self.streamed,
            f"Readers: {', '.join(self.readers)}.",
        ]
        return "\n".join([*lines, *(f"Caution: {caution}." for caution in self.cautions)])


def planned_state(
    model: Any, plan: Plan, dtype: torch.dtype, source: TensorFiles | None = None
) -> dict[str, Tensor]:
    """The state dict once `plan` is carried out and the model is in `dtype`, on the meta device.

    A tensor that has another dtype in `source` may not narrow.
    """
    if plan.for_torchao:
        raise TypeError("a checkpoint holds only qsubclass's configs, and not torchao's")
    tensors = model.state_dict(keep_vars=True)
    packed = {id(task.weight.tensor): blank(task, task.config) for task in plan.tasks}
    for names in modules.tied_names(tensors):
        tensor, entry = tensors[names[0]], source and source.entries.get(names[0])
        narrows = isinstance(tensor, torch.nn.Parameter) and (not entry or entry.dtype == dtype)
        empty = torch.empty_like(tensor, dtype=dtype if narrows else None, device="meta")
        tensors.update(dict.fromkeys(names, packed.get(id(tensor), empty)))
    return tensors
