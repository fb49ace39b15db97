"""Products in plain PyTorch, for where there is no kernel of ours, as on Windows.

On a CPU they must not be far slower than float32's, so the weight cannot be unpacked each time.
PyTorch's own integer products round their results to 16 bits, or take only one scale a row. But its
embedding bags of bytes sum in float32, and a product is such a sum: of the transposed weight's
rows, weighted by x, with one bag for each group. Each weight keeps that table, a byte a code.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage

from qsubclass.affine import Affine, group_width

Parts = tuple[Tensor, Tensor, Tensor | None]
Unpack = Callable[[], Affine]

_FEW_ROWS = 6  # for more, it pays to make the float weight
_SAMPLED = 256
_WIDEST_BAG = 128  # threads share out the bags
_SLAB = 1 << 19  # float weights that are made at once, so that they stay in the cache


class _Table(NamedTuple):
    """W.T = (bytes - zeros) * scales - offsets, with one row of each of those for a bag."""

    rows: Tensor
    """uint8 [K, N + 8]: each row ends in a float32 scale of 1 and an offset, as bags want"""
    scales: Tensor
    zeros: Tensor | None
    offsets: Tensor | None
    center: float
    width: int
    indices: Tensor
    starts: Tensor


_tables: WeakKeyDictionary[UntypedStorage, dict[Any, Any]] = WeakKeyDictionary()
"""By the memory of the codes, and then by their place in it: experts are views"""


def dequantized(x: Tensor, parts: Parts, unpack: Unpack, bias: Tensor | None) -> Tensor:
    """float32 x [..., K] through the weight that `unpack` makes of these tensors."""
    return F.linear(x, unpack().dequantize(), None if bias is None else bias.float())


def fastest(x: Tensor, parts: Parts, unpack: Unpack, bias: Tensor | None) -> Tensor:
    """The same, from the weight's table if it can have one."""
    table = _table_for(parts, unpack) if x.is_cpu and x.numel() and parts[1].numel() else None
    if table is None:
        return dequantized(x, parts, unpack, bias)
    rows = x.detach().reshape(-1, x.shape[-1])
    if len(rows) > _FEW_ROWS:
        with torch.autocast("cpu", enabled=False):
            y = _by_slabs(rows, table)
    else:
        y = torch.stack([_by_bags(row, table) for row in rows.contiguous()])
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)


def forget(part: Tensor) -> None:
    """For whoever writes to a weight's codes: inside a dispatch, no version counts that."""
    if _tables and type(part) is Tensor:
        _tables.pop(part.untyped_storage(), None)


def _table_for(parts: Parts, unpack: Unpack) -> _Table | None:
    """A sample of the weight shows writes that went round `forget`, as a collective's do."""
    known = _tables.setdefault(parts[0].untyped_storage(), {})
    present = [part for part in parts if part is not None]
    place = parts[0].storage_offset(), *(part.shape for part in present)
    samples = [part.flatten()[:: part.numel() // _SAMPLED | 1] for part in present]
    if place not in known or not all(map(torch.equal, samples, known[place][0])):
        with torch.inference_mode(False):
            known[place] = [sample.clone() for sample in samples], _table_of(unpack())
    return known[place][1]


def _table_of(affine: Affine) -> _Table | None:
    """None for levels that are not halves, within a byte: those of FP8 and NF4."""
    k, unit = affine.codes.shape[1], 1
    levels, zeros = affine.codes, affine.zeros.float()
    if affine.type:
        unit = 1 if all(float(level).is_integer() for level in affine.type.levels) else 2
        values = torch.tensor(affine.type.levels, device="cpu") * unit
        if not torch.equal(values, values.round()) or values.max() - values.min() > 255:
            return None
        levels, zeros = (values - values.min()).byte()[levels.int()], zeros * unit - values.min()
    group = group_width(k, affine.group_size)
    width = _WIDEST_BAG if group == k else group
    starts = torch.arange(0, k, width, device="cpu")

    def by_bag(grid: Tensor) -> Tensor:
        return grid.float().T[starts // group].contiguous()

    center = float(zeros[0, 0])
    ends = torch.tensor([1.0, -center], dtype=torch.float32, device="cpu").view(torch.uint8)
    return _Table(
        torch.cat([levels.T, ends.expand(k, -1)], 1).contiguous(),
        by_bag(affine.scales) / unit,
        None if (zeros == center).all() else by_bag(zeros - center),
        None if affine.offsets is None else by_bag(affine.offsets),
        *(center, width, torch.arange(k, device="cpu"), starts),
    )


def _by_bags(x: Tensor, table: _Table) -> Tensor:
    bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    sums = bags(table.rows, table.indices, table.starts, False, 0, False, x)
    if table.zeros is None and table.offsets is None:
        return sums.mul_(table.scales).sum(0)
    totals = F.pad(x, (0, -len(x) % table.width)).view(-1, table.width).sum(1, keepdim=True)
    if table.zeros is not None:
        sums.addcmul_(table.zeros, totals, value=-1)
    sums.mul_(table.scales)
    return (sums if table.offsets is None else sums.addcmul_(table.offsets, totals, value=-1)).sum(
        0
    )


def _by_slabs(x: Tensor, table: _Table) -> Tensor:
    (bags, n), k = table.scales.shape, x.shape[1]
    step, results = max(64, _SLAB // k), []
    for start in range(0, n, step):
        span = slice(start, min(start + step, n))
        slab = x.new_zeros(bags, table.width, span.stop - start)
        weight = slab.flatten(0, 1)[:k].copy_(table.rows[:, span])
        slab.sub_(
            table.center if table.zeros is None else table.zeros[:, None, span] + table.center
        )
        slab.mul_(table.scales[:, None, span])
        if table.offsets is not None:
            slab.sub_(table.offsets[:, None, span])
        results.append(x @ weight)
    return torch.cat(results, 1)
