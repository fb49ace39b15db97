"""`qsubclass::fp8_linear`: FP8 inputs times an FP8 weight, on FP8 tensor cores if there are any.

`codes` and `scales` are those of the type "fp8". x is rounded to FP8 with one scale for each token,
or with `input_grid[0]`.
"""

import functools

import torch
from torch import Tensor

from qsubclass.affine import round_to_small_floats
from qsubclass.kernels import proof
from qsubclass.kernels.schemas import define, library
from qsubclass.kernels.wide import wide_embedding, wide_linear

_FEW_ROWS = 64
"""For so few, reading the weight is the limit, and cuBLAS would need a copy in its own order"""

fp8_linear = define(
    "fp8_linear",
    "(Tensor x, Tensor codes, Tensor scales, Tensor? input_grid, int n, Tensor? bias) -> Tensor",
)


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def _fp8_linear(
    x: Tensor, codes: Tensor, scales: Tensor, grid: Tensor | None, n: int, bias: Tensor | None
) -> Tensor:
    weight, k = (codes, scales, None, None, n, 8, -1, "fp8", 0), x.shape[-1]

    def rounded(x: Tensor) -> Tensor:
        return round_to_small_floats(x, "fp8", -1, grid)

    def kernel(x: Tensor) -> Tensor:
        return _on_tensor_cores(x, codes, scales, grid, n, bias)

    def trial() -> proof.Trial:
        return proof.product_trial(
            x,
            n,
            kernel,
            lambda rows: wide_embedding(rows, *weight, k, torch.float32),
            rounded,
            bias,
        )

    suits = has_tensor_cores(x.device) and x.numel() > _FEW_ROWS * k and k % 32 == 0
    kind = proof.kind_of(x, (codes, grid, bias))
    if suits and proof.holds("torch._scaled_mm", kind, x.device, trial):
        return kernel(x.reshape(-1, k)).view(*x.shape[:-1], n)
    return wide_linear(rounded(x).to(x.dtype), *weight, False, bias)


def _on_tensor_cores(
    x: Tensor, codes: Tensor, scales: Tensor, grid: Tensor | None, n: int, bias: Tensor | None
) -> Tensor:
    """Scales by row would allow only bfloat16 results, so they are applied afterwards."""
    steps = x.abs().amax(-1, keepdim=True).float() / 448 if grid is None else grid[:1]
    inputs = (x / steps.where(steps != 0, 1)).clamp(-448, 448).to(torch.float8_e4m3fn)
    weight = codes.transpose(1, 2).flatten(0, 1).contiguous().view(torch.float8_e4m3fn)
    one = x.new_ones((), dtype=torch.float32)
    sums = torch._scaled_mm(inputs, weight.T, one, one, out_dtype=torch.float32)
    sums = (sums * scales.flatten().view(torch.float32))[:, :n] * steps
    return (sums if bias is None else sums + bias).to(x.dtype).contiguous()


library.impl("fp8_linear", _fp8_linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    fp8_linear, lambda x, *args: x.new_empty((*x.shape[:-1], args[3])), lib=library
)
