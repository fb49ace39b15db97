"""What DTensor needs in order to shard, replicate and gather a quantized weight.

A collective runs once a packed tensor, so only packed bytes travel.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.tensor import storage
from qsubclass.tensor.subclass import (
    TORCH_FUNCTIONS,
    AffineQuantizedTensor,
    implements,
    unsupported,
)


def _messages(w: AffineQuantizedTensor) -> list[Tensor]:
    """A checksum of the weight's description, then its parts as bytes."""
    parts = [None if part is None else (part.shape, part.dtype) for part in w.parts]
    checksum = zlib.crc32(repr((w.spec._replace(pinned=False), parts)).encode())
    payload = [part.view(torch.uint8) for part in w.parts if part is not None]
    return [torch.tensor([checksum], device=w.device), *payload]


def _check_agreement(w: AffineQuantizedTensor, checksums: Tensor) -> None:
    if (checksums != _messages(w)[0]).any():
        raise ValueError(f"the ranks hold differently quantized weights; this one has {w!r}")


@implements(torch.ops.aten.constant_pad_nd.default)
def pad(w: AffineQuantizedTensor, sizes: Sequence[int], value: float = 0) -> Tensor:
    """Rows of zeros at the end, which even out the shards of an uneven split."""
    if w.dim() != 2 or w.spec.transposed or value or len(sizes) != 4 or any(sizes[:3]):
        raise unsupported("Padding with anything but rows of zeros, as uneven input shards need,")

    def extend(affine: Affine) -> Affine:
        rows, middle = (0, 0, 0, sizes[3]), 1 << affine.bits - 1
        codes, zeros = (F.pad(t, rows, value=middle) for t in (affine.codes, affine.zeros))
        return replace(affine, codes=codes, scales=F.pad(affine.scales, rows), zeros=zeros)

    spec = w.spec._replace(n=w.spec.n + sizes[3])
    parts = storage.repack(w.parts, w.spec, w.packing, extend)
    return AffineQuantizedTensor(parts, spec, (spec.n, spec.k))


if dist.is_available():

    @implements(dist.broadcast, table=TORCH_FUNCTIONS)
    def broadcast(w: AffineQuantizedTensor, *args: Any, **options: Any) -> Any:
        for index, message in enumerate(_messages(w)):
            work = _finished(dist.broadcast(message, *args, **options))
            if index == 0:
                _check_agreement(w, message)
        return work

    @implements(dist.scatter, table=TORCH_FUNCTIONS)
    def scatter(w: AffineQuantizedTensor, scatter_list: Any = None, **options: Any) -> Any:
        sources = [_messages(shard) for shard in scatter_list or ()]
        for index, message in enumerate(_messages(w)):
            pieces = [source[index] for source in sources] or None
            work = _finished(dist.scatter(message, pieces, **options))
            if index == 0:
                _check_agreement(w, message)
        return work

    def _finished(work: Any) -> Any:
        if work is not None:
            work.wait()
        return work

    functional = torch.ops._c10d_functional

    @implements(functional.all_gather_into_tensor.default)
    def all_gather(w: AffineQuantizedTensor, ranks: int, group: str) -> Tensor:
        def gather(tensor: Tensor) -> Tensor:
            return functional.wait_tensor(functional.all_gather_into_tensor(tensor, ranks, group))

        _check_agreement(w, gather(_messages(w)[0]))
        parts = w.parts.map(lambda part: gather(part[None].view(torch.uint8)).view(part.dtype))
        return torch.cat([w.with_parts(parts.expert(rank)) for rank in range(ranks)])

    @implements(functional.wait_tensor.default, "_c10d_functional::_wrap_tensor_autograd")
    def already_arrived(w: AffineQuantizedTensor) -> Tensor:
        return w
