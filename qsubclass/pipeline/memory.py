"""How much memory and disk a run will take, known before it starts."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from qsubclass.calibration.batches import Batch
from qsubclass.calibration.multitensor import tensors_in
from qsubclass.calibration.offload import OffloadBudget
from qsubclass.diagnostics import format_size
from qsubclass.formats.base import Header
from qsubclass.formats.native import Native
from qsubclass.formats.sizes import matrix_bytes
from qsubclass.methods.base import rows_at_once
from qsubclass.pipeline.plan import Plan, Task, unstreamed
from qsubclass.storage.reading import PathLike

_PROCESS = 600 << 20  # Python, torch and transformers


@dataclass(frozen=True)
class Estimate:
    """Bytes of CPU memory."""

    resident: int
    """The process, and the float weights that are not streamed"""
    packed: int
    solver: int
    """The Hessian and the working copies of the most demanding matrix"""
    lanes: int
    """The activations of every batch, which can spill to disk"""

    @property
    def least(self) -> int:
        return self.resident + self.packed + self.solver

    @property
    def total(self) -> int:
        return self.least + self.lanes

    def room_for_lanes(self, memory: int, work_dir: PathLike | None) -> int:
        """How much of `memory` the lanes may take. Raises if memory or disk is too small."""
        if self.least > memory:
            raise MemoryError(
                f"this run needs about {format_size(self.least)} even with its activations on "
                f"disk, but may use {format_size(memory)}: {format_size(self.resident)} for the "
                f"process and float weights, {format_size(self.packed)} for the result and "
                f"{format_size(self.solver)} for the solver. Stream the model with "
                'quantize_pretrained, solve with device="cuda", or allow more memory.'
            )
        spilled = max(0, self.total - memory)
        check_disk(spilled + (self.packed if work_dir else 0), work_dir)
        return memory - self.least


def check(
    model: nn.Module,
    plan: Plan,
    batches: list[Batch],
    device: torch.device | None,
    memory: int | None,
    work_dir: PathLike | None,
) -> OffloadBudget:
    """What is left for activations. Raises if the run will not fit in memory or on disk."""
    if memory is None:
        if work_dir is not None:
            check_disk(estimate(model, plan.tasks, 0, False).packed, work_dir)
        return OffloadBudget(None, work_dir)
    on_cpu = (device or next(model.parameters()).device).type != "cuda"
    needs = estimate(model, plan.tasks, count_tokens(batches), on_cpu)
    return OffloadBudget(needs.room_for_lanes(memory, work_dir), work_dir)


def estimate(model: nn.Module, tasks: list[Task], tokens: int, solves_on_cpu: bool) -> Estimate:
    """For `tokens` calibration tokens on this rank."""
    held = [p for p in unstreamed(model, tasks).values() if p.device.type != "cuda"]
    packed = solver = lanes = 0
    for task in tasks:
        weight, config = task.weight, task.config
        n, k = weight.matrix(0).shape
        solved = Header(n, k, config.scheme._replace(symmetric=False, activations=None, type=None))
        packed += weight.parts * matrix_bytes(solved, Native)
        working = 4 * (
            3 * n * k + 10 * min(n, rows_at_once(k)) * k + 7 * k * k * config.wants_statistics
        )
        solver = max(solver, working * solves_on_cpu + weight.tensor.nbytes)
        # At its widest, a block holds a few streams and two activations of its inner width.
        # The forwards end at a head, and a table's rows are no activations.
        inner = k if task.is_head or task.is_looked_up else max(n, k)
        width = (4 * min(n, k) + 2 * inner) * weight.tensor.itemsize
        lanes = max(lanes, width * tokens * (2 if task.wants_references else 1))
    return Estimate(_PROCESS + sum(p.nbytes for p in held), packed, solver, lanes)


def count_tokens(batches: list[Batch]) -> int:
    """Token ids count one each, and float inputs one a row."""
    return sum(
        max(
            tensor.shape[:-1].numel() if tensor.is_floating_point() else tensor.numel()
            for tensor in tensors_in((batch.args, batch.kwargs))
        )
        for batch in batches
    )


def check_disk(size: int, work_dir: PathLike | None) -> None:
    folder = Path(work_dir or tempfile.gettempdir()).expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    saved = sum(file.stat().st_size for file in folder.glob("rank-*/solved-*")) if work_dir else 0
    if size - saved > (free := shutil.disk_usage(existing).free):
        raise OSError(
            f"this run needs about {format_size(size - saved)} of disk in {folder}, which has "
            f"{format_size(free)} free: name a work_dir on a larger disk, or use less calibration"
        )


def machine_memory() -> int | None:
    """Four fifths of the machine's memory, or of its container's; None where that is unknown."""
    if not hasattr(os, "sysconf"):
        return None
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        size = min(size, int(text))
    return size * 4 // 5
