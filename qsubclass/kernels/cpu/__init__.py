"""The fused CPU kernels: C++ that is built for this host on first use."""

import functools
import threading

from qsubclass.diagnostics import warn_once
from qsubclass.kernels.cpu import build, paths

_lock = threading.Lock()


def load() -> bool:
    """Register the CPU kernel of every `qsubclass::*_linear` op, building it if need be.

    Returns False, after one warning with the cause, if that cannot be done here.
    """
    with _lock:
        failure = _failure()
    if failure:
        warn_once(
            f"qsubclass cannot build its CPU kernels: {failure}\n"
            "Each product will dequantize the weight first. The results are right, but slow."
        )
    return failure is None


@functools.cache
def _failure() -> str | None:
    try:
        build.load_library(paths.chosen())
    except build.BuildError as error:
        return str(error)
    return None
