"""Quantizes and dequantizes a weight that is already sharded."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qsubclass.layouts import Scheme
from qsubclass.number_types import TYPES
from qsubclass.tensor.upstream import is_fsdp_managed


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor; any other tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def map_shard(weight: Any, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`fn(weight)`; for a DTensor, one with the same placements that holds `fn` of each shard."""
    if not is_dtensor(weight):
        return fn(weight)
    placed = weight.device_mesh, weight.placements
    shard = fn(weight.to_local())
    return type(weight).from_local(shard, *placed, shape=weight.shape, stride=weight.stride())


def check_not_fsdp(model: nn.Module, holders: Iterable[nn.Module]) -> None:
    """Raise if FSDP manages any of these modules of `model`, whose weights are to be replaced."""
    managed = set(filter(is_fsdp_managed, holders))
    for name, module in model.named_modules():
        if module in managed:
            raise ValueError(
                f"FSDP manages {name or 'the model'!r}, and would go on using the weight that it "
                "has. Quantize or dequantize first, and then call fully_shard."
            )


def quantize_shards(
    weight: Any, quantize: Callable[[Tensor], Tensor], scheme: Scheme, spans_rows: bool
) -> Tensor:
    """A DTensor with the same placements, holding what the unsplit weight would quantize to."""
    from torch.distributed.tensor import distribute_tensor

    weight, mesh, placements = weight.detach(), weight.device_mesh, weight.placements
    k = width = weight.shape[-1]
    group_size, block = scheme.group_size, TYPES[scheme.type].block if scheme.type else 0
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise ValueError("a weight that is a partial sum cannot be quantized: reduce it first")
        if placement.is_shard(weight.dim() - 1) and mesh.size(axis) > 1:
            width = -(-width // mesh.size(axis))
            if width % group_size:
                valid = [size for size in (32, 64, 128, 256) if width % size == 0]
                raise ValueError(
                    f"shards of {width} of the {k} input columns cut through groups of "
                    f"{group_size}; valid group sizes divide {width}, such as {[*valid, -1]}"
                )
    if width < k and (refusal := scheme.cut_refusal(width)):
        raise ValueError(f"shards of {width} of the {k} input columns {refusal}")
    # A scale depends on several shards, or a sign on its column's place in the whole.
    if spans_rows or (width < k and (-1 in (group_size, block) or scheme.rotation)):
        whole = quantize(weight.full_tensor())
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    return map_shard(weight, quantize)
