"""A module's tensors: taking them out to save, and building and putting in their replacements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass.affine import consecutive_groups
from qsubclass.formats.base import Matrix
from qsubclass.layouts import Layout, Scheme
from qsubclass.layouts.plain import PlainLayout
from qsubclass.targets import Target, guess_orientation
from qsubclass.tensor import AffineQuantizedTensor


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message. Empty if there are none."""
    names = list(names)
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more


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


def names_of(target: Target) -> list[str]:
    """The state dict's names for a weight that `quantize_` would take."""
    return [f"{place.path}.{place.attribute}".lstrip(".") for place in target.places]


def is_transposed(target: Target) -> bool:
    known = target.weight.transposed
    return guess_orientation(target.places[0]) if known is None else known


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


def each_matrix(weight: AffineQuantizedTensor) -> Sequence[Any]:
    """The weight itself, or its experts."""
    return weight.unbind() if weight.spec.stacked else [weight]


def matrix_of(weight: AffineQuantizedTensor) -> Matrix:
    return Matrix(weight.unpack(), weight.spec.scheme.activations, weight.parts.input_grid)


class Placement(NamedTuple):
    """How the caller wants a loaded weight."""

    dtype: torch.dtype
    device: torch.device
    layout: Layout | None = None
    lookup: bool = False
    """Whether an embedding uses it, which needs it stored row by row."""


def build(
    matrices: Sequence[Matrix], stacked: bool, transposed: bool, place: Placement
) -> AffineQuantizedTensor:
    """Pack one matrix, or a stack of experts."""
    affines = [matrix.affine for matrix in matrices]
    first, activations, grid = matrices[0]
    if any(matrix.activations != activations for matrix in matrices):
        raise ValueError("its experts differ in how their inputs are quantized")
    if any(affine.g_idx is not None for affine in affines):  # a stack has it for all or for none
        unshuffled = consecutive_groups(first.codes.shape[1], first.group_size, first.codes.device)
        affines = [a if a.g_idx is not None else replace(a, g_idx=unshuffled) for a in affines]
    if stacked and grid is not None:
        grid = torch.stack([m.input_grid for m in matrices if m.input_grid is not None])
    layout = place.layout
    if place.lookup and (layout is None or layout.block_rows != 1):
        is_int8 = Scheme(first.bits, first.group_size) == Scheme(8, -1)
        layout = None if is_int8 else PlainLayout()
    weight = AffineQuantizedTensor.from_affine(
        affines if stacked else affines[0],
        dtype=place.dtype,
        layout=layout,
        activations=activations,
        input_grid=grid,
    )
    return weight.mT if transposed else weight  # type: ignore[return-value]
