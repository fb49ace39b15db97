"""What the user is told: slow paths, missing extras, progress, and lists and sizes in words."""

import importlib
import os
import re
import sys
import warnings
from collections.abc import Container, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from tqdm.auto import tqdm

_warned: set[str] = set()
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


class FallbackWarning(UserWarning):
    """The result is right, but it took a slower or less accurate path than it could have."""


def warn_once(message: str) -> None:
    """Warn the first time that this process meets `message`."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f'this needs {error.name}: run `pip install ".[{extra}]"` in the qsubclass checkout, '
            f"or `pip install {error.name}`",
            name=error.name,
        ) from None


def listed(names: Iterable[str], most: int = 4) -> str:
    """The first few names, for a message. Empty if there are none."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that could drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a number or a string such as "12GiB"."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt]i?|)b?", str(size).lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(
            f'{name} must be a number of bytes or a size such as "12GiB", not {size!r}'
        )
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def progress(
    title: str, total: int, unit: str = "it", hide: bool = False, at_once: bool = False
) -> Any:
    """A progress bar. Quick work shows none, and a log file gets a line a minute."""
    pause = 0.5 if os.isatty(2) or "ipykernel" in sys.modules else 60.0
    timing = {"delay": 0 if at_once else 4 * pause, "mininterval": pause, "maxinterval": 4 * pause}
    return tqdm(total=total, desc=title, unit=unit, leave=False, disable=hide, **timing)


def announce(line: str) -> None:
    """A line where the progress bars go."""
    tqdm.write(line, sys.stderr)


def usable_device(device: Any, refusal: str = "device={!r} cannot be used") -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"{refusal.format(device)}: {first_line(error)}") from None


def one_device(device: Any) -> torch.device:
    """From `device=`, or from transformers' `device_map=`."""
    if isinstance(device, dict):
        if len(set(device.values())) != 1 or "disk" in device.values():
            raise ValueError(f"device_map must name one device, not {device!r:.200}")
        device = next(iter(device.values()))
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device="cpu" if device is None else device).device


def table(rows: Sequence[Sequence[str]], left: Container[int]) -> list[str]:
    """Lines of aligned cells. Columns other than those in `left` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if i in left else '>'}{width}" for i, width in enumerate(widths)]
    return ["  ".join(map(format, row, specs)) for row in rows]
