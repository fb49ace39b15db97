"""How long a run will take on a CPU, from its arithmetic and this machine's speed at that."""

import time

import torch

from qsubclass.kernels.dense import linear
from qsubclass.pipeline.plan import Plan

_OVERHEAD = 2.0
"""A run's time over that of its products, as measured on a model of 1.7B parameters"""
_WORTH_SAYING = 2e12


def operations(plan: Plan, tokens: int) -> float:
    total = 0.0
    for task in plan.tasks:
        n, k = task.shape
        # The search for grids is as slow as about this many operations for each weight.
        total += task.weight.parts * n * k * 4000 * task.config.wants_statistics
        if task.needs_data:
            forwards = 0 if task.is_head else 1 + task.wants_references + task.wants_gradients / 2
            sums = k * k * (0.6 + task.wants_references * min(1, 2 * n / k))
            total += 2 * tokens * (forwards * n * k + sums / 2)  # siblings share theirs
            total += task.weight.parts * (k**3 * 1.5 + 5 * n * k * k)
    return total


def forecast(plan: Plan, tokens: int, device: torch.device) -> str | None:
    """Words such as "about 20 minutes", for a run that is long enough to be announced."""
    if device.type != "cpu" or (work := operations(plan, tokens)) < _WORTH_SAYING:
        return None
    x, seconds = torch.ones(1024, 1024, device="cpu"), []
    for _ in range(3):
        started = time.perf_counter()
        linear(x, x, rough=True)
        seconds.append(time.perf_counter() - started)
    minutes = max(1, round(_OVERHEAD * work / (2 * 1024**3) * min(seconds) / 60))
    return f"about {minutes} minute{'s' * (minutes > 1)}"
