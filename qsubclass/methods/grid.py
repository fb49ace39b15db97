"""The search for each group's scale and zero point."""

import torch
from torch import Tensor

from qsubclass.affine import Affine, round_scales, to_groups
from qsubclass.kernels.rounding import grid_errors

_CPU_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 25
# For each number of bits, the narrowest and widest grid tried, relative to the group's extremes.
_SPANS = {
    2: (0.35, 0.85),
    3: (0.65, 1.1),
    4: (0.8, 1.15),
    5: (0.88, 1.12),
    6: (0.93, 1.1),
    8: (0.98, 1.05),
}


def search(
    weight: Tensor, importance: Tensor, like: Affine, signed: bool, steps: int
) -> tuple[Tensor, Tensor]:
    """float32 scales and zeros [N, G] that minimize Σ_k importance[k] · (rounding error at k)².

    `like` gives the bits, the group size and whether the grid is symmetric. `steps` sizes are
    tried, each with both signs or with the two zero points that come nearest to centring it.
    """
    top = (1 << like.bits) - 1
    groups = to_groups(weight, like.group_size).permute(1, 2, 0)  # [G, width, N]
    costs = to_groups(importance, like.group_size)  # [G, width]
    count, width, n = groups.shape
    scales, zeros = weight.new_empty(count, n), weight.new_empty(count, n)
    chunk = _CPU_CHUNK if weight.device.type == "cpu" else _DEVICE_CHUNK  # to stay in cache
    at_once = max(1, chunk // (width * n))
    for start in range(0, count, at_once):
        here = slice(start, start + at_once)
        values = groups[here].contiguous()
        sizes, points = _candidates(values, like, signed, steps)
        errors = grid_errors(values, costs[here], 1 / sizes, points, top)
        best = (errors * (sizes / sizes[0]).square()).min(0, keepdim=True).indices
        scales[here], zeros[here] = sizes.gather(0, best)[0], points.gather(0, best)[0]
    return round_scales(scales.T.contiguous()), zeros.T.contiguous()


def _candidates(values: Tensor, like: Affine, signed: bool, steps: int) -> tuple[Tensor, Tensor]:
    """Scales and zeros [candidates, G, N] for values [G, width, N]."""
    top, middle = (1 << like.bits) - 1, 1 << like.bits - 1
    low, high = values.amin(1).clamp(max=0), values.amax(1).clamp(min=0)
    spans = torch.linspace(*_SPANS[like.bits], steps, dtype=values.dtype, device=values.device)
    spans = spans[:, None, None]
    if not like.symmetric:
        sizes = _storable(spans * (high / top - low / top)).repeat(2, 1, 1)
        centred = top / 2 - (low / 2 + high / 2) / sizes[:steps]
        return sizes, torch.cat([centred.floor(), centred.floor() + 1]).clamp_(0, top)
    # A grid reaches `middle` steps against its scale's sign, and one fewer with it.
    sizes = _storable(spans * torch.maximum(-low / middle, high / (middle - 1)))
    if signed:
        negative = -_storable(spans * torch.maximum(high / middle, -low / (middle - 1)))
        sizes = torch.cat([sizes, negative])
    return sizes, torch.full_like(sizes, middle)


def _storable(sizes: Tensor) -> Tensor:
    # An all-zero group gets the least scale that fp16 holds: some readers divide by the scale.
    return torch.where(sizes > 1e-35, sizes, 2.0**-24).bfloat16().float()
