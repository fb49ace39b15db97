"""Runs a decode step with torch's other threads prefetching its weights: see `csrc/team.h`."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Step = ctypes.CFUNCTYPE(None)
_waiting = threading.local()


def with_team(step: Callable[[], T]) -> T:
    """The CPU kernels must be loaded. Meanwhile they alone use the threads: torch's ops get one."""
    results: list[T] = []
    errors: list[BaseException] = []
    _waiting.call = step, results, errors
    _lead_team()(_run_waiting)
    if not results:
        raise errors.pop() if errors else KeyboardInterrupt
    return results[0]


@_Step  # once: making a callback maps executable memory
def _run_waiting() -> None:
    step, results, errors = vars(_waiting).pop("call")
    try:
        results.append(step())
    except BaseException as error:  # Ctrl-C too: nothing can unwind through a parallel region
        errors.append(error)


@functools.cache
def _lead_team() -> Any:
    return ctypes.CFUNCTYPE(None, _Step)(("qsubclass_lead_team", ctypes.CDLL(None)))
