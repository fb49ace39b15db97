"""Compiles csrc/ into a shared library, once for each source, compiler, path and torch version."""

import ctypes
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from qsubclass.diagnostics import warn_once
from qsubclass.kernels.cpu import type_table
from qsubclass.kernels.cpu.paths import CpuPath
from qsubclass.storage.cache import cache_folder, cached

SOURCES = Path(__file__).parent / "csrc"
PREBUILT = Path(__file__).parent / "lib"
"""A platform wheel has a library here for each path"""
ARITHMETIC = (
    "even_tiles",
    "table_tiles",
    "linear",
    "attention",
    "dense",
    "lookup",
    "rounding",
    "gemm",
)
"""The units that know nothing of torch"""
# No -ffast-math: the kernels rely on NaN and on exact rounding.
FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=fast")

_DEFINITIONS = """#define TORCH_TARGET_VERSION 0x020b000000000000
#include <torch/csrc/stable/library.h>
STABLE_TORCH_LIBRARY_FRAGMENT(qsubclass, library) {
%s}
"""


class BuildError(Exception):
    """The library could not be built or loaded. The message gives the cause."""


def load_fastest(candidates: Sequence[CpuPath]) -> CpuPath:
    """Load the first of these paths that the wheel has or the compiler knows, and return it."""
    if (file := PREBUILT / f"{candidates[0].name}.so").is_file():
        with suppress(OSError):  # as for a C library older than the builder's
            _load(file)
            return candidates[0]
    compiler, path = _choose(candidates)
    name, build = f"{path.name}-{_key(compiler, path)}.so", partial(_build, compiler, path)
    try:
        cached(name, build, _load, "CPU kernels")
    except OSError as error:
        raise BuildError(f"{error}. Set QSUBCLASS_CACHE to a writable folder.") from error
    return path


def _load(file: Path) -> None:
    ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)  # compiled packages link to it


def prebuild(paths: Sequence[CpuPath]) -> None:
    """Fill PREBUILT. These name no folder of torch's: it is loaded before them, in any release."""
    PREBUILT.mkdir(exist_ok=True)
    for path in paths:
        _build(find_compiler(), path, PREBUILT / f"{path.name}.so", finds_torch=False)


def standalone(candidates: Sequence[CpuPath], schemas: Sequence[str]) -> Path:
    """The file of a library that also defines these ops. It is not loaded."""
    compiler, path = _choose(candidates)
    definitions = _DEFINITIONS % "".join(f"  library.def({json.dumps(s)});\n" for s in schemas)
    name = f"libqsubclass-{path.name}-{_key(compiler, path, definitions)}.so"

    def lasting(file: Path) -> Path:
        if file.parent == cache_folder():
            return file
        return Path(shutil.copy(file, tempfile.mkdtemp(prefix="qsubclass-")))

    build = partial(_build, compiler, path, definitions=definitions)
    return cached(name, build, lasting, "kernel library")


def _choose(candidates: Sequence[CpuPath]) -> tuple[list[str], CpuPath]:
    if os.name != "posix":
        raise BuildError("they need Linux or macOS. On Windows, use WSL.")
    compiler = find_compiler()
    path = next((path for path in candidates[:-1] if _knows(compiler, path)), candidates[-1])
    if path != candidates[0]:
        warn_once(
            f"{compiler[0]} is too old for this CPU's {candidates[0].name} instructions, so "
            f"qsubclass uses its slower {path.name} kernels. Set CXX to a newer compiler."
        )
    return compiler, path


def _knows(compiler: list[str], path: CpuPath) -> bool:
    try:
        _run([*compiler, *path.flags, "-E", "-x", "c++", os.devnull])
    except BuildError:
        return False
    return True


def find_compiler() -> list[str]:
    """The command in CXX, or else the first C++ compiler on the PATH."""
    if command := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(command[0]):
            raise BuildError(f"CXX names {command[0]!r}, which was not found. Correct or unset it.")
        return command
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found. Install g++ or clang++, or set CXX.")


def _key(compiler: list[str], path: CpuPath, definitions: str = "") -> str:
    version = _run([*compiler, "--version"])
    system = sys.platform, platform.machine(), platform.libc_ver()
    facts = (
        compiler,
        version,
        path.flags,
        torch.__version__,
        system,
        definitions,
        type_table.source(),
    )
    digest = hashlib.sha256(repr(facts).encode())
    # This file counts as source: it holds the flags.
    for file in sorted([Path(__file__), *SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:20]


def _build(
    compiler: list[str],
    path: CpuPath,
    library: Path,
    definitions: str = "",
    finds_torch: bool = True,
) -> None:
    from torch.utils import cpp_extension  # which takes a while, and knows where conda puts torch

    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        features = f'-DQS_FEATURES="{" ".join(sorted(path.features))}"'
        torch_flags = [*(f"-isystem{path}" for path in cpp_extension.include_paths()), features]
        Path(folder, type_table.FILE).write_text(type_table.source())
        torch_flags.append(f"-I{folder}")
        # Of an inline function that several units hold, the linker keeps the first copy. That must
        # be the binding's, which runs on any processor.
        units: dict[Path, Sequence[str]] = {SOURCES / "binding.cpp": torch_flags}
        if definitions:
            Path(folder, "definitions.cpp").write_text(definitions)
            units[Path(folder, "definitions.cpp")] = torch_flags
        units |= {SOURCES / f"{unit}.cpp": path.flags for unit in ARITHMETIC}
        objects = [f"{folder}/{unit.stem}.o" for unit in units]
        commands = [
            [*compiler, "-O2", *FLAGS, *flags, "-c", str(unit), "-o", target]
            for (unit, flags), target in zip(units.items(), objects, strict=True)
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(_run, commands))
        searches = ("-L", "-Wl,-rpath,")[: 1 + finds_torch]
        links = [f"{flag}{one}" for one in cpp_extension.library_paths() for flag in searches]
        _run([*compiler, "-shared", *objects, *links, "-ltorch_cpu", "-o", str(library)])


def _run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{command[0]} did not start: {error}") from error
    if result.returncode:
        lines = result.stderr.strip().splitlines()
        cause = [line for line in lines if "error" in line][:5] or lines[-5:]
        summary = f"`{shlex.join(command)}` exited with status {result.returncode}."
        raise BuildError("\n".join([summary, *cause, "Set CXX to a working C++17 compiler."]))
    return result.stdout
