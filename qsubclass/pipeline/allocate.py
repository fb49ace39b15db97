"""The allocate step: gives each of `gptq_auto`'s tasks a width, a type and a group size."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median

import torch
from torch import nn

from qsubclass.affine import group_width
from qsubclass.diagnostics import format_size
from qsubclass.formats import DEFAULT
from qsubclass.formats.sizes import weight_bytes
from qsubclass.methods.base import Config
from qsubclass.methods.costs import Choice, cost_at_4_bits, relative_cost, share_out
from qsubclass.models.info import is_pretrained
from qsubclass.pipeline.pack import blank
from qsubclass.pipeline.plan import Plan, Task
from qsubclass.pipeline.roles import ROUTER
from qsubclass.runtimes import Grid, Saved, Target
from qsubclass.runtimes.base import SERVED_GROUPS
from qsubclass.tensor import AffineQuantizedTensor

_VERSION_1_GGUF = Grid(2, 256), Grid(3, 256), Grid(4, 32), Grid(6, 256), Grid(8, 32)
_replaced = functools.lru_cache(256)(replace)  # checking a config takes longer than choosing it


def check_budget(model: nn.Module, plan: Plan) -> Plan:
    """Leave float what the target cannot take, and raise if the budget is then too small."""
    if not plan.budgets:
        return plan
    options = Options(plan)
    reason = f"target={options.budget.target!r} does not take it"
    plan = plan.without({t: reason for t, grids in options.grids.items() if not grids}, unfit=False)
    layers = [task.layer for task in plan.tasks if task.automatic]
    if is_pretrained(model) and layers:
        saved = Saved(options.target.format.name, model, layers)
        plan = replace(plan, one_grid=any(x.needs_one_grid(saved) for x in options.target.runtimes))
    if (options := Options(plan)).grids:
        options.room(model)
    return plan


def allocate(model: nn.Module, plan: Plan, costs: Mapping[str, list[float]]) -> Plan:
    """`costs` are those that `measure` found: at 4 bits, for each of a task's group sizes."""
    options = Options(plan)
    unmeasured = (task for task in options.grids if task.weight.name not in costs)
    guesses = {t.weight.name: _relative_errors(t, options.group_sizes(t)) for t in unmeasured}
    # A layer that the data or the gradient never reached is taken for a usual one. A layer of zeros
    # costs nothing, and says nothing of the others.
    if guesses and (known := [own[-1] for own in costs.values() if own[-1]]):
        usual = median(known)
        guesses = {name: [usual * c / (own[-1] or 1) for c in own] for name, own in guesses.items()}
    return options.choose(model, {**guesses, **costs})


def preview(model: nn.Module, plan: Plan) -> Plan:
    """Ordinary configs that fill the budget, as if every weight mattered alike. Reads no values."""
    if not plan.budgets:
        return plan
    options, costs = Options(check_budget(model, plan)), {}
    for task in options.grids:
        widths = [group_width(task.shape[1], size) for size in options.group_sizes(task)]
        # The square of the largest of n normal values grows as log n.
        costs[task.weight.name] = [task.weight.tensor.numel() * math.log1p(n) for n in widths]
    return options.choose(model, costs)


class Options:
    """The grids that a plan's automatic tasks may get, and the bytes that each would take."""

    def __init__(self, plan: Plan) -> None:
        (self.budget,), self.plan = plan.budgets, plan
        as_before = plan.chooses_as_version_1 and not self.budget.target
        format = self.budget.format or (DEFAULT if as_before else None)
        self.target = Target(self.budget.target, format, self.budget)
        self.grids = {task: self._grids(task) for task in plan.tasks if task.automatic}

    def like(self, task: Task) -> Config:
        """The task's config, but for its grid."""
        budget, target = self.budget, self.target
        on_cuda = task.weight.device.type == "cuda"
        rotate = target.is_ours and not on_cuda if budget.rotate is None else budget.rotate
        signed = budget.like.signed_scales and target.signed_scales
        like = _replaced(budget.like, signed_scales=signed, rotate=rotate)
        if rotate and not target.is_ours and not target.grids(replace(task, config=like).layer):
            return _replaced(like, rotate=False)
        return like

    def _grids(self, task: Task) -> list[Grid]:
        if self.plan.chooses_as_version_1 and self.target.format.name == "gguf":
            return [grid for grid in _VERSION_1_GGUF if task.shape[1] % grid.group_size == 0]
        grids = self.target.grids(replace(task, config=self.like(task)).layer)
        if task.weight.device.type == "cuda":
            return [grid for grid in grids if not grid.type and grid.group_size in SERVED_GROUPS]
        return grids

    def group_sizes(self, task: Task) -> list[int]:
        return sorted({grid.group_size for grid in self.grids[task]})

    def choose(self, model: nn.Module, costs: Mapping[str, list[float]]) -> Plan:
        def cost(task: Task, grid: Grid) -> float:
            index = self.group_sizes(task).index(grid.group_size)
            if self.plan.chooses_as_version_1:
                return costs[task.weight.name][index] * 4.0 ** (4 - grid.bits)
            return costs[task.weight.name][index] * relative_cost(self._config(task, grid))

        if not self.grids:
            return self.plan
        choices = [
            [Choice(size, sum(cost(task, grid) for task in tasks)) for grid, size in sizes.items()]
            for tasks, sizes in self._units
        ]
        chosen, indices = {}, share_out(choices, self.room(model))
        for (tasks, sizes), index in zip(self._units, indices, strict=True):
            grid = list(sizes)[index]
            for task in tasks:
                config = self._config(task, grid)
                chosen[task] = replace(task, config=config, cost=cost(task, grid), automatic=False)
        return replace(self.plan, tasks=[chosen.get(task, task) for task in self.plan.tasks])

    @functools.cached_property
    def _units(self) -> list[tuple[list[Task], dict[Grid, int]]]:
        """The tasks that get one grid together, and their bytes on each that suits them all."""
        units: dict[str, list[Task]] = {}
        for task in self.grids:
            name = "" if self.plan.one_grid else self.target.joined_name(task.weight.name)
            units.setdefault(name, []).append(task)

        def sizes(tasks: list[Task]) -> dict[Grid, int]:
            grids = sorted(
                set.intersection(*(set(self.grids[task]) for task in tasks)), key=Grid.rank
            )
            return {
                g: sum(self._bytes(task, self._config(task, g)) for task in tasks) for g in grids
            }

        return [(tasks, sizes(tasks)) for tasks in units.values()]

    def _config(self, task: Task, grid: Grid) -> Config:
        return _replaced(self.like(task), **grid._asdict())

    def _bytes(self, task: Task, config: Config) -> int:
        """What the task's tensor will take, with padding."""
        weight, format = blank(task, config), self.target.format
        return weight_bytes(weight, format) if format.sets_the_budget else weight.nbytes

    def room(self, model: nn.Module) -> int:
        """Bytes of the budget that are left for the automatic tasks. Raises if they cannot fit."""
        budget, plan = self.budget, self.plan
        tensors: dict[int, torch.Tensor] = {id(t): t for t in model.parameters()}
        count = sum(tensor.numel() for tensor in tensors.values())
        if budget.size is not None:
            state = model.state_dict(keep_vars=True).values()
            tensors |= {id(t): t for t in state if torch.is_tensor(t)}
        for task in plan.tasks:
            tensors.pop(id(task.weight.tensor), None)
        dtypes = {
            id(tensor): self.target.format.vector_dtype
            for name, tensor in model.named_parameters()
            if tensor.dim() < 2 or plan.skipped.get(name.removesuffix(".weight")) == ROUTER
        }
        fixed = sum(_kept_bytes(t, dtypes.get(i) or budget.float_dtype) for i, t in tensors.items())
        fixed += sum(self._bytes(task, task.config) for task in plan.tasks if not task.automatic)
        limit = budget.size or int((budget.mean_bits or 0) * count / 8)
        least = fixed + sum(min(sizes.values()) for _, sizes in self._units)
        if least > limit:
            asked = f"size={budget.size:,} bytes" if budget.size else f"bits={budget.mean_bits}"
            raise ValueError(
                f"{asked} cannot be met. The least is {least:,} bytes ({format_size(least)}), or "
                f"{-(-800 * least // count) / 100} bits a parameter; {format_size(fixed)} of that "
                "is what stays float or has a config of its own."
            )
        return limit - fixed


def _kept_bytes(tensor: torch.Tensor, dtype: torch.dtype | None) -> int:
    plain = tensor.is_floating_point() and not isinstance(tensor, AffineQuantizedTensor)
    return tensor.numel() * dtype.itemsize if dtype and plain else tensor.nbytes


def _relative_errors(task: Task, sizes: list[int]) -> list[float]:
    """Without data, each layer's relative error counts alike."""
    weight = task.weight
    totals = torch.zeros(len(sizes), dtype=torch.float64, device="cpu")
    for part in range(weight.parts):
        values = weight.values(part)
        if values.is_meta:
            return [1.0] * len(sizes)
        (n, k), norm = values.shape, values.float().square().sum().clamp(min=1e-30)
        costs = cost_at_4_bits(values, (1 / norm).expand(n), norm.new_ones(k), sizes)
        totals += totals.new_tensor(list(costs.values())) / weight.parts
    return totals.tolist()
