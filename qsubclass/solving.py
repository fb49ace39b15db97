"""Turns what the calibration pass observes into quantized tensors, without touching the model."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.bits import pack_bits, unpack_bits
from qsubclass.calibration.lockstep import Sample
from qsubclass.calibration.weights import Matrix
from qsubclass.config import GPTQConfig, RoundingConfig
from qsubclass.diagnostics import warn_once
from qsubclass.gptq import Solution, Statistics, solve
from qsubclass.report import LayerReport
from qsubclass.targets import Target
from qsubclass.tensor import AffineQuantizedTensor


@dataclass
class _Inputs:
    """What has been seen of one matrix's inputs."""

    statistics: Statistics | None
    tokens: int = 0
    extremes: tuple[float, float] = (0.0, 0.0)


@dataclass
class _Part:
    """One solved matrix. It waits on the CPU, with its codes packed, until all are solved."""

    solution: Solution
    k: int
    tokens: int
    extremes: tuple[float, float]

    def affine(self, device: torch.device) -> Affine:
        stored = _moved(self.solution.affine, device)
        return replace(stored, codes=unpack_bits(stored.codes, stored.bits, self.k))


class Solver:
    """The observer of a calibration pass."""

    def __init__(
        self, targets: list[Target], device: torch.device | None, progress: Callable[[], object]
    ) -> None:
        self._configs = {target.weight: target.config for target in targets}
        self._device, self._progress = device, progress
        self._open: dict[Matrix, _Inputs] = {}
        self._last: tuple[Hashable, _Inputs] | None = None
        self._parts: dict[Matrix, _Part] = {}

    def observe(self, matrix: Matrix, samples: Iterable[Sample], as_before: bool) -> None:
        config = self._configs[matrix[0]]
        wants = _wants(config)
        if as_before and self._last is not None and self._last[0] == wants:
            self._open[matrix] = self._last[1]
            return
        self._last = None
        weight = self._weight(matrix).float()
        gptq, references, ranges = wants
        if matrix not in self._open:
            self._open[matrix] = _Inputs(
                Statistics(weight.shape[1], weight.device) if gptq else None
            )
        inputs = self._open[matrix]
        for sample in samples:
            inputs.tokens += len(sample.inputs)
            if ranges:
                low, high = (bound.item() for bound in sample.inputs.aminmax())
                inputs.extremes = (min(low, inputs.extremes[0]), max(high, inputs.extremes[1]))
            if inputs.statistics is None:
                continue
            if references and sample.stream is not None:
                inputs.statistics.add_with_stream(weight, *sample[1:])
            else:
                inputs.statistics.add(sample.inputs, sample.reference if references else None)
        self._last = (wants, inputs)

    def settle(self, matrix: Matrix) -> None:
        inputs = self._open.pop(matrix, _Inputs(None))
        weight = self._weight(matrix)
        try:
            solution = solve(weight, inputs.statistics, self._configs[matrix[0]])
        except OverflowError as error:
            raise ValueError(f"{matrix[0].name!r}: {error}") from None
        affine = solution.affine
        stored = _moved(replace(affine, codes=pack_bits(affine.codes, affine.bits)), "cpu")
        if matrix not in self._parts:
            self._progress()
        self._parts[matrix] = _Part(
            solution._replace(affine=stored), weight.shape[1], inputs.tokens, inputs.extremes
        )

    def replacement(self, matrix: Matrix) -> Tensor:
        return self._parts[matrix].affine(self._device or matrix[0].tensor.device).dequantize()

    def settle_rest(self, target: Target) -> None:
        """Settle, without data, whichever of the target's matrices no batch reached."""
        self._last = None
        for part in range(target.weight.parts):
            if (target.weight, part) not in self._parts:
                self.settle((target.weight, part))

    def finish(self, target: Target) -> tuple[AffineQuantizedTensor, LayerReport]:
        """The tensor that takes the target's place, and its line in the report."""
        weight, config = target.weight, target.config
        device, stacked = weight.tensor.device, weight.tensor.dim() == 3
        self.settle_rest(target)
        parts = [self._parts.pop((weight, part)) for part in range(weight.parts)]
        affines = [part.affine(device) for part in parts]
        activations, input_grid = config.activations, None
        if activations == "int8_static" and not any(part.tokens for part in parts):
            warn_once(f"no batch reached {weight.name!r}, so its activation scales are dynamic.")
            activations = "int8"
        elif activations == "int8_static":
            input_grid = _input_grid(parts, config.symmetric_inputs)
        tensor = AffineQuantizedTensor.from_affine(
            affines if stacked else _joined(affines),
            dtype=weight.tensor.dtype,
            layout=config.layout,
            activations=activations,
            input_grid=input_grid,
        )
        report = _report(target, tensor, parts)
        return (tensor.mT if weight.transposed else tensor), report  # type: ignore[return-value]

    def _weight(self, matrix: Matrix) -> Tensor:
        return matrix[0].matrix(matrix[1]).to(self._device or matrix[0].tensor.device)


def _wants(config: RoundingConfig) -> tuple[bool, bool, bool]:
    """Whether a config needs a Hessian, reference lanes, and the range of its inputs."""
    gptq = isinstance(config, GPTQConfig)
    return gptq, wants_references(config), config.activations == "int8_static"


def wants_references(config: RoundingConfig) -> bool:
    return isinstance(config, GPTQConfig) and not config.fast


def _moved(affine: Affine, device: torch.device | str) -> Affine:
    names = ("codes", "scales", "zeros")
    return replace(affine, **{name: getattr(affine, name).to(device) for name in names})


def _joined(blocks: list[Affine]) -> Affine:
    names = ("codes", "scales", "zeros")
    return replace(blocks[0], **{n: torch.cat([getattr(b, n) for b in blocks]) for n in names})


def _input_grid(parts: list[_Part], symmetric: bool) -> Tensor:
    """(scale, zero point) of the int8 grid that just holds every input seen."""
    low, high = min(p.extremes[0] for p in parts), max(p.extremes[1] for p in parts)
    scale = (max(-low, high) / 127 if symmetric else (high - low) / 255) or 1.0
    zero = 0 if symmetric else round(-128 - low / scale)
    return torch.tensor([scale, zero], dtype=torch.float32, device="cpu")


def _report(target: Target, tensor: AffineQuantizedTensor, parts: list[_Part]) -> LayerReport:
    solutions = [part.solution for part in parts]
    dampings = [solution.damping for solution in solutions if solution.damping is not None]
    method = "rounding"
    if isinstance(target.config, GPTQConfig):
        method = "gptq" if dampings else "data-free"
    counts = [part.tokens for part in parts]
    stacked = target.weight.tensor.dim() == 3
    return LayerReport(
        name=target.weight.name,
        method=method,
        bits=target.config.bits,
        group_size=target.config.group_size,
        activations=tensor.spec.scheme.activations,
        layout=type(tensor.packing).__name__,
        shape=tuple(tensor.shape),
        error=_root_mean_square([solution.error for solution in solutions]),
        rounding_error=_root_mean_square([solution.rounding_error for solution in solutions]),
        bytes=tensor.nbytes,
        float_bytes=target.weight.tensor.nbytes,
        damping=max(dampings, default=None),
        tokens=sum(counts) if stacked else max(counts),
        expert_tokens=tuple(counts) if stacked else None,
    )


def _root_mean_square(values: list[float]) -> float:
    return (sum(value**2 for value in values) / len(values)) ** 0.5
