"""`qsubclass::merged_blocked_linear`: up to three blocked weights on one input, in one call.

The result is `cat([blocked_linear(x, weight) for each weight], -1)`, but x is prepared once and the
threads start once. The weights share K and stay where they are. A weight's `scheme`, an int64
tensor of (bits, group size, int8 inputs), overrides those three arguments for it, so that one
compiled graph serves any widths. The schema has no lists, so that Inductor's C++ wrapper can call
it without Python.

`merged_wide_linear` is the same for the weights of `kernels/wide.py`. Its schemes have two more
numbers, from `wide_scheme`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.kernels.schemas import define, library
from qsubclass.number_types import TYPES

MAX_WEIGHTS = 3
_TYPE_NAMES = ("", *TYPES)


class Part(NamedTuple):
    """One weight's share of the arguments: tensors, or the graph nodes that stand for them."""

    codes: Any = None
    scales: Any = None
    zeros: Any = None
    bias: Any = None
    n: int = 0
    scheme: Any = None
    signs: Any = None


def wide_scheme(
    bits: int, group_size: int, type: str, rotation: int, int8: bool
) -> tuple[Any, ...]:
    """From `wide_linear`'s arguments. A type's number holds only for this build of the kernels."""
    return bits, group_size, int8, _TYPE_NAMES.index(type), rotation


def merged_op(scheme: Sequence[Any]) -> Any:
    return merged_wide_linear if scheme[3:] else merged_blocked_linear


def merged_arguments(x: Any, parts: Sequence[Part], *scheme: Any) -> tuple[Any, ...]:
    """The positional arguments of `merged_op(scheme)`."""
    if not 1 <= len(parts) <= MAX_WEIGHTS:
        raise ValueError(f"a merged call takes 1 to {MAX_WEIGHTS} weights, not {len(parts)}")
    slots = [*parts, *[Part()] * (MAX_WEIGHTS - len(parts))]
    weights = (value for p in slots for value in (p.codes, p.scales, p.zeros, p.bias, p.n))
    rotations = [part.signs for part in slots] if scheme[3:] else []
    return (x, *weights, *scheme, *(part.scheme for part in slots), *rotations)


def read_arguments(op: Any, args: Sequence[Any]) -> tuple[list[Part], tuple[Any, ...]]:
    """The inverse, for the arguments after x. The dispatcher leaves out trailing ones of None."""
    weights, rest = args[: 5 * MAX_WEIGHTS], [*args[5 * MAX_WEIGHTS :], *[None] * 2 * MAX_WEIGHTS]
    count = 5 if op is merged_wide_linear else 3
    parts = [
        Part._make((*weights[5 * i : 5 * i + 5], *rest[count + i :: MAX_WEIGHTS][:2]))
        for i in range(MAX_WEIGHTS)
    ]
    return [part for part in parts if part.codes is not None], tuple(rest[:count])


def one_by_one(op: Any, x: Tensor, *args: Any) -> Tensor:
    """Serves until the C++ library is loaded, which these calls bring about."""
    (parts, usual), results = read_arguments(op, args), []
    for part in parts:
        bits, group_size, int8, *wide = usual if part.scheme is None else part.scheme.tolist()
        packed, grid = (part.codes, part.scales, part.zeros), (part.n, bits, group_size)
        if wide:
            kind = _TYPE_NAMES[wide[0]], wide[1], bool(int8)
            y = torch.ops.qsubclass.wide_linear(x, *packed, part.signs, *grid, *kind, part.bias)
        else:
            y = torch.ops.qsubclass.blocked_linear(x, *packed, part.bias, None, *grid, bool(int8))
        results.append(y)
    return torch.cat(results, -1)


def _fake(op: Any, x: Tensor, *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(part.n for part in read_arguments(op, args)[0])))


def _define(name: str, scheme: str = "", rotations: str = "") -> Any:
    op = define(
        name,
        "(Tensor x, "
        "Tensor codes0, Tensor scales0, Tensor? zeros0, Tensor? bias0, int n0, "
        "Tensor? codes1, Tensor? scales1, Tensor? zeros1, Tensor? bias1, int n1, "
        "Tensor? codes2, Tensor? scales2, Tensor? zeros2, Tensor? bias2, int n2, "
        f"int bits, int group_size, bool int8_inputs, {scheme}"
        f"Tensor? scheme0=None, Tensor? scheme1=None, Tensor? scheme2=None{rotations}) -> Tensor",
    )
    library.impl(name, partial(one_by_one, op), "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # inference only
    torch.library.register_fake(op, partial(_fake, op), lib=library)
    return op


merged_blocked_linear = _define("merged_blocked_linear")
merged_wide_linear = _define(
    "merged_wide_linear",
    "int type, int rotation, ",
    "".join(f", Tensor? signs{i}=None" for i in range(MAX_WEIGHTS)),
)
