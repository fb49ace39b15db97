"""What a quantized tensor holds: plain tensors (`Parts`), and their description (`Spec`)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine, consecutive_groups
from qsubclass.layouts import Layout, Packed, Scheme


class Spec(NamedTuple):
    layout: Layout
    pinned: bool
    """The user named the layout, so moving to another device keeps it."""
    scheme: Scheme
    dtype: torch.dtype
    n: int
    k: int
    transposed: bool = False
    """The tensor's last two axes are [K, N]."""
    stacked: bool = False
    """The tensor, and every part, has a leading axis of experts. Otherwise any leading axes are
    broadcast."""

    @property
    def int8_inputs(self) -> bool:
        # An automatically chosen layout may lack integer arithmetic: see `fastest_layout`.
        return self.scheme.activations is not None and self.layout.refusal(self.scheme) is None


class Parts(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    """int32 [K], for act-order: packed column j is the weight's column order[j]."""
    input_grid: Tensor | None = None
    """float32 [2], for static int8 activations: their scale and zero point."""

    @property
    def packed(self) -> Packed:
        """Those that lie in the layout's order. The others are about the inputs."""
        return Packed(self.codes, self.scales, self.zeros)

    def with_packed(self, packed: Packed) -> "Parts":
        return self._replace(**packed._asdict())

    def prepare(self, x: Tensor) -> Tensor:
        """The one step on inputs [..., K]: after it, they meet the packed columns."""
        return x if self.order is None else x.index_select(-1, self.order)

    def restore(self, rows: Tensor) -> Tensor:
        """The transpose of `prepare`: from packed columns [..., K] to the weight's own."""
        if self.order is None:
            return rows
        columns = torch.arange(rows.shape[-1], device=rows.device)  # ExecuTorch has no argsort
        return rows.index_select(-1, columns.scatter(0, self.order.long(), columns))

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Parts":
        return Parts._make(None if part is None else fn(part) for part in self)

    def expert(self, index: int) -> "Parts":
        return self.map(lambda part: part[index])


def pack(affine: Affine, layout: Layout, input_grid: Tensor | None) -> Parts:
    """Pack one matrix. Sorting act-order columns by group spares every kernel from `g_idx`."""
    if affine.g_idx is None:
        return Parts(**layout.pack(affine)._asdict(), input_grid=input_grid)
    order = affine.g_idx.argsort(stable=True)
    by_group = replace(affine, codes=affine.codes.index_select(1, order), g_idx=None)
    return pack(by_group, layout, input_grid)._replace(order=order.int())


def unpack(parts: Parts, spec: Spec) -> Affine:
    """The inverse of `pack`."""
    affine = spec.layout.unpack(parts.packed, spec.n, spec.k, spec.scheme)
    if parts.order is None:
        return affine
    position = parts.order.argsort()
    g_idx = consecutive_groups(spec.k, spec.scheme.group_size, position.device)[position]
    return replace(affine, codes=affine.codes.index_select(1, position), g_idx=g_idx)


def stack(experts: Sequence[Parts]) -> Parts:
    """The parts of a stacked tensor."""
    stacked = []
    for name, column in zip(Parts._fields, zip(*experts, strict=True), strict=True):
        if len({part is None for part in column}) > 1:
            raise ValueError(f"cannot stack weights of which only some have `{name}`")
        stacked.append(None if column[0] is None else torch.stack(column))
    return Parts._make(stacked)


def each_matrix(parts: Parts, spec: Spec, fn: Callable[[Parts], Parts]) -> Parts:
    """Apply `fn` to the one matrix, or to each expert's."""
    if not spec.stacked:
        return fn(parts)
    return stack([fn(parts.expert(index)) for index in range(parts.codes.shape[0])])


def repack(
    parts: Parts, spec: Spec, layout: Layout, edit: Callable[[Affine], Affine] = lambda same: same
) -> Parts:
    """Unpack, optionally edit, and pack in `layout`."""
    return each_matrix(
        parts, spec, lambda matrix: pack(edit(unpack(matrix, spec)), layout, matrix.input_grid)
    )
