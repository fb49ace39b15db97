"""A transformers folder, here or on the Hugging Face Hub: float, or in any folder format."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.checkpoints import conversions, folders, skeleton
from qsubclass.checkpoints.folder_layers import describe_all, keys_of, read_layers
from qsubclass.checkpoints.loader import Loader
from qsubclass.checkpoints.native import native_layers, read_native
from qsubclass.checkpoints.source import LayerInfo, Source
from qsubclass.diagnostics import require
from qsubclass.formats import format_of, native
from qsubclass.formats.base import FolderReader, Stored
from qsubclass.storage.reading import CheckpointError, PathLike, TensorFiles, read_json


class FolderSource(Source):
    given_config: Any = None
    """A config that stands in for the folder's"""

    def __init__(
        self,
        name: PathLike,
        trust_remote_code: bool = False,
        allow_ambiguous_zeros: bool = False,
        **hub_options: Any,
    ) -> None:
        self.name, self._name, self._hub_options = str(name), name, hub_options
        self._trusted = trust_remote_code
        self.path = folders.find_folder(name, weights=False, **hub_options)
        self._settings = settings = folders.find_settings(self.path)
        self._format: FolderReader | None = None
        self.format = None if settings is None else native.KEY
        if settings is not None and settings.method != native.KEY:
            self._format = format_of(settings, allow_ambiguous_zeros)
            self.format, self.advises_activations = (
                self._format.name,
                self._format.advises_activations,
            )

    @cached_property
    def files(self) -> TensorFiles:
        folder = self.path
        if not Path(self._name).expanduser().is_dir():
            options = {"weights": True, "code": self._trusted, **self._hub_options}
            folder = folders.find_folder(self._name, **options)
        base_name = self._settings and self._settings.get("model_file_base_name")
        files = TensorFiles(folders.find_weights(folder, base_name))
        return self._format.view(files) if self._format else files

    def config(self) -> Any:
        file = self.path / folders.CONFIG
        values = read_json(file)
        transformers = require("transformers", "transformers")
        if self.given_config is not None:
            config = copy.deepcopy(self.given_config)
            config.architectures = values.get("architectures")
        elif self._trusted and "auto_map" in values:
            config = transformers.AutoConfig.from_pretrained(self.path, trust_remote_code=True)
        else:
            config = skeleton.native_config(values, file)
        for holder in (config, config.get_text_config()):
            for key in folders.CONFIG_KEYS:  # or transformers and peft would look for their layers
                vars(holder).pop(key, None)
            folders.remove_guard_(vars(holder))
        return config

    def tokenizer(self) -> Any:
        auto = require("transformers", "transformers").AutoTokenizer
        try:
            tokenizer = auto.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(f"{self.name} has no tokenizer that can be read: {error}") from None
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
            raise ValueError(f"{self.name} has no tokenizer files")
        return tokenizer

    def skeleton(self, dtype: Any = None, model_class: Any = None, **options: Any) -> Any:
        file, entries = self.path / folders.CONFIG, self.files.entries.values()
        _check_depth(read_json(file), max(len(entries), 1024), file)
        found = [entry.dtype for entry in entries if entry.dtype in FLOAT_DTYPES]
        usual = max(found, key=found.count, default=torch.float32)
        model = skeleton.from_config(
            self.config(), file, dtype, usual, model_class, options, self._trusted
        )
        if model.can_generate() and (file := self.path / folders.GENERATION_CONFIG).is_file():
            model.generation_config = type(model.generation_config).from_dict(read_json(file))
        elif model.can_generate():  # an older folder has its settings for sampling in config.json
            generation, values = model.generation_config, read_json(self.path / folders.CONFIG)
            known = (key for key in vars(generation) if not key.startswith(("_", "transformers")))
            generation.update(**{key: values[key] for key in known if values.get(key) is not None})
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def load(self, dtype: Any = None, device: Any = "cpu", *args: Any, **options: Any) -> Any:
        if self.format is not None:
            return super().load(dtype, device, *args, **options)
        safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        load = type(self.skeleton()).from_pretrained
        model, loading = load(self.name, dtype=dtype or "auto", **safely)
        if loading["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"{self.name} lacks the tensor {min(loading['missing_keys'])}")
        return model.to(device).eval()

    def read_into(self, loader: Loader) -> None:
        if self._format is None:
            read_native(loader)
        else:
            read_layers(loader, self._format)

    def layers(self) -> list[LayerInfo]:
        self.check_quantized()
        if self._format is None:
            return native_layers(self.files)
        layers = []
        for name, header in describe_all(self._format, self.files).items():
            keys = keys_of(self._format, Stored(self.files, name))
            size = sum(self.files.entries[key].nbytes for key in keys)
            layers.append(LayerInfo(name, (header.n, header.k), header.scheme, size))
        return layers

    def unused(self, model: Any) -> list[str]:
        if self.format == native.KEY:
            return native.SavedModule(self.files).buffers
        quantized = set(self._format.modules(self.files)) if self._format else set()
        floats = (
            key
            for key in self.files.entries
            if key.partition(".weight")[0] not in quantized
            and key.rpartition(".")[0] not in quantized
        )
        return conversions.unused(model, floats)


def _check_depth(values: dict[str, Any], limit: int, file: Path) -> None:
    """Modules cost memory and time even on the meta device, so their number must be believable."""
    for key, value in values.items():
        if isinstance(value, dict):
            _check_depth(value, limit, file)
        elif key.endswith(("_layers", "n_layer", "depth")) and type(value) is int and value > limit:
            raise CheckpointError(f"{file}: {key}={value:,} is more than its tensors could fill")
