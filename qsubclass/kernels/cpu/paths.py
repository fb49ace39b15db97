"""The instruction sets that the kernels can be built for, and which of them this host runs."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class CpuPath(NamedTuple):
    """One build of the kernels. `features` are named as in Linux's /proc/cpuinfo."""

    name: str
    features: frozenset[str]
    flags: tuple[str, ...]


def _x86(name: str, *features: str) -> CpuPath:
    features = ("avx2", "fma", "f16c", *features)
    flags = [f"-m{feature.replace('_', '')}" for feature in features]
    return CpuPath(name, frozenset(features), (f"-DQS_{name.upper()}", *flags))


# Fastest first. The flags name features, not the host, so machines can share one cache.
PATHS = (
    _x86("avx512", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"),
    _x86("avx_vnni", "avx_vnni"),
    _x86("avx2"),
    CpuPath("neon", frozenset({"asimddp"}), ("-DQS_NEON", "-march=armv8.2-a+dotprod")),
    CpuPath("portable", frozenset(), ()),
)


def available() -> list[CpuPath]:
    """The paths that this host can run, fastest first."""
    features = _host_features()
    return [path for path in PATHS if path.features <= features]


def candidates() -> list[CpuPath]:
    """The path named by QSUBCLASS_CPU_PATH, or else all that are available."""
    paths = available()
    name = os.environ.get("QSUBCLASS_CPU_PATH")
    named = [path for path in paths if path.name == name]
    if name and not named:
        raise ValueError(
            f"QSUBCLASS_CPU_PATH is {name!r}, but this CPU runs only "
            f"{', '.join(path.name for path in paths)}; unset it to get the fastest"
        )
    return named or paths


def _host_features() -> set[str]:
    try:
        if sys.platform != "darwin":
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        elif platform.machine() == "arm64":
            flags = "asimddp"  # every Apple-silicon Mac
        else:
            names = ["machdep.cpu.features", "machdep.cpu.leaf7_features"]
            flags = subprocess.check_output(["/usr/sbin/sysctl", "-n", *names], text=True).lower()
    except (OSError, subprocess.CalledProcessError):
        return set()
    return set(flags.split())
