"""The "qsubclass" quantizer of diffusers. Importing this module registers it.

    model = AutoModel.from_pretrained(name, subfolder="transformer", quantization_config=config)
    model.save_pretrained(folder)

That folder holds the tensors of `qsubclass.save`. Convolutions stay float.
"""

import enum
from pathlib import Path
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from qsubclass.formats import native
from qsubclass.formats.packing import Placement
from qsubclass.integrations.arguments import Arguments
from qsubclass.pipeline.pack import round_as_read
from qsubclass.pipeline.plan import Task, make_plan
from qsubclass.pipeline.run import Options, run
from qsubclass.storage.reading import TensorFiles
from qsubclass.tensor import modules

_KEY = "quantization_config"


class _Method(str, enum.Enum):
    QSUBCLASS = native.KEY


class QSubclassConfig(Arguments, QuantizationConfigMixin):
    """A `quantization_config` with `quantize_`'s arguments. A model takes a lone config too."""

    _method, to_diff_dict = _Method, Arguments.to_dict


class QSubclassQuantizer(DiffusersQuantizer):
    """Rounds each weight as it is read. Configs that need data run once the model is whole."""

    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules, supports_parallel_loading = True, False
    quantization_config: QSubclassConfig

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        if not isinstance(quantization_config, QSubclassConfig):
            quantization_config = QSubclassConfig(quantization_config)
        super().__init__(quantization_config, **options)
        self._saved: native.SavedModule | None = None
        self._streamed: dict[str, Task] = {}

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[Any]
    ) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        files, *others = (Path(file) for file in checkpoint_files)
        self._saved = native.SavedModule(TensorFiles(files, others))
        return list(self._saved.shapes())

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if self._saved:
            self._saved.check_fits(model.state_dict())
            return
        plan = make_plan(model, self.quantization_config.config, self.quantization_config.filter_fn)
        if plan.for_torchao:
            raise TypeError("for torchao's configs, use diffusers' TorchAoConfig")
        if not any(task.needs_data for task in plan.tasks):
            self._streamed = {name: task for task in plan.tasks for name in task.keys}

    def check_if_quantized_param(
        self, model: Any, value: Tensor, name: str, *args: Any, **options: Any
    ) -> bool:
        return name in (self._saved.weights if self._saved else self._streamed)

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *args: Any, dtype: Any = None
    ) -> None:
        if self._saved:
            place = Placement(dtype or model.get_parameter(name).dtype, torch.device(device))
            weight: Tensor = self._saved.read_weight(name, place)
        else:
            weight = round_as_read(self._streamed[name], value.to(device))
        modules.assign(model, {name: nn.Parameter(weight, requires_grad=False)})

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        request, saved, streamed = self.quantization_config, self._saved, self._streamed
        self.quantization_config, self._saved, self._streamed = QSubclassConfig(), None, {}
        if saved:
            modules.assign(model, {a: model.get_parameter(to) for a, to in saved.aliases.items()})
        elif not streamed:
            run(model, request.config, request.filter_fn, Options(calibration=request.calibration))
        model.is_quantized = False  # or diffusers would refuse to cast it, which we can
        model.register_to_config(**{_KEY: self.quantization_config})
        return model

    def _dequantize(self, model: Any) -> Any:
        modules.dequantize_(model)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        return native.encode(state_dict)


def describe_for_saving_(model: Any) -> None:
    """Make the config and `hf_quantizer` say what the weights now are, however they got so."""
    if modules.is_quantized(model):
        model.hf_quantizer = QSubclassQuantizer(QSubclassConfig())
        model.register_to_config(**{_KEY: model.hf_quantizer.quantization_config})
    elif isinstance(getattr(model, "hf_quantizer", None), QSubclassQuantizer):
        model.hf_quantizer = None
        model._internal_dict = FrozenDict({k: v for k, v in model.config.items() if k != _KEY})


auto.AUTO_QUANTIZER_MAPPING[native.KEY] = QSubclassQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[native.KEY] = QSubclassConfig
