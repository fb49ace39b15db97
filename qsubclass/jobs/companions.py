"""What a model's folder holds besides weights: finding it, copying it, and knowing it again."""

import glob
import hashlib
import json
import shutil
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from qsubclass.checkpoints import folders
from qsubclass.checkpoints.source import Source
from qsubclass.diagnostics import format_size, listed, require
from qsubclass.formats.settings import Settings
from qsubclass.storage import writing
from qsubclass.storage.reading import CheckpointError, read_json

MAX_BYTES = 256 * 2**20
"""For one file or subfolder. The largest tokenizers take a tenth of it."""

RECORD, _VERSION = ".qsubclass-files.json", 1
"""The digest of each copied file whose name does not show that it belongs to the model."""

_KNOWN = (*folders.TOKENIZER, "*processor_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md")
_PROSE = ("*.md", "*.txt")
_LEGAL = ("licen[cs]e*", "notice*", "copying*", "use_policy*")
_WEIGHTS = (
    *("*.safetensors", "*.gguf", "*.bin", "*.pt", "*.pth", "*.ckpt*", "*.h5", "*.msgpack", "*.ot"),
    *("*.onnx*", "*.tflite", "*.pte", "*.pt2", "*.mlmodel", "*.nemo", "*.index.json"),
)
# These describe the source's weights, so they would be untrue of the output's.
_CONFIGS = (folders.CONFIG, folders.GENERATION_CONFIG, *folders.SIDE_CONFIGS, "adapter_config.json")
_FETCHED = (
    *("*.json", "*.txt", "*.md", "*.py", "*.jinja", "*.yaml", "*.model", "*.tiktoken", "*.spm"),
    *("*.codes", "*tokenizer", "tokenizer*", "vocab.*", "LICEN[CS]E*", "NOTICE*", "COPYING*"),
)
_NOT_FETCHED = (*_WEIGHTS, "onnx/*", "openvino/*", "coreml/*", "original/*", "checkpoint-*/*")


def _is_one_of(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, one) for one in globs)


def find(source: Source, out: Path, only_legal: bool = False) -> dict[str, Path]:
    """The files to copy to `out`, by relative name. A lone file has none.

    Hidden files are left, and so is any subfolder with weights of its own: that is another model,
    unless it is one of a sentence encoder's modules.
    """
    if (folder := source.path).is_file():
        return {}
    if not Path(source.name).expanduser().is_dir():
        fetch = require("huggingface_hub", "transformers").snapshot_download
        patterns = {"allow_patterns": list(_FETCHED), "ignore_patterns": list(_NOT_FETCHED)}
        folder = Path(fetch(source.name, **patterns))
        if parts := _modules(folder):
            fetch(source.name, allow_patterns=[f"{glob.escape(part)}/*" for part in parts])
    parts = _modules(folder)
    found: dict[str, Path] = {}
    large = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__pycache__")) or entry.name in _CONFIGS:
            continue
        if out.resolve().is_relative_to(entry.resolve()):
            continue
        if only_legal and not _is_one_of(entry.name.lower(), _LEGAL):
            continue
        files = [file for file in (entry, *sorted(entry.glob("**/*"))) if file.is_file()]
        if entry.name not in parts and any(_is_one_of(file.name, _WEIGHTS) for file in files):
            continue
        if entry.name not in parts and sum(file.stat().st_size for file in files) > MAX_BYTES:
            large.append(entry.name)
        else:
            found |= {file.relative_to(folder).as_posix(): file for file in files}
    if large:
        warnings.warn(
            f"over {format_size(MAX_BYTES)}, so not copied: {listed(large)}", stacklevel=2
        )
    # A model card or notes of the user's own are worth more than the source's, and run nothing.
    prose = {name for name in found if _is_one_of(name, _PROSE) and (out / name).is_file()}
    if kept := sorted(prose - earlier(out)):
        warnings.warn(f"{out} keeps its own {listed(kept)}, not the model's", stacklevel=2)
    return {name: file for name, file in found.items() if name not in kept}


def _modules(folder: Path) -> set[str]:
    """The subfolders that sentence-transformers loads."""
    if not (file := folder / "modules.json").is_file():
        return set()
    try:
        return {module["path"] for module in json.loads(file.read_bytes())} - {""}
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{file} is not a list of modules: {error!r}") from None


def copy(files: Mapping[str, Path], folder: Path) -> None:
    """Into a scratch folder, with a record from which `earlier` knows them."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
    if digests := {name: _digest(folder / name) for name in files if not _is_one_of(name, _KNOWN)}:
        writing.write_json(folder / RECORD, {"version": _VERSION, "files": digests})


def earlier(folder: Path) -> set[str]:
    """The files that came with the checkpoint in `folder`. One that was edited is the user's."""
    names = writing.matching(folder, (*_KNOWN, RECORD))
    if RECORD in names:
        record = Settings(read_json(folder / RECORD), str(folder / RECORD))
        record.choice("version", (_VERSION,))
        digests = record.section("files").values
        paths = {name: PureWindowsPath(name) for name in digests}  # it knows both kinds of slash
        inside = (n for n, p in paths.items() if p.parts and not p.anchor and ".." not in p.parts)
        present = writing.matching(folder, map(glob.escape, inside)) & digests.keys()
        names |= {name for name in present if _digest(folder / name) == digests[name]}
    return names


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
