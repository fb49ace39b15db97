"""Each instruction set: through torch, under sanitizers, and Arm's under an emulator."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qsubclass.kernels import cpu
from qsubclass.kernels.cpu import build, paths, type_table

pytestmark = pytest.mark.compiles
HERE = Path(__file__).parent
HOST_PATHS = {path.name: path for path in paths.available()}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def self_check(folder, compiler, flags, runner=()):
    sources = [build.SOURCES / f"{unit}.cpp" for unit in build.ARITHMETIC]
    sources.append(HERE / "cpu_self_check.cpp")
    program = folder / "self_check"
    (folder / type_table.FILE).write_text(type_table.source())
    includes = f"-I{build.SOURCES}", f"-I{folder}"
    run(*compiler, *build.FLAGS, *flags, "-pthread", *includes, *sources, "-o", program)
    # The leak checker needs ptrace, which containers often forbid.
    output = run(*runner, program, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert output == "600 of 600 results are right\n"


# These differ from a sibling in their dot product, which the self-check covers at a lower price.
@pytest.mark.parametrize("name", [n for n in HOST_PATHS if n not in ("avx512_bw", "avx_vnni")])
@pytest.mark.slow
def test_the_kernels_on_the_other_paths(name):
    if name == cpu.loaded_path():
        pytest.skip("the other test files run on this path")
    script = (
        "import sys, pytest; from qsubclass.kernels import cpu; "
        f"assert cpu.loaded_path() == {name!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    options = "-qx", "-p", "no:cacheprovider", "-k", "not traces and not copy"
    options += tuple(HERE / f"test_cpu_{room}.py" for room in ("products", "attention", "dense"))
    run(sys.executable, "-c", script, *options, env=os.environ | {"QSUBCLASS_CPU_PATH": name})


@pytest.mark.parametrize("path", HOST_PATHS.values(), ids=HOST_PATHS)
@pytest.mark.slow
def test_arithmetic_under_sanitizers(path, tmp_path):
    compiler, flags = build.find_compiler(), ["-fsanitize=address,undefined"]
    probe = [*compiler, *flags, "-x", "c++", "-", "-o", tmp_path / "probe"]
    if subprocess.run(probe, input=b"int main() {}", capture_output=True).returncode:
        pytest.skip("the C++ compiler has no ASan and UBSan runtimes")
    self_check(tmp_path, compiler, [*flags, "-fno-sanitize-recover=all", *path.flags])


@pytest.mark.slow
def test_neon_under_an_emulator(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    (neon,) = (path for path in paths.PATHS if path.name == "neon")
    self_check(tmp_path, [compiler], ["-O2", "-static", *neon.flags], [emulator, "-cpu", "max"])


def test_torch_reports_every_feature_that_a_path_needs():
    """A key that torch renamed would read as absent, and silently select a slower path."""
    host = torch.cpu.get_capabilities()
    names = {"x86_64": ("avx512", "avx512_bw", "avx_vnni", "avx2"), "arm64": ("neon",)}
    for path in paths.PATHS:
        if path.name in names.get(host["architecture"], ()):
            assert path.features <= host.keys()
        for feature in path.features:  # the other architecture's keys are only in the docstring
            assert re.search(rf"\b{feature}\b", torch.cpu.get_capabilities.__doc__)


def pretend(monkeypatch, features):
    host = dict.fromkeys(torch.cpu.get_capabilities(), False) | dict.fromkeys(
        features.split(), True
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: host)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("sse2 avx", "portable"),
        ("avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl", "avx512_bw"),
        ("avx2 fma3 f16c avx_vnni", "avx_vnni"),
        ("avx2 fma3 f16c avx_vnni avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni", "avx512"),
        ("neon", "portable"),
        ("neon dot", "neon"),
    ],
)
def test_the_fastest_path_that_the_cpu_has_comes_first(monkeypatch, features, expected):
    monkeypatch.delenv("QSUBCLASS_CPU_PATH", raising=False)
    pretend(monkeypatch, features)
    assert paths.candidates()[0].name == expected


def test_a_path_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("QSUBCLASS_CPU_PATH", "avx512")
    pretend(monkeypatch, "avx2 fma3 f16c")
    with pytest.raises(ValueError, match="is 'avx512', but this CPU runs only avx2, portable"):
        paths.candidates()
