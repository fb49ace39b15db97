"""Builds a wheel for this platform in dist/, with the CPU kernels for each instruction set.

This is `make wheel`. It works in a copy, so that no checkout holds kernels that go stale.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREBUILD = (
    "from qsubclass.kernels.cpu import build, paths; build.prebuild(paths.of_this_platform())"
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "qsubclass", Path(folder, "qsubclass"), ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        subprocess.run([sys.executable, "-c", PREBUILD], cwd=folder, check=True)
        # The kernels use torch's stable ABI and nothing of Python's, so the tag is py3-none.
        Path(folder, "setup.cfg").write_text(
            f"[bdist_wheel]\nplat_name={sysconfig.get_platform()}\n"
        )
        pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(ROOT / "dist")]
        subprocess.run([*pip, folder], check=True)


if __name__ == "__main__":
    main()
