"""The dense float product that calibration, the solver and a backward pass spend their time in."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.kernels import cpu
from qsubclass.kernels.schemas import define

_MIN_ONEDNN_WORK = 1 << 22
_MIN_ROUGH_WORK, _MIN_ROUGH_SIDE = 1 << 25, 96  # less does not repay the rounding
_ROUGH_PATHS = ("avx2", "avx_vnni", "avx512")  # on which 16-bit integers are faster than floats

define(
    "gemm", "(Tensor(a!) total, Tensor a, Tensor b, float alpha, bool overwrite, bool rough) -> ()"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, rough: bool = False) -> Tensor:
    """x [..., K] times weight [N, K] transposed, plus bias [N]. Not differentiable.

    On a CPU this is made in float32, since 16-bit products crawl on processors without instructions
    for them. Operands that are bfloat16 already use those instructions, where there are any.

    With `rough`, both may be rounded to 16-bit integers, which is about as fine as float16.
    """
    if not _is_ours(x, weight):
        return F.linear(x, weight, bias)
    rows, weight = x.detach().reshape(-1, x.shape[-1]), weight.detach()
    bias = None if bias is None else bias.detach()
    if (rough := rough and _rounding_pays(rows, weight.T)) or _has_own_kernel(x.dtype):
        whole = rows.new_empty((len(rows), len(weight)), dtype=torch.float32)
        torch.ops.qsubclass.gemm(whole, rows, weight.T, 1.0, True, rough)
        whole = whole if bias is None else whole.add_(bias)
        return whole.to(x.dtype).view(*x.shape[:-1], -1).detach()
    bulk = _bulk(len(rows), x.dtype)
    products = [_by_onednn(rows[:bulk], weight, bias)] if bulk else []
    if bulk < len(rows):
        wide = None if bias is None else bias.float()
        products.append(F.linear(rows[bulk:].float(), weight.float(), wide).to(x.dtype))
    whole = torch.cat(products) if products[1:] else products[0]
    return whole.view(*x.shape[:-1], -1).detach()  # no view, as far as callers can tell


def matmul(a: Tensor, b: Tensor, *, rough: bool = False) -> Tensor:
    """a [M, K] times b [K, N]."""
    return linear(a, b.T, rough=rough)


def add_product_(
    total: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, *, rough: bool = False
) -> Tensor:
    """total [M, N] += alpha times a [M, K] times b [K, N], all of one dtype."""
    ours = _is_ours(a, b.T)
    fits = ours and total.dtype == torch.float32 and total.stride(1) == 1
    if fits and ((rough := rough and _rounding_pays(a, b)) or _has_own_kernel(a.dtype)):
        torch.ops.qsubclass.gemm(total, a, b, alpha, False, rough)
        return total
    if bulk := _bulk(len(b), a.dtype) if ours else 0:
        total.add_(_by_onednn(a[:, :bulk], b[:bulk].T, None), alpha=alpha)
    return total.addmm_(a[:, bulk:], b[bulk:], alpha=alpha) if bulk < len(b) else total


def _rounding_pays(a: Tensor, b: Tensor) -> bool:
    return (
        min(*a.shape, b.shape[1]) >= _MIN_ROUGH_SIDE
        and a.numel() * b.shape[1] >= _MIN_ROUGH_WORK
        and fastest_cpu_dtype(a.dtype) == torch.float32
        and cpu.loaded_path() in _ROUGH_PATHS
    )


def _has_own_kernel(dtype: torch.dtype) -> bool:
    """Whether ours is the fastest product. On AMD's AVX2 processors, it beats MKL and oneDNN."""
    dtype = fastest_cpu_dtype(dtype)
    return dtype == torch.float32 and not _mkl_is_fast(dtype) and cpu.loaded_path() == "avx2"


def _is_ours(x: Tensor, weight: Tensor) -> bool:
    """Whether we choose how to multiply, and do not leave it to PyTorch."""
    return (
        x.is_cpu
        and x.dtype == weight.dtype != torch.float64
        and x.numel() * weight.shape[0] >= _MIN_ONEDNN_WORK
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _bulk(tokens: int, dtype: torch.dtype) -> int:
    """How many of the tokens go to oneDNN: 64, 128, 192, 256, 384, 512, 768 and so on.

    It keeps half a megabyte for each shape that it has seen, for as long as the process lives.
    """
    step = max(64, 1 << max(0, tokens.bit_length() - 2))
    return 0 if _mkl_is_fast(fastest_cpu_dtype(dtype)) else tokens // step * step


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = fastest_cpu_dtype(x.dtype)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype).contiguous()
    # It is fast on a dense matrix in either order, and a hundred times slower on a slice.
    weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.to(dtype), weight, bias, "none", [], "").to(x.dtype)


def fastest_cpu_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to multiply tensors of `dtype` in, with no loss of accuracy."""
    return dtype if dtype == torch.bfloat16 and _has_bfloat16() else torch.float32


@functools.cache
def _mkl_is_fast(dtype: torch.dtype) -> bool:
    """PyTorch's default needs no copy of a transposed input, but uses AVX-512 only on Intel."""
    offered = dtype == torch.float32 and torch.backends.mkl.is_available()
    return offered and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


@functools.cache
def _has_bfloat16() -> bool:
    # oneDNN has the last word: ONEDNN_MAX_CPU_ISA can forbid what the processor offers.
    offered = (
        torch.cpu.get_capabilities().get("avx512_bf16") and torch.backends.mkldnn.is_available()
    )
    return bool(offered and torch.ops.mkldnn._is_mkldnn_bf16_supported())
