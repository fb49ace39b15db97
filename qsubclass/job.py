"""One call of `quantize_`: read the data, calibrate, solve, and only then change the model."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qsubclass.calibration.batches import Batch, is_empty, read_batches
from qsubclass.calibration.lockstep import Pass
from qsubclass.calibration.parking import Shelf
from qsubclass.calibration.sampling import can_sample, sample_text
from qsubclass.diagnostics import warn_once
from qsubclass.integrations.torchao import apply_config
from qsubclass.report import LayerReport, Report
from qsubclass.scale import memory as sizes
from qsubclass.scale.journal import Journal, identify, identify_data
from qsubclass.scale.ranks import Ranks
from qsubclass.solving import Solver
from qsubclass.targets import Plan, nothing_to_quantize
from qsubclass.text import text_batches

Results = list[tuple[Tensor, LayerReport]]


class Job:
    """The arguments that say how to do the work, and its three steps."""

    def __init__(
        self,
        device: torch.device | str | int | None,
        calibration: Any,
        tokenizer: Any,
        memory: int | str | None,
        work_dir: str | os.PathLike[str] | None,
        process_group: Any,
    ) -> None:
        self._started = time.perf_counter()
        self._device, self._ranks = _usable(device), Ranks(process_group)
        self._calibration, self._tokenizer, self._work_dir = calibration, tokenizer, work_dir
        self._memory = None if memory is None else sizes.parse_size(memory)
        self._source = "not needed"
        self._room: int | None = None
        # Quick work shows no bar, and a log file gets a line a minute.
        interactive = os.isatty(2) or "ipykernel" in sys.modules
        pause = 0.5 if interactive else 60.0
        self._progress = {"delay": 4 * pause, "mininterval": pause, "maxinterval": 4 * pause}
        self._progress |= {"leave": False, "disable": self._ranks.rank > 0}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around `prepare` and `solve`."""
        # Tensors made under inference_mode could not be used outside it, nor have writes counted.
        with self._ranks.together(), torch.inference_mode(False), torch.no_grad():
            yield

    def prepare(self, model: nn.Module, plan: Plan) -> list[Batch]:
        """This rank's batches. Raises if the run will not fit in memory or on disk."""
        batches = self._batches(model, plan)
        if self._memory is not None:
            device = self._device or next(model.parameters()).device
            tokens = sizes.count_tokens(batches)
            estimate = sizes.estimate(model, plan.targets, tokens, device.type != "cuda")
            self._room = estimate.room_for_lanes(self._memory, self._work_dir)
        elif self._work_dir is not None:
            sizes.check_disk(sizes.estimate(model, plan.targets, 0, False).packed, self._work_dir)
        return batches

    def solve(self, model: nn.Module, plan: Plan, batches: list[Batch]) -> Results:
        """The tensor for each target. Drops the targets that turn out to be no linear maps."""
        journal = self._journal(model, plan, batches)
        total = sum(target.weight.parts for target in plan.targets)
        with tqdm(total=total, desc="Quantizing", unit="matrix", **self._progress) as bar:
            solver = Solver(plan.targets, self._device, self._ranks, journal, bar.update)
            if calibrated := self._source in ("given", "self-sampled"):
                self._calibrate(model, plan, batches, solver)
            results = [solver.finish(target) for target in plan.targets]
        if calibrated and (unseen := [one.name for _, one in results if one.method == "data-free"]):
            others = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
            warn_once(f"no calibration data reached {unseen[0]!r}{others}: solved without data.")
        return results

    def install(self, model: nn.Module, plan: Plan, results: Results) -> Report:
        """Put the new weights in place, and let torchao do its share: all of it, or none."""
        replaced = {id(getattr(place.module, place.attribute)) for place, _ in plan.for_torchao}
        replaced |= {id(target.weight.tensor) for target in plan.targets}
        floats = [p for p in model.parameters() if type(p) is nn.Parameter]
        with torch.inference_mode(False), _restored_on_error(model):
            for target, (tensor, _) in zip(plan.targets, results, strict=True):
                parameter = nn.Parameter(tensor, requires_grad=False)
                for place in target.places:
                    setattr(place.module, place.attribute, parameter)
            for config in {id(config): config for _, config in plan.for_torchao}.values():
                chosen = {place.module for place, its in plan.for_torchao if its is config}
                apply_config(model, config, lambda module, _: module in chosen)  # noqa: B023
        if hasattr(model, "save_pretrained") and hasattr(model, "all_tied_weights_keys"):
            from qsubclass.integrations.transformers import enable_saving

            enable_saving(model)
        return Report(
            layers=tuple(layer for _, layer in results),
            skipped=plan.skipped,
            by_torchao={place.name: type(config).__name__ for place, config in plan.for_torchao},
            calibration=self._source,
            float_bytes=sum(p.nbytes for p in floats if id(p) not in replaced),
            seconds=time.perf_counter() - self._started,
        )

    def _batches(self, model: nn.Module, plan: Plan) -> list[Batch]:
        needy = [target for target in plan.targets if target.needs_data]
        if not needy:
            return []
        if len(set(self._ranks.gather(self._calibration is None))) > 1:
            raise ValueError("calibration= must be given on every rank or on none; it may be []")
        if self._calibration is not None:
            self._source, data = "given", self._calibration
            if self._tokenizer is not None:
                limit = getattr(getattr(model, "config", None), "max_position_embeddings", 512)
                data = text_batches(data, self._tokenizer, length=min(512, limit))
            batches = read_batches(data)
            if all(self._ranks.gather(is_empty(batches))):
                raise ValueError(
                    "calibration is empty: pass at least one batch (a generator can be read only "
                    "once), or leave calibration= out"
                )
            return batches
        if can_sample(model):
            self._source = "self-sampled"
            return read_batches(sample_text(model, self._ranks.share, self._progress))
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
        self._source = "none"
        return []

    def _journal(self, model: nn.Module, plan: Plan, batches: list[Batch]) -> Journal | None:
        if self._work_dir is None and self._ranks.count == 1:
            return None
        identity = identify(model, plan.targets)
        for rank, theirs in enumerate(self._ranks.gather(identity)):
            if differing := [key for key in identity if theirs[key] != identity[key]]:
                raise ValueError(f"rank {rank} has a different {' and '.join(differing)}")
        if self._work_dir is None:
            return None
        data = "".join(self._ranks.gather(identify_data(batches)))
        return Journal(self._work_dir, identity | {"calibration": data}, self._ranks)

    def _calibrate(
        self, model: nn.Module, plan: Plan, batches: list[Batch], solver: Solver
    ) -> None:
        streamed = [target.weight for target in plan.targets if target.weight.read]
        for name, parameter in model.named_parameters():
            if parameter.is_meta and not any(parameter is weight.tensor for weight in streamed):
                raise ValueError(f"{name!r} is on the meta device: load it before calibrating")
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
            references=any(target.wants_references for target in plan.targets),
            device=self._device,
            shelf=Shelf(self._room, self._work_dir),
            gather=self._ranks.gather,
        )
        calibration.run()
        for target in list(plan.targets):
            weight, op = target.weight, calibration.watch.other_uses.get(target.weight)
            if op and weight.read:
                raise ValueError(
                    f"the model reads {weight.name!r} with {op}, so it cannot be streamed: leave "
                    f"it out with a config such as {{{weight.name!r}: None, '*': ...}}"
                )
            if op and target.needs_data and weight not in calibration.reached:
                plan.targets.remove(target)
                plan.skipped[weight.name] = f"the model reads it with {op}, not as a linear map"
        if not plan.targets and not plan.for_torchao:
            raise nothing_to_quantize(plan.skipped)


def _usable(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None


@contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    before = [(m, vars(m).copy(), m._parameters.copy(), m._modules.copy()) for m in modules]
    try:
        yield
    except BaseException:
        for module, attributes, parameters, children in before:
            vars(module).clear()
            vars(module).update(attributes, _parameters=parameters, _modules=children)
        raise
