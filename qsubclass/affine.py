"""The one formula, W[n, k] = (T[q[n, k]] - z[n, g]) * s[n, g] - m[n, g], on plain tensors.

Column k belongs to group g = k // group_size, or to g_idx[k] where that is given. A group size of
-1 makes each row one group. The last group may be short. Scales may be negative.

A plain weight has T[q] = q and no offsets m; `number_types.py` has the others. A weight of any type
may be stored rotated: see `rotation.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.number_types import NumberType
from qsubclass.rotation import Rotation

BITS = (2, 3, 4, 5, 6, 8)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BY_ROW = ("codes", "scales", "zeros", "offsets", "outer")


@dataclass(frozen=True, eq=False)
class Affine:
    """A quantized [N, K] matrix, unpacked. Layouts and formats convert only through this form."""

    codes: Tensor
    """uint8 [N, K]"""
    scales: Tensor
    """float16, bfloat16 or float32 [N, G]"""
    zeros: Tensor
    """uint8 [N, G]"""
    g_idx: Tensor | None
    """int32 [K], or None when the groups are consecutive"""
    bits: int
    group_size: int
    symmetric: bool
    """Whether every zero point is 2^(bits - 1), so that none needs storing. True with a `type`."""
    type: NumberType | None = None
    """None for plain integers. With one, `scales` holds the stored ones' float32 values."""
    offsets: Tensor | None = None
    """float32 [N, G], if the type has them"""
    outer: Tensor | None = None
    """float32 [N, blocks, 1 or 2]: the outer float of the scales, and that of the offsets"""
    rotation: Rotation | None = None

    @classmethod
    def of_type(
        cls,
        type: NumberType,
        codes: Tensor,
        scales: Tensor,
        group_size: int | None = None,
        *,
        zeros: Tensor | None = None,
        offsets: Tensor | None = None,
        outer: Tensor | None = None,
    ) -> "Affine":
        """From trusted tensors, whose scales and offsets are values that the type can store."""
        zeros = torch.zeros_like(scales, dtype=torch.uint8) if zeros is None else zeros
        grid = type.bits, group_size or type.group_size
        return cls(codes, scales.float(), zeros, None, *grid, True, type, offsets, outer)

    @classmethod
    def of(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int
    ) -> "Affine":
        """From trusted tensors, with consecutive groups. No `zeros` means symmetric."""
        symmetric = zeros is None
        if zeros is None:
            zeros = torch.full(scales.shape, 1 << bits - 1, dtype=torch.uint8, device=codes.device)
        return cls(codes, scales, zeros, None, bits, group_size, symmetric)

    @classmethod
    def checked(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        g_idx: Tensor | None,
        bits: int,
        group_size: int,
    ) -> "Affine":
        """From anyone's tensors: checks every shape and value, and finds the simplest form."""
        check_grid(bits, group_size)
        if codes.dim() != 2 or codes.numel() == 0:
            raise ValueError(f"codes must be a non-empty [N, K] matrix, not {list(codes.shape)}")
        n, k = codes.shape
        shape = (n, group_count(k, group_size))
        for name, tensor in (("scales", scales), ("zeros", zeros), ("g_idx", g_idx)):
            expected = (k,) if name == "g_idx" else shape
            if tensor is not None and tensor.shape != expected:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but [{n}, {k}] codes with "
                    f"group_size={group_size} need {list(expected)}"
                )
            if tensor is not None and tensor.device != codes.device:
                raise ValueError(f"{name} is on {tensor.device}, but codes are on {codes.device}")
        if not scales.is_floating_point():
            raise TypeError(f"scales must be floating point, not {scales.dtype}")
        scales = scales.detach() if scales.dtype in FLOAT_DTYPES else scales.detach().float()
        if not codes.is_meta and not scales.isfinite().all():
            raise ValueError("scales hold NaN or infinity")

        codes = _in_range("codes", codes, 1 << bits).to(torch.uint8)
        if zeros is not None:
            zeros = _in_range("zeros", zeros, 1 << bits).to(torch.uint8)
            if not zeros.is_meta and (zeros == 1 << bits - 1).all():
                zeros = None
        if g_idx is not None:
            g_idx = _in_range("g_idx", g_idx, shape[1]).int()
            consecutive = consecutive_groups(k, group_size, codes.device)
            if not g_idx.is_meta and torch.equal(g_idx, consecutive):
                g_idx = None
            elif not g_idx.is_meta and not torch.equal(g_idx.sort().values, consecutive):
                raise ValueError(
                    f"g_idx must give {group_size} columns to every group but the last"
                )
        return replace(cls.of(codes, scales, zeros, bits, group_size), g_idx=g_idx)

    @staticmethod
    def cat(blocks: Sequence["Affine"]) -> "Affine":
        """Blocks of rows that share their groups, as one matrix."""
        if len(blocks) == 1:
            return blocks[0]
        tensors = [block.by_row() for block in blocks]
        joined: Any = {name: torch.cat([one[name] for one in tensors]) for name in tensors[0]}
        return replace(blocks[0], **joined, symmetric=all(block.symmetric for block in blocks))

    @property
    def is_wide(self) -> bool:
        """Whether it is more than (q - z) * s."""
        return self.type is not None or self.rotation is not None

    def by_row(self) -> dict[str, Tensor]:
        """The tensors whose first axis is the rows, by name."""
        return {name: t for name in _BY_ROW if (t := getattr(self, name)) is not None}

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Affine":
        """With `fn` applied to each of those."""
        changed: Any = {name: fn(tensor) for name, tensor in self.by_row().items()}
        return replace(self, **changed)

    def to(self, device: torch.device | str) -> "Affine":
        moved = self.map(lambda tensor: tensor.to(device))
        if rotation := self.rotation:
            rotation = rotation._replace(signs=rotation.signs.to(device))
        g_idx = None if self.g_idx is None else self.g_idx.to(device)
        return replace(moved, rotation=rotation, g_idx=g_idx)

    def outer_by_group(self) -> Tensor:
        """[N, G, 1 or 2]: the outer floats of each group; ones if there are none."""
        if self.type is None or self.outer is None:
            return self.scales.new_ones((), dtype=torch.float32).expand(*self.scales.shape, 1)
        return spread_outer(self.outer, self.type, self.group_size, self.scales.shape[1])

    def scaled(self, factors: Tensor) -> "Affine":
        """With each row times its factor, [N, 1]. The scales may no longer fit their type."""
        offsets = None if self.offsets is None else self.offsets * factors
        outer = None if self.outer is None else self.outer * factors[..., None]
        return replace(self, scales=self.scales * factors, offsets=offsets, outer=outer)

    def reach(self) -> Tensor:
        """max |q - z| in each group of a plain weight, int16 [N, G]."""
        groups = self.g_idx
        if groups is None:
            groups = consecutive_groups(self.codes.shape[1], self.group_size, self.codes.device)
        steps = (self.codes.short() - self.zeros[:, groups]).abs()
        if self.g_idx is not None:
            steps = steps[:, groups.argsort()]
        return to_groups(steps, self.group_size).amax(-1)

    def within(self, dtype: torch.dtype) -> "Affine":
        """With smaller scales for the groups that reach past the largest number in `dtype`.

        A grid may end a little beyond its weights, which for 65504 in float16 is infinity.
        """
        limit, sizes = torch.finfo(dtype).max, self.scales.abs().float()
        most = (
            512 * (self.rotation.block if self.rotation else 1) if self.is_wide else 1 << self.bits
        )
        if sizes.is_meta or sizes.max().item() * most <= limit:
            return self
        if self.is_wide:
            if self.dequantize().abs().max() > limit:
                raise ValueError(f"its values would overflow {dtype}: cast the model to bfloat16")
            return self
        largest = torch.full_like(sizes, limit) / self.reach().clamp(min=1)
        largest = (largest.view(torch.int32) & -0x10000).view(torch.float32)  # down to bfloat16
        if (sizes == sizes[0, 0]).all():  # one scale for the whole tensor stays one
            largest = largest.min()
        scales = sizes.minimum(largest).copysign(self.scales.float())
        return replace(self, scales=scales.to(self.scales.dtype))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [N, K] matrix, computed in float32 or better and rounded once to `dtype`."""
        weight = self.stored_values(torch.promote_types(dtype, torch.float32))
        return (self.rotation.restore(weight) if self.rotation else weight).to(dtype).contiguous()

    def stored_values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same as the inputs meet it after any rotation. `dtype` is float32 or better."""
        levels = (self.type.values_of(self.codes) if self.type else self.codes).to(dtype)
        zeros, scales = self.zeros.to(dtype), self.scales.to(dtype)
        if self.g_idx is not None:
            weight = (levels - zeros[:, self.g_idx]) * scales[:, self.g_idx]
            return weight if self.offsets is None else weight - self.offsets[:, self.g_idx]
        weight = (to_groups(levels, self.group_size) - zeros[..., None]) * scales[..., None]
        if self.offsets is not None:
            weight = weight - self.offsets[..., None]
        return weight.flatten(1)[:, : levels.shape[1]]


def spread_outer(outer: Tensor, type: NumberType, group_size: int, groups: int) -> Tensor:
    """Outer floats [N, blocks, ...] as [N, groups, ...]."""
    each = groups if type.block == -1 else type.block // group_size
    return outer.unsqueeze(2).expand(-1, -1, each, *outer.shape[2:]).flatten(1, 2)[:, :groups]


def _in_range(name: str, values: Tensor, limit: int) -> Tensor:
    if values.is_meta:
        return values
    if values.is_floating_point() and not torch.equal(values, values.round()):
        raise ValueError(f"{name} must be whole numbers")
    low, high = (bound.item() for bound in values.aminmax())
    if low < 0 or high >= limit:
        raise ValueError(f"{name} must lie in 0..{limit - 1}, but span {low}..{high}")
    return values


def check_grid(bits: int, group_size: int, of: NumberType | None = None) -> None:
    """Raise unless `bits` and `group_size` describe a grid that this library can hold."""
    if type(bits) is not int or bits not in BITS:
        raise ValueError(f"bits must be 2, 3, 4, 5, 6 or 8, not {bits!r}")
    if type(group_size) is not int or (group_size < 1 and group_size != -1):
        raise ValueError(
            f"group_size must be a positive integer, or -1 for whole rows, not {group_size!r}"
        )
    if of and bits != of.bits:
        raise ValueError(f"{of.name} has {of.bits} bits, not {bits}")
    if of and group_size != of.group_size and (not of.any_group or group_size % 32):
        sizes = "that is a multiple of 32" if of.any_group else f"of {of.group_size}"
        raise ValueError(f"{of.name} needs a group_size {sizes}, not {group_size}")


def group_width(k: int, group_size: int) -> int:
    """Columns in a full group of a K-wide matrix."""
    return k if group_size == -1 else min(group_size, k)


def group_count(k: int, group_size: int) -> int:
    """Groups in a row of a K-wide matrix."""
    return -(-k // group_width(k, group_size))


def consecutive_groups(k: int, group_size: int, device: torch.device | None = None) -> Tensor:
    """The int32 [K] `g_idx` of a matrix without act-order."""
    return torch.arange(k, dtype=torch.int32, device=device) // group_width(k, group_size)


def to_groups(values: Tensor, group_size: int) -> Tensor:
    """[..., K] to [..., G, width], with a short last group padded by zeros."""
    k = values.shape[-1]
    width = group_width(k, group_size)
    if k % width:
        values = F.pad(values, (0, -k % width))
    return values.unflatten(-1, (group_count(k, group_size), width))


def round_scales(scales: Tensor, *, up: bool = False) -> Tensor:
    """Round to values that fp16 and bf16 both hold, so that no layout or format loses anything.

    Returns float32. A non-zero scale never becomes zero; `up` never shrinks one. Scales past fp16's
    range, and those of a tensor that lies wholly below it, are rounded to bf16 alone.
    """
    size = scales.float().abs()
    if up:
        size = ((size.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    else:
        size = size.bfloat16().float()
    steps = size * 2.0**24  # fp16's smallest step; from 2^-17 on, every bf16 value is a multiple
    snapped = (steps.ceil() if up else steps.round().maximum(steps.sign())) * 2.0**-24
    size = torch.where((size < 2.0**-17) & (size.amax() >= 2.0**-17), snapped, size)
    return size.copysign(scales.float())


def narrow_scales(scales: Tensor, prefer: torch.dtype) -> Tensor:
    """The same values in 16 bits where that is exact, in the dtype `prefer` if possible.

    Only the values decide, so that a model and its reloaded copy share compiled code.
    """
    halves = [torch.bfloat16, torch.float16]
    if prefer in halves:
        halves.sort(key=lambda dtype: dtype != prefer)
    for dtype in halves:
        if scales.is_meta or torch.equal(scales.to(dtype).float(), scales.float()):
            return scales.to(dtype)
    return scales


def round_to_nearest(
    weight: Tensor,
    bits: int,
    group_size: int,
    *,
    symmetric: bool = True,
    signed_scales: bool = True,
    per_tensor: bool = False,
) -> Affine:
    """Plain min/max rounding of an [N, K] matrix.

    A symmetric grid is one step longer below zero than above it. With `signed_scales`, the scale's
    sign puts each group's largest weight on that side.
    """
    groups = to_groups(weight.detach().float(), group_size)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if per_tensor:
        low, high = low.amin().expand_as(low), high.amax().expand_as(high)
    top, middle = (1 << bits) - 1, 1 << bits - 1
    if not symmetric:
        scales = high / top - low / top
    elif signed_scales:
        scales = torch.where(high > -low, -high, -low) / middle
    else:
        scales = torch.maximum(high, -low) / (middle - 0.5)
    scales = round_scales(scales, up=True)
    scales = torch.where(scales == 0, 2.0**-24, scales)  # some readers divide by the scale
    zeros = torch.full_like(scales, middle) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top)
    codes = codes.to(torch.uint8).flatten(1)[:, : weight.shape[1]].contiguous()
    return Affine(
        codes, scales.bfloat16(), zeros.to(torch.uint8), None, bits, group_size, symmetric
    )


def round_activations(x: Tensor, group_size: int, grid: Tensor | None = None) -> Tensor:
    """What is left of x [..., K] after a trip through int8, in float32.

    With `grid` = (scale, zero point), xq = round(x / scale + zero). Without, each token gets one
    scale a weight group, max|x| / 127.5.
    """
    x = x.float()
    if grid is not None:
        scale, zero = grid[0], grid[1]
        # Clamping would turn infinity into a number; x - x turns it into NaN.
        return ((x / scale + zero).round().clamp(-128, 127) - zero) * scale + (x - x)
    groups = to_groups(x, group_size)
    scales = groups.abs().amax(-1, keepdim=True) / 127.5
    codes = (groups / torch.where(scales == 0, 1.0, scales)).round().clamp(-128, 127)
    return (codes * scales).flatten(-2)[..., : x.shape[-1]]


def round_to_small_floats(x: Tensor, kind: str, group_size: int, grid: Tensor | None) -> Tensor:
    """What is left of x [..., K] after a trip through "fp8" or "nvfp4", in float32.

    FP8 has one scale a token and weight group, or else `grid[0]`. NVFP4 has an FP8 scale for each
    16 values, times `grid[0]`.
    """
    groups = to_groups(x.float(), 16 if kind == "nvfp4" else group_size)
    largest = groups.abs().amax(-1, keepdim=True)
    if kind == "nvfp4":
        assert grid is not None
        scales = _round_float(largest / 6 / grid[0], 3, -6, 448) * grid[0]
    else:
        scales = largest / 448 if grid is None else grid[0] + (largest - largest)
    steps = groups / torch.where(scales == 0, 1.0, scales)
    rounded = _round_float(steps, 1, 0, 6) if kind == "nvfp4" else _round_float(steps, 3, -6, 448)
    return (rounded * scales + (groups - groups)).flatten(-2)[..., : x.shape[-1]]


def _round_float(x: Tensor, mantissa_bits: int, least_exponent: int, most: float) -> Tensor:
    x = x.clamp(-most, most)
    step = torch.exp2(x.abs().log2().floor().clamp(min=least_exponent) - mantissa_bits)
    return (x / step).round() * step
