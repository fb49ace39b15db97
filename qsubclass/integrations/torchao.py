"""Importing this lets torchao's `quantize_` take our configs."""

from typing import Any

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from qsubclass.diagnostics import warn_once
from qsubclass.methods.base import Request
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.modules import is_conv1d


def _quantize_module(
    module: nn.Module, config: Any, *, parameter_name: str = "weight"
) -> nn.Module:
    """torchao hands over one layer at a time, so there is no calibration."""
    if getattr(config, "wants_statistics", False):
        warn_once(
            "torchao's quantize_ passes no data, so GPTQ falls back to its data-free solution. "
            "For full accuracy, call qsubclass.quantize_(model, config, calibration=...)."
        )
    weight = getattr(module, parameter_name)
    if is_conv1d(module):
        quantized = AffineQuantizedTensor.from_float(weight.t(), config).t()
    else:
        quantized = AffineQuantizedTensor.from_float(weight, config)
    setattr(module, parameter_name, nn.Parameter(quantized, requires_grad=False))
    return module


def _register(cls: Any) -> None:
    """Not by inheritance: importing torchao takes seconds, and imports Triton."""
    for subclass in cls.__subclasses__():
        AOBaseConfig.register(subclass)
        register_quantize_module_handler(subclass)(_quantize_module)
        _register(subclass)


_register(Request)
