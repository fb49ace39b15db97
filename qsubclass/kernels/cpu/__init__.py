"""The fused CPU kernels: C++ that a wheel brings, or that is built on first use."""

import functools
import threading

from qsubclass.diagnostics import warn_once
from qsubclass.kernels.cpu import build, paths

_lock = threading.Lock()


def load() -> bool:
    """Register the CPU kernel of every `qsubclass::*_linear` op, building it if need be.

    Returns False, after one warning with the cause, if that cannot be done here.
    """
    return loaded_path() is not None


def loaded_path() -> str | None:
    """As `load`, but returns the name of the instruction set in use, or None."""
    with _lock:
        outcome = _load_once()
    if isinstance(outcome, paths.CpuPath):
        return outcome.name
    warn_once(
        f"qsubclass cannot build its CPU kernels: {outcome}\n"
        "Products will run in plain PyTorch: right, but no faster than float32, and with one more "
        "byte for each weight."
    )
    return None


@functools.cache
def _load_once() -> paths.CpuPath | str:
    try:
        return build.load_fastest(paths.candidates())
    except build.BuildError as error:
        return str(error)
