"""Where a job writes: checked before any long work, and replaced whole or not at all."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qsubclass.checkpoints import Sink, Source, folders
from qsubclass.diagnostics import require
from qsubclass.jobs import companions
from qsubclass.storage import writing
from qsubclass.storage.reading import PathLike


def format_for(out: PathLike, format: str | None) -> str | None:
    """A name such as "small.gguf" asks for that format."""
    format = format and format.lower()
    if not _names_a_file(Path(out)):
        return format
    if format not in (None, "gguf"):
        raise ValueError(f"{out} names a GGUF file, but the format is {format!r}")
    return "gguf"


def _names_a_file(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.expanduser().is_dir()


class Output:
    """A folder or a GGUF file, a plot and a work folder, which destroy nothing unasked."""

    def __init__(
        self,
        origin: Source,
        sink: type[Sink],
        out: PathLike,
        overwrite: bool,
        *,
        plot: PathLike | None = None,
        work_dir: PathLike | None = None,
        text: PathLike | None = None,
    ) -> None:
        self.folder = _path(out)
        self._plot, self._work = (_path(name) if name else None for name in (plot, work_dir))
        self.path, self._is_file = self.folder / sink.file, _names_a_file(self.folder)
        """What `from_pretrained` opens"""
        if self._is_file:
            self.path, self.folder = self.folder, self.folder.parent
            self._check_file(origin, overwrite, text)
        else:
            self._check_folder(origin, sink, overwrite, text)
        if self._plot:
            self._check_plot(self._plot, overwrite)

    def _check_file(self, origin: Source, overwrite: bool, text: PathLike | None) -> None:
        read = {
            *(entry.file for entry in origin.files.entries.values()),
            *([Path(text)] if text else []),
        }
        self._read = {link for file in read for link in _links(file)}
        if self._is_read(self.path):
            raise ValueError(f"{self.path} is the model being read; choose another name")
        if self.path.exists() and not overwrite:
            raise FileExistsError(f"{self.path} exists; choose another name, or pass --overwrite")
        for folder in filter(None, (self.folder, self._work)):
            _check_writable(folder)

    def _check_folder(
        self, origin: Source, sink: type[Sink], overwrite: bool, text: PathLike | None
    ) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file, but a checkpoint is a folder")
        source, named = origin.path, Path(origin.name).expanduser()
        for folder in filter(None, (self.folder, self._work)):
            if folder.exists() and any(p.exists() and folder.samefile(p) for p in (source, named)):
                raise ValueError(f"{folder} is the model being read; choose another folder")
            _check_writable(folder)
        if not overwrite and self._is_in_use():
            raise FileExistsError(
                f"{self.folder} is not empty; choose another folder, or pass --overwrite "
                "(overwrite=True in Python)"
            )

        self._companions = companions.find(origin, self.folder, only_legal=sink.needs_tokenizer)
        read = [*self._companions.values(), *(source.iterdir() if source.is_dir() else [source])]
        if text:
            read.append(Path(text))
            # It may lie in the model's folder, but is the user's and may be private.
            private = Path(text).resolve()
            self._companions = {n: f for n, f in self._companions.items() if f.resolve() != private}
        self._read = {link for file in read for link in _links(file)}
        self._replaced = writing.matching(self.folder, folders.CHECKPOINT_FILES)
        self._replaced |= companions.earlier(self.folder) | self._companions.keys()
        if sink.file == folders.GGUF or not self._is_read(self.folder / folders.GGUF):
            self._replaced.add(folders.GGUF)
        writing.check_replaceable(self.folder, self._replaced)
        for name in sorted(self._replaced):
            if self._is_read(self.folder / name):
                raise ValueError(
                    f"{self.folder / name} is the model being read, or one of its inputs; choose "
                    "another folder"
                )

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yields a scratch folder. With the source's other files, it then replaces the output."""
        if self._is_file:
            self.folder.mkdir(parents=True, exist_ok=True)
            with writing.replacing_file(self.path, follow_links=False) as partial:
                yield partial.parent
                (partial.parent / folders.GGUF).rename(partial)
            return
        patterns = [*folders.CHECKPOINT_FILES, *map(glob.escape, self._replaced)]
        with writing.replacing_files(self.folder, patterns) as scratch:
            yield scratch
            companions.copy(self._companions, scratch)

    def draw(self, report: Any) -> None:
        if self._plot:
            with writing.replacing_file(self._plot, follow_links=False) as partial:
                report.plot().savefig(partial, dpi=150)

    def _is_read(self, file: Path) -> bool:
        return file.parent.resolve() / file.name in self._read

    def _is_in_use(self) -> bool:
        """Whether the folder holds more than a killed run of the same job would have left."""
        previous = self.folder / writing.PREVIOUS
        entries = (previous if previous.is_dir() else self.folder).glob("*")
        ours = [self._work.resolve(), *self._work.resolve().glob("rank-*")] if self._work else []
        return any(
            not entry.name.startswith(writing.PARTIAL)
            and not any(path.is_relative_to(entry.resolve()) for path in ours)
            for entry in entries
        )

    def _check_plot(self, file: Path, overwrite: bool) -> None:
        require("matplotlib", "plot").use("agg")
        if file.suffix.lower() not in (".png", ".svg", ".pdf") or file.is_dir():
            raise ValueError(f"--plot must be a .png, .svg or .pdf file, not {file}")
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists; choose another name, or pass --overwrite")
        if self._is_read(file):
            raise ValueError(f"--plot: {file} belongs to the model being read; choose another name")
        if not file.parent.is_dir() and file.parent.resolve() != self.folder.resolve():
            raise FileNotFoundError(f"--plot: there is no folder {file.parent}")
        _check_writable(file.parent)


def _path(name: PathLike) -> Path:
    """`model/new/..` does not exist until `new` is made, and is then `model`."""
    path = Path(name).expanduser()
    return path.resolve() if ".." in path.parts else path


def _links(file: Path) -> set[Path]:
    """The file, and each link on the way to it: replacing any of them changes what is read."""
    found: set[Path] = set()
    while (file := file.parent.resolve() / file.name) not in found:
        found.add(file)
        if file.is_symlink():
            file = file.parent / os.readlink(file)
    return found


def _check_writable(folder: Path) -> None:
    paths = (folder.resolve(), *folder.resolve().parents)
    if any(path.name.startswith("models--") and (path / "snapshots").is_dir() for path in paths):
        raise ValueError(f"{folder} is in the Hugging Face Hub's cache; choose another folder")
    try:
        tempfile.TemporaryFile(dir=next(path for path in paths if path.exists())).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}") from None
