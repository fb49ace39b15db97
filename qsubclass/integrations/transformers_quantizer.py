"""The "qsubclass" quantizer of transformers. Importing this module registers it.

    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=int4_weight_only())
    model.save_pretrained(folder)

That folder holds the tensors of `qsubclass.save`, so it can hold any model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qsubclass.checkpoints import folders, heads
from qsubclass.checkpoints.folders import find_weights
from qsubclass.checkpoints.mapping import page_out, unmap_
from qsubclass.checkpoints.native_sink import stored_tensors
from qsubclass.formats import native
from qsubclass.formats.packing import Placement
from qsubclass.generation.sampling import sampler_for
from qsubclass.integrations.arguments import Arguments
from qsubclass.models import info, upstream
from qsubclass.pipeline.pack import round_as_read
from qsubclass.pipeline.plan import Task, make_plan
from qsubclass.pipeline.run import Options, run
from qsubclass.storage.reading import TensorFiles
from qsubclass.tensor import modules


@register_quantization_config(native.KEY)
class QSubclassConfig(Arguments, QuantizationConfigMixin):
    """A `quantization_config` with `quantize_`'s arguments. A lone config needs no wrapping."""


@register_quantizer(native.KEY)
class QSubclassQuantizer(HfQuantizer):
    """Rounds each weight as it is read. Configs that need data run once the model is whole."""

    is_trainable = True  # adapters; the quantized weights stay frozen
    is_compileable = True
    quantization_config: QSubclassConfig

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        if not isinstance(quantization_config, QSubclassConfig):
            quantization_config = QSubclassConfig(quantization_config)
        super().__init__(quantization_config, **options)
        self._streamed: dict[str, Task] = {}
        self._saved: native.SavedModule | None = None
        self._packed: dict[str, str] = {}  # the file's name for each of the model's packed weights

    def update_attn_implementation(self, config: Any) -> Any:
        """The first call that sees the config, before transformers looks for the weights."""
        folders.remove_guard_(vars(config))
        return config

    def is_serializable(self, *args: Any, **options: Any) -> bool:
        return True

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        # For a saved weight, this is what spares its packed codes the shape check.
        return param_name in (self._packed if self._saved else self._streamed)

    def get_new_dtype(self, mapping: Any, tensor: Any, dtype: torch.dtype) -> torch.dtype:
        # Initializers run while codes stand in for a weight, and may cast a buffer to its dtype.
        return dtype

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._streamed)

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        return [] if self.pre_quantized else conversions  # we save under the model's own names

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **options: Any
    ) -> None:
        if self.pre_quantized:
            if not checkpoint_files:
                raise ValueError("a qsubclass checkpoint is read from files, not a state_dict")
            first = Path(checkpoint_files[0])
            saved = native.SavedModule(
                TensorFiles(find_weights(first.parent) if checkpoint_files[1:] else first)
            )
            names = heads.stored_names(model, saved)
            self._packed = {name: key for name, key in names.items() if key in saved.weights}
            for name, key in self._packed.items():
                saved.check_shape(key, tuple(model.get_parameter_or_buffer(name).shape))
            upstream.allow_spare(model, f":({'|'.join(native.PARTS)})$")
            self._saved = saved
            return
        ties = info.declared_ties(model)  # transformers has not made them yet
        modules.assign(
            model, {name: model.get_parameter_or_buffer(to) for name, to in ties.items()}
        )
        request = self.quantization_config
        plan = make_plan(model, request.config, request.filter_fn)
        if plan.for_torchao:
            raise TypeError("for torchao's configs, use transformers' TorchAoConfig")
        if not any(task.needs_data for task in plan.tasks):
            self._streamed = {name: one for one in plan.tasks for name in one.keys}

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        request, saved, streamed = self.quantization_config, self._saved, self._streamed
        self._saved, self._streamed = None, {}
        model.config.quantization_config = self.quantization_config = QSubclassConfig()
        if saved is None and not streamed:
            how = Options(calibration=request.calibration)
            run(model, request.config, request.filter_fn, how, sampler_for(model))
        if saved is None:
            unmap_(model)
            return model
        tensors = model.state_dict(keep_vars=True)
        for names in modules.tied_names(tensors):
            if name := next((name for name in names if name in self._packed), None):
                if tensors[name].is_meta:
                    raise ValueError(f"{name!r} is offloaded, which a packed weight cannot be")
                dtype = upstream.loaded_dtype(model, name, model.config.dtype)
                place = Placement(dtype, tensors[name].device)
                weight = torch.nn.Parameter(
                    saved.read_weight(self._packed[name], place), requires_grad=False
                )
                modules.assign(model, dict.fromkeys(names, weight))
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        modules.dequantize_(model)
        return model

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[Mapping[str, Tensor] | None, dict[str, str]]:
        """Called as a save begins, so it is also where the config is made truthful."""
        if upstream.saves_only_adapters(model):
            return None, {}
        if not modules.is_quantized(model):
            self.remove_quantization_config(model)
            return None, {}
        tensors = modules.saveable(model)
        info.untie_config_(model, model.config)
        model.config.quantization_config = self.quantization_config
        upstream.save_unconverted(
            model
        )  # conversions would cut packed tensors as if they were float
        return native.encode(stored_tensors(model, tensors))


class _Quantize(ConversionOps):
    def __init__(self, streamed: dict[str, Task]) -> None:
        self._streamed = streamed

    def convert(
        self, loaded: dict[str, Any], model: Any = None, **context: Any
    ) -> dict[str, Tensor]:
        results = {}
        for name, value in loaded.items():
            tensor = value[0] if isinstance(value, list) else value
            if task := self._streamed.get(name):
                if tensor.shape != task.weight.tensor.shape:  # transformers leaves this to us
                    raise ValueError(
                        f"{name!r} has shape {list(tensor.shape)}, but the model needs "
                        f"{list(task.weight.tensor.shape)}"
                    )
                packed = round_as_read(task, tensor)
                page_out(tensor)
                tensor = packed
            results[name] = tensor
        return results


def enable_saving(model: Any) -> None:
    """Let a transformers model's own `save_pretrained` write its quantized weights."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = QSubclassQuantizer(QSubclassConfig())
