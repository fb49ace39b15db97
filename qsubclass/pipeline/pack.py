"""Turns a task's solved matrices into the tensor that takes its place, and a report's line."""

import functools
import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.diagnostics import warn_once
from qsubclass.layouts import Layout, Scheme, fastest_layout
from qsubclass.layouts.base import CALIBRATED
from qsubclass.methods.base import Config, Solution
from qsubclass.pipeline.plan import Task
from qsubclass.pipeline.report import LayerReport
from qsubclass.pipeline.solver import Solved
from qsubclass.tensor import AffineQuantizedTensor, storage
from qsubclass.tensor.dtensor import is_dtensor


def pack(task: Task, parts: list[Solved]) -> tuple[Tensor, LayerReport]:
    weight, config = task.weight, task.config
    if is_dtensor(weight.tensor):
        return _sharded(task)
    k, dtype = weight.matrix(0).shape[1], weight.tensor.dtype
    affines = [part.affine(k, weight.device).within(dtype) for part in parts]
    activations, input_grid = config.activations, None
    if activations in CALIBRATED and not any(part.tokens for part in parts):
        activations = {"int8_static": "int8", "fp8_static": "fp8"}.get(activations)  # type: ignore[assignment]
        outcome = "activation scales are dynamic" if activations else "activations stay exact"
        warn_once(f"no batch reached {weight.name!r}, so its {outcome}.")
    elif activations in CALIBRATED:
        input_grid = _input_grid(parts, activations, config.symmetric_inputs)
    tensor = AffineQuantizedTensor.from_affine(
        affines if weight.tensor.dim() == 3 else Affine.cat(affines),
        dtype=weight.tensor.dtype,
        layout=config.layout,
        activations=activations,
        input_grid=input_grid,
    )
    return (tensor.mT if weight.transposed else tensor), _report(task, tensor, parts)


def round_as_read(task: Task, values: Tensor) -> Tensor:
    """For a task that needs no data, from the weight's values as another library loads them."""
    packed = AffineQuantizedTensor.from_float(values.mT if task.transposed else values, task.config)
    return packed.mT if task.transposed else packed


def blank(task: Task, config: Config) -> AffineQuantizedTensor:
    """What `pack` would give under `config`, on the meta device."""
    tensor = task.weight.tensor
    layout = config.layout or fastest_layout(config.scheme, task.weight.device)
    matrix, batch = _blank_matrix(task.shape, config.scheme, layout), tensor.shape[:-2]
    parts = matrix.parts.map(lambda part: part.expand(*batch, *part.shape))
    spec = matrix.spec._replace(
        scheme=config.scheme, dtype=tensor.dtype, transposed=task.transposed, stacked=bool(batch)
    )
    return AffineQuantizedTensor(parts, spec, tensor.shape)


@functools.lru_cache(4096)
def _blank_matrix(shape: tuple[int, int], scheme: Scheme, layout: Layout) -> AffineQuantizedTensor:
    affine = storage.blank(*shape, scheme, torch.device("meta"), torch.bfloat16)
    weight = AffineQuantizedTensor.from_affine(affine, dtype=torch.float32, layout=layout)
    grid = torch.empty(2, device="meta") if scheme.activations in CALIBRATED else None
    return weight.with_parts(weight.parts._replace(input_grid=grid))


def _sharded(task: Task) -> tuple[Tensor, LayerReport]:
    """A DTensor's shards are rounded where they are. The report's line is for this rank's."""
    weight: Any = task.weight.tensor.detach()
    weight = weight.mT if task.weight.transposed else weight
    try:
        tensor: Any = AffineQuantizedTensor.from_float(weight, task.config)
    except ValueError as error:
        raise ValueError(f"{task.weight.name!r}: {error}") from None
    local, original = tensor.to_local(), weight.to_local().float()
    squared, size = (t.square().sum().item() for t in (local.dequantize() - original, original))
    solution = Solution(None, (squared, squared, size))  # type: ignore[arg-type]
    report = replace(_report(task, local, [Solved(solution)]), float_bytes=weight.to_local().nbytes)
    return (tensor.mT if task.weight.transposed else tensor), report


def _input_grid(parts: list[Solved], kind: str, symmetric: bool) -> Tensor:
    """(scale, zero point) of the grid that just holds every input seen."""
    low, high = min(p.extremes[0] for p in parts), max(p.extremes[1] for p in parts)
    if kind != "int8_static":  # a power of two, which costs a float nothing
        reach = 448 * (6 if kind == "nvfp4" else 1)
        scale = 2.0 ** math.ceil(math.log2(max(-low, high) / reach or 1.0))
        return torch.tensor([scale, 0], dtype=torch.float32, device="cpu")
    scale = (max(-low, high) / 127 if symmetric else (high - low) / 255) or 1.0
    zero = 0 if symmetric else round(-128 - low / scale)
    return torch.tensor([scale, zero], dtype=torch.float32, device="cpu")


def _report(task: Task, tensor: AffineQuantizedTensor, parts: list[Solved]) -> LayerReport:
    solutions = [part.solution for part in parts]
    dampings = [solution.damping for solution in solutions if solution.damping is not None]
    data_free = task.config.wants_statistics and not dampings
    counts = [part.tokens for part in parts]
    stacked = task.weight.tensor.dim() == 3
    return LayerReport(
        name=task.weight.name,
        cost=task.cost,
        method="data-free" if data_free else task.config.method,
        bits=task.config.bits,
        group_size=task.config.group_size,
        type=task.config.type,
        rotation=task.config.scheme.rotation,
        activations=tensor.spec.scheme.activations,
        layout=type(tensor.packing).__name__,
        shape=tuple(tensor.shape),
        error=math.sqrt(fmean(solution.error**2 for solution in solutions)),
        rounding_error=math.sqrt(fmean(solution.rounding_error**2 for solution in solutions)),
        bytes=tensor.nbytes,
        float_bytes=task.weight.tensor.nbytes,
        damping=max(dampings, default=None),
        tokens=sum(counts) if stacked else max(counts),
        expert_tokens=tuple(counts) if stacked else None,
    )
