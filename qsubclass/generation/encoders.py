"""`compile_` for a text encoder on a CPU: one package serves all alike blocks, at any size.

Libraries call an encoder's `forward` directly, so there is no call for us to take. Each block keeps
a detour instead, and looks at every call whether it is still as it was compiled.
"""

import threading
from collections.abc import Hashable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.generation import upstream
from qsubclass.generation.blocks import candidates, needs_python
from qsubclass.generation.plan import Plan, plan_for, warn_of_left
from qsubclass.generation.running import Compiled, Shared
from qsubclass.kernels import cpu
from qsubclass.models.info import is_pretrained
from qsubclass.tensor import AffineQuantizedTensor

_WEIGHTS = ("_parameters", "_buffers")


def find(model: nn.Module) -> Any:
    """The encoder that is all of this model but for its ends, if there is one."""
    inner: Any = next(filter(is_pretrained, model.modules()), None)
    if inner is None or inner.main_input_name != "input_ids" or inner.device.type != "cpu":
        return None
    causal = any(getattr(module, "is_causal", False) is True for module in inner.modules())
    blocks = [weight for _, block in candidates(inner) for weight in block.parameters()]
    others = {id(module) for module in model.modules() if is_pretrained(module)}
    others -= set(map(id, inner.modules()))
    is_text = not (inner.config.sub_configs or inner.config.is_encoder_decoder)
    return inner if blocks and is_text and not causal and not others else None


def compile_encoder_(model: Any) -> None:
    encoder = _Encoder(model)
    for path, block in candidates(model):
        vars(block)[upstream.DETOUR] = partial(encoder.run, path, block)


class _Watch:
    """Tells in microseconds whether a block's attributes, hooks, code and weights are the same."""

    def __init__(self, block: nn.Module, config: Any) -> None:
        modules, weights = list(block.modules()), [*block.parameters(), *block.buffers()]
        self._packed = [w for w in weights if isinstance(w, AffineQuantizedTensor)]
        self._floats = [w for w in weights if not isinstance(w, AffineQuantizedTensor)]
        self._classes = list(set(map(type, modules)))
        self._scopes = [vars(config), *map(vars, modules)]
        self._scopes += [vars(m)[name] for m in modules for name in ("_modules", *upstream.HOOKS)]
        self._copies = [dict(scope) for scope in self._scopes]
        self._holders = [vars(m)[name].values() for m in modules for name in _WEIGHTS]
        self._alive = [w.detach() for w in self._floats], self._objects()  # and so are their ids
        self._state = self._now()

    def _objects(self) -> list[Any]:
        parts = [vars(weight).values() for weight in self._packed]
        return [*chain(*self._holders, *parts), *map(attrgetter("forward"), self._classes)]

    def _now(self) -> list[int]:
        return [*map(id, self._objects()), *map(Tensor.data_ptr, self._floats)]

    def holds(self) -> bool:
        try:
            return self._scopes == self._copies and self._now() == self._state
        except (RuntimeError, ValueError):  # another tensor is now an attribute
            return False


class _Encoder:
    def __init__(self, model: Any) -> None:
        self._model, self._plans = model, dict[Hashable, Plan]()
        self._ready: dict[str, tuple[_Watch, Compiled | None]] = {}
        self._last = threading.local()
        """The last block's result, and what it found of the arguments that the next will share"""

    def run(self, path: str, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_plain_inference() or block.training or not args:
            return upstream.call_plainly(block, *args, **kwargs)
        if path not in self._ready or not self._ready[path][0].holds():
            self._prepare(path, block)
        compiled = self._ready[path][1]
        result, shared = vars(self._last).pop("call", (None, None))
        shared = shared if result is args[0] else Shared()
        result = compiled.sharing(shared)(args, kwargs) if compiled else NotImplemented
        if result is NotImplemented:
            return upstream.call_plainly(block, *args, **kwargs)
        if path != next(reversed(self._ready)):
            self._last.call = result, shared
        return result

    def _prepare(self, path: str, block: nn.Module) -> None:
        model, blocks = self._model, dict(candidates(self._model))
        usable = model.device.type == "cpu" and cpu.load()
        plan = plan_for(model, blocks, None, None, self._plans) if usable else Plan()
        left, ready = dict(plan.left), dict[str, Any]()
        for name, one in blocks.items():
            planned = plan.blocks.get(name)
            if planned and (why := needs_python(one)):
                left[name], planned = f"it has {why}", None
            ready[name] = _Watch(one, model.config), planned and Compiled(one, planned, Shared())
        if blocks.get(path) is not block:  # the model has lost it, or holds it elsewhere
            ready = dict.fromkeys([*ready, path], (_Watch(block, model.config), None))
        self._ready = ready
        warn_of_left(model, left, "That part")


def _is_plain_inference() -> bool:
    """Not training, tracing, calibration or anything else that must see the block's own code."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or upstream.is_intercepted()
        or upstream.has_global_hooks()
        or upstream.collects_outputs()
    )
