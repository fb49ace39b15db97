"""What a suspended forward must keep to itself: the model's state, and torch's."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_AUTOCAST_DEVICES = ("cpu", "cuda")
_MAX_NESTING = 5


class Sandbox:
    """Lets forwards run on a model without changing it, or seeing one another.

    A forward runs with every module's `__dict__` swapped for a copy, in eval mode. The copies
    share one clone of each buffer; what a forward writes there leaves and returns with it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self._own = [vars(module) for module in self.modules]
        self._clones: dict[int, tuple[Tensor, Tensor]] = {}
        seen: dict[int, Any] = {}
        self._start = [
            {key: self._copy(value, seen, clone=True) for key, value in own.items()}
            | {"training": False}
            for own in self._own
        ]
        self._machinery = vars(nn.Module()).keys() - {"_buffers"}

    def fork(self) -> "State":
        """The model as it was at the start."""
        seen: dict[int, Any] = {}
        return State(
            [
                {
                    key: value if key in self._machinery else self._copy(value, seen, clone=False)
                    for key, value in start.items()
                }
                for start in self._start
            ]
        )

    @contextmanager
    def entered(self, state: "State") -> Iterator[None]:
        """Give the model this state for a while."""
        for key, values in state.written.items():
            self._clones[key][1].copy_(values)
        versions = {key: clone._version for key, (_, clone) in self._clones.items()}
        try:
            self._install(state.attributes)
            yield
        finally:
            try:
                self._install(self._own)
            except KeyboardInterrupt:  # half a swap would leave the model broken
                self._install(self._own)
                raise
            for key, (original, clone) in self._clones.items():
                if clone._version != versions[key]:
                    state.written[key] = clone.to("cpu", copy=True)
                if key in state.written:
                    clone.copy_(original)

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
            result = value.detach().clone()
            self._clones[id(value)] = (value, result)
        elif depth > _MAX_NESTING:
            return value
        elif type(value) in (list, tuple, set):
            result = type(value)(self._copy(item, seen, clone, depth + 1) for item in value)
        elif isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            result = value.copy()
            for key, item in value.items():
                result[key] = self._copy(item, seen, clone, depth + 1)
        elif clone and hasattr(type(value), "to_dict") and hasattr(value, "model_type"):
            result = _for_one_forward(value)
        elif _is_plain_object(value) and _holds_tensors(vars(value), depth):
            result = seen[id(value)] = copy.copy(value)
            vars(result).update(self._copy(vars(value), seen, clone, depth + 1))
        else:
            return value
        seen[id(value)] = result
        return result


class State:
    """One forward's version of the model."""

    def __init__(self, attributes: list[dict[str, Any]]) -> None:
        self.attributes = attributes
        self.written: dict[int, Tensor] = {}


def _is_plain_object(value: Any) -> bool:
    shared = nn.Module | ModuleType | FunctionType | type
    return not isinstance(value, shared) and not callable(value) and hasattr(value, "__dict__")


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor) or depth > _MAX_NESTING:
        return type(value) is Tensor
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(item, depth + 1) for item in items)
    return _is_plain_object(value) and _holds_tensors(vars(value), depth + 1)


def _for_one_forward(config: Any) -> Any:
    """A transformers config that keeps nothing layer by layer, and gives each expert its rows."""
    config = copy.copy(config)
    settings = vars(config)
    for key in ("use_cache", "output_hidden_states", "_output_attentions"):
        if settings.get(key):
            settings[key] = False
    if settings.get("_experts_implementation_internal") not in (None, "eager"):
        settings["_experts_implementation_internal"] = "grouped_mm"
    return config


@contextmanager
def torch_state_kept() -> Iterator[None]:
    """Wrap a greenlet switch in this: torch keeps its modes per thread, not per greenlet."""
    dtypes = {device: torch.get_autocast_dtype(device) for device in _AUTOCAST_DEVICES}
    modes = torch.overrides._get_current_function_mode_stack()
    try:
        # On exit this guard puts back grad mode, inference mode and whether autocast is on.
        with torch.inference_mode(False):
            torch._C._set_grad_enabled(False)
            yield
    finally:
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


@contextmanager
def eagerly(model: nn.Module) -> Iterator[None]:
    """Run the model's Python code even where torch.compile has wrapped it."""
    with ExitStack() as stack:
        if any(
            module._compiled_call_impl is not None
            or hasattr(module.forward, "_torchdynamo_orig_callable")
            or "_orig_mod" in module._modules
            for module in model.modules()
        ):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
