"""`quantize_`: choose the targets, calibrate, solve, and only then change the model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qsubclass.calibration.batches import Batch, read_batches
from qsubclass.calibration.lockstep import Pass
from qsubclass.calibration.multitensor import MultiTensor
from qsubclass.calibration.sampling import can_sample, sample_text
from qsubclass.config import GPTQConfig, gptq_int4
from qsubclass.diagnostics import warn_once
from qsubclass.integrations.torchao import apply_config
from qsubclass.layouts.tiled import TensorCoreTiledLayout
from qsubclass.report import Report
from qsubclass.solving import Solver, wants_references
from qsubclass.targets import (
    Filter,
    Plan,
    guess_orientation,
    make_plan,
    nothing_to_quantize,
    unwrapped,
)


def quantize_(
    model: nn.Module,
    config: Any,
    filter_fn: Filter | None = None,
    device: torch.device | str | int | None = None,
    *,
    calibration: Any = None,
) -> Report:
    """Quantize a model's weights in place. After any error or Ctrl-C the model is as it was.

    Args:
        model: Any module, compiled or not. It stays on its device.
        config: A config such as `gptq_int4()`, or one of torchao's; or a dict from module-name
            globs to configs or None, where the first match wins. Output heads, MoE routers and
            weights tied to an embedding stay float unless a glob spells out their name.
        filter_fn: `filter_fn(module, name)` says which layers to quantize. It may pick heads.
        device: Where the products, Hessians and solver run. By default, where each weight is.
        calibration: An iterable of tensors, tuples or dicts, each one call of the model; or a
            MultiTensor, or a tuple or dict of them. Without it, a generative language model
            samples its own text, and any other gets GPTQ's data-free solution, with a warning.
    """
    started = time.perf_counter()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(
            f"filter_fn must be a function of (module, name), not {type(filter_fn).__name__}; "
            "pass data as calibration=..."
        )
    model, device = unwrapped(model), _usable(device)
    # Tensors made under inference_mode could not be used outside it, nor have their writes seen.
    with torch.inference_mode(False), torch.no_grad():
        plan = make_plan(model, config, filter_fn)
        batches, source = _calibration_data(model, plan, calibration)
        total = sum(target.weight.parts for target in plan.targets)
        with tqdm(total=total, desc="Quantizing", unit="matrix", **_PROGRESS) as bar:
            solver = Solver(plan.targets, device, bar.update)
            if batches:
                _calibrate(model, plan, batches, solver, device)
            results = []
            for target in plan.targets:
                if target.weight.transposed is None:
                    target.weight.transposed = guess_orientation(target.places[0])
                results.append(solver.finish(target))
        _swap(model, plan, [tensor for tensor, _ in results])
    done = {id(getattr(p.module, p.attribute)) for p, _ in plan.for_torchao}
    done |= {id(getattr(t.places[0].module, t.places[0].attribute)) for t in plan.targets}
    return Report(
        layers=tuple(layer for _, layer in results),
        skipped=plan.skipped,
        by_torchao={place.name: type(config).__name__ for place, config in plan.for_torchao},
        calibration=source,
        float_bytes=sum(
            p.nbytes for p in model.parameters() if type(p) is nn.Parameter and id(p) not in done
        ),
        seconds=time.perf_counter() - started,
    )


# Quick work shows no bar, and a log file gets few lines.
_PROGRESS: dict[str, Any] = {"delay": 2.0, "mininterval": 1.0, "leave": False, "disable": None}


def _usable(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None


def _calibration_data(model: nn.Module, plan: Plan, calibration: Any) -> tuple[list[Batch], str]:
    """The batches to run, and the report's word for where they came from."""
    needy = [target for target in plan.targets if target.needs_data]
    if not needy:
        return [], "not needed"
    if calibration is not None:
        return read_batches(calibration), "given"
    if can_sample(model):
        return read_batches(sample_text(model, _PROGRESS)), "self-sampled"
    for target in needy:
        if target.config.activations == "int8_static":
            raise ValueError(
                f"{target.weight.name!r} has static activation scales, which need data: pass "
                "calibration=..., or use int8_dynamic()"
            )
    warn_once(
        "GPTQ has no data, so it falls back to its data-free solution. For full accuracy, pass "
        "calibration= a few batches of the model's inputs."
    )
    return [], "none"


def _calibrate(
    model: nn.Module, plan: Plan, batches: list[Batch], solver: Solver, device: torch.device | None
) -> None:
    # What needs no data is settled first, so that the other layers can repair its error.
    ready = [t for t in plan.targets if not t.needs_data and t.weight.transposed is not None]
    for target in ready:
        solver.settle_rest(target)
    calibration = Pass(
        model,
        batches,
        [target.weight for target in plan.targets if target not in ready],
        solver,
        settled=[target.weight for target in ready],
        heads=plan.heads,
        references=any(wants_references(target.config) for target in plan.targets),
        device=device,
    )
    calibration.run()
    unreached = []
    for target in [t for t in plan.targets if t.needs_data and t.weight not in calibration.reached]:
        if op := calibration.watch.other_uses.get(target.weight):
            plan.targets.remove(target)
            plan.skipped[target.weight.name] = f"the model reads it with {op}, not as a linear map"
        elif isinstance(target.config, GPTQConfig):
            unreached.append(target.weight.name)
    if not plan.targets and not plan.for_torchao:
        raise nothing_to_quantize(plan.skipped)
    if unreached:
        others = f" and {len(unreached) - 1} more" if len(unreached) > 1 else ""
        warn_once(f"no calibration batch reached {unreached[0]!r}{others}: solved without data.")


def _swap(model: nn.Module, plan: Plan, tensors: Sequence[Tensor]) -> None:
    """Put the new weights in place, and let torchao do its share: all of it, or none."""
    before = [
        (module, vars(module).copy(), module._parameters.copy(), module._modules.copy())
        for module in model.modules()
    ]
    try:
        for target, tensor in zip(plan.targets, tensors, strict=True):
            parameter = nn.Parameter(tensor, requires_grad=False)
            for place in target.places:
                setattr(place.module, place.attribute, parameter)
        for config in {id(config): config for _, config in plan.for_torchao}.values():
            chosen = {place.module for place, its in plan.for_torchao if its is config}
            apply_config(model, config, lambda module, _, chosen=chosen: module in chosen)  # type: ignore[misc]
    except BaseException:
        for module, attributes, parameters, children in before:
            vars(module).clear()
            vars(module).update(attributes, _parameters=parameters, _modules=children)
        raise


@dataclass
class Int4WeightOnlyGPTQQuantizer:
    """torchao's former entry point to GPTQ, on top of `quantize_`.

    On CUDA the weights get `TensorCoreTiledLayout(inner_k_tiles)`, and elsewhere the fastest
    layout. Every layout pads as it needs, so `padding_allowed` changes nothing.
    """

    blocksize: int = 128
    percdamp: float = 0.01
    group_size: int = 64
    inner_k_tiles: int = 8
    padding_allowed: bool = True
    device: torch.device | str | None = None

    def quantize(self, model: nn.Module, inputs: Sequence[MultiTensor]) -> nn.Module:
        """Quantize `model` in place and return it. `inputs` has a MultiTensor for each argument."""
        tiled = TensorCoreTiledLayout(inner_k_tiles=self.inner_k_tiles)
        config = gptq_int4(
            self.group_size,
            layout=tiled if any(p.is_cuda for p in model.parameters()) else None,
            damping=self.percdamp,
            block_size=self.blocksize,
        )
        quantize_(model, config, device=self.device, calibration=inputs)
        return model
