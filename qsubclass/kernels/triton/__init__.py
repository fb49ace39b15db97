"""The CUDA kernels of the `qsubclass::<layout>_linear` ops. Importing this imports Triton.

    operands.py     checks a layout's tensors, and names its decoder
    products.py     chooses a way to multiply, and launches it
    tiles.py        the tile sizes worth trying; autotune.py times them
    weight_only.py  the fused product and dequantization, for any decoder
    decoders.py     a tile of each layout's bytes, as weights; fragments.py has one more of them
    loads.py        the decoders' addressing; pairs.py is their arithmetic
    experts.py      the fused product for a stack of experts; merged.py, for weights on one input
    blocked.py      the decoder of the number types; wide.py has their ops, and the rotation
    attention.py    a decoding step's attention, over the used part of a static cache
    w8a8.py         the integer product
    rounding.py     GPTQ's loop over a block's columns

The ops are opaque to `torch.compile`, so branching on the row count here breaks no dynamic shape.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qsubclass.kernels.triton import operands, products
from qsubclass.kernels.triton.attention import decode_attention
from qsubclass.kernels.triton.launch import supported
from qsubclass.kernels.triton.wide import wide_grouped_linear, wide_linear

__all__ = [
    "decode_attention",
    "fragment_linear",
    "int8_linear",
    "marlin_linear",
    "plain_linear",
    "supported",
    "tiled_linear",
    "wide_grouped_linear",
    "wide_linear",
]


def _op(
    describe: Callable[..., operands.Weight],
    product: Callable[..., Tensor],
    integer_product: Callable[..., Tensor] | None = None,
) -> Callable[..., Tensor]:
    def linear(
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bias: Tensor | None,
        input_grid: Tensor | None,
        n: int,
        bits: int,
        group_size: int,
        int8_inputs: bool,
    ) -> Tensor:
        """x [..., k] @ W.T + bias, as [..., n] in x's dtype. See `qsubclass.kernels.ops`."""
        if int8_inputs and integer_product is None:
            raise ValueError("on CUDA, only Int8PerChannelLayout takes int8 activations")
        rows = operands.token_rows(x, n)
        weight = describe(x, codes, scales, zeros, n, bits, group_size)
        bias = operands.checked_bias(bias, x, n)
        operands.check("input_grid", input_grid, x, (2,), (torch.float32,))
        if rows.numel() == 0 or n == 0:
            out = x.new_zeros((*x.shape[:-1], n))
            return out if bias is None else out.add_(bias)
        out = x.new_empty((*x.shape[:-1], n))
        if int8_inputs and integer_product is not None:
            return integer_product(rows, weight, bias, out, input_grid)
        return product(rows, weight, bias, out)

    return linear


marlin_linear = _op(operands.marlin_weight, products.weight_only)
tiled_linear = _op(operands.tiled_weight, products.weight_only_tiled)
fragment_linear = _op(operands.fragment_weight, products.weight_only)
plain_linear = _op(operands.plain_weight, products.weight_only)
int8_linear = _op(operands.int8_weight, products.weight_only, products.integer)
