"""Functions of plain tensors, compiled ahead of time and kept in the user's cache.

A package runs without guards or Python, so its caller must know that it fits the inputs.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.diagnostics import warn_once
from qsubclass.kernels.cpu.build import BuildError, find_compiler
from qsubclass.storage.cache import cached

CONDITION = "qsubclass_condition"


class Package(NamedTuple):
    run: Callable[[list[Tensor]], list[Tensor]]
    condition: str = ""
    """What its sizes must meet, as a Python expression; empty if nothing"""


_SHAPING = ("generation", "compiler", "tensor", "layouts", "kernels")
"""The rooms whose code ends up in a package."""

_loaded: dict[str, Package] = {}


def can_build() -> bool:
    """If not, this warns."""
    try:
        find_compiler()
    except BuildError as error:
        warn_once(f"compile_ runs its graphs op by op, which is slower: {error}")
        return False
    return True


def load_package(description: str, build: Callable[[Path], None]) -> Package:
    """The package for `description`, which says all that shapes its code; `build` writes one."""
    key = hashlib.sha256(f"{_environment()}{description}".encode()).hexdigest()[:32]
    if key not in _loaded:
        _loaded[key] = cached(f"blocks/{key}.pt2", build, _open, "compiled blocks")
    return _loaded[key]


def _open(file: Path) -> Package:
    # The public `aoti_load_package` imports Inductor and probes the compiler, which takes seconds.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, -1)
    return Package(loader.boxed_run, loader.get_metadata().get(CONDITION, ""))


def holds(condition: str, sizes: dict[str, int]) -> bool:
    """A condition comes from our own trace, in the same file as the code that it guards."""
    return eval(_compiled(condition), {"math": math, "torch": torch}, sizes)


@functools.cache
def _compiled(condition: str) -> CodeType:
    return compile(condition, "<condition>", "eval")


@functools.cache
def _environment() -> str:
    """Packages are built for this very CPU, by this torch and by this library's code."""
    root = Path(__file__).parents[1]
    sources = sorted(file for room in _SHAPING for file in (root / room).rglob("*.py"))
    ours = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    features = sorted(name for name, on in torch.cpu.get_capabilities().items() if on is True)
    return repr((torch.__version__, ours, features, find_compiler()))
