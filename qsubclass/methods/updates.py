"""Rounding a weight after a small update, so that the update outlives the rounding.

A weight that lies on a grid rounds back to where it was if it has moved less than half a step.
Stochastic rounding has no such bias: given `noise`, uniform in ±1/2, each value goes up or down
with the odds that make its mean exact.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qsubclass.affine import (
    BITS,
    Affine,
    consecutive_groups,
    narrow_scales,
    round_scales,
    round_to_nearest,
    to_groups,
)


def requantize(old: Affine, weight: Tensor, bits: int, noise: Tensor | None = None) -> Affine:
    """weight [N, K], which is `old` plus an update, at `bits` in the same groups.

    A group that still fits its old grid keeps it, with each step cut into 2^(bits - old.bits), so
    a value without an update stays exact. Any other group gets a min/max grid.
    """
    if rotation := old.rotation:
        plain = replace(old, rotation=None)
        change = rotation.apply(weight - old.dequantize())  # so that unchanged rows stay exact
        return replace(
            requantize(plain, plain.dequantize() + change, bits, noise), rotation=rotation
        )
    if old.g_idx is not None:
        order = old.g_idx.argsort(stable=True)
        by_group = replace(old, codes=old.codes[:, order], g_idx=None)
        new, back = requantize(by_group, weight[:, order], bits, noise), order.argsort()
        g_idx = consecutive_groups(len(order), new.group_size, order.device)[back]
        return replace(new, codes=new.codes[:, back], g_idx=g_idx)
    if old.type is not None:
        return requantize(_as_integers(old), weight, bits, noise)

    signed = bool((old.scales < 0).any())
    new = round_to_nearest(
        weight, bits, old.group_size, symmetric=old.symmetric, signed_scales=signed
    )
    groups, top = to_groups(weight, old.group_size), (1 << bits) - 1
    scales, zeros = new.scales.float(), new.zeros.float()
    if bits >= old.bits:
        cuts = 1 << bits - old.bits
        fine_scales, fine_zeros = _finer_scales(old, weight, cuts), old.zeros.float() * cuts
        codes = groups / fine_scales[..., None] + fine_zeros[..., None]
        fits = (codes.amin(-1) >= 0) & (codes.amax(-1) <= top)
        scales, zeros = fine_scales.where(fits, scales), fine_zeros.where(fits, zeros)

    steps = groups / scales[..., None]
    if noise is not None:
        steps = steps.where(steps == steps.round(), steps + to_groups(noise, old.group_size))
    codes = steps.round_().add_(zeros[..., None]).clamp_(0, top).to(torch.uint8)
    codes = codes.flatten(1)[:, : weight.shape[1]].contiguous()
    return replace(
        new,
        codes=codes,
        scales=narrow_scales(scales, old.scales.dtype),
        zeros=zeros.to(torch.uint8),
    )


def _as_integers(affine: Affine) -> Affine:
    """A weight of a number type as plain integers: exactly if they hold it, and else in 8 bits."""
    type, size = affine.type, affine.group_size
    assert type is not None
    least, most = type.extremes
    cuts = next((c for c in (1, 2) if all(level * c % 1 == 0 for level in type.levels)), None)
    reach = cuts and cuts * max(type.zero_points - 1 - least, most + 1)
    bits = next((bits for bits in BITS if reach and reach <= 1 << bits - 1), None)
    if not (cuts and bits) or type.has_offsets or size % 32:
        return round_to_nearest(affine.dequantize(), 8, 32)
    levels = to_groups(type.values_of(affine.codes), size)
    codes = ((levels - affine.zeros[..., None]) * cuts + (1 << bits - 1)).to(torch.uint8)
    return Affine.of(
        codes.flatten(1)[:, : affine.codes.shape[1]], affine.scales / cuts, None, bits, size
    )


def _finer_scales(old: Affine, weight: Tensor, cuts: int) -> Tensor:
    """The old scales over `cuts`, as their dtype holds them.

    Where that is not exact, a group without an update keeps its old steps.
    """
    exact, dtype = old.scales.float() / cuts, old.scales.dtype
    held = round_scales(exact) if dtype == torch.bfloat16 else exact.to(dtype).float()
    moved = to_groups(weight != old.dequantize(), old.group_size).any(-1)
    return held.where(moved | (held == exact), old.scales.float())


def cast(weight: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
    """`weight` in a narrower float dtype, whose values are a grid too."""
    nearest = weight.to(dtype)
    if noise is None:
        return nearest
    step = torch.finfo(dtype).eps * weight.abs().log2().floor().exp2()
    return nearest.where(nearest == weight, (weight + noise * step).to(dtype))
