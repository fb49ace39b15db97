"""DistributedDataParallel and FSDP2 (`fully_shard`). Ranks hold and send only packed bytes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.integrations.callers import DDP, FSDP
from qsubclass.tensor import upstream
from qsubclass.tensor.collectives import as_bytes, blank, from_bytes, padded
from qsubclass.tensor.dtensor import local
from qsubclass.tensor.fallback import unsupported
from qsubclass.tensor.storage import Parts
from qsubclass.tensor.subclass import AffineQuantizedTensor

aten = torch.ops.aten


class _Bytes(Tensor):
    """A weight as uint8 [bytes], for DDP to flatten, broadcast and copy back."""

    weight: AffineQuantizedTensor

    def __new__(cls, weight: AffineQuantizedTensor) -> "_Bytes":
        size = as_bytes(weight).shape
        self = Tensor._make_wrapper_subclass(cls, size, dtype=torch.uint8, device=weight.device)
        self.weight = weight
        return self

    def __init__(self, *args: Any) -> None:
        pass

    __torch_function__ = upstream.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.view.default:
            return as_bytes(args[0].weight)
        if func is aten.copy_.default:
            _overwrite(args[0].weight, from_bytes(args[1], args[0].weight))
            return args[0]
        raise unsupported(func)


def _overwrite(w: AffineQuantizedTensor, parts: Parts) -> None:
    for old, new in zip(w.parts, parts, strict=True):
        if old is not None and new is not None:
            old.data.copy_(new)  # unseen by autograd, which may have saved the part


@DDP.implements(Tensor.detach)
def detach(w: AffineQuantizedTensor) -> Any:
    """DDP gives every rank the first one's parameters, by way of their `detach()`."""
    return _Bytes(w)


@FSDP.implements(Tensor.new_zeros)
def new_zeros(w: AffineQuantizedTensor, *size: Any, **options: Any) -> Any:
    """FSDP copies each shard into zeros of the largest shard's size."""
    if size[0][1:] != w.shape[1:]:
        raise NotImplementedError("FSDP can shard a quantized weight only along axis 0")
    return blank(w, size[0][0])


@FSDP.implements(Tensor.is_contiguous)
def is_contiguous(w: AffineQuantizedTensor, *args: Any, **options: Any) -> Any:
    """FSDP refuses transposed strides, but the parts are contiguous whichever way `w` faces."""
    return True if w.spec.transposed else NotImplemented


def pre_all_gather(
    w: AffineQuantizedTensor, mesh: Any, shape: torch.Size, stride: Any, module: Any, policy: Any
) -> Any:
    """The tensors to gather, and what `post_all_gather` needs to read them."""
    ranks = mesh.size()
    shard = padded(w, math.ceil(shape[0] / ranks))
    message = as_bytes(shard)
    if shape[0] % ranks == 0:
        return (message,), (shard, ranks, shape)
    # Of an uneven split, FSDP takes only tensors that have the padded shard's shape.
    message = F.pad(message, (0, -len(message) % shard.numel()))
    return message.view(-1, *shard.shape).unbind(), (shard, ranks, shape)


def post_all_gather(
    w: Tensor, gathered: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
) -> Any:
    """The whole weight, and the tensors that FSDP frees between uses; or refills `out`."""
    shard, ranks, shape = metadata
    messages = torch.cat([piece.view(ranks, -1) for piece in gathered], 1)
    whole: Any = torch.cat([shard.with_parts(from_bytes(message, shard)) for message in messages])
    whole = whole[: shape[0]]
    if out is not None:
        return _overwrite(local(out), whole.parts)
    parts = whole.parts.map(Tensor.clone)  # each must own the storage that FSDP resizes
    weight = AffineQuantizedTensor(parts, whole.spec._replace(dtype=dtype), shape)
    return weight, [part for part in parts if part is not None]


AffineQuantizedTensor.fsdp_pre_all_gather = pre_all_gather  # type: ignore[attr-defined]
AffineQuantizedTensor.fsdp_post_all_gather = post_all_gather  # type: ignore[attr-defined]
