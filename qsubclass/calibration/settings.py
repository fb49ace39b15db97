"""torch's settings, which it keeps for each thread or process, and not for each greenlet."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qsubclass.calibration import upstream


@contextmanager
def settings_kept() -> Iterator[None]:
    """Wrap a greenlet switch in this, so that a `with` block in one forward reaches no other."""
    before = [read() for read, _ in upstream.SETTINGS]
    try:
        # On exit inference_mode puts back grad mode, inference mode and whether autocast is on.
        with upstream.function_modes_kept(), torch.inference_mode(False):
            torch.set_grad_enabled(False)
            with torch.random.fork_rng(devices=[]):
                yield
    finally:
        for (read, write), value in zip(upstream.SETTINGS, before, strict=True):
            if read() != value:
                write(value)
