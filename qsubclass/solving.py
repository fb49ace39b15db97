"""Turns what the calibration pass observes into quantized tensors, without touching the model."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.bits import pack_bits, unpack_bits
from qsubclass.calibration.lockstep import Sample
from qsubclass.calibration.weights import Matrix
from qsubclass.config import GPTQConfig, RoundingConfig
from qsubclass.diagnostics import warn_once
from qsubclass.gptq import Solution, Statistics, solve
from qsubclass.integrations.dtensor import is_dtensor
from qsubclass.report import LayerReport
from qsubclass.scale.journal import Journal
from qsubclass.scale.ranks import Ranks
from qsubclass.targets import Target, guess_orientation
from qsubclass.tensor import AffineQuantizedTensor

_TENSORS = ("codes", "scales", "zeros")


@dataclass
class _Inputs:
    """What has been seen of one matrix's inputs."""

    statistics: Statistics | None
    tokens: int = 0
    extremes: tuple[float, float] = (0.0, 0.0)
    merged: bool = False
    """Whether it includes what the other ranks saw"""


class _Part(NamedTuple):
    """One solved matrix. It waits on the CPU, with its codes packed, until all are solved."""

    solution: Solution
    tokens: int = 0
    extremes: tuple[float, float] = (0.0, 0.0)


class Solver:
    """The observer of a calibration pass. Each rank solves a share of every matrix's rows."""

    def __init__(
        self,
        targets: list[Target],
        device: torch.device | None,
        ranks: Ranks,
        journal: Journal | None,
        progress: Callable[[], object],
    ) -> None:
        self._targets = {target.weight: target for target in targets}
        self._device, self._ranks, self._journal, self._progress = device, ranks, journal, progress
        self._open: dict[Matrix, _Inputs] = {}
        self._last: tuple[Hashable, _Inputs] | None = None
        self._parts: dict[Matrix, _Part] = {}

    def observe(self, matrix: Matrix, samples: Iterable[Sample], as_before: bool) -> None:
        target = self._targets[matrix[0]]
        gptq, ranges = (
            isinstance(target.config, GPTQConfig),
            target.config.activations == "int8_static",
        )
        wants = (gptq, target.wants_references, ranges)
        if as_before and self._last is not None and self._last[0] == wants:
            self._open[matrix] = self._last[1]
            return
        self._last = None
        if self._journal and self._journal.holds_next(_label(matrix)):
            return
        weight = self._weight(matrix).float()
        if matrix not in self._open:
            statistics = Statistics(weight.shape[1], weight.device) if gptq else None
            self._open[matrix] = _Inputs(statistics)
        inputs = self._open[matrix]
        for sample in samples:
            inputs.tokens += len(sample.inputs)
            if ranges:
                low, high = (bound.item() for bound in sample.inputs.aminmax())
                inputs.extremes = (min(low, inputs.extremes[0]), max(high, inputs.extremes[1]))
            if inputs.statistics is None:
                continue
            if not target.wants_references:
                inputs.statistics.add(sample.inputs)
            elif sample.stream is None:
                inputs.statistics.add(sample.inputs, sample.reference)
            else:
                inputs.statistics.add_with_stream(weight, *sample[1:])  # type: ignore[arg-type]
        self._last = (wants, inputs)

    def settle(self, matrix: Matrix) -> None:
        inputs, name = self._open.pop(matrix, _Inputs(None)), _label(matrix)
        if self._journal and self._journal.replaying:
            part = _decoded(*self._journal.read(name), self._targets[matrix[0]].config)
        else:
            try:
                part = self._solve(matrix, inputs)
            except OverflowError as error:
                raise ValueError(f"{name}: {error}") from None
            if self._journal:
                self._journal.write(name, *_encoded(part))
        if matrix not in self._parts:
            self._progress()
        self._parts[matrix] = part

    def replacement(self, matrix: Matrix) -> Tensor:
        return self._affine(matrix, self._device or matrix[0].device).dequantize()

    def settle_rest(self, target: Target) -> None:
        """Settle, without data, whichever of the target's matrices no batch reached."""
        self._last = None
        if target.weight.transposed is None:
            target.weight.transposed = guess_orientation(target.places[0])
        for part in range(target.weight.parts if not is_dtensor(target.weight.tensor) else 0):
            if (target.weight, part) not in self._parts:
                self.settle((target.weight, part))

    def finish(self, target: Target) -> tuple[Tensor, LayerReport]:
        """The tensor that takes the target's place, and its line in the report."""
        weight, config = target.weight, target.config
        self.settle_rest(target)
        if is_dtensor(weight.tensor):
            return _sharded(target)
        matrices = [(weight, part) for part in range(weight.parts)]
        affines = [self._affine(matrix, weight.device) for matrix in matrices]
        parts = [self._parts.pop(matrix) for matrix in matrices]
        activations, input_grid = config.activations, None
        if activations == "int8_static" and not any(part.tokens for part in parts):
            warn_once(f"no batch reached {weight.name!r}, so its activation scales are dynamic.")
            activations = "int8"
        elif activations == "int8_static":
            input_grid = _input_grid(parts, config.symmetric_inputs)
        tensor = AffineQuantizedTensor.from_affine(
            affines if weight.tensor.dim() == 3 else _joined(affines),
            dtype=weight.tensor.dtype,
            layout=config.layout,
            activations=activations,
            input_grid=input_grid,
        )
        return (tensor.mT if weight.transposed else tensor), _report(target, tensor, parts)

    def _solve(self, matrix: Matrix, inputs: _Inputs) -> _Part:
        weight, config = self._weight(matrix), self._targets[matrix[0]].config
        self._merge(inputs, len(weight))
        # One scale for the whole tensor depends on every row, so one rank takes them all.
        whole = slice(0, len(weight) if self._ranks.rank == 0 else 0)
        rows = whole if config.per_tensor else self._ranks.share(len(weight))
        mine = None
        if rows.stop > rows.start:
            mine = solve(weight, inputs.statistics, config, rows)
            packed = replace(mine.affine, codes=pack_bits(mine.affine.codes, config.bits))
            mine = mine._replace(affine=packed if weight.is_meta else _moved(packed, "cpu"))
        shares = [share for share in self._ranks.gather(mine) if share is not None]
        squares = tuple(map(sum, zip(*(share.squares for share in shares), strict=True)))
        solution = Solution(_joined([s.affine for s in shares]), squares, shares[0].damping)  # type: ignore[arg-type]
        return _Part(solution, inputs.tokens, inputs.extremes)

    def _merge(self, inputs: _Inputs, n: int) -> None:
        if inputs.merged:
            return
        statistics, inputs.merged = inputs.statistics, True
        drifts = statistics.drifts if statistics else (False, False)
        states = self._ranks.gather((inputs.tokens, *inputs.extremes, *drifts))
        tokens, lows, highs, references, streams = zip(*states, strict=True)
        inputs.tokens, inputs.extremes = sum(tokens), (min(lows), max(highs))
        if statistics:
            statistics.tokens = inputs.tokens
            self._ranks.sum_(statistics.sums((any(references), any(streams)), n))

    def _weight(self, matrix: Matrix) -> Tensor:
        weight, part = matrix
        values = weight.values(part)
        return values if values.is_meta else values.to(self._device or weight.device)

    def _affine(self, matrix: Matrix, device: torch.device) -> Affine:
        stored = _moved(self._parts[matrix].solution.affine, device)
        k = matrix[0].matrix(matrix[1]).shape[1]
        return replace(stored, codes=unpack_bits(stored.codes, stored.bits, k))


def _label(matrix: Matrix) -> str:
    weight, part = matrix
    return repr(weight.name) + (f"[{part}]" if weight.parts > 1 else "")


def _sharded(target: Target) -> tuple[Tensor, LayerReport]:
    """A DTensor's shards are rounded where they are. The report's line is for this rank's."""
    weight: Any = target.weight.tensor.detach()
    weight = weight.mT if target.weight.transposed else weight
    try:
        tensor: Any = AffineQuantizedTensor.from_float(weight, target.config)
    except ValueError as error:
        raise ValueError(f"{target.weight.name!r}: {error}") from None
    local, original = tensor.to_local(), weight.to_local().float()
    squared, size = (t.square().sum().item() for t in (local.dequantize() - original, original))
    solution = Solution(None, (squared, squared, size))  # type: ignore[arg-type]
    report = replace(
        _report(target, local, [_Part(solution)]), float_bytes=weight.to_local().nbytes
    )
    return (tensor.mT if target.weight.transposed else tensor), report


def _encoded(part: _Part) -> tuple[dict[str, Tensor], dict[str, Any]]:
    solution = part.solution
    tensors = {name: getattr(solution.affine, name) for name in _TENSORS}
    fields = {"squares": solution.squares, "damping": solution.damping}
    return tensors, fields | {"tokens": part.tokens, "extremes": part.extremes}


def _decoded(tensors: dict[str, Tensor], fields: dict[str, Any], config: RoundingConfig) -> _Part:
    codes, scales, zeros = (tensors[name] for name in _TENSORS)
    affine = Affine(codes, scales, zeros, None, config.bits, config.group_size, config.symmetric)
    solution = Solution(affine, tuple(fields["squares"]), fields["damping"])
    return _Part(solution, fields["tokens"], tuple(fields["extremes"]))


def _moved(affine: Affine, device: torch.device | str) -> Affine:
    return replace(affine, **{name: getattr(affine, name).to(device) for name in _TENSORS})


def _joined(blocks: list[Affine]) -> Affine:
    """Blocks of rows, as one matrix."""
    if len(blocks) == 1:
        return blocks[0]
    codes, scales, zeros = (torch.cat([getattr(b, name) for b in blocks]) for name in _TENSORS)
    return replace(blocks[0], codes=codes, scales=scales, zeros=zeros)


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
