"""Warnings for slow paths, and errors for missing extras."""

import importlib
import warnings
from types import ModuleType

_warned: set[str] = set()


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
