"""`qsubclass::grouped_linear`: each expert's rows through that expert's packed weight.

Where Triton can, one kernel serves all experts. Elsewhere a loop reads `ends` on the host, which a
CUDA graph cannot capture. A tag that says so holds for every call of an op, so the kernel alone has
a second one, `qsubclass::fused_grouped_linear`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qsubclass.diagnostics import warn_once
from qsubclass.kernels import proof
from qsubclass.kernels.cuda import has_decoder
from qsubclass.kernels.ops import check_devices
from qsubclass.kernels.schemas import define, library

_SCHEMA = (
    "(Tensor x, Tensor ends, str layout, Tensor codes, Tensor scales, Tensor? zeros, "
    "Tensor? order, Tensor? input_grid, int n, int bits, int group_size, bool int8_inputs) "
    "-> Tensor"
)
grouped_linear = define("grouped_linear", _SCHEMA, torch.Tag.cudagraph_unsafe)
fused_grouped_linear = define("fused_grouped_linear", _SCHEMA)

_MAX_FUSED_EXPERTS = 4095
"""Every program of the kernel holds all the offsets in registers."""


def multiply_experts(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> Tensor:
    """Calls the op that suits the weight. An exported program must run anywhere."""
    fused = not torch.compiler.is_exporting() and _fuses(x, ends, layout, *weight)
    return (fused_grouped_linear if fused else grouped_linear)(x, ends, layout, *weight)


def _fuses(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> bool:
    codes, *_, int8_inputs = weight
    return has_decoder(layout, x.device) and not int8_inputs and can_fuse(x, ends, codes)


def can_fuse(x: Tensor, ends: Tensor, codes: Tensor) -> bool:
    return codes.shape[0] <= _MAX_FUSED_EXPERTS and ends.device == x.device


def _fused_grouped_linear(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> Tensor:
    if not _fuses(x, ends, layout, *weight):
        raise RuntimeError(f"no fused kernel takes these {layout} experts; call grouped_linear")
    check_devices(x, *weight)
    *tensors, _input_grid, n, bits, group_size, _int8_inputs = weight
    kernels = importlib.import_module("qsubclass.kernels.triton.experts")
    one = functools.partial(expert_linear, getattr(torch.ops.qsubclass, f"{layout}_linear").default)

    def fused(x: Tensor, ends: Tensor) -> Tensor:
        return kernels.grouped_linear(x, ends, layout, *tensors, n, bits, group_size)

    return by_a_proven_kernel(fused, one, x, ends, layout, weight, n)


def by_a_proven_kernel(
    fused: Callable[[Tensor, Tensor], Tensor],
    one: Callable[..., Tensor],
    x: Tensor,
    ends: Tensor,
    layout: str,
    weight: Sequence[Any],
    n: int,
) -> Tensor:
    """`fused(x, ends)` if it agrees with `one`, the product of a single expert."""

    def plainly(x: Tensor, ends: Tensor) -> Tensor:
        if proof.is_capturing(x.device):
            return every_expert(one, x, ends, *weight)
        return one_by_one(one, x, ends, weight, x.new_empty((len(x), n)))

    def trial() -> proof.Trial:
        shares = torch.linspace(0, len(x), len(ends) + 1, device=x.device)[1:].to(ends.dtype)
        call = proof.inputs_like(x), shares.clamp(max=len(x))
        return lambda: fused(*call), plainly(*call)

    kind = proof.kind_of(x, (ends, layout, *weight))
    return (fused if proof.holds("The experts' kernel", kind, x.device, trial) else plainly)(
        x, ends
    )


def every_expert(product: Callable[..., Tensor], x: Tensor, ends: Tensor, *weight: Any) -> Tensor:
    """For where nothing may depend on `ends`: every expert sees every row, and keeps its own."""
    rows = torch.arange(x.shape[0], device=x.device)
    out = x.new_zeros(())
    for expert in reversed(range(ends.shape[0])):
        mine = (rows < ends[expert])[:, None]
        out = torch.where(mine, product(expert, x, *weight), out)
    return out


def expert_linear(
    linear: Callable[..., Tensor],
    expert: int,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    input_grid: Tensor | None,
    *scheme: Any,
) -> Tensor:
    """x through one expert of a stack; `linear` has the schema of a layout's op."""
    if order is not None:
        x = x.index_select(-1, order[expert])
    zeros, input_grid = (None if part is None else part[expert] for part in (zeros, input_grid))
    return linear(x, codes[expert], scales[expert], zeros, None, input_grid, *scheme)


def _grouped_linear(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> Tensor:
    """Expert e takes rows ends[e - 1] to ends[e] of x [T, K]. Rows past the last end give zeros."""
    if _fuses(x, ends, layout, *weight):
        return _fused_grouped_linear(x, ends, layout, *weight)
    if has_decoder(layout, x.device):  # Without one, the layout's own op warns.
        warn_once(
            "these experts run one by one, and outside CUDA graphs. The fused kernel takes up to "
            f"{_MAX_FUSED_EXPERTS}, with exact activations and with the offsets on their device."
        )
    check_devices(x, *weight)
    one = functools.partial(expert_linear, getattr(torch.ops.qsubclass, f"{layout}_linear").default)
    return one_by_one(one, x, ends, weight, _empty_result(x, *weight))


def one_by_one(
    product: Callable[..., Tensor], x: Tensor, ends: Tensor, weight: Sequence[Any], out: Tensor
) -> Tensor:
    """Fills `out` with `product(expert, its rows of x, *weight)`, and the rest with zeros."""
    bounds = [0, *ends.tolist()]
    if len(ends) != len(weight[0]) or bounds != sorted(bounds) or bounds[-1] > len(x):
        raise ValueError(
            f"{len(weight[0])} experts on {len(x)} rows need as many rising offsets within those "
            f"rows, not {bounds[1:]}"
        )
    out.zero_()
    for expert, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            out[rows] = product(expert, x[rows], *weight)
    return out


def _fake(x: Tensor, ends: Tensor, layout: str, *weight: Any) -> Tensor:
    check_devices(x, *weight)
    return _empty_result(x, *weight)


def _empty_result(x: Tensor, *weight: Any) -> Tensor:
    *_, n, _bits, _group_size, _int8_inputs = weight
    return x.new_empty((x.shape[0], n))


library.impl("grouped_linear", _grouped_linear, "CompositeExplicitAutograd")
library.impl("fused_grouped_linear", _fused_grouped_linear, "CompositeExplicitAutograd")
torch.library.register_fake("qsubclass::grouped_linear", _fake, lib=library)
torch.library.register_fake("qsubclass::fused_grouped_linear", _fake, lib=library)
