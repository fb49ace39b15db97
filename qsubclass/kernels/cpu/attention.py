"""`qsubclass::decode_attention`: scaled dot-product attention over a cache.

q is [B, H, T, D], k [B, Hkv, S, D] and v [B, Hkv, S, Dv]; head h reads key head h // (H / Hkv).
Each is float32, bfloat16 or float16, and is read where it lies if its last stride is 1. The mask,
[B or 1, H or 1, T or 1, S], is additive or bool (True attends). The result is contiguous
[B, H, T, Dv] in q's dtype, and zero for a query that may see nothing. Masked spans (False or -inf)
are skipped, so a static cache costs only what it holds, and may hold anything elsewhere.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.kernels import cpu
from qsubclass.kernels.schemas import define, library


def _first_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if all(t is None or t.is_cpu for t in (q, k, v, mask)) and cpu.load():
        return decode_attention(q, k, v, mask, scale)  # the C++ kernel has taken over
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    wide = q.float(), k.float(), v.float()
    result = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
    return result.to(q.dtype).contiguous()


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


decode_attention = define(
    "decode_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor",
)
library.impl("decode_attention", _first_call, "CompositeExplicitAutograd")
torch.library.register_fake(decode_attention, _fake, lib=library)
library.impl("decode_attention", torch.library.fallthrough_kernel, "Autograd")  # inference only
