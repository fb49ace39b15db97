"""Times a few ways to run a product, once for each shape, and remembers the fastest."""

import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_ROUNDS = 7
_MARGIN = 0.97  # What a rival must beat the default by, so that noise does not decide.
_chosen: dict[Hashable, Any] = {}


def fastest(
    key: Hashable,
    candidates: Callable[[], Sequence[T]],
    run: Callable[[T], object],
    device: torch.device,
) -> T:
    """The candidate on which `run` is fastest. The first is the default.

    Nothing is timed while a CUDA graph is being captured, which forbids waiting for the GPU, or
    under `torch.use_deterministic_algorithms`, since candidates add in different orders.
    """
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return candidates()[0]
    if (choice := _chosen.get(key)) is not None:
        return choice
    options = candidates()
    choice = options[0]
    if len(options) > 1:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return choice
            try:
                times = _times(options, run, device)
            except torch.OutOfMemoryError:
                times = [0.0]
        if min(times) < _MARGIN * times[0]:
            choice = options[times.index(min(times))]
    return _chosen.setdefault(key, choice)


def _times(options: Sequence[T], run: Callable[[T], object], device: torch.device) -> list[float]:
    """Each option's median time, with the weight out of the cache as it is in a model."""
    for option in options:
        run(option)  # Compiles.
    evictor = torch.empty(
        torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device
    )
    for _ in range(32):
        evictor.amax()  # A head start, so that the GPU never waits for Python between two events.
    spans: list[list[Any]] = [[] for _ in options]
    for _ in range(_ROUNDS):
        for option, recorded in zip(options, spans, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evictor.amax()
            evictor.amax()
            start.record()
            run(option)
            end.record()
            recorded.append((start, end))
    end.synchronize()
    return [statistics.median(a.elapsed_time(b) for a, b in recorded) for recorded in spans]
