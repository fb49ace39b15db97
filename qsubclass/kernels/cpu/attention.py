"""`qsubclass::decode_attention`: scaled dot-product attention for one query a head.

q is [B, H, 1, D]; k and v are [B, Hkv, S, D], head h reading key head h // (H / Hkv); the additive
mask is [B or 1, H or 1, 1, S]. The result is contiguous [B, H, 1, D], and zero for a query that may
see nothing. Positions masked with -inf are not read, so a static cache costs only what it holds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.kernels import cpu
from qsubclass.kernels.ops import library


def _first_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if all(t is None or t.is_cpu for t in (q, k, v, mask)) and cpu.load():
        return decode_attention(q, k, v, mask, scale)  # the C++ kernel has taken over
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).contiguous()


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return q.new_empty(q.shape)


library.define(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
decode_attention = torch.ops.qsubclass.decode_attention.default
library.impl("decode_attention", _first_call, "CompositeExplicitAutograd")
torch.library.register_fake(decode_attention, _fake, lib=library)
