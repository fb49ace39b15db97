"""The entry points."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qsubclass.calibration.multitensor import MultiTensor
from qsubclass.config import gptq_int4
from qsubclass.job import Job
from qsubclass.layouts.tiled import TensorCoreTiledLayout
from qsubclass.report import Report
from qsubclass.targets import Filter, make_plan, unwrapped


def quantize_(
    model: nn.Module,
    config: Any,
    filter_fn: Filter | None = None,
    device: torch.device | str | int | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    memory: int | str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    process_group: Any = None,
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
        tokenizer: With it, `calibration` is text: a file's path, strings or conversations.
        memory: The CPU memory that the process may use, in bytes or as in "12GiB". Activations
            that would exceed it wait on disk. A run that cannot fit is refused at the start.
        work_dir: A folder where each layer is saved as it is solved. The same call then takes up
            an interrupted run.
        process_group: The ranks of torch.distributed that make this call together. Each has the
            whole model and its own share of `calibration`, and all end with the same weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model, job = (
        unwrapped(model),
        Job(device, calibration, tokenizer, memory, work_dir, process_group),
    )
    with job.running():
        plan = make_plan(model, config, filter_fn)
        results = job.solve(model, plan, job.prepare(model, plan))
    return job.install(model, plan, results)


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
