"""Calibration data in the forms that users bring, as a list of calls of the model."""

import inspect
import os
from collections import UserDict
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
    entry: str = ""
    """The submodule that is called, if not the model itself"""


@dataclass(frozen=True, eq=False)
class Batch:
    """One call of the model."""

    index: int
    args: tuple
    kwargs: dict[str, Any]
    entry: str = ""

    def named(self, model: nn.Module) -> dict[str, Any]:
        """The arguments by the names that the forward gives them, or that a dict of them does."""
        try:
            parameters = list(
                inspect.signature(model.get_submodule(self.entry).forward).parameters.values()
            )
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {i}" for i in range(len(names), len(self.args))]
        named: dict[str, Any] = {}
        for name, value in (*zip(names, self.args, strict=False), *self.kwargs.items()):
            has_mask = isinstance(value, dict) and "attention_mask" in value
            named |= {str(key): item for key, item in value.items()} if has_mask else {name: value}
        return named

    def signature(self) -> Hashable:
        """Equal for two batches only if they differ in nothing but their tensors' values."""
        leaves, structure = pytree.tree_flatten((self.args, self.kwargs))
        described: list[Any] = [str(structure), self.entry]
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
        entry = item.entry if isinstance(item, Call) else ""
        for lane in range(max(1, lane_count(tensors_in((args, kwargs))))):
            own_args, own_kwargs = copied(lane_of((args, kwargs), lane), "cpu")
            batches.append(Batch(len(batches), own_args, own_kwargs, entry))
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


def with_plain_dicts(tree: Any) -> Any:
    """With a dict for each `BatchEncoding` and the like, which would hide its tensors."""
    return pytree.tree_map_only(UserDict, lambda mapping: with_plain_dicts(dict(mapping)), tree)


def _as_a_batch(fields: dict[str, Any]) -> dict[str, Any]:
    """A row of a tokenized dataset is a batch of one."""
    ids = fields.get("input_ids")
    if type(ids) is not Tensor or ids.dim() != 1:
        return fields
    return {
        name: value[None] if isinstance(value, Tensor) else value for name, value in fields.items()
    }


def _arguments(item: Any, index: int) -> tuple[tuple, dict[str, Any]]:
    args: tuple = ()
    kwargs = {}
    if isinstance(item, Call):
        args, kwargs = item.args, item.kwargs
    elif isinstance(item, Mapping):
        kwargs = _as_a_batch(dict(item))
    else:
        args = tuple(item) if isinstance(item, tuple | list) else (item,)
    args, kwargs = with_plain_dicts((args, kwargs))
    leaves = pytree.tree_leaves((args, kwargs))
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        if any(isinstance(leaf, str) for leaf in leaves):
            raise TypeError(_NEEDS_TOKENS)
        raise TypeError(
            f"calibration batch {index} ({type(item).__name__}) holds no tensor: each must be "
            'a tensor, or a tuple or dict with tensors (give a tokenizer return_tensors="pt")'
        )
    return args, kwargs
