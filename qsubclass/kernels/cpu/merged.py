"""`qsubclass::merged_blocked_linear`: up to three blocked weights on one input, in one call.

The result is `cat([blocked_linear(x, weight) for each weight], -1)`, but x is prepared once and the
threads start once. The weights share K and stay where they are. A weight's `scheme`, an int64
tensor of (bits, group size, int8 inputs), overrides those three arguments for it, so that one
compiled graph serves any widths. The schema has no lists, so that Inductor's C++ wrapper can call
it without Python.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.kernels.schemas import define, library

MAX_WEIGHTS = 3
_LEADING = 5  # of a Part's fields stand together; the schemes come last
_SCALARS = slice(MAX_WEIGHTS * _LEADING, MAX_WEIGHTS * _LEADING + 3)


class Part(NamedTuple):
    """One weight's share of the arguments: tensors, or the graph nodes that stand for them."""

    codes: Any = None
    scales: Any = None
    zeros: Any = None
    bias: Any = None
    n: int = 0
    scheme: Any = None


def merged_arguments(
    x: Any, parts: Sequence[Part], bits: int, group_size: int, int8_inputs: bool
) -> tuple[Any, ...]:
    """The op's positional arguments."""
    if not 1 <= len(parts) <= MAX_WEIGHTS:
        raise ValueError(f"a merged call takes 1 to {MAX_WEIGHTS} weights, not {len(parts)}")
    slots = [*parts, *[Part()] * (MAX_WEIGHTS - len(parts))]
    weights = (value for part in slots for value in part[:_LEADING])
    return (x, *weights, bits, group_size, int8_inputs, *(part.scheme for part in slots))


def _parts(args: Sequence[Any]) -> list[Part]:
    """The dispatcher leaves out trailing arguments that are None."""
    schemes = [*args[_SCALARS.stop :], *[None] * MAX_WEIGHTS]
    parts = [
        Part._make((*args[i * _LEADING : (i + 1) * _LEADING], schemes[i]))
        for i in range(MAX_WEIGHTS)
    ]
    return [part for part in parts if part.codes is not None]


def _one_by_one(x: Tensor, *args: Any) -> Tensor:
    """Serves until the C++ library is loaded, which these calls bring about."""
    linear, results = torch.ops.qsubclass.blocked_linear.default, []
    for part in _parts(args):
        bits, group_size, int8 = args[_SCALARS] if part.scheme is None else part.scheme.tolist()
        results.append(linear(x, *part[:4], None, part.n, bits, group_size, bool(int8)))
    return torch.cat(results, -1)


def _fake(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(part.n for part in _parts(args))))


merged_blocked_linear = define(
    "merged_blocked_linear",
    "(Tensor x, "
    "Tensor codes0, Tensor scales0, Tensor? zeros0, Tensor? bias0, int n0, "
    "Tensor? codes1, Tensor? scales1, Tensor? zeros1, Tensor? bias1, int n1, "
    "Tensor? codes2, Tensor? scales2, Tensor? zeros2, Tensor? bias2, int n2, "
    "int bits, int group_size, bool int8_inputs, "
    "Tensor? scheme0=None, Tensor? scheme1=None, Tensor? scheme2=None) -> Tensor",
)
library.impl("merged_blocked_linear", _one_by_one, "CompositeExplicitAutograd")
torch.library.register_fake(merged_blocked_linear, _fake, lib=library)
library.impl(
    "merged_blocked_linear", torch.library.fallthrough_kernel, "Autograd"
)  # inference only
