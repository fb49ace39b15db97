"""Two ways to tell whether compiled code still fits a module."""

import hashlib
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from qsubclass.generation import upstream
from qsubclass.generation.weights import blocked_call
from qsubclass.tensor import AffineQuantizedTensor

_PASSING = (upstream.DETOUR, *upstream.HOOKS)  # whoever asks has looked at the hooks already


class CallRecorder(TorchFunctionMode):
    """Lists the torch calls that code makes: their names, constants and flow of tensors.

    Modules that make the same calls can share compiled code, in any process, whatever their classes
    and attributes are. `inputs` are the tensors whose values do not matter.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._numbers: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self.lines = [self._add(tensor) for tensor in inputs]
        self._expected: dict[int, Tensor] = {}
        self.paused = self.silent = False
        self.read: set[int] = set()
        """The ids of all that any call was given"""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.paused or self.silent:
            return result
        self.read.update(map(id, pytree.tree_leaves((args, kwargs))))
        made = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        if not (made or func is Tensor.__setitem__):
            return result
        call = blocked_call(func, args, kwargs)
        words = [getattr(func, "__name__", ""), *kwargs]
        for leaf in pytree.tree_leaves((args, kwargs)):
            words.append(self._name(leaf) if isinstance(leaf, Tensor) else repr(leaf))
            if isinstance(leaf, AffineQuantizedTensor) and not call:
                words.append(leaf.signature)
        self.lines.append(" ".join([*words, *map(self._add, made)]))
        return result

    @contextmanager
    def pause(self) -> Iterator[None]:
        paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = paused

    def expect(self, *tensors: Tensor) -> None:
        """Count these as inputs too, from their first use."""
        self._expected |= {id(tensor): tensor for tensor in tensors}

    def _add(self, tensor: Tensor) -> str:
        self._numbers[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        parts = tensor.parts if isinstance(tensor, AffineQuantizedTensor) else ()
        return f"{tensor.dtype}{list(tensor.shape)}{[p if p is None else p.dtype for p in parts]}"

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) in self._numbers:
            return f"%{self._numbers[id(tensor)]}"
        if id(tensor) in self._expected:
            return self._add(tensor)
        # Neither a parameter nor a buffer, so the compiled code holds its values.
        return hashlib.sha256(repr(tensor.tolist()).encode()).hexdigest()


def state_of(modules: Iterable[Any], quick: bool = False) -> Hashable:
    """Equal as long as nothing changes in these modules but the values of their weights.

    It takes milliseconds, and means nothing in another process. `quick` leaves out their code and
    the objects that they share, such as a config.
    """
    objects: dict[int, Hashable] = {}
    classes: set[type] = set()

    def describe(value: Any, registered: bool = False) -> Hashable:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, dict):
            return tuple((key, describe(item, registered)) for key, item in value.items())
        if isinstance(value, list | tuple | set):
            return tuple(map(describe, value))
        if isinstance(value, AffineQuantizedTensor):
            return value.signature
        if isinstance(value, Tensor):
            constant = None if registered else id(value) if quick else repr(value.tolist())
            return value.dtype, value.shape, value.device, constant
        if isinstance(value, nn.Module):
            classes.add(type(value))
            fields = (item for item in vars(value).items() if item[0] not in _PASSING)
            weights = ("_parameters", "_buffers")
            return type(value), *(
                (k, describe(v, k in weights)) for k, v in fields if not _is_empty(v)
            )
        if quick:
            return id(value)
        if id(value) not in objects:  # such as a config, which every layer holds
            objects[id(value)] = id(value), repr(getattr(value, "__dict__", None))
        return objects[id(value)]

    return tuple(map(describe, modules)), None if quick else _code_of(classes)


def _code_of(classes: set[type]) -> Hashable:
    """The functions of these classes, and the others of their files: any may be patched."""
    bases = {base for cls in classes for base in cls.__mro__}
    files = {sys.modules.get(cls.__module__) for cls in classes} - {None}
    values = (value for scope in (*bases, *files) for value in list(vars(scope).values()))
    functions = frozenset(value for value in values if isinstance(value, FunctionType))
    return functions, upstream.attention_functions()


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | set) and not value
