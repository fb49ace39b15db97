"""Which of a model's weights to quantize, and with which config."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.calibration.upstream import is_offloading
from qsubclass.calibration.weights import Weight
from qsubclass.diagnostics import listed, warn_once
from qsubclass.formats.base import Header, Layer
from qsubclass.layouts.base import CALIBRATED
from qsubclass.methods.base import Config, Request
from qsubclass.methods.budget import Budget
from qsubclass.pipeline.roles import (
    EMBEDDING,
    HEAD,
    Place,
    Roles,
    as_weight,
    is_convolution,
)
from qsubclass.pipeline.rules import check_patterns, matches, names, read_rules
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.dtensor import is_dtensor
from qsubclass.tensor.modules import is_conv1d

Filter = Callable[[nn.Module, str], bool]

_NOT_LINEAR = "not the weight of a linear layer"
_CONVOLUTION = "convolutions are not quantized"


@dataclass(frozen=True, eq=False)
class Task:
    """A weight to quantize, and every place that holds it."""

    weight: Weight
    config: Config
    places: list[Place]
    is_head: bool = False
    automatic: bool = False
    """Whether the plan's budget is yet to choose its width and group size"""
    token_weights: dict[int, float] = field(default_factory=dict)
    """How many times the tokens at these positions count"""
    cost: float | None = None
    """What `gptq_auto` expects its error to add to the model's"""
    overruled: str | None = None
    """The role for which it would have stayed float, had `filter_fn` not accepted it"""

    @property
    def shape(self) -> tuple[int, int]:
        """[N, K] of the weight, or of each expert."""
        n, k = self.weight.tensor.shape[-2:]
        return (k, n) if self.transposed else (n, k)

    @property
    def is_looked_up(self) -> bool:
        return any(isinstance(place.module, nn.Embedding) for place in self.places)

    @property
    def is_table(self) -> bool:
        """Whether it is only looked up, and so has no inputs to calibrate on."""
        return all(isinstance(place.module, nn.Embedding) for place in self.places)

    @property
    def keys(self) -> list[str]:
        """Its names in the state dict."""
        return [f"{place.path}.{place.attribute}".lstrip(".") for place in self.places]

    def label(self, part: int) -> str:
        """One of its matrices, as messages and work folders name it."""
        return repr(self.weight.name) + (f"[{part}]" if self.weight.parts > 1 else "")

    @property
    def transposed(self) -> bool:
        """Whether it is stored as [K, N]. Of experts that no call has used, that is a guess."""
        if self.weight.transposed is not None:
            return self.weight.transposed
        module = self.places[0].module
        first = next(p for p in module.parameters(recurse=False) if p.dim() == 3)
        return first.shape[1] == getattr(module, "hidden_size", None) != first.shape[2]

    @property
    def needs_data(self) -> bool:
        static = self.config.activations in CALIBRATED
        return static or (self.config.wants_statistics and not self.is_table)

    @property
    def wants_gradients(self) -> bool:
        return self.automatic or (self.config.wants_token_weights and not self.is_table)

    @property
    def wants_references(self) -> bool:
        return self.config.wants_references and not self.is_table

    @property
    def layer(self) -> Layer:
        """The weight as formats and runtimes judge it."""
        kinds = {
            "embedding": self.is_looked_up,
            "head": self.is_head,
            "expert": self.weight.tensor.dim() == 3,
            "conv1d": is_conv1d(self.places[0].module),
        }
        kind, name = next(filter(kinds.get, kinds), "linear"), self.weight.name
        return Layer(name, name, Header(*self.shape, self.config.scheme), kind, len(self.keys) > 1)


@dataclass(frozen=True)
class Plan:
    """Each step of a run that changes the plan returns a new one."""

    tasks: list[Task] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each other weight stays as it is"""
    heads: list[Tensor] = field(default_factory=list)
    """The output heads, where a calibration forward can end"""
    for_torchao: list[tuple[Place, Any]] = field(default_factory=list)
    unfit: dict[str, int] = field(default_factory=dict)
    """The size of each weight that the config covers, but that is no linear map"""
    budgets: set[Budget] = field(default_factory=set)
    """That of the automatic tasks, if there are any"""
    one_grid: bool = False
    """Whether the budget's target needs them all to get the same"""
    chooses_as_version_1: bool = False
    """For a work folder of that version, whose costs and matrices are for plain integers"""

    def without(self, reasons: Mapping[Task, str], *, unfit: bool = True) -> "Plan":
        """These tasks' weights stay float. Raises if nothing is left."""
        sizes = {task.weight.name: task.weight.tensor.numel() for task in reasons if unfit}
        plan = replace(
            self,
            tasks=[task for task in self.tasks if task not in reasons],
            skipped=self.skipped | {task.weight.name: why for task, why in reasons.items()},
            unfit=self.unfit | sizes,
        )
        if not plan.tasks and not plan.for_torchao:
            raise _nothing_to_quantize(plan)
        return plan


def make_plan(model: nn.Module, config: Any, filter_fn: Filter | None) -> Plan:
    """Decide on every weight, and raise for whatever is wrong before any work is done."""
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(
            f"filter_fn must be a function of (module, name), not {type(filter_fn).__name__}; "
            "pass data as calibration=..."
        )
    rules = read_rules(config)
    holders: dict[int, list[Place]] = {}
    plan = Plan()
    for place in _places(model):
        holders.setdefault(id(getattr(place.module, place.attribute)), []).append(place)
    check_patterns(rules, [place for places in holders.values() for place in places])
    for path, module in model.named_modules():
        computed = parametrize.is_parametrized(module, "weight") or "weight" in vars(module)
        if isinstance(module, nn.Linear) and computed:
            plan.skipped[path or "weight"] = "its weight is computed, not a parameter"

    roles = Roles(model)
    for places in holders.values():
        _decide(places, rules, filter_fn, roles, plan)
    if len(plan.budgets) > 1:
        raise ValueError("a gptq_auto's budget covers the whole model, so give only one")
    _check_not_offloaded(model, plan)
    return plan.without({})


def warn_of_surprises(plan: Plan) -> None:
    """Say where the plan is far from what the call seems to ask."""
    by_role: dict[str | None, list[str]] = {}
    for task in plan.tasks:
        by_role.setdefault(task.overruled, []).append(task.weight.name)
    # A filter that takes nothing else surely means these.
    if by_role.pop(None, None) and by_role:
        picked = "; ".join(f"{listed(some, 8)} ({role})" for role, some in by_role.items())
        warn_once(
            f"filter_fn accepts, and so quantizes, layers that otherwise stay float: {picked}. If "
            "that is not meant, return False for them, or leave layers out with a config such as "
            "{'*.layers.0': None, '*': ...}."
        )
    unfit = sum(plan.unfit.values())
    fit = sum(task.weight.tensor.numel() for task in plan.tasks)
    fit += sum(getattr(place.module, place.attribute).numel() for place, _ in plan.for_torchao)
    if unfit > fit:
        largest = max(plan.unfit, key=plan.unfit.__getitem__)
        warn_once(
            f"{unfit / (unfit + fit):.0%} of the chosen weights stay float, such as "
            f"{largest!r}: {plan.skipped[largest]}. `report.skipped` lists them all."
        )


def unstreamed(model: nn.Module, tasks: list[Task]) -> dict[str, nn.Parameter]:
    streamed = {id(task.weight.tensor) for task in tasks if task.weight.read}
    return {name: p for name, p in model.named_parameters() if id(p) not in streamed}


def check_loaded(model: nn.Module, plan: Plan) -> None:
    if blank := [name for name, p in unstreamed(model, plan.tasks).items() if p.is_meta]:
        if _is_offloaded(model):
            raise _offloaded(blank[0])
        raise ValueError(
            f"{blank[0]!r} is on the meta device: load it before calibrating, without offloading, "
            "or stream the checkpoint with quantize_pretrained"
        )


def _check_not_offloaded(model: nn.Module, plan: Plan) -> None:
    """A model on the meta device can be rounded, but not one whose float weights will return."""
    places = [task.places[0] for task in plan.tasks] + [at for at, _ in plan.for_torchao]
    blank = [place.name for place in places if getattr(place.module, place.attribute).is_meta]
    if blank and _is_offloaded(model):
        raise _offloaded(blank[0])


def _is_offloaded(model: nn.Module) -> bool:
    return any(map(is_offloading, model.modules()))


def _offloaded(name: str) -> ValueError:
    return ValueError(
        f"{name!r} is offloaded by accelerate, so its values are not in the model: load it without "
        "offloading, or quantize the checkpoint a layer at a time with quantize_pretrained"
    )


def _nothing_to_quantize(plan: Plan) -> ValueError:
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    lines = ["nothing to quantize:" + ("" if by_reason else " the model has no linear layer")]
    for reason, (first, *others) in by_reason.items():
        lines.append(f"{first}{f' and {len(others)} more' if others else ''}: {reason}")
    return ValueError("\n  ".join(lines))


def _decide(
    places: list[Place],
    rules: dict[str, Any],
    filter_fn: Filter | None,
    roles: Roles,
    plan: Plan,
) -> None:
    # Of a tied pair, the linear layer gives the weight its name and its shape.
    places = sorted(places, key=lambda place: isinstance(place.module, nn.Embedding))
    first = places[0]
    tensor = getattr(first.module, first.attribute)
    weight = as_weight(first, tensor)
    found = [roles.of(place) for place in places]
    role = next(filter(None, found), None)
    if EMBEDDING in found and len(set(found)) > 1:
        role = "tied to an embedding"
    elif weight is None and role is None:
        role = _CONVOLUTION if is_convolution(first.module) else _NOT_LINEAR

    choices: list[tuple[bool, bool, Any]] = []
    by_name = False
    for place in places:
        pattern = next((pattern for pattern in rules if matches(place, pattern)), None)
        if pattern is not None and (filter_fn is None or filter_fn(place.module, place.path)):
            # A filter may take nearly every module, so it picks only those that suit the config.
            int8 = (
                isinstance(place.module, nn.Embedding) and getattr(rules[pattern], "bits", 0) == 8
            )
            by_filter = filter_fn is not None and (int8 or as_weight(place, tensor) is not None)
            by_budget = isinstance(rules[pattern], Budget) and (HEAD in found or EMBEDDING in found)
            by_name = by_name or by_budget or names(pattern, place)
            choices.append((by_filter or names(pattern, place), by_budget, rules[pattern]))
    # What names a shared weight outranks what merely matches it.
    named, by_budget, config = max(
        choices, key=lambda choice: choice[0], default=(False, False, None)
    )
    named = named or by_budget
    if named and weight is None and tensor.dim() == 2:
        weight = Weight(first.name, tensor)
    if config is None or weight is None or (role and not named):
        unchosen = "its config is None" if choices else "not selected"
        plan.skipped[first.name] = role or unchosen
        if isinstance(tensor, AffineQuantizedTensor):
            plan.skipped[first.name] = "already quantized"
        elif config is not None and role in (_NOT_LINEAR, _CONVOLUTION):
            plan.unfit[first.name] = tensor.numel()
    elif tensor.numel() == 0:
        plan.skipped[first.name] = "empty"
    elif not issubclass(type(config), Request):
        _check_weight(first.name, tensor, needs_data=False)
        _check_for_torchao(first, config)
        alike = {
            place.module: place for place in places if type(place.module) is type(first.module)
        }
        plan.for_torchao.extend((place, config) for place in alike.values())
    else:
        automatic, overruled = isinstance(config, Budget), None if by_name else role
        if automatic:
            plan.budgets.add(config)
        own = config.like if automatic else config
        task = Task(weight, own, places, HEAD in found, automatic, overruled=overruled)
        _check_weight(weight.name, tensor, task.needs_data)
        plan.tasks.append(task)
    if HEAD in found:
        plan.heads.append(tensor)


def _places(model: nn.Module) -> Iterator[Place]:
    """Every attribute that holds a matrix or a stack of them."""
    for path, module in model.named_modules(remove_duplicate=False):
        path = ".".join(part for part in path.split(".") if part != "_orig_mod")
        for attribute, tensor in module._parameters.items():
            if tensor is not None and (nn.parameter.is_lazy(tensor) or tensor.dim() >= 2):
                if nn.parameter.is_lazy(tensor):
                    raise ValueError(f"{path!r} is a lazy module: run the model once first")
                yield Place(path, module, attribute)


def _check_for_torchao(place: Place, config: Any) -> None:
    """Its tensors serve `F.linear`, and some of them lookups. Elsewhere a forward would raise."""
    module, weight = place.module, getattr(place.module, place.attribute)
    serves = place.attribute == "weight" and isinstance(module, nn.Linear | nn.Embedding)
    if serves and isinstance(module, nn.Embedding) and not weight.is_meta:
        from torchao.quantization import quantize_

        sample = nn.Sequential(nn.Embedding.from_pretrained(weight.detach()[:256].clone()))
        try:
            quantize_(sample, config, lambda one, _: one is sample[0])
            sample(torch.zeros(1, dtype=torch.int64, device=weight.device))
        except Exception:
            serves = False
    if not serves:
        raise ValueError(
            f"{place.name!r} belongs to a {type(module).__name__}, which torchao's "
            f"{type(config).__name__} does not serve: give it one of our configs, such as "
            "int8_weight_only(), or None"
        )


def _check_weight(name: str, tensor: Tensor, needs_data: bool) -> None:
    if is_dtensor(tensor):
        if needs_data:
            raise ValueError(
                f"{name!r} is a DTensor, which takes only configs that need no calibration: "
                "quantize the model before sharding it"
            )
        tensor = tensor.to_local()  # type: ignore[attr-defined]
    if isinstance(tensor, AffineQuantizedTensor):
        raise ValueError(
            f"{name!r} is already quantized: start from the float model, or leave this layer out "
            f"with a config such as {{{name!r}: None, '*': ...}}"
        )
    if type(tensor) not in (nn.Parameter, Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}; only plain weights are quantized")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name!r} is {tensor.dtype}: cast it to float32, bfloat16 or float16")
    if not tensor.is_meta and tensor.numel():
        check_finite(name, tensor)


def check_finite(name: str, tensor: Tensor) -> None:
    if not torch.stack(tensor.detach().aminmax()).isfinite().all():
        raise ValueError(f"the weight of {name!r} is not finite: it holds NaN or infinity")
