"""What the Triton decoders serve beyond a layout's own op, and `qsubclass::merged_linear`.

That op gives x @ W_i.T + bias_i for weights of one layout and scheme, each in a tensor of its own.
The weights stay where they are, and two or three may share a launch.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from qsubclass.kernels import proof
from qsubclass.kernels.ops import triton_for
from qsubclass.kernels.schemas import define, library


def has_decoder(layout: str, device: torch.device) -> bool:
    """Whether the Triton kernels run on this device, and can read this layout."""
    backend = triton_for(device)
    return backend is not None and hasattr(backend.operands, f"{layout}_weight")


def _merged_linear(x: Tensor, layout: str, *args: Any) -> list[Tensor]:
    sizes = args[-3]
    if has_decoder(layout, x.device) and x.numel() and all(sizes):
        kernel = importlib.import_module("qsubclass.kernels.triton.merged").merged_linear

        def trial() -> proof.Trial:
            call: Any = proof.inputs_like(x), layout, *args
            return lambda: torch.cat(kernel(*call), -1), torch.cat(_one_by_one(*call), -1)

        if proof.holds("The merged kernel", proof.kind_of(x, (layout, *args)), x.device, trial):
            return kernel(x, layout, *args)
    return _one_by_one(x, layout, *args)


def _one_by_one(x: Tensor, layout: str, *args: Any) -> list[Tensor]:
    *weights, sizes, bits, group_size = args
    linear = getattr(torch.ops.qsubclass, f"{layout}_linear").default
    return [
        linear(x, *weight, None, n, bits, group_size, False)
        for *weight, n in zip(*weights, sizes, strict=True)
    ]


def _fake(x: Tensor, layout: str, *args: Any) -> list[Tensor]:
    *_, sizes, _bits, _group_size = args
    return [x.new_empty((*x.shape[:-1], n)) for n in sizes]


merged_linear = define(
    "merged_linear",
    "(Tensor x, str layout, Tensor[] codes, Tensor[] scales, Tensor?[] zeros, "
    "Tensor?[] biases, int[] sizes, int bits, int group_size) -> Tensor[]",
)
library.impl("merged_linear", _merged_linear, "CompositeExplicitAutograd")
torch.library.register_fake(merged_linear, _fake, lib=library)
