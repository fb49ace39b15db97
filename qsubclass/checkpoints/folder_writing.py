"""The files of a transformers folder, whatever the format of its tensors."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from qsubclass.checkpoints import folders
from qsubclass.checkpoints.sink import Sink
from qsubclass.diagnostics import require
from qsubclass.models import info, upstream
from qsubclass.storage import writing


def write_folder(
    folder: Path,
    sink: Sink,
    settings: dict[str, Any],
    tensors: dict[str, Tensor],
    metadata: dict[str, str],
    max_shard_size: int,
    more_json: Mapping[str, Any] | None = None,
) -> None:
    """`settings` is the quantization config. What is there is replaced only on success."""
    model, tokenizer = sink.model, sink.tokenizer
    replaced = (*folders.CHECKPOINT_FILES, *_tokenizer_files(tokenizer, folder))
    with writing.replacing_files(folder, replaced) as scratch:
        _write_configs(scratch, model, settings, sink.stops_transformers)
        for name, values in (more_json or {}).items():
            writing.write_json(scratch / name, values)
        _write_shards(scratch, tensors, metadata, max_shard_size)
        if upstream.has_own_code(model):
            code = require("transformers.dynamic_module_utils", "transformers")
            code.custom_object_save(model, scratch)
        for companion in (sink.processor, tokenizer):
            if companion is not None:
                companion.save_pretrained(scratch)


def _tokenizer_files(tokenizer: Any, folder: Path) -> tuple[str, ...]:
    """What saving `tokenizer` makes stale. It may not write all that it was read from."""
    if tokenizer is None:
        return ()
    origin = getattr(tokenizer, "name_or_path", "")
    is_home = origin and Path(origin).resolve() == folder.resolve()
    return folders.TEMPLATES if is_home else folders.TOKENIZER


def _write_configs(folder: Path, model: Any, settings: dict[str, Any], guarded: bool) -> None:
    config = copy.deepcopy(model.config)
    for holder in (config, config.get_text_config()):
        for key in folders.CONFIG_KEYS:
            vars(holder).pop(key, None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    info.untie_config_(model, config)
    values = json.loads(config.to_json_string()) | (folders.GUARD if guarded else {})
    writing.write_json(folder / folders.CONFIG, {**values, folders.CONFIG_KEYS[0]: settings})
    if model.can_generate():
        file = folder / folders.GENERATION_CONFIG
        model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])


def _write_shards(
    folder: Path, tensors: dict[str, Tensor], metadata: dict[str, str], limit: int
) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    size, previous = 0, None
    for key in sorted(tensors):
        module = key.rpartition(".")[0]
        # Some readers need a module's tensors in one file.
        if shards[-1] and size + tensors[key].nbytes > limit and module != previous:
            shards.append({})
            size = 0
        shards[-1][key], size, previous = tensors[key], size + tensors[key].nbytes, module
    if len(shards) == 1:
        writing.write_tensors(folder / folders.WEIGHTS, tensors, metadata)
        return
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        writing.write_tensors(folder / name, shard, metadata)
        weight_map.update(dict.fromkeys(shard, name))
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    writing.write_json(folder / folders.INDEX, index)
