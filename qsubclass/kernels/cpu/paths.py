"""The instruction sets that the kernels can be built for, and which of them this host runs."""

import os
from typing import NamedTuple

import torch


class CpuPath(NamedTuple):
    """One build of the kernels. `features` are keys of `torch.cpu.get_capabilities()`."""

    name: str
    features: frozenset[str]
    flags: tuple[str, ...]


def _x86(name: str, *features: str) -> CpuPath:
    flags = ["-mavx2", "-mfma", "-mf16c", *(f"-m{f.replace('_', '')}" for f in features)]
    needed = frozenset({"avx2", "fma3", "f16c", *features})
    return CpuPath(name, needed, (f"-DQS_{name.upper()}", *flags))


_AVX512 = "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"
# Fastest first. The flags name features, not the host, so machines can share one cache.
PATHS = (
    _x86("avx512", *_AVX512, "avx512_vnni"),
    _x86("avx512_bw", *_AVX512),
    _x86("avx_vnni", "avx_vnni"),
    _x86("avx2"),
    CpuPath("neon", frozenset({"dot"}), ("-DQS_NEON", "-march=armv8.2-a+dotprod")),
    CpuPath("portable", frozenset(), ()),
)


def of_this_platform() -> list[CpuPath]:
    """The paths for any processor of this host's family."""
    return [path for path in PATHS if path.features <= torch.cpu.get_capabilities().keys()]


def available() -> list[CpuPath]:
    """The paths that this host can run, fastest first."""
    host = torch.cpu.get_capabilities()
    return [path for path in PATHS if all(host.get(feature) for feature in path.features)]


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
