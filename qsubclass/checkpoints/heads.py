"""Opening a checkpoint with a class other than the one that saved it: one body, another head."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from qsubclass.diagnostics import listed
from qsubclass.formats.native import SavedModule
from qsubclass.models import info, upstream
from qsubclass.storage.reading import CheckpointError


def is_another_class(model: Any) -> bool:
    """A checkpoint that names no class, such as a GGUF file, is a generative model's."""
    saved_as = [name.lower() for name in model.config.architectures or ()]
    return type(model).__name__.lower() not in saved_as if saved_as else not model.can_generate()


def new_names(model: Any, absent: Iterable[str]) -> list[str]:
    """Those of the `absent` tensors that are this class's own: its head, and a whole pooler."""
    if not is_another_class(model):
        return []
    absent, body = list(absent), model.base_model
    prefix = "" if body is model else f"{model.base_model_prefix}."
    poolers = tuple(
        f"{prefix}{name}."
        for name, part in body.named_children()
        if not any(isinstance(one, nn.Embedding | nn.ModuleList) for one in part.modules())
        and any(isinstance(one, nn.Linear) for one in part.modules())
        and set(part.state_dict(prefix=f"{prefix}{name}.")) <= set(absent)
    )
    return [name for name in absent if not name.startswith(prefix) or name.startswith(poolers)]


def stored_names(model: Any, saved: SavedModule) -> dict[str, str]:
    """The file's name for each of the model's tensors that it holds, with or without a prefix.

    Raises if it lacks one of the body's, or has any that its own class has no place for.
    """
    expected, prefix, shapes = model.state_dict(), f"{model.base_model_prefix}.", saved.shapes()
    found, spare, rename = {}, [], upstream.Conversions(model).rename
    for key in shapes:
        spellings = (key, key.removeprefix(prefix), prefix + key, rename(key)[0])
        if name := next((name for name in spellings if name in expected), None):
            found[name] = key
        else:
            spare.append(key)
    if spare and not is_another_class(model):
        raise CheckpointError(f"{saved.files.path}: the model has no place for {listed(spare)}")
    absent = [name for name in expected if name not in found]
    optional = {*info.declared_ties(model), *upstream.optional_names(model)}
    if lost := listed(sorted(set(absent) - optional - set(new_names(model, absent)))):
        raise CheckpointError(f"{saved.files.path}: the model's tensors {lost} are missing")
    return found
