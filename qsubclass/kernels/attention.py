"""`qsubclass::decode_attention`: scaled dot-product attention over a cache.

q is [B, H, T, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv]; head h reads key head h // (H / Hkv).
Each is float32, bfloat16 or float16, and is read where it lies if its last stride is 1. The mask,
[B or 1, H or 1, T or 1, S], is additive or bool (True attends). The result is contiguous
[B, H, T, Dv] in q's dtype, and zero for a query that may see nothing. Masked spans (False or -inf)
are skipped, so a static cache costs only what it holds, and may hold anything elsewhere.

k and v may also be int8, as `narrow_rows` makes them.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.kernels import cpu, proof
from qsubclass.kernels.dense import fastest_cpu_dtype
from qsubclass.kernels.ops import triton_for
from qsubclass.kernels.schemas import define, library

SCALE_BYTES = 2
_LARGEST_MASK = 4096 * 4096


def narrow_rows(x: Tensor) -> Tensor:
    """[..., D] as int8 [..., D + 2]: each row's codes, then m and e of its scale (64 + m) · 2^e."""
    least = (x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    exponent = (least.log2().floor() - 6).nan_to_num(127, 127)  # an infinite scale gives NaN
    mantissa = (least / exponent.exp2()).ceil().nan_to_num(64, 64)
    codes = (x / (mantissa * exponent.exp2())).round().nan_to_num(0)
    return torch.cat([codes, mantissa - 64, exponent], -1).to(torch.int8)


def _widen_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    codes, mantissa, exponent = rows.float().split([rows.shape[-1] - SCALE_BYTES, 1, 1], -1)
    return (codes * ((mantissa + 64) * exponent.exp2())).to(dtype).contiguous()


def _first_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if all(t is None or t.is_cpu for t in (q, k, v, mask)) and cpu.load():
        return decode_attention(q, k, v, mask, scale)  # the C++ kernel has taken over
    if (backend := triton_for(q.device)) and torch.int8 not in (k.dtype, v.dtype) and k.numel():
        kind = q.device, q.dtype, q.shape, k.shape, v.shape, mask is None or mask.dtype
        trial = partial(_trial, backend.decode_attention, q, k, v, mask, scale)
        if proof.holds("The attention kernel", kind, q.device, trial):
            return backend.decode_attention(q, k, v, mask, scale)
    return _plainly(q, k, v, mask, scale)


def _trial(kernel: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float) -> proof.Trial:
    q, k, v = (proof.inputs_like(t).view(t.shape) for t in (q, k, v))
    call = q, k, v, mask, scale
    return lambda: kernel(*call), _plainly(*call)


def in_place_of_sdpa(args: tuple, kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """The op's arguments, if it can take this call of `scaled_dot_product_attention`."""
    if len(args) != 3 or args[0].dim() != 4 or kwargs.get("dropout_p") or kwargs.get("is_causal"):
        return None
    q, mask = args[0], kwargs.get("attn_mask")
    if mask is not None and (mask.dim() != 4 or mask.dtype not in (q.dtype, torch.bool)):
        return None
    mask = mask if mask is None else mask.expand(-1, -1, q.shape[2], args[1].shape[2])
    return *args, mask, kwargs.get("scale") or q.shape[-1] ** -0.5


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention` without a gradient, on our CPU kernel where that fits.

    PyTorch's multiplies the hidden half of a short causal text too, and crawls in 16 bits.
    """
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    plain = all(type(t) is Tensor and t.is_cpu and t.dim() == 4 and t.numel() for t in given)
    if plain and len(args) == 3 and _suits_kernel(*args, kwargs.get("enable_gqa", False)):
        options = kwargs
        is_short = args[0].shape[2] * args[1].shape[2] <= _LARGEST_MASK
        if kwargs.get("is_causal") and kwargs.get("attn_mask") is None and is_short:
            mask = args[0].new_ones(1, 1, args[0].shape[2], args[1].shape[2], dtype=torch.bool)
            options = kwargs | {"is_causal": False, "attn_mask": mask.tril_()}
        if (ours := in_place_of_sdpa(args, options)) and cpu.load():
            return decode_attention(*ours)
    return F.scaled_dot_product_attention(*args, **kwargs)


def _suits_kernel(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    alike = q.dtype == k.dtype == v.dtype and len(q) == len(k) and k.shape[:3] == v.shape[:3]
    heads = q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1]
    faster = q.shape[2] == 1 or fastest_cpu_dtype(q.dtype) == torch.float32
    is_float = q.dtype in FLOAT_DTYPES and not torch.is_autocast_enabled("cpu")
    return alike and heads and faster and is_float


def _plainly(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    wide = [widen_rows(t, torch.float32) if t.dtype == torch.int8 else t.float() for t in (q, k, v)]
    result = F.scaled_dot_product_attention(
        wide[0], wide[1], wide[2], mask, scale=scale, enable_gqa=True
    )
    return result.to(q.dtype).contiguous()


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1] - SCALE_BYTES * (v.dtype == torch.int8)))


decode_attention = define(
    "decode_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor",
)
library.impl("decode_attention", _first_call, "CompositeExplicitAutograd")
torch.library.register_fake(decode_attention, _fake, lib=library)
library.impl("decode_attention", torch.library.fallthrough_kernel, "Autograd")  # inference only

# An op, so that a pass can find it before `decode_attention`, and leave it out.
widen_rows = define("widen_rows", "(Tensor rows, ScalarType dtype) -> Tensor")
library.impl("widen_rows", _widen_rows, "CompositeExplicitAutograd")
