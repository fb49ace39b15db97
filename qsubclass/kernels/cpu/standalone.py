"""The kernels for a program without Python."""

from pathlib import Path

# Importing these defines their ops.
from qsubclass.kernels import (
    attention,  # noqa: F401
    wide,  # noqa: F401
)
from qsubclass.kernels.cpu import build, dense, merged, paths  # noqa: F401
from qsubclass.kernels.schemas import SCHEMAS


def kernel_library(instructions: str | None = None) -> Path:
    """The path of a shared library that defines our ops and holds their CPU kernels.

    It needs libtorch and no Python, so a C++ program can load it and then run an AOTInductor
    package. The first call builds the file, which may be copied anywhere.

    Args:
        instructions: The instruction set to build for, such as "avx2" or "portable", for a program
            that will run elsewhere. By default, this processor's fastest.
    """
    known = {path.name: path for path in paths.of_this_platform()}
    if instructions is not None and instructions not in known:
        raise ValueError(f"instructions must be one of {', '.join(known)}, not {instructions!r}")
    candidates = [known[instructions]] if instructions else paths.candidates()
    try:
        return build.standalone(candidates, sorted(SCHEMAS.values()))
    except build.BuildError as error:
        raise RuntimeError(f"qsubclass cannot build its CPU kernels: {error}") from None
