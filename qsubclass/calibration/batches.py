"""Calibration data in the forms that users bring, as a list of calls of the model."""

import inspect
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.calibration.multitensor import MultiTensor, lane_count, lane_of, tensors_in
from qsubclass.calibration.upstream import pytree

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_NEEDS_TOKENS = (
    "calibration is text, which needs tokenizing: pass tokenizer= as well, or "
    "calibration=qsubclass.text_batches(source, tokenizer)"
)


@dataclass(frozen=True)
class Call:
    """An item of calibration data with both kinds of argument."""

    args: tuple
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Batch:
    """One call of the model."""

    index: int
    args: tuple
    kwargs: dict[str, Any]

    def named(self, model: nn.Module) -> dict[str, Any]:
        """The arguments by the names that the model's forward gives them."""
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {i}" for i in range(len(names), len(self.args))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def signature(self) -> Hashable:
        """Equal for two batches only if they differ in nothing but their tensors' values."""
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        described: list[Any] = [str(structure)]
        for leaf in leaves:
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                first = next(i for i, other in enumerate(leaves) if other is leaf)
                described.append((leaf.shape, leaf.dtype, first))
            elif isinstance(leaf, _CONSTANTS):
                described.append((type(leaf), leaf))
            else:
                return self.index
        return tuple(described)


def read_batches(calibration: Any) -> list[Batch]:
    """Read `calibration` once, into copies on the CPU."""
    if isinstance(calibration, str | bytes | os.PathLike):
        raise TypeError(_NEEDS_TOKENS)
    items = calibration if isinstance(calibration, tuple | list) else ()
    if isinstance(calibration, Tensor | Mapping) or any(isinstance(i, MultiTensor) for i in items):
        calibration = [calibration]  # the arguments of one call
    if not isinstance(calibration, Iterable) and not hasattr(calibration, "__getitem__"):
        raise TypeError(
            "calibration must be an iterable of tensors, tuples or dicts, each one call of the "
            f"model, not {type(calibration).__name__}"
        )
    batches: list[Batch] = []
    for item in calibration:
        args, kwargs = _arguments(item, len(batches))
        for lane in range(max(1, lane_count(tensors_in((args, kwargs))))):
            batches.append(Batch(len(batches), *copied(lane_of((args, kwargs), lane), "cpu")))
    return batches


def is_empty(batches: list[Batch]) -> bool:
    return not any(t.numel() for batch in batches for t in tensors_in((batch.args, batch.kwargs)))


def copied(tree: Any, device: torch.device | str) -> Any:
    """`tree` with its tensors copied to `device`. A tensor that occurs twice is copied once."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to(device, copy=True)
        return copies[id(tensor)]

    return pytree.tree_map_only(Tensor, copy, tree)


def _arguments(item: Any, index: int) -> tuple[tuple, dict[str, Any]]:
    args: tuple = ()
    kwargs = {}
    if isinstance(item, Call):
        args, kwargs = item.args, item.kwargs
    elif isinstance(item, Mapping):
        kwargs = dict(item)
    else:
        args = tuple(item) if isinstance(item, tuple | list) else (item,)
    leaves = pytree.tree_leaves((args, kwargs))
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        if any(isinstance(leaf, str) for leaf in leaves):
            raise TypeError(_NEEDS_TOKENS)
        raise TypeError(
            f"calibration batch {index} ({type(item).__name__}) holds no tensor: each must be "
            'a tensor, or a tuple or dict with tensors (give a tokenizer return_tensors="pt")'
        )
    return args, kwargs
