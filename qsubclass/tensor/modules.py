"""Any module's tensors, by name: finding them, and putting replacements in."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from qsubclass.tensor.dtensor import check_not_fsdp, local, map_shard
from qsubclass.tensor.subclass import AffineQuantizedTensor


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returned."""
    while inner := model._modules.get("_orig_mod"):
        model = inner
    return model


def saveable(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, if everything in it is a plain or a quantized tensor that has values."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not a {type(model).__name__}")
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        known = type(tensor) in (Tensor, nn.Parameter, AffineQuantizedTensor)
        if not known or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(
                f"{name!r} is a {type(tensor).__name__} that safetensors cannot hold; only dense "
                "tensors and AffineQuantizedTensors are saved. torch.save takes any state dict."
            )
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, so it has no values to save")
    return tensors


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names, grouped by the values that they share."""
    groups: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        quantized = isinstance(tensor, AffineQuantizedTensor)
        data = tensor.parts.codes if isinstance(tensor, AffineQuantizedTensor) else tensor
        view = (tensor.device, tensor.dtype, tensor.shape, tensor.stride(), quantized)
        groups.setdefault((data.data_ptr() or id(tensor), view), []).append(name)
    return list(groups.values())


def transient_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that the state dict leaves out."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name in module._non_persistent_buffers_set
    }


def holder(model: nn.Module, name: str) -> nn.Module | None:
    """The module that has the tensor, unless a hook made up its name."""
    try:
        return model.get_submodule(name.rpartition(".")[0])
    except AttributeError:
        return None


def is_lookup(model: nn.Module, names: Iterable[str]) -> bool:
    return any(isinstance(holder(model, name), nn.Embedding) for name in names)


def is_conv1d(module: nn.Module | None) -> bool:
    """Whether this is transformers' Linear with an [in, out] weight."""
    return type(module).__name__ == "Conv1D"


def like(old: Tensor, new: Tensor) -> Tensor:
    """`new`, as a parameter if `old` is one."""
    if not isinstance(old, nn.Parameter):
        return new
    frozen = isinstance(new, AffineQuantizedTensor) or not new.is_floating_point()
    return nn.Parameter(new, requires_grad=old.requires_grad and not frozen)


def assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensor)


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Puts back each module's attributes, and what its lists and dicts held."""
    states = [vars(module) for module in model.modules() if not isinstance(module, ScriptModule)]
    members = [value for state in states for value in state.values() if type(value) in (list, dict)]
    before = [(container, container.copy()) for container in states + members]
    try:
        yield
    except BaseException:
        for container, contents in before:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        raise


def is_quantized(model: nn.Module) -> bool:
    """Whether any of its parameters is."""
    return any(isinstance(local(weight), AffineQuantizedTensor) for weight in model.parameters())


def dequantize_(model: nn.Module) -> None:
    """Replace every quantized weight by a frozen float parameter of the same values, in place.

    Tied weights stay tied, and DTensors sharded. Activations are no longer rounded.
    """
    places = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(local(weight), AffineQuantizedTensor)
    ]
    check_not_fsdp(model, (module for module, _, _ in places))
    floats = {
        key: nn.Parameter(map_shard(weight, lambda w: w.dequantize().contiguous()), False)
        for key, weight in {id(weight): weight for _, _, weight in places}.items()
    }
    for module, name, weight in places:
        setattr(module, name, floats[id(weight)])
