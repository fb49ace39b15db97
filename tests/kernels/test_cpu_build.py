"""Building, caching and loading the CPU library, and what happens when that fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from qsubclass.diagnostics import FallbackWarning
from qsubclass.kernels import cpu
from qsubclass.kernels.cpu import build, paths
from qsubclass.storage.cache import cache_folder

PORTABLE = paths.PATHS[-1]

# Stands in for a compiler, to save minutes of builds: it "links" by copying the real library.
COMPILER = """#!/bin/sh
for output; do :; done
case "$*" in
  --version) echo "fake ${FAKE_VERSION:-1}" ;;
  *-munknown*) exit 1 ;;
  *-shared*) echo built >> "$FAKE_LOG"; sleep "${FAKE_SECONDS:-0}"; cp "$FAKE_LIBRARY" "$output" ;;
  *-c*) [ -z "$FAKE_ERROR" ] || { echo "linear.cpp:1: error: $FAKE_ERROR" >&2; exit 1; } ;;
esac
"""

PRODUCTS = """
import warnings, torch
from qsubclass.affine import round_to_nearest
from qsubclass.kernels import cpu
from qsubclass.kernels.cpu.merged import Part, merged_arguments, merged_blocked_linear
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout

weight, x = round_to_nearest(torch.randn(20, 100), 4, 64), torch.randn(3, 100)
part = Part(*CpuBlockedLayout().pack(weight), None, 20)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        y = merged_blocked_linear(*merged_arguments(x, [part, part], 4, 64, False))
        torch.testing.assert_close(y, (x @ weight.dequantize().T).repeat(1, 2))
print(cpu.load(), *(warning.message for warning in caught), sep="\\n")
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache and the stand-in compiler. Returns a function that counts its builds."""
    assert cpu.load()
    (path,) = (path for path in paths.PATHS if path.name == cpu.loaded_path())
    library = cache_folder() / f"{path.name}-{build._key(build.find_compiler(), path)}.so"
    compiler, log = tmp_path / "c++", tmp_path / "log"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    log.touch()
    settings = {"CXX": compiler, "FAKE_LOG": log, "FAKE_LIBRARY": library}
    for name, value in (settings | {"QSUBCLASS_CACHE": tmp_path / "a cache"}).items():
        monkeypatch.setenv(name, str(value))

    def load_library(file, mode):  # this process must not register its kernels twice
        if Path(file).read_bytes() != Path(library).read_bytes():
            raise OSError(f"{file}: invalid ELF header")

    monkeypatch.setattr(build, "ctypes", SimpleNamespace(CDLL=load_library, RTLD_GLOBAL=0))
    return lambda: len(log.read_text().split())


def cached():
    """The suffixes in the cache. Whether the lock's file stays is filelock's affair."""
    return sorted(file.suffix for file in cache_folder().iterdir() if file.suffix != ".lock")


def start(**environment):
    command = [sys.executable, "-c", PRODUCTS]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_concurrent_first_calls_build_once(builds):
    processes = [start(FAKE_SECONDS="2") for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["True\n"] * 3
    assert builds() == 1
    assert cached() == [".sha256", ".so"]


def test_without_a_compiler_products_are_right_after_one_warning(tmp_path):
    assert start(CXX="", PATH=str(tmp_path)).communicate()[0] == (
        "False\n"
        "qsubclass cannot build its CPU kernels: no C++ compiler was found. Install g++ or "
        "clang++, or set CXX.\n"
        "Products will run in plain PyTorch: right, but no faster than float32, and with one more byte for each weight.\n"
    )


def test_any_change_of_ingredients_builds_anew(builds, monkeypatch, tmp_path):
    def builds_after_loading(path=PORTABLE):
        build.load_fastest([path])
        return builds()

    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    assert (builds_after_loading(), builds_after_loading()) == (1, 1)
    assert builds_after_loading(PORTABLE._replace(flags=("-DOTHER",))) == 2
    monkeypatch.setenv("FAKE_VERSION", "2")
    assert builds_after_loading() == 3
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert builds_after_loading() == 4
    (build.SOURCES / "simd.h").write_text("// changed")
    assert (builds_after_loading(), builds_after_loading()) == (5, 5)


def test_a_damaged_library_is_replaced(builds):
    build.load_fastest([PORTABLE])
    (library,) = cache_folder().glob("*.so")
    library.write_bytes(b"damaged")
    build.load_fastest([PORTABLE])
    assert builds() == 2


@pytest.mark.slow
def test_a_library_cut_short_is_never_loaded(builds):
    assert start().communicate()[0] == "True\n"
    (library,) = cache_folder().glob("*.so")
    os.truncate(library, library.stat().st_size // 2)
    assert start().communicate()[0] == "True\n"
    assert builds() == 2


def test_an_unwritable_cache_costs_a_warning(builds, monkeypatch, tmp_path):
    monkeypatch.setenv("QSUBCLASS_CACHE", str(tmp_path / "log" / "inside a file"))
    with pytest.warns(FallbackWarning, match="Set QSUBCLASS_CACHE to a writable folder"):
        assert build.load_fastest([PORTABLE]) == PORTABLE


def test_an_old_compiler_gets_a_slower_path(builds):
    newest = paths.CpuPath("newest", frozenset(), ("-munknown",))
    with pytest.warns(FallbackWarning, match="too old for this CPU's newest .* slower portable"):
        assert build.load_fastest([newest, PORTABLE]) == PORTABLE


def test_a_failed_build_gives_the_cause_and_leaves_nothing(builds, monkeypatch):
    monkeypatch.setenv("FAKE_ERROR", "out of cheese")
    with pytest.raises(build.BuildError, match="error: out of cheese"):
        build.load_fastest([PORTABLE])
    assert cached() == []


def test_a_wrong_cxx_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -O1")
    with pytest.raises(build.BuildError, match="CXX names 'no-such-compiler'"):
        build.load_fastest([PORTABLE])


def test_a_wheels_library_needs_no_compiler_and_one_that_does_not_load_is_built(
    builds, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "lib")
    build.prebuild([PORTABLE])
    with monkeypatch.context() as bare:
        bare.setenv("CXX", "no-such-compiler")
        assert build.load_fastest([PORTABLE]) == PORTABLE
    assert builds() == 1 and not cache_folder().exists()
    (tmp_path / "lib" / "portable.so").write_text("for another system")
    assert build.load_fastest([PORTABLE]) == PORTABLE and builds() == 2
