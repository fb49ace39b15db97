"""Takes over `PreTrainedModel.from_pretrained` for the formats that we write."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from qsubclass.checkpoints import folders
from qsubclass.checkpoints.folder_source import FolderSource
from qsubclass.diagnostics import one_device
from qsubclass.formats import FORMATS
from qsubclass.integrations.transformers_quantizer import enable_saving
from qsubclass.storage.reading import CheckpointError

# Any of these asks for something that only transformers' own reader does.
_THEIRS = ("quantization_config", "gguf_file", "state_dict", "tp_plan", "variant", "key_mapping")
_NO_MATTER = (
    *("adapter_kwargs", "name_or_path", "low_cpu_mem_usage", "use_safetensors", "weights_only"),
    *("proxies", "code_revision", "subfolder", "max_memory", "offload_folder", *_THEIRS),
)


def load_packed(usual: Callable[..., Any], cls: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    options = {key: value for key, value in kwargs.items() if not key.startswith("_")}
    name = args[0] if args else options.pop("pretrained_model_name_or_path", None)
    plain = len(args) <= 1 and name is not None and not any(map(options.get, _THEIRS))
    if not (plain and (source := _source(name, options))):
        return usual(*args, **kwargs)
    generation = options.pop("generation_config", None)
    wants_info = options.pop("output_loading_info", False)
    where = one_device(options.pop("device_map", None))
    rest = {key: value for key, value in options.items() if key not in _NO_MATTER}
    model = source.load(rest.pop("dtype", None), where, None, cls, **rest)
    if generation is not None:
        model.generation_config = generation
    enable_saving(model)
    info = {f"{kind}_keys": set[str]() for kind in ("missing", "unexpected", "mismatched")}
    return (model, {**info, "error_msgs": []}) if wants_info else model


def _source(name: Any, options: dict[str, Any]) -> FolderSource | None:
    """The folder, if it is in one of our formats. This takes its own arguments out of `options`."""
    config = options.pop("config", None)
    if not (Path(name).is_dir() or config is None or hasattr(config, folders.CONFIG_KEYS[0])):
        return None  # a float model on the hub, which is not worth a request
    hub = {key: options.pop(key) for key in folders.HUB_OPTIONS if key in options}
    trusted = bool(options.pop("trust_remote_code", False))
    if subfolder := options.get("subfolder"):
        name = Path(name, subfolder)
    try:
        source = FolderSource(name, trusted, **hub)
    except (OSError, CheckpointError):  # transformers has its own words for those, or a reader
        return None
    source.given_config = config if hasattr(config, "get_text_config") else None
    has_adapter = (source.path / "adapter_config.json").is_file()  # which transformers applies
    return source if source.format in FORMATS and not has_adapter else None
