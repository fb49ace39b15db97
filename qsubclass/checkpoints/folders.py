"""Finding a checkpoint's files and quantization config, in a folder or on the Hugging Face Hub."""

import glob
import re
import warnings
from pathlib import Path
from typing import Any

from qsubclass.diagnostics import listed, require
from qsubclass.formats.gguf.reading import MAGIC, SHARD
from qsubclass.formats.settings import Settings, merge
from qsubclass.storage.reading import CheckpointError, PathLike, read_json
from qsubclass.storage.writing import PREVIOUS

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
CONFIG_KEYS = ("quantization_config", "compression_config")
WEIGHTS = "model.safetensors"
GGUF = "model.gguf"
INDEX = "model.safetensors.index.json"
CHECKPOINT_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    *SIDE_CONFIGS,
    WEIGHTS,
    INDEX,
    f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors",
)
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER = (
    *TEMPLATES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json"),
)
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
GUARD = {"transformers_weights": "this needs qsubclass: import qsubclass.integrations.transformers"}
"""In a config, this stops a transformers that would misread the folder. Its error quotes it."""


def remove_guard_(config: dict[str, Any]) -> None:
    for key, text in GUARD.items():
        if config.get(key) == text:
            del config[key]


def find_gguf(source: PathLike) -> Path | None:
    """`source` if it is a GGUF file, or the one in a folder that has no safetensors."""
    path = Path(source).expanduser()
    if path.is_file():
        with path.open("rb") as stream:
            return path if path.suffix.lower() == ".gguf" or stream.read(4) == MAGIC else None
    if not path.is_dir():
        if path.suffix.lower() == ".gguf":
            raise FileNotFoundError(f"there is no file {path}")
        return None
    if any(path.glob("*.safetensors")):
        return None
    files = sorted(file for file in path.glob("*.gguf") if file.is_file())
    first = [f for f in files if not (shard := SHARD.fullmatch(f.name)) or int(shard[2]) == 1]
    if len(first) > 1:
        raise CheckpointError(f"{path} holds {listed(f.name for f in first)}: name the one to read")
    return next(iter(first or files), None)


def fetch_gguf(source: PathLike, name: str, **hub_options: Any) -> Path:
    """The file of that name in a folder or on the hub. Its other shards come with it."""
    folder, shard = Path(source).expanduser(), SHARD.fullmatch(name)
    if not folder.is_dir():
        pattern = f"{glob.escape(shard[1])}-*-of-{shard[3]}.gguf" if shard else glob.escape(name)
        folder = _download(source, allow_patterns=[pattern], **hub_options)
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{source} has no file {name!r}")
    return folder / name


def find_folder(source: PathLike, *, weights: bool, code: bool = False, **hub_options: Any) -> Path:
    """`source` if it is a folder; otherwise its JSON files, `weights` and `code` from the hub."""
    folder = Path(source).expanduser()
    if (folder / PREVIOUS / CONFIG).is_file():
        warnings.warn(
            f"a save to {folder} was cut short, so the earlier checkpoint in {PREVIOUS} is read. "
            "Save again to mend the folder.",
            stacklevel=2,
        )
        return folder / PREVIOUS
    if folder.is_dir():
        return folder
    # Some repositories hold their weights twice: for transformers, and for another library.
    others = ["*/*", "consolidated*", "params.json"]
    patterns = ["*.json"] + ["*.safetensors"] * weights + ["*.py"] * code
    return _download(source, allow_patterns=patterns, ignore_patterns=others, **hub_options)


def _download(source: PathLike, **options: Any) -> Path:
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise FileNotFoundError(f"there is no folder {Path(source).expanduser()}")
    hub = require("huggingface_hub", "transformers")
    try:
        return Path(hub.snapshot_download(source, **options))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a folder, and the Hugging Face Hub did not provide it: {error}"
        ) from error


def find_weights(folder: Path, base_name: object = None) -> Path:
    """The safetensors file or index. Old GPTQ files have names of their own, often `base_name`."""
    for name in (WEIGHTS, INDEX):
        if (folder / name).is_file():
            return folder / name
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    found = [file for file in found if file.name.startswith(f"{base_name}.safetensors")] or found
    if any(re.search(r"-\d+-of-\d+\.", file.name) for file in found):
        raise CheckpointError(f"{folder} holds shards, but their index, {INDEX}, is missing")
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise CheckpointError(f"{folder} holds {names}: rename the one to read to {WEIGHTS}")
    if not found:
        pickles = [file.name for file in folder.iterdir() if file.suffix in (".bin", ".pt", ".pth")]
        why = f"; {min(pickles)} is a pickle, which can run code and is not read" if pickles else ""
        raise CheckpointError(f"{folder}: {WEIGHTS} is missing{why}")
    return found[0]


def find_settings(folder: Path) -> Settings | None:
    """The folder's quantization config, or None for a float model."""
    file = folder / CONFIG
    if not file.is_file():
        raise CheckpointError(f"{file} is missing, so this is not a transformers model's folder")
    config = Settings(read_json(file), str(file))
    holders = (config, config.section("text_config"))
    sections = (holder.section(key) for holder in holders for key in CONFIG_KEYS)
    main = next((section for section in sections if section.values), None)
    beside = next((folder / name for name in SIDE_CONFIGS if (folder / name).is_file()), None)
    if beside is None or (main is not None and main.method not in ("gptq", "marlin", "awq")):
        return main
    side = Settings(read_json(beside), str(beside))
    return side if main is None else merge(main, side)
