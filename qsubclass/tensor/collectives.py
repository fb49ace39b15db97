"""What DTensor needs in order to shard, replicate and gather a quantized weight.

A collective runs once a packed tensor, so only packed bytes travel.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from qsubclass.tensor import storage
from qsubclass.tensor.fallback import MisfitError
from qsubclass.tensor.storage import Parts
from qsubclass.tensor.subclass import (
    TORCH_FUNCTIONS,
    AffineQuantizedTensor,
    implements,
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


def as_bytes(w: AffineQuantizedTensor) -> Tensor:
    """All of the weight's messages, as one uint8 vector."""
    return torch.cat([message.flatten().view(torch.uint8) for message in _messages(w)])


def from_bytes(data: Tensor, like: AffineQuantizedTensor) -> Parts:
    """The inverse of `as_bytes`, for a weight of `like`'s description. Ignores trailing bytes."""
    sizes = [message.nbytes for message in _messages(like)]
    pieces = (piece.clone() for piece in data[: sum(sizes)].split(sizes))  # aligned anew
    _check_agreement(like, next(pieces).view(torch.int64))
    return like.parts.map(lambda part: next(pieces).view(part.dtype).view(part.shape))


def blank(w: AffineQuantizedTensor, length: int) -> AffineQuantizedTensor:
    """Zeros in the scheme and layout of `w`, and of its shape but for `length` along axis 0."""
    spec, shape = w.spec, (length, *w.shape[1:])
    n, k = shape[:-3:-1] if spec.transposed else shape[-2:]
    zeros = storage.blank(n, k, spec.scheme, w.device, w.parts.scales.dtype)
    packed = storage.pack(zeros, spec.layout, None).packed
    matrix = (w.parts.expert(0) if spec.stacked else w.parts).with_packed(packed)
    parts = storage.stack([matrix] * length) if spec.stacked else matrix.map(Tensor.clone)
    return AffineQuantizedTensor(parts, spec._replace(n=n, k=k), shape)


def padded(w: AffineQuantizedTensor, length: int) -> AffineQuantizedTensor:
    """`w`, with zeros up to `length` along axis 0."""
    if len(w) == length:
        return w
    whole = blank(w, length)
    if len(w):
        whole[: len(w)].copy_(w)
    return whole


@implements(torch.ops.aten.constant_pad_nd.default)
def pad(w: AffineQuantizedTensor, sizes: Sequence[int], value: float = 0) -> Tensor:
    """Rows or experts of zeros at the end, which even out the shards of an uneven split."""
    outputs_first = w.dim() == 3 if w.spec.stacked else w.dim() == 2 and not w.spec.transposed
    if not outputs_first or value or len(sizes) != 2 * w.dim() or any(sizes[:-1]) or sizes[-1] < 0:
        raise MisfitError(
            "a quantized weight can be padded only with rows of zeros, so its input columns must "
            "divide evenly among the ranks"
        )
    return padded(w, len(w) + sizes[-1]) if sizes[-1] else w.clone()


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
