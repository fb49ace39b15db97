"""A GPU kernel proves itself before it serves: its first use is compared with plain PyTorch.

One that differs, or fails to compile or launch, is retired with a warning. No proof runs inside the
capture of a CUDA graph. After it, a call costs one lookup.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from qsubclass.affine import round_activations
from qsubclass.diagnostics import first_line, warn_once

Trial = tuple[Callable[[], Tensor], Tensor]
"""A run of the kernel, and what plain PyTorch gives"""

_TOLERANCE = 0.02  # of the largest result: bfloat16's roundings, or TF32's
_OUTPUTS = 192
_REPORT = "Please report this, with the GPU and the version of Triton."
_verdicts: dict[Hashable, bool] = {}


def holds(what: str, kind: Hashable, device: torch.device, trial: Callable[[], Trial]) -> bool:
    """Whether this kernel may serve this kind of call."""
    if (verdict := _verdicts.get((what, kind))) is not None:
        return verdict
    if is_capturing(device):
        return False
    try:
        attempt, expected = trial()
    except torch.OutOfMemoryError:
        return False
    except (RuntimeError, ValueError, IndexError):
        return True  # the arguments are wrong, which the kernel's own checks will say
    verdict = passes(what, attempt, expected)
    if not verdict or expected.nan_to_num(0, 0, 0).any():  # zeros prove nothing
        _verdicts[what, kind] = verdict
    return verdict


def passes(what: str, attempt: Callable[[], Tensor], expected: Tensor) -> bool:
    """One comparison, which warns if it fails."""
    try:
        if _agrees(attempt().float(), expected.float()):
            return True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler and a driver run here
        cause = str(error).strip().splitlines()[-1:] or [first_line(error)]
        warn_once(f"A GPU kernel did not start ({cause[0]:.300}), so a slower path serves.")
    else:
        warn_once(f"{what} gave wrong results on this GPU, so a slower path serves. {_REPORT}")
    return False


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    near = (actual - expected).abs() <= _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max()
    return bool(near.where(expected.isfinite(), ~actual.isfinite()).all())


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def kind_of(x: Tensor, arguments: Sequence[Any]) -> Hashable:
    """Equal for products that take the same kernels: the tiles follow the rows' power of two."""
    rows = (x.numel() - 1) // max(1, x.shape[-1])
    return x.device, x.dtype, x.shape[-1], rows.bit_length(), *map(_form, arguments)


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else value


def inputs_like(x: Tensor) -> Tensor:
    """Random rows. The caller's may be zeros, as in a warm-up, and its generator is left alone."""
    random, rows = torch.Generator().manual_seed(0), x.shape[:-1].numel()
    some = torch.randn(min(rows, 61), x.shape[-1], generator=random, device="cpu").to(x)
    return some[torch.arange(rows, device=x.device) % 61]


def product_trial(
    x: Tensor,
    n: int,
    kernel: Callable[[Tensor], Tensor],
    rows_of: Callable[[Tensor], Tensor],
    prepared: Callable[[Tensor], Tensor],
    bias: Tensor | None,
) -> Trial:
    """The kernel takes the whole weight, and plain PyTorch only a few of its rows."""
    x = inputs_like(x)
    outputs = torch.linspace(0, n - 1, min(n, _OUTPUTS), device=x.device).long().clamp(max=n - 1)
    with torch.autocast(x.device.type, enabled=False):
        expected = prepared(x) @ rows_of(outputs).T
    expected = expected if bias is None else expected + bias[outputs]
    return lambda: kernel(x)[:, outputs], expected.to(x.dtype)


def linear_trial(layout: str, kernel: Callable[..., Tensor], x: Tensor, *args: Any) -> Trial:
    """For the arguments of a layout's op."""
    *packed, bias, grid, n, bits, group_size, int8_inputs = args
    lookup, sizes = getattr(torch.ops.qsubclass, f"{layout}_embedding"), (n, x.shape[-1])
    return product_trial(
        *(x, n, lambda x: kernel(x, *args)),
        lambda rows: lookup(rows, *packed, *sizes, bits, group_size, torch.float32),
        lambda x: round_activations(x, group_size, grid) if int8_inputs else x.float(),
        bias,
    )
