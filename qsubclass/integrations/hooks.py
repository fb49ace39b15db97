"""Every change that we make to another library. Each waits until that library is imported."""

import functools
import importlib
import logging
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook, wrap_function_wrapper

from qsubclass.diagnostics import warn_once
from qsubclass.export.executorch import refuse_plain_lowering
from qsubclass.export.onnx import translate_our_ops
from qsubclass.integrations import casting, distributed, peft, pretrained, tools  # noqa: F401

_CUDA_LIBRARY = re.compile(r"Failed to load .*\b_C_(cutlass|mxfp8)")
_ENUM = re.compile(r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass")


def _concerns_the_user(record: logging.LogRecord) -> bool:
    """False for what importing torchao logs, if nobody but its authors can act on it."""
    message = record.getMessage()
    if _CUDA_LIBRARY.match(message):
        return torch.cuda.device_count() > 0
    return not _ENUM.match(message)


_REGISTRATIONS = {
    "torchao.quantization": "qsubclass.integrations.torchao",
    "transformers.quantizers.auto": "qsubclass.integrations.transformers_quantizer",
    "diffusers.quantizers.auto": "qsubclass.integrations.diffusers",
}
"""After the first module, the second is imported, and tells that library of our configs."""

_MODELS, _TUNERS = "transformers.modeling_utils", "peft.tuners.tuners_utils"
_ENCODER_PARTS = "sentence_transformers.base.modules.module"
_WRAPPERS: dict[tuple[str, str], Callable[..., Any]] = {
    (_MODELS, "PreTrainedModel.get_memory_footprint"): pretrained.packed_footprint,
    (_MODELS, "PreTrainedModel.save_pretrained"): pretrained.save_transformers,
    (_MODELS, "PreTrainedModel.resize_token_embeddings"): pretrained.resize_as_floats,
    ("diffusers.models.modeling_utils", "ModelMixin.save_pretrained"): pretrained.save_diffusers,
    (_ENCODER_PARTS, "Module.save_torch_weights"): pretrained.save_as_floats,
    ("accelerate.utils.offload", "offload_weight"): pretrained.refuse_offloading,
    (_TUNERS, "BaseTuner.merge_and_unload"): peft.refuse_half_a_merge,
    (_TUNERS, "BaseTuner.merge_adapter"): peft.refuse_half_a_merge,
    ("torch.utils.dlpack", "to_dlpack"): tools.refuse_dlpack,
    ("torch", "to_dlpack"): tools.refuse_dlpack,
    # The public `custom_translation_table` must be passed by the caller, and sees no weights.
    ("torch.onnx._internal.exporter._core", "_exported_program_to_onnx_program"): translate_our_ops,
    ("executorch.exir.program._program", "_generate_edge_program"): refuse_plain_lowering,
    ("torch.jit._recursive", "create_script_module"): tools.refuse_scripting,
    ("torch", "_TorchCompileInductorWrapper.__call__"): tools.compile_with_our_passes,
}
"""Each stands in for that function, and is given it first. Float models pass through unchanged."""


def _hook(change: Callable[[ModuleType], object], module: ModuleType) -> None:
    """A release that we do not know must not break the import of its library."""
    try:
        change(module)
    except (ImportError, AttributeError) as error:
        warn_once(f"qsubclass does not work with this release of {module.__name__}: {error}")


def _wrap(name: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    wrap_function_wrapper(module, name, lambda usual, _, a, kw: wrapper(usual, *a, **kw))


def install() -> None:
    changes: list[tuple[str, Callable[[ModuleType], object]]] = [
        (theirs, lambda _, ours=ours: importlib.import_module(ours))  # type: ignore[misc]
        for theirs, ours in _REGISTRATIONS.items()
    ]
    changes += [(at, functools.partial(_wrap, name, by)) for (at, name), by in _WRAPPERS.items()]
    changes.append(("torch.utils.flop_counter", tools.count_flops))
    changes.append(("transformers.integrations.moe", pretrained.keep_experts_grouped))
    for module, change in changes:
        register_post_import_hook(functools.partial(_hook, change), module)
    # We are why torchao is installed, and transformers imports it as soon as it builds any model.
    for logger in ("torchao", "torch.utils._pytree"):
        logging.getLogger(logger).addFilter(_concerns_the_user)
