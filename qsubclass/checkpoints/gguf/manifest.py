"""A model's settings for generation, and those of its config that llama.cpp has no key for."""

import json
from typing import Any

from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.formats.settings import Settings

KEY, VERSION = "qsubclass.config", 1
_FIELDS = (
    "model_type",
    "max_position_embeddings",
    "rope_parameters",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
_SAMPLING = {
    "temperature": ("general.sampling.temp", float),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
    "top_k": ("general.sampling.top_k", int),
}


def to_metadata(model: Any) -> dict[str, Any]:
    config = {
        key: value
        for key, value in model.config.get_text_config().to_dict().items()
        if key in _FIELDS
    }
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    generation = json.loads(model.generation_config.to_json_string(ignore_metadata=True))
    for key in ("compile_config", "transformers_version"):
        generation.pop(key, None)
    keys = {KEY: json.dumps({"version": VERSION, "config": config, "generation": generation})}
    for field, (key, kind) in _SAMPLING.items():
        applies = generation.get("do_sample") or field == "repetition_penalty"
        if applies and generation.get(field) is not None:
            keys[key] = kind(generation[field])
    return keys


def from_metadata(file: GgufFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fields of the config, and of the generation config."""
    manifest = file.manifest(KEY, VERSION)
    if manifest is None:
        sampling = {name: file.get(*key) for name, key in _SAMPLING.items() if key[0] in file}
        penalty = {key: sampling.pop(key) for key in sampling.keys() & {"repetition_penalty"}}
        samples = sampling and sampling.get("temperature", 1) > 0
        return {}, penalty | (sampling | {"do_sample": True} if samples else {})
    settings = Settings(manifest, f"{file.path}, {KEY}")
    config = settings.section("config").values
    known = {key: value for key, value in config.items() if key in (*_FIELDS, "dtype")}
    return known, settings.section("generation").values
