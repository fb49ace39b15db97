"""A module's weights as the plain inputs of a graph, so that one graph serves every alike module.

A blocked linear weight's scheme is an input too. Blocks that differ only in their widths and group
sizes, as those of a model with shared-out bits do, then need no graph each.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qsubclass.kernels.cpu.merged import Part, merged_arguments, merged_op, wide_scheme
from qsubclass.layouts import CpuBlockedLayout
from qsubclass.layouts.base import SMALL_FLOATS
from qsubclass.tensor import AffineQuantizedTensor


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def flatten(module: nn.Module) -> list[Tensor]:
    """Nothing is copied, unless a float weight is not contiguous."""
    inputs: list[Tensor] = []
    for weight in named_weights(module).values():
        if isinstance(weight, AffineQuantizedTensor):
            inputs += [part for part in weight.parts if part is not None]
            inputs.append(_as_tensor(_scheme(weight)))
        else:
            inputs.append(weight.detach().contiguous())
    return inputs


def unflatten(module: nn.Module, inputs: Iterator[Tensor]) -> tuple[dict[str, Tensor], dict]:
    """The weights by name, around stand-ins for what `flatten` gave; and their schemes, by id."""
    weights, schemes = named_weights(module), {}
    for name, weight in weights.items():
        if isinstance(weight, AffineQuantizedTensor):
            weights[name] = weight.with_parts(weight.parts.map(lambda _: next(inputs)))
            schemes[id(weights[name])] = next(inputs)
        else:
            weights[name] = next(inputs)
    return weights, schemes


def blocked_call(func: Any, args: tuple, kwargs: dict) -> tuple[Tensor, Any, Tensor | None] | None:
    """(x, weight, bias), if the call is a linear map that `linear` can compute."""
    if func is F.linear and len(args) + len(kwargs) <= 3 and kwargs.keys() <= {"bias"}:
        x, weight, bias, *_ = *args, kwargs.get("bias")
    elif func is torch.addmm and not kwargs:
        bias, x, weight = args
    else:
        return None
    if not isinstance(weight, AffineQuantizedTensor) or weight.parts.order is not None:
        return None
    spec = weight.spec
    if spec.scheme.activations in SMALL_FLOATS:
        return None
    plain = spec.transposed == (func is torch.addmm) and not spec.stacked and x.dtype == spec.dtype
    plain_bias = bias is None or (bias.shape == (spec.n,) and bias.dtype == x.dtype)
    return (x, weight, bias) if plain and plain_bias and spec.layout == CpuBlockedLayout() else None


def linear(x: Tensor, weight: AffineQuantizedTensor, bias: Tensor | None, scheme: Tensor) -> Tensor:
    """The op reads the scheme and checks the packed shapes as it runs; the graph knows neither."""
    part = Part(*weight.parts.packed, bias, weight.spec.n, scheme, weight.parts.signs)
    unused = (0, 0, False, 0, 0)[: len(_scheme(weight))]
    return merged_op(unused)(*merged_arguments(x, [part], *unused))


def _scheme(weight: AffineQuantizedTensor) -> tuple[int, ...]:
    spec = weight.spec
    if spec.is_wide:
        *_, bits, group_size, type, rotation = weight.parts.wide_arguments(spec)
        return wide_scheme(bits, group_size, type, rotation, spec.int8_inputs)
    return spec.scheme.bits, spec.scheme.group_size, spec.int8_inputs


@functools.cache
def _as_tensor(scheme: tuple[int, ...]) -> Tensor:
    return torch.tensor(scheme, device="cpu")
