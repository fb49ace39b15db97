"""What the kernels need to know of a GPU, and a launch with little Python in its way."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Chip(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """The bytes that one program may use."""
    arch: int
    """The major compute capability."""


def supported(device: torch.device | int | None = None) -> bool:
    """Whether the kernels run on a device: NVIDIA's, from compute capability 8.0.

    ROCm's cards also call themselves "cuda", and report capabilities of 9 and more.
    """
    if isinstance(device, torch.device) and device.type != "cuda":
        return False
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def chip(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        return Chip(multiprocessors=4, shared_memory=227 << 10, arch=0)
    if not supported(device):
        raise RuntimeError(
            f"qsubclass's Triton kernels need an NVIDIA GPU of compute capability 8.0 or later, "
            f"which {device} is not; move the model to one, or to the CPU"
        )
    gpu: Any = torch.cuda.get_device_properties(device)
    return Chip(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major)


_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Any, ...],
    counts: tuple[int, ...],
    settings: tuple[Any, ...],
    warps: int,
    **limits: int,
) -> None:
    """Run `kernel(*tensors, *counts, *settings, ARCH)` on the first tensor's device.

    Triton's own dispatch takes longer than these kernels run, so it is passed once for each
    combination of what it specializes on: dtypes, alignments and `settings`. The kernel must
    declare its `counts` as `do_not_specialize`. After the first, `tensors` may also be None, or
    descriptors whose dtype and block the other arguments determine.
    """
    device = tensors[0].device
    arch = chip(device).arch
    arguments = (*tensors, *counts, *settings, arch)
    kinds = [(t.dtype, t.data_ptr() % 16) if isinstance(t, Tensor) else type(t) for t in tensors]
    key = (kernel, device, settings, warps, *limits.values(), *kinds)
    with torch.cuda.device(-1 if device.index is None else device.index):
        if (compiled := _compiled.get(key)) is not None:
            compiled[grid](*arguments)
        else:
            options = {"num_warps": warps, "launch_pdl": arch >= 9, "enable_fp_fusion": False}
            _compiled[key] = kernel[grid](*arguments, **options, **limits)
