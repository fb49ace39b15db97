"""What the ops of `kernels/wide.py` compute, in plain PyTorch: the fallback, and for export."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.affine import round_activations
from qsubclass.kernels import wide
from qsubclass.layouts import plain_products
from qsubclass.layouts.base import Packed, Scheme
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.rotation import Rotation


def read_weight(*args: Any) -> tuple[Packed, int, Scheme, Rotation | None]:
    """From the nine arguments that describe a weight: its tensors, n, scheme and rotation."""
    codes, scales, zeros, signs, n, bits, group_size, type, block = args
    scheme = Scheme(bits, group_size, zeros is None, None, type or None, block or None)
    return Packed(codes, scales, zeros), n, scheme, Rotation(block, signs) if block else None


def reference_linear(
    x: Tensor, *args: Any, product: Callable[..., Tensor] = plain_products.dequantized
) -> Tensor:
    *described, int8_inputs, bias = args
    packed, n, scheme, rotation = read_weight(*described)
    unpack = partial(CpuBlockedLayout().unpack, packed, n, x.shape[-1], scheme)
    inputs = rotation.apply(x) if rotation else x.float()
    inputs = round_activations(inputs, scheme.group_size) if int8_inputs else inputs
    return product(inputs, packed, unpack, bias).to(x.dtype)


def reference_embedding(indices: Tensor, *args: Any) -> Tensor:
    *described, k, dtype = args
    packed, n, scheme, rotation = read_weight(*described)
    rows = F.embedding(indices, torch.arange(n, device=indices.device)[:, None]).flatten()
    affine = replace(CpuBlockedLayout().unpack_rows(packed, rows, n, k, scheme), rotation=rotation)
    return affine.dequantize(dtype).reshape(*indices.shape, k)


wide.implement(partial(reference_linear, product=plain_products.fastest), reference_embedding)
