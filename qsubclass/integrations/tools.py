"""PyTorch's tools that would otherwise be wrong or slow on a quantized model."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from qsubclass.kernels.schemas import SCHEMAS
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.fallback import Encoded
from qsubclass.tensor.memory import NO_DLPACK
from qsubclass.tensor.subclass import NO_TORCHSCRIPT


def refuse_scripting(usual: Callable[..., Any], module: nn.Module, *args: Any, **kw: Any) -> Any:
    """`torch.jit.save` would write the weights' own storage, which holds nothing."""
    for part in module.modules():
        held = (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values())
        if any(isinstance(tensor, AffineQuantizedTensor) for tensor in held):
            raise NotImplementedError(NO_TORCHSCRIPT)
    return usual(module, *args, **kw)


def refuse_dlpack(usual: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """This one is C++, which would export an address where there is nothing."""
    if any(isinstance(value, Encoded) for value in (*args, *options.values())):
        raise BufferError(NO_DLPACK)
    return usual(*args, **options)


def compile_with_our_passes(usual: Any, module: Any, inputs: Any, **options: Any) -> Any:
    """Inductor has no way to add a pass for some graphs, and its global one is the user's."""
    inductor = usual.__self__
    is_plain = inductor.compiler_name == "inductor" and not hasattr(inductor, "has_our_passes")
    if not (is_plain and any(isinstance(value, AffineQuantizedTensor) for value in inputs)):
        return usual(module, inputs, **options)
    from qsubclass.compiler.backend import compile_with  # which imports Inductor

    return compile_with(inductor, module, inputs, **options)


def count_flops(flop_counter: ModuleType) -> None:
    """Each product counts as the float one that it stands for."""

    def formula(x_shape: Any, *args: Any, out_shape: Any, **kwargs: Any) -> int:
        shapes = [out_shape] if isinstance(out_shape, torch.Size) else out_shape
        return 2 * x_shape[-1] * sum(map(math.prod, shapes))

    products = [getattr(torch.ops.qsubclass, name) for name in SCHEMAS if name.endswith("_linear")]
    flop_counter.register_flop_formula(products)(formula)
