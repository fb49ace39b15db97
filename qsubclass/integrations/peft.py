"""Folds peft's adapters into a model's weights, and lets it train its `modules_to_save`.

peft does each method's arithmetic, on float32 copies of one layer's weights at a time. So whatever
it can merge into a float model can be merged here, and the old weights are never written to.
"""

import copy
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.diagnostics import FallbackWarning, listed, require
from qsubclass.integrations.callers import PEFT
from qsubclass.pipeline.merge import MergedWeight, MergeReport, float_copy, store
from qsubclass.tensor import AffineQuantizedTensor, modules
from qsubclass.tensor.dtensor import is_dtensor
from qsubclass.tensor.fallback import unsupported

_SEED = 0x5EED_ADA9
"""No common seed: noise from the stream that initialized a weight would correlate with it."""


@PEFT.implements(Tensor.requires_grad_)
def thaw_saved_copy(w: AffineQuantizedTensor, requires_grad: bool = True) -> Tensor:
    """peft trains a copy of each of `modules_to_save`. Packed, it would silently stay frozen."""
    torch.utils.swap_tensors(w, nn.Parameter(w.dequantize().contiguous(), requires_grad))
    return w


def refuse_half_a_merge(usual: Any, *args: Any, **options: Any) -> Any:
    """peft merges layer by layer, and would fail at the first packed one with others changed."""
    for layer in filter(_is_adapter, usual.__self__.modules()):
        if "base_layer" in layer._modules and modules.is_quantized(layer.get_base_layer()):
            raise unsupported("peft's own merge")
    return usual(*args, **options)


def base_model(model: Any) -> Any:
    """The model inside a PeftModel, with its adapter layers; any other model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def without_wrapper(model: Any) -> Any:
    """The model inside a PeftModel whose adapters are gone; any other model itself."""
    inner = base_model(model)
    if inner is model or _has_prompts(model) or any(map(_is_adapter, inner.modules())):
        return model
    return inner


def merge_(model: nn.Module, bits: int) -> MergeReport:
    """Replace every adapter layer by its base layer, updated. All of them, or none."""
    require("peft", "peft")
    inner = base_model(model)
    _check(model, inner)
    with torch.inference_mode(False), torch.no_grad(), modules.restored_on_error(model):
        merger = _Merger(inner, bits)
        merger.visit(inner, "")
        vars(inner).pop("peft_config", None)
        vars(inner).pop("_hf_peft_config_loaded", None)  # from transformers' `add_adapter`
        if inner is not model and hasattr(inner, "save_pretrained"):
            model.save_pretrained = inner.save_pretrained  # peft's would write an empty adapter
        # Warnings come last, but in here: as errors, they leave the model as it was.
        if lost := [line for line in merger.lines if line.lost]:
            _warn(_loss_message(lost, bits))
    return MergeReport(tuple(merger.lines))


class _Merger:
    def __init__(self, model: nn.Module, bits: int) -> None:
        self.bits = bits
        self.lines: list[MergedWeight] = []
        self._generator = torch.Generator().manual_seed(_SEED)
        self._done: dict[nn.Module, nn.Module] = {}
        self._holders = Counter(
            id(held)
            for module in model.modules()
            for held in (*module._modules.values(), *module._parameters.values())
        )
        self._tied: dict[int, tuple[Tensor, Tensor]] = {}
        """By a tied weight's id: its first merged values, and the parameter that they became."""

    def visit(self, parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent._modules.items()):
            if child is None:
                continue
            if _is_adapter(child):
                if child not in self._done:
                    self._done[child] = self._merged(child, prefix + name)
                child = parent._modules[name] = self._done[child]
            self.visit(child, f"{prefix}{name}.")

    def _merged(self, wrapper: Any, name: str) -> nn.Module:
        layer = wrapper._modules.get("token_adapter", wrapper)
        if "base_layer" not in layer._modules:  # modules_to_save: a trained copy takes over
            return _merge_in_place(wrapper)
        places = [
            (f"{path}.{attribute}".replace(".base_layer", ""), module, attribute, weight)
            for path, module in self._own_base(layer).named_modules(prefix=name)
            for attribute, weight in module.named_parameters(recurse=False)
            if weight.is_floating_point()
        ]
        for _, module, attribute, weight in places:
            setattr(module, attribute, nn.Parameter(float_copy(weight), requires_grad=False))
        try:
            base = _merge_in_place(wrapper)
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise ValueError(f"peft cannot merge the adapter of {name!r}: {error}") from error
        for path, module, attribute, weight in places:
            setattr(module, attribute, self._stored(path, weight, getattr(module, attribute)))
        return base

    def _own_base(self, layer: Any) -> nn.Module:
        """The base layer; or a copy in its place, if it is also called without this adapter."""
        while "base_layer" in layer.base_layer._modules:
            layer = layer.base_layer
        if self._holders[id(layer.base_layer)] > 1:
            layer.base_layer = copy.copy(layer.base_layer)
            layer.base_layer._parameters = layer.base_layer._parameters.copy()
        return layer.base_layer

    def _stored(self, name: str, old: Tensor, merged: Tensor) -> Tensor:
        """Tied weights stay tied only if they got the same update."""
        if id(old) in self._tied:
            values, parameter = self._tied[id(old)]
            if (merged - values).norm() < 1e-3 * (merged - float_copy(old)).norm():
                return parameter
        stored = store(name, old, merged.detach(), self.bits, self._generator)
        if stored is None:
            return old
        parameter = modules.like(old, stored[0])
        self.lines.append(stored[1])
        if self._holders[id(old)] > 1:
            self._tied[id(old)] = merged, parameter
        return parameter


def _merge_in_place(wrapper: Any) -> nn.Module:
    """peft's merge of one layer's active adapters. Returns the module that takes its place."""
    if hasattr(type(wrapper), "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(True, False, None)
    if not set(wrapper.active_adapters) <= set(wrapper.merged_adapters):
        wrapper.merge()
    return wrapper.get_base_layer()


def _is_adapter(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _has_prompts(model: Any) -> bool:
    configs = getattr(model, "peft_config", {}).values()
    return any(config.is_prompt_learning or config.is_adaption_prompt for config in configs)


def _inactive_adapters(model: nn.Module) -> list[str]:
    layers: list[Any] = [module for module in model.modules() if _is_adapter(module)]
    active = {name for layer in layers for name in layer.active_adapters}
    return [name for name in getattr(model, "peft_config", ()) if name not in active]


def _check(model: nn.Module, inner: nn.Module) -> None:
    if _has_prompts(model):
        raise ValueError("a learned prompt is no update of a weight, so it cannot be merged")
    layers = {name: m for name, m in inner.named_modules() if name and _is_adapter(m)}
    if not layers:
        raise ValueError(f"this {type(model).__name__} holds no peft adapter to merge")
    if inactive := listed(_inactive_adapters(inner)):
        raise ValueError(
            f"the adapters {inactive} are not active, and merging would remove them. Activate them "
            "with set_adapter, or save them and call delete_adapter."
        )
    for name, layer in layers.items():
        if layer.disable_adapters:
            raise ValueError(f"the adapters of {name!r} are disabled: enable them to merge them")
        if any(weight.is_meta or is_dtensor(weight) for weight in layer.parameters()):
            raise ValueError(
                f"{name!r} is offloaded or sharded. Save the adapter, load it onto a whole model, "
                "and merge that."
            )


def _loss_message(lost: list[MergedWeight], bits: int) -> str:
    worst = min(lost, key=lambda line: line.kept)
    way_out = "Merge at bits=8, or serve" if bits < 8 else "Serve"
    return (
        f"merging at bits={bits} loses the update of {listed(line.name for line in lost)}: "
        f"{worst.name!r} kept {worst.kept:.0%} of it, beside rounding noise of {worst.noise:.2f} "
        f"times its size. {way_out} the adapter unmerged."
    )


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=4)  # every time: each merge is another loss
