"""What a quantized tensor holds: plain tensors (`Parts`), and their description (`Spec`)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass import scale_bytes
from qsubclass.affine import Affine, consecutive_groups, group_count, round_to_small_floats
from qsubclass.kernels.lookup import FUSED_LAYOUTS
from qsubclass.kernels.wide import wide_embedding
from qsubclass.layouts import Layout, Packed, Scheme
from qsubclass.layouts.base import SMALL_FLOATS
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.wide import reference_embedding
from qsubclass.number_types import TYPES
from qsubclass.rotation import Rotation, with_signs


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
        rounded = self.scheme.activations in ("int8", "int8_static")
        return rounded and self.layout.objection(self.scheme) is None

    @property
    def is_wide(self) -> bool:
        """Whether the ops of `kernels/wide.py` serve it, and not its layout's own."""
        return self.scheme.is_wide and isinstance(self.layout, CpuBlockedLayout)

    @property
    def kernel_rotates(self) -> bool:
        """Otherwise `Parts.prepare` does, if there is a rotation."""
        return self.is_wide and self.scheme.activations not in SMALL_FLOATS


class Parts(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    """int32 [K], for act-order: packed column j is the weight's column order[j]."""
    input_grid: Tensor | None = None
    """float32 [2], for static activations: their scale and zero point."""
    signs: Tensor | None = None
    """int8 [K], for a rotation: see `rotation.py`."""

    @property
    def packed(self) -> Packed:
        """Those that lie in the layout's order. The others are about the inputs."""
        return Packed(self.codes, self.scales, self.zeros)

    def with_packed(self, packed: Packed) -> "Parts":
        return self._replace(**packed._asdict())

    def rotation(self, spec: Spec) -> Rotation | None:
        block = spec.scheme.rotation
        return Rotation(block, self.signs) if block and self.signs is not None else None

    def prepare(self, x: Tensor, spec: Spec, exact: bool = False) -> Tensor:
        """The one step on inputs [..., K], as far as the kernel does not take it itself."""
        if self.order is not None:
            x = x.index_select(-1, self.order)
        kind, rotation = spec.scheme.activations, self.rotation(spec)
        ready = rotation.apply(x) if rotation and not spec.kernel_rotates else x
        if kind in SMALL_FLOATS and not exact:
            ready = round_to_small_floats(ready, kind, spec.scheme.group_size, self.input_grid)
        return x if ready is x else ready.to(x.dtype)

    def prepare_experts(self, x: Tensor, ends: Tensor, spec: Spec, exact: bool) -> Tensor:
        """`prepare` for the rows [T, K] of a stack's experts, but for act-order."""
        rows = torch.arange(x.shape[0], device=x.device)
        owners = (rows[:, None] >= ends[:-1].to(x.device)).sum(1)
        signs = None if self.signs is None else self.signs[owners]
        grids = None if self.input_grid is None else self.input_grid[owners].T[..., None, None]
        by_row = self._replace(order=None, signs=signs, input_grid=grids)
        return by_row.prepare(x, spec, exact)

    def wide_arguments(self, spec: Spec) -> tuple[Any, ...]:
        """What describes the weight to the ops of `kernels/wide.py`."""
        scheme, rotates = spec.scheme, spec.kernel_rotates
        rotation = self.signs if rotates else None
        grid = scheme.bits, scheme.group_size, scheme.type or "", (scheme.rotation or 0) * rotates
        return self.codes, self.scales, self.zeros, rotation, spec.n, *grid

    def look_up(self, indices: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
        """These rows of the weight, [..., K]. Act-order columns are still to be restored."""
        layout, rotation = spec.layout, None if spec.kernel_rotates else self.rotation(spec)
        work = torch.float32 if rotation else dtype
        # Without a kernel, plain ops serve, which a compiler can fuse. An exporter must see one op.
        whole = (indices.is_cpu and layout.name in FUSED_LAYOUTS) or torch.compiler.is_exporting()
        if spec.is_wide:
            lookup = wide_embedding if whole else reference_embedding
            rows = lookup(indices, *self.wide_arguments(spec), spec.k, work)
        else:
            sizes = spec.n, spec.k, spec.scheme.bits, spec.scheme.group_size
            lookup = layout.embedding_op if whole else layout.reference_embedding
            rows = lookup(indices, *self.packed, *sizes, work)
        return rotation.restore(rows).to(dtype) if rotation else rows

    def restore(self, rows: Tensor) -> Tensor:
        """From act-order's packed columns [..., K] to the weight's own."""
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
        signs = affine.rotation.signs.clone() if affine.rotation else None
        packed = layout.pack(replace(affine, rotation=None))
        return Parts(**packed._asdict(), input_grid=input_grid, signs=signs)
    order = affine.g_idx.argsort(stable=True)
    by_group = replace(affine, codes=affine.codes.index_select(1, order), g_idx=None)
    return pack(by_group, layout, input_grid)._replace(order=order.int())


def unpack(parts: Parts, spec: Spec) -> Affine:
    """The inverse of `pack`."""
    affine = spec.layout.unpack(parts.packed, spec.n, spec.k, spec.scheme)
    if parts.order is None:
        return replace(affine, rotation=parts.rotation(spec))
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


def blank(n: int, k: int, scheme: Scheme, device: torch.device, dtype: torch.dtype) -> Affine:
    """An [n, k] matrix of zeros in this scheme. A plain one has scales of `dtype`."""
    scales = torch.zeros(n, group_count(k, scheme.group_size), dtype=dtype, device=device)
    codes = scales.new_full((n, k), 1 << scheme.bits - 1, dtype=torch.uint8)
    if scheme.type:
        type = TYPES[scheme.type]
        floats, data = type.stored_counts(k, scales.shape[1])
        stored = scales.new_zeros(n, floats, dtype=type.floats), codes.new_zeros(n, data)
        codes = torch.zeros_like(codes)  # for a type with no scale of zero, that is its level 0
        affine = scale_bytes.decode(
            type, codes, scale_bytes.StoredScales(*stored), scheme.group_size
        )
    else:
        zeros = None if scheme.symmetric else codes[:, : scales.shape[1]]
        affine = Affine.of(codes, scales, zeros, scheme.bits, scheme.group_size)
    return replace(
        affine, rotation=with_signs(scheme.rotation, k, device) if scheme.rotation else None
    )
