"""`qsubclass::dense_linear`: `F.linear` for a few rows, as fast as the weight can be read.

The weight is a contiguous [N, K] of float32, bfloat16 or float16; x and the bias share its dtype.
Sums are float32, and are rounded once. A row's result does not depend on the other rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.kernels import cpu
from qsubclass.kernels.schemas import define, library


def _first_call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if all(t is None or t.is_cpu for t in (x, weight, bias)) and cpu.load():
        return dense_linear(x, weight, bias)  # the C++ kernel has taken over
    return F.linear(x, weight, bias).contiguous()


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


dense_linear = define(
    "dense_linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
)
library.impl("dense_linear", _first_call, "CompositeExplicitAutograd")
torch.library.register_fake(dense_linear, _fake, lib=library)
library.impl("dense_linear", torch.library.fallthrough_kernel, "Autograd")  # inference only
