"""A model's repeated blocks, and copies of a model that share its weights."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from qsubclass.generation import upstream

_LIBRARIES = ("torch", "transformers", "kernels", "peft")


def candidates(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost ModuleLists, by path."""
    for name, child in module._modules.items():
        if child is not None and isinstance(module, nn.ModuleList):
            yield prefix + name, child
        elif child is not None:
            yield from candidates(child, f"{prefix}{name}.")


def twin_of(module: nn.Module, twins: dict[int, Any] | None = None) -> Any:
    """A copy with the same tensors, but attributes of its own, and no hooks or replaced methods."""
    twins = {} if twins is None else twins
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name == "_modules":
                value = {key: None if m is None else twin_of(m, twins) for key, m in value.items()}
            elif name in ("_parameters", "_buffers"):
                value = dict(value)
            elif name in upstream.HOOKS:
                value = {}
            elif name == upstream.DETOUR or callable(getattr(type(module), name, None)):
                continue
            vars(twin)[name] = value
    return twins[id(module)]


def needs_python(block: nn.Module) -> str | None:
    """What in this block compiled code would leave out."""
    for module in block.modules():
        if upstream.has_foreign_hooks(module):
            return "forward hooks"
        if module.training and isinstance(module, nn.Dropout) and module.p:
            return "dropout in training mode (call model.eval())"
        if "forward" in vars(module) or _is_patched(type(module)):
            return f"a replaced forward of {type(module).__name__}"
    return None


def _is_patched(cls: type) -> bool:
    """Whether its forward, or a wrapper around that, comes from outside its own library."""
    homes = {*_LIBRARIES, *(base.__module__.partition(".")[0] for base in cls.__mro__)}
    function: Any = cls.forward  # type: ignore[attr-defined]
    while function is not None:
        if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in homes:
            return True
        function = getattr(function, "__wrapped__", None)
    return False
