"""The user's cache of compiled code. It is safe to share between processes, and to delete."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from qsubclass.diagnostics import warn_once
from qsubclass.storage.writing import replacing_file

T = TypeVar("T")


def cache_folder() -> Path:
    """QSUBCLASS_CACHE, or else qsubclass/ in the user's cache."""
    if folder := os.environ.get("QSUBCLASS_CACHE"):
        return Path(folder).expanduser().absolute()
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if folder.startswith("~"):
        raise OSError("there is no home directory")
    return Path(folder, "qsubclass").absolute()


def cached(name: str, build: Callable[[Path], None], load: Callable[[Path], T], what: str) -> T:
    """Load the cache's file `name`. One that is missing, damaged or does not load is built anew."""

    def checked(file: Path) -> T:
        if file.with_suffix(".sha256").read_text("latin-1") != _digest(file):
            raise OSError(f"{file} is damaged")  # and loading it could kill the process
        return load(file)

    try:
        file = cache_folder() / name
        with contextlib.suppress(OSError):
            return checked(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # the system frees it if its holder dies
            with contextlib.suppress(OSError):  # built by another process while this one waited
                return checked(file)
            with replacing_file(file, follow_links=False) as partial:
                build(partial)
                file.with_suffix(".sha256").write_text(_digest(partial))
        return checked(file)
    except OSError as error:
        warn_once(
            f"qsubclass cannot keep its {what} in its cache ({error}), so every process builds "
            "them anew. Set QSUBCLASS_CACHE to a writable folder."
        )
    with tempfile.TemporaryDirectory(prefix="qsubclass-") as folder:
        build(file := Path(folder, Path(name).name))
        return load(file)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
