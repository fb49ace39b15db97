"""Transposes, broadcasts, slices and concatenation. None of them changes a value."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.layouts import Scheme, check_layout, fastest_layout
from qsubclass.number_types import TYPES
from qsubclass.tensor import storage, upstream
from qsubclass.tensor.fallback import Caller, MisfitError, unsupported
from qsubclass.tensor.storage import Parts, Spec
from qsubclass.tensor.subclass import AffineQuantizedTensor, implements

aten = torch.ops.aten


def _view(
    w: AffineQuantizedTensor,
    shape: Sequence[int],
    stride: Sequence[int] | None,
    parts: Parts | None = None,
    **changes: Any,
) -> AffineQuantizedTensor:
    # A view shares its base's version counter, so it must be an inference tensor only if that is.
    with torch.inference_mode(w.is_inference()):
        view = AffineQuantizedTensor(parts or w.parts, w.spec._replace(**changes), shape, stride)
    if w._write_back is not None:
        view._write_back = w._write_back if parts is None else _refuse_write
    return view


def _refuse_write(parts: Parts) -> None:
    raise unsupported("Writing to a slice of a slice")


@implements(aten.detach.default, aten.alias.default)
def alias(w: AffineQuantizedTensor) -> Tensor:
    return _view(w, w.shape, w.stride())


@implements(aten.as_strided.default)
def as_strided(
    w: AffineQuantizedTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if offset or (tuple(size), tuple(stride)) != (w.shape, w.stride()):
        raise unsupported("Changing a weight's strides")
    return alias(w)


@implements(aten.t.default)
def t(w: AffineQuantizedTensor) -> Tensor:
    if w.dim() != 2:
        raise RuntimeError(f"t() expects a matrix, not {w.dim()} dimensions")
    return permute(w, (1, 0))


@implements(aten.transpose.int)
def transpose(w: AffineQuantizedTensor, dim0: int, dim1: int) -> Tensor:
    dims = list(range(w.dim()))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(w, dims)


@implements(aten.permute.default)
def permute(w: AffineQuantizedTensor, dims: Sequence[int]) -> Tensor:
    axes = list(range(w.dim()))
    dims = [axes[dim] for dim in dims]
    if dims[:-2] != axes[:-2] or sorted(dims) != axes:
        raise unsupported("Permuting any axes but the last two")
    shape, stride = [w.shape[dim] for dim in dims], [w.stride(dim) for dim in dims]
    return _view(w, shape, stride, transposed=w.spec.transposed != (dims != axes))


# `matmul` broadcasts a matrix over its other operand's batch axes with these three.


@implements(aten.expand.default)
def expand(w: AffineQuantizedTensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    return _with_batch(w, torch.empty(w.shape, device="meta").expand(size).shape)


@implements(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
def view(w: AffineQuantizedTensor, size: Sequence[int], stride: Any = None) -> Tensor:
    if len(size) < 2:
        raise unsupported("Flattening a weight")
    return _with_batch(w, torch.empty(w.shape, device="meta").view(size).shape)


@implements(aten.unsqueeze.default)
def unsqueeze(w: AffineQuantizedTensor, dim: int) -> Tensor:
    return _with_batch(w, torch.empty(w.shape, device="meta").unsqueeze(dim).shape)


def _with_batch(w: AffineQuantizedTensor, shape: torch.Size) -> Tensor:
    if shape[-2:] != w.shape[-2:] or (w.spec.stacked and shape != w.shape):
        raise unsupported(f"Reshaping {list(w.shape)} to {list(shape)}")
    batch = w.stride()[:1] if w.spec.stacked else [0] * (len(shape) - 2)
    return _view(w, shape, (*batch, *w.stride()[-2:]))


# Experts


@implements(aten.select.int)
def select(w: AffineQuantizedTensor, dim: int, index: int) -> Tensor:
    _check_picks_experts(w, dim)
    return _view(w, w.shape[1:], w.stride()[1:], w.parts.expert(index), stacked=False)


@implements(aten.unbind.int)
def unbind(w: AffineQuantizedTensor, dim: int = 0) -> list[Tensor]:
    return [select(w, dim, index) for index in range(w.shape[dim])]


@implements(aten.index.Tensor)
def index(w: AffineQuantizedTensor, indices: Sequence[Tensor | None]) -> Tensor:
    if len(indices) != 1 or indices[0] is None or indices[0].dim() != 1:
        raise unsupported("Indexing with anything but one vector")
    _check_picks_experts(w, 0)
    parts = w.parts.map(lambda part: part[indices[0]])
    return AffineQuantizedTensor(parts, w.spec, (parts.codes.shape[0], *w.shape[1:]))


@implements(aten.stack.default)
def stack(tensors: Sequence[AffineQuantizedTensor], dim: int = 0) -> Tensor:
    first = _first_of_alike(tensors, "stack")
    if dim not in (0, -3) or any(w.shape != first.shape[-2:] for w in tensors):
        raise unsupported("Stacking anything but matrices of one shape along axis 0")
    if len({(w.spec.scheme, w.parts.order is None) for w in tensors}) > 1:
        raise MisfitError(
            "cannot stack weights of which only some are symmetric, or have act-order"
        )
    layout = first.packing
    parts = storage.stack([storage.repack(w.parts, w.spec, layout) for w in tensors])
    spec = first.spec._replace(stacked=True)
    return AffineQuantizedTensor(parts, spec, (len(tensors), *first.shape))


def _check_picks_experts(w: AffineQuantizedTensor, dim: int) -> None:
    if _axis(w, dim) != "experts":
        raise unsupported("Picking single rows or columns (slices work)")


# Slices


def _axis(w: AffineQuantizedTensor, dim: int) -> str:
    """Which of the stored axes `dim` is: "experts", "n" or "k"."""
    if w.dim() != 2 + w.spec.stacked:
        raise unsupported("Slicing or joining a broadcast weight")
    names = ["experts", "k", "n"] if w.spec.transposed else ["experts", "n", "k"]
    return names[-w.dim() :][dim]


@implements(aten.slice.Tensor)
def slice_(
    w: AffineQuantizedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    picked = range(w.shape[dim])[start:end:step]
    if len(picked) == w.shape[dim]:
        return alias(w)
    axis, span = _axis(w, dim), slice(picked.start, picked.stop, step)
    shape = list(w.shape)
    shape[dim] = len(picked)
    if not picked:
        if not Caller.keeps_packed():
            raise unsupported("An empty slice")
        # A rank with no rows still has to know the scheme, so it keeps parts that it never reads.
        return _view(w, shape, w.stride(), w.parts)
    if axis == "experts":
        return _view(w, shape, w.stride(), w.parts.map(lambda part: part[span]))

    spec, block = w.spec, w.packing.block_rows
    size = {axis: len(picked)}
    if (
        axis == "n"
        and block
        and not spec.stacked
        and step == 1
        and span.start % block == 0
        and (span.stop % block == 0 or span.stop == spec.n)
    ):
        blocks = slice(span.start // block, math.ceil(span.stop / block))
        rows = w.parts.packed.map(lambda part: part[blocks])
        return _view(w, shape, w.stride(), w.parts.with_packed(rows), **size)

    region = _region(w, axis, span)

    def cut(whole: Affine) -> Affine:
        pieces: Any = {name: tensor[region[name]] for name, tensor in whole.by_row().items()}
        if axis == "k" and (rotation := whole.rotation):
            pieces["rotation"] = rotation._replace(signs=rotation.signs[span])
        return replace(whole, **pieces)

    def write_back(new: Parts) -> None:
        if spec.stacked:
            raise unsupported("Writing to a slice of stacked experts")
        whole, update = w.unpack(), storage.unpack(new, piece_spec)
        ours, theirs = whole.by_row(), update.by_row()
        if not all(torch.equal(ours[name], theirs[name]) for name in ours if region[name] is ...):
            raise ValueError(
                "these columns share each row's scale with the others, so writing them with new "
                "scales would change those too. Copy the whole weight. Load a checkpoint of "
                "row-wise shards into a model that is sharded alike, and call full_tensor()."
            )
        if whole.g_idx is not None and not torch.equal(whole.g_idx, update.g_idx):  # type: ignore[arg-type]
            raise ValueError("these rows have another act-order than the weight's other rows")
        if whole.rotation and update.rotation and axis == "k":
            signs = whole.rotation.signs.clone()
            signs[span] = update.rotation.signs
            whole = replace(whole, rotation=whole.rotation._replace(signs=signs))
        elif whole.rotation and not whole.rotation.same_as(update.rotation):
            whole = _with_rotation(whole, update)
        for name, tensor in ours.items():
            tensor[region[name]] = theirs[name]
        aten.copy_(w, w.with_parts(storage.pack(whole, spec.layout, w.parts.input_grid)))

    piece = _view(w, shape, w.stride(), storage.repack(w.parts, spec, spec.layout, cut), **size)
    piece_spec: Spec = piece.spec
    piece._write_back = write_back
    return piece


def _with_rotation(whole: Affine, update: Affine) -> Affine:
    """Rows share one rotation. Only a blank weight, which is being filled, can take another."""
    if whole.stored_values().any():
        raise ValueError("these rows have another rotation than the weight's other rows")
    return replace(whole, rotation=update.rotation)


def _region(w: AffineQuantizedTensor, axis: str, span: slice) -> dict[str, Any]:
    """Where a slice lies in each of `Affine.by_row`. `...` means that it shares all of that one."""
    names = ("codes", "scales", "zeros", "offsets", "outer")
    if axis == "n":
        return dict.fromkeys(names, span)
    group, k = w.spec.scheme.group_size, w.spec.k
    if w.parts.order is not None:
        raise MisfitError("an act-order weight's groups are scattered, so its inputs cannot be cut")
    scheme = w.spec.scheme
    ends = (span.start, span.stop % k) if span.step == 1 else (1,)
    if refusal := next(filter(None, map(scheme.cut_refusal, ends)), None):
        raise MisfitError(f"input columns {span.start}:{span.stop} of {k} {refusal}")
    if group != -1 and (span.step != 1 or span.start % group or span.stop % k % group):
        raise MisfitError(
            f"input columns {span.start}:{span.stop} of {k} cut through a group: a slice must be "
            f"contiguous, start at a multiple of {group}, and end at one or at {k}"
        )

    def every(size: int) -> Any:
        return (slice(None), slice(span.start // size, -(-span.stop // size))) if size > 0 else ...

    block = TYPES[scheme.type].block if scheme.type else 0
    return dict.fromkeys(names, every(group)) | {"codes": (..., span), "outer": every(block)}


@implements(aten.split.Tensor)
def split(w: AffineQuantizedTensor, size: int, dim: int = 0) -> list[Tensor]:
    return [slice_(w, dim, start, start + size) for start in range(0, w.shape[dim], size)]


@implements(aten.split_with_sizes.default)
def split_with_sizes(w: AffineQuantizedTensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != w.shape[dim]:
        raise RuntimeError(f"split sizes {list(sizes)} do not add up to {w.shape[dim]}")
    return [slice_(w, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


# Concatenation


def _first_of_alike(tensors: Sequence[Tensor], verb: str) -> AffineQuantizedTensor:
    quantized = [w for w in tensors if isinstance(w, AffineQuantizedTensor)]
    if len(quantized) != len(tensors):
        raise unsupported("Joining quantized and float tensors")
    kinds = {
        (w.spec.scheme._replace(symmetric=True), w.dtype, w.spec.transposed) for w in quantized
    }
    if len(kinds) > 1:
        raise MisfitError(
            f"cannot {verb} weights that differ in bits, group size, type, rotation, activations, "
            f"dtype or orientation: {quantized}"
        )
    return quantized[0]


@implements(aten.cat.default)
def cat(tensors: Sequence[AffineQuantizedTensor], dim: int = 0) -> Tensor:
    first = _first_of_alike(tensors, "concatenate")
    tensors = [w for w in tensors if w.numel()] or tensors
    shape = torch.cat([torch.empty(w.shape, device="meta") for w in tensors], dim).shape
    axis, spec = _axis(first, dim), first.spec
    if (whole := _join_blocks(tensors, axis, shape)) is not None:
        return whole
    if axis == "experts":
        return stack([expert for w in tensors for expert in unbind(w)])
    if spec.stacked:
        experts = zip(*map(unbind, tensors), strict=True)
        return stack([cat(matrices, dim % 3 - 1) for matrices in experts])

    pieces = [storage.unpack(w.parts, w.spec) for w in tensors]
    _check_same([w.parts.input_grid for w in tensors], "static activation scales")
    _check_same([piece.g_idx for piece in pieces], "act-orders")
    along, group = int(axis == "k"), spec.scheme.group_size
    if along and (first.parts.order is not None or any(w.spec.k % group for w in tensors[:-1])):
        raise MisfitError(f"only whole, consecutive groups of {group} input columns can be joined")
    joined = _side_by_side(pieces, spec.scheme) if along else Affine.cat(pieces)
    if not along:
        _check_same([w.parts.signs for w in tensors], "rotations")
    scheme = spec.scheme._replace(symmetric=joined.symmetric)
    layout = spec.layout if spec.pinned else fastest_layout(scheme, first.device)
    check_layout(layout if spec.pinned else None, scheme)
    n, k = joined.codes.shape
    grid = None if first.parts.input_grid is None else first.parts.input_grid.clone()
    spec = spec._replace(layout=layout, scheme=scheme, n=n, k=k)
    return AffineQuantizedTensor(storage.pack(joined, layout, grid), spec, shape)


def _side_by_side(pieces: Sequence[Affine], scheme: Scheme) -> Affine:
    """Pieces that hold consecutive input columns, as one matrix."""
    first = pieces[0]
    for piece in pieces[:-1]:
        if refusal := scheme.cut_refusal(piece.codes.shape[1]):
            raise MisfitError(f"joined, these input columns would {refusal}")
    shared = {"scales", "zeros"} if scheme.group_size == -1 else set()
    shared |= {"outer"} if first.type and first.type.block == -1 else set()
    joined: dict[str, Any] = {"symmetric": all(piece.symmetric for piece in pieces)}
    for name in first.by_row():
        tensors = [getattr(piece, name) for piece in pieces]
        if name in shared:
            _check_same(
                tensors, "per-channel zero points" if name == "zeros" else "per-channel scales"
            )
        else:
            joined[name] = torch.cat(tensors, 1)
    if first.rotation:
        signs = torch.cat([piece.rotation.signs for piece in pieces if piece.rotation])
        joined["rotation"] = first.rotation._replace(signs=signs)
    return replace(first, **joined)


def _join_blocks(
    tensors: Sequence[AffineQuantizedTensor], axis: str, shape: torch.Size
) -> Tensor | None:
    """Like shards that are whole experts or blocks of rows join without being unpacked."""
    first, spec, block = tensors[0], tensors[0].spec, tensors[0].packing.block_rows
    if any(w.spec != spec or w.parts.scales.dtype != first.parts.scales.dtype for w in tensors):
        return None
    if any(w.parts.order is not None or w.parts.input_grid is not None for w in tensors):
        return None
    shared = {}
    if axis == "n" and block and not spec.stacked and spec.n % block == 0:
        spec = spec._replace(n=spec.n * len(tensors))
        if first.parts.signs is not None:
            _check_same([w.parts.signs for w in tensors], "rotations")
            shared["signs"] = first.parts.signs.clone()
    elif axis != "experts":
        return None
    columns: Any = zip(*(w.parts for w in tensors), strict=True)
    parts = Parts._make(None if column[0] is None else torch.cat(column) for column in columns)
    return AffineQuantizedTensor(parts._replace(**shared), spec, shape)


def _check_same(tensors: Sequence[Tensor | None], what: str) -> None:
    first = tensors[0]
    for other in tensors[1:]:
        if other is first or (first is not None and other is not None and first.is_meta):
            continue
        if (
            first is None
            or other is None
            or not (upstream.has_values(first) and first.equal(other))
        ):
            raise MisfitError(f"cannot concatenate weights whose {what} differ")
