"""A transformers model without weights, built from a checkpoint's config."""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.checkpoints.folders import CONFIG, CONFIG_KEYS
from qsubclass.formats.settings import Settings
from qsubclass.models import upstream
from qsubclass.storage import writing
from qsubclass.storage.reading import CheckpointError
from qsubclass.tensor import modules
from qsubclass.tensor.subclass import check_dtype


def from_config(
    config: Any,
    file: Path,
    dtype: Any,
    usual_dtype: torch.dtype,
    model_class: Any,
    options: dict,
    trust_remote_code: bool = False,
) -> Any:
    """The model on the meta device, for a config that came from `file`.

    `usual_dtype` serves if no other is named.
    """
    dtype = options.pop("torch_dtype", dtype)  # transformers' older name
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto"):
        check_dtype(dtype)
    how = {key: options.pop(key) for key in list(options) if key.endswith("_implementation")}
    for key, value in options.items():
        if not hasattr(config, key):
            raise TypeError(f"{key!r} is neither an argument nor a field of the model's config")
        setattr(config, key, value)

    model_class = model_class or _model_class(config, trust_remote_code, file)
    text = config.get_text_config()  # a class for text alone takes that part of a multimodal model
    if type(text) is getattr(model_class, "config_class", None):
        text.dtype, text.architectures, config = config.dtype, config.architectures, text
    if hasattr(model_class, "from_config"):  # an Auto class
        construct, how["trust_remote_code"] = model_class.from_config, trust_remote_code
    else:
        construct = partial(upstream.construct, model_class)
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in FLOAT_DTYPES else usual_dtype
    with torch.device("meta"), upstream.meta_safe_creation():
        try:
            return construct(config, dtype=dtype, **how)
        except (RuntimeError, ArithmeticError, TypeError, KeyError, AssertionError) as error:
            raise CheckpointError(f"{file} does not describe a model: {error!r}") from error


def native_config(values: dict[str, Any], file: Path) -> Any:
    """One of transformers' own configs, from the fields that `file` gave."""
    import transformers

    model_type = Settings(values, str(file)).get("model_type")
    spellings = (str(model_type), str(model_type).lower())
    values["model_type"] = next((s for s in spellings if s in transformers.CONFIG_MAPPING), None)
    if values["model_type"] is None:
        remote = "auto_map" in values
        raise CheckpointError(
            f"{file}: transformers {transformers.__version__} has no model_type {model_type!r}"
            + "; to run the checkpoint's own code, pass trust_remote_code=True" * remote
        )
    for key in ("dtype", "torch_dtype", "hidden_act", "activation_function"):
        if isinstance(values.get(key), str):
            values[key] = values[key].lower().removeprefix("torch.")
    for key in CONFIG_KEYS:
        values.pop(key, None)
    # transformers refuses a BOM, and decodes some values only when it reads them from a file.
    with tempfile.TemporaryDirectory() as clean:
        writing.write_json(Path(clean, CONFIG), values)
        try:
            return transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # its validators raise classes of their own
            raise CheckpointError(f"{file} is not a valid config: {error}") from error


def _model_class(config: Any, trust_remote_code: bool, file: Path) -> Any:
    import transformers

    if trust_remote_code:
        autos = [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]
        if autos:
            return getattr(transformers, max(autos, key=lambda name: (name.endswith("LM"), name)))
    for name in config.architectures or ():
        spelt = name if hasattr(transformers, name) else None
        spelt = spelt or next((n for n in dir(transformers) if n.lower() == name.lower()), "")
        found = getattr(transformers, spelt, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.architectures:
        return transformers.AutoModelForCausalLM
    raise CheckpointError(
        f"{file}: transformers has none of the architectures {config.architectures}; pass "
        "model_class=, such as transformers.AutoModelForCausalLM"
    )


def initialize_(model: Any, names: Iterable[str], device: torch.device) -> None:
    """Give these meta tensors the values that a new model has. The others stay on meta."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    blanks = {
        name: modules.like(tensors[name], torch.zeros_like(tensors[name], device=device))
        for name in names
    }
    for tensor in tensors.values():
        upstream.mark_initialized(tensor)
    modules.assign(model, blanks)
    model.initialize_weights()
