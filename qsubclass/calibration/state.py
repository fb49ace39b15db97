"""Each forward's own version of the model's state."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsubclass.calibration import touches, upstream
from qsubclass.calibration.multitensor import tensors_in, writes_first
from qsubclass.calibration.offload import OffloadBudget, Shelf

_MAX_NESTING = 5
_ROOM_FOR_BUFFERS = 16 << 20  # under a memory budget; a decoder's caches go on to disk


class State(NamedTuple):
    """One forward's version of the model."""

    attributes: list[dict[str, Any]]  # each module's `__dict__`
    written: dict["_Clone", Any]  # the values of the buffers that it wrote, from a Shelf
    parameters: dict[nn.Parameter, Tensor]  # the values of the parameters that it wrote


class _Clone:
    """The forwards' stand-in for a buffer, which holds one forward's values at a time."""

    def __init__(self, original: Tensor) -> None:
        self.original, self.tensor = original, original.detach().clone()
        self._holder: State | None = None
        self._version = upstream.version(self.tensor)

    def hand_to(self, state: State, shelf: Shelf) -> None:
        holder, values = self._holder, self.tensor.detach()
        if holder is state:
            return
        if holder is not None and upstream.version(values) != self._version:
            holder.written[self] = shelf.put(values.to("cpu", copy=True))
        if self in state.written:
            values.copy_(shelf.take(state.written[self]))
        elif holder is not None and self in holder.written:
            values.copy_(self.original.detach())
        self._holder, self._version = state, upstream.version(values)


class Sandbox:
    """Lets forwards run on a model without changing it, or seeing one another.

    A forward runs with every module's `__dict__` swapped for a copy, in eval mode. The copies
    share one clone of each buffer; what a forward writes there leaves and returns with it. So
    does what it writes to a parameter, if each op is first shown to `before_op`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self._originals = [vars(module) for module in self.modules]
        self._clones: dict[Any, _Clone] = {}  # by storage
        self._state: State | None = None
        self._shelf = Shelf(OffloadBudget(), None)
        self._current: list[int] | None = None  # while interleaving: the modules swapped so far
        self._by_storage: dict[int, list[nn.Parameter]] = {}
        for parameter in filter(_has_storage, model.parameters()):
            self._by_storage.setdefault(_address(parameter), []).append(parameter)
        # For the parameters that the running forward has written: their data, and a copy of it.
        self._backups: dict[nn.Parameter, tuple[Tensor, Tensor | None]] = {}
        seen: dict[int, Any] = {}
        self._start = [
            {key: self._copy(value, seen, clone=True) for key, value in original.items()}
            | {"training": False}
            for original in self._originals
        ]

    def fork(self) -> State:
        """The model as it was at the start."""
        seen: dict[int, Any] = {}
        attributes = [start.copy() for start in self._start]
        for values in attributes:
            for key, value in values.items():
                if key in upstream.LAZY_REGISTRIES and isinstance(value, dict):
                    values[key] = value.copy()
                elif key not in upstream.MODULE_REGISTRIES:
                    values[key] = self._copy(value, seen, clone=False)
        return State(attributes, {}, {})

    @contextmanager
    def interleaving(self, budget: OffloadBudget) -> Iterator[None]:
        """For many short turns: `entered` then swaps only what a forward goes on to touch.

        Each of its ops must be shown to `before_reading`.
        """
        self._shelf = Shelf(budget, None if budget.free_bytes is None else _ROOM_FOR_BUFFERS)
        self._current = list(range(len(self.modules)))
        try:
            with closing(self._shelf), touches.watching(self.modules):
                yield
        finally:
            self._current = None
            self._restore_modules()

    @contextmanager
    def entered(self, state: State) -> Iterator[None]:
        """Give the model this state for a while."""
        try:
            for parameter, values in state.parameters.items():
                self._backups[parameter] = (parameter.data, None)
                parameter.data = values
            self._switch(state)
            yield
        finally:
            self._switch(None)
            while self._backups:
                parameter, (data, backup) = self._backups.popitem()
                state.parameters[parameter] = parameter.data.clone()
                parameter.data = data if backup is None else data.copy_(backup)

    def _switch(self, state: State | None) -> None:
        self._state = state
        if self._current is not None:
            while self._current:
                index = self._current.pop()
                touches.on_next(self.modules[index], partial(self._bring, index))
        elif state is None:
            self._restore_modules()
        else:
            for clone in self._clones.values():
                clone.hand_to(state, self._shelf)
            self._install(state.attributes)

    def _bring(self, index: int) -> None:
        attributes = self._originals if self._state is None else self._state.attributes
        object.__setattr__(self.modules[index], "__dict__", attributes[index])
        assert self._current is not None
        self._current.append(index)

    def _restore_modules(self) -> None:
        try:
            self._install(self._originals)
        except KeyboardInterrupt:  # half a swap would leave the model broken
            self._install(self._originals)
            raise

    def before_reading(self, arguments: Any) -> None:
        """Give the buffers among an op's arguments the running forward's values."""
        for tensor in tensors_in(arguments) if self._clones and self._state else ():
            if _has_storage(tensor) and (clone := self._clones.get(tensor.untyped_storage())):
                clone.hand_to(self._state, self._shelf)  # type: ignore[arg-type]

    def before_op(self, func: Callable, args: tuple) -> None:
        """If the op writes to a parameter, or to a view of one, keep its values to put back."""
        if not args or not writes_first(func) or not _has_storage(args[0]):
            return
        for parameter in self._by_storage.get(_address(args[0]), ()):
            offset = args[0].data_ptr() - parameter.data_ptr()
            if 0 <= offset < parameter.nbytes and parameter not in self._backups:
                self._backups[parameter] = (parameter.data, parameter.data.clone())

    def _install(self, attributes: list[dict[str, Any]]) -> None:
        for module, values in zip(self.modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", values)

    def _copy(self, value: Any, seen: dict[int, Any], clone: bool, depth: int = 0) -> Any:
        """A copy of containers and of objects that hold tensors; anything else is shared."""
        if id(value) in seen:
            return seen[id(value)]
        result: Any
        if isinstance(value, Tensor):
            if not clone or type(value) is not Tensor or isinstance(value, nn.Parameter):
                return value
            twin = _Clone(value)
            result = twin.tensor
            self._clones[result.untyped_storage() if _has_storage(result) else id(result)] = twin
        elif depth > _MAX_NESTING:
            return value
        elif type(value) in (list, tuple, set):
            result = type(value)(self._copy(item, seen, clone, depth + 1) for item in value)
        elif isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            result = value.copy()
            for key, item in value.items():
                result[key] = self._copy(item, seen, clone, depth + 1)
        elif clone and hasattr(type(value), "to_dict") and hasattr(value, "model_type"):
            result = upstream.calibration_config(value)
        elif _is_plain_object(value) and _holds_tensors(vars(value), depth):
            result = seen[id(value)] = copy.copy(value)
            vars(result).update(self._copy(vars(value), seen, clone, depth + 1))
        else:
            return value
        seen[id(value)] = result
        return result


def _has_storage(value: Any) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.layout == torch.strided and not value.is_meta


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor) or depth > _MAX_NESTING:
        return type(value) is Tensor
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(item, depth + 1) for item in items)
    return _is_plain_object(value) and _holds_tensors(vars(value), depth + 1)


@contextmanager
def eagerly(model: nn.Module) -> Iterator[None]:
    """Run the model's Python code even where torch.compile has wrapped it."""
    compiled = any(map(upstream.is_compiled, model.modules()))  # a stance imports all of dynamo
    with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
        yield
