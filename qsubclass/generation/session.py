"""For the length of a call of `generate`, sends a model's blocks to their packages.

The model itself runs, and so keeps its hooks, its overrides and whatever it stores. Its blocks get
a detour that only this thread's call takes.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.diagnostics import warn_once
from qsubclass.generation import upstream
from qsubclass.generation.blocks import candidates, needs_python
from qsubclass.generation.cache import release
from qsubclass.generation.calls import is_cache
from qsubclass.generation.plan import Plan, plan_for, warn_of_left
from qsubclass.generation.running import Compiled, Shared
from qsubclass.kernels.cpu.dense import dense_linear
from qsubclass.kernels.cpu.team import with_team
from qsubclass.tensor import AffineQuantizedTensor

FEW_ROWS = 16
_SMALL_WEIGHT = 1 << 17  # such as an adapter or a router
_CAPTURES = ("output_attentions", "output_hidden_states", "output_router_logits")

Handlers = dict[int, Callable[[tuple, dict], Any]]
_handlers: ContextVar[Handlers] = ContextVar("handlers")
_session: ContextVar["Session | None"] = ContextVar("session", default=None)
_users: Counter[int] = Counter()
_lock = threading.Lock()


def _detour(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    handler = _handlers.get({}).get(id(module))
    result = NotImplemented if handler is None else handler(args, kwargs)
    return upstream.call_plainly(module, *args, **kwargs) if result is NotImplemented else result


def _is_free(module: nn.Module) -> bool:
    """Whether its calls are ours to take: `module.compile()` uses the same attribute."""
    detour = vars(module).get(upstream.DETOUR)
    return detour is None or getattr(detour, "func", None) is _detour


class Session:
    """One call of `generate`, and any that it makes itself, such as an assistant's."""

    def __init__(self, keeps_caches: bool) -> None:
        self.shared, self.cleanup = Shared(), ExitStack()
        self.engines: dict[int, _Engine] = {}
        self.keeps_caches = keeps_caches
        """Whether anyone can see a cache afterwards"""

    def add(self, model: Any, plans: dict[Hashable, Plan], cache_dtype: torch.dtype | None) -> None:
        if id(model) not in self.engines and _is_free(model):
            engine = self.engines[id(model)] = _Engine(self, model, plans, cache_dtype)
            token = _handlers.set(_handlers.get({}) | {id(model): engine})
            self.cleanup.callback(_handlers.reset, token)
            self.divert(model)

    def divert(self, module: nn.Module) -> None:
        with _lock:
            _users[id(module)] += 1
            vars(module)[upstream.DETOUR] = partial(_detour, module)
        self.cleanup.callback(self._restore, module)

    def _restore(self, module: nn.Module) -> None:
        with _lock:
            _users[id(module)] -= 1
            if not _users[id(module)]:
                del _users[id(module)], vars(module)[upstream.DETOUR]

    def close(self) -> None:
        self.cleanup.close()
        self.engines.clear()
        for layer in list(self.shared.grown):
            release(layer, self.keeps_caches)


@contextmanager
def opened(keeps_caches: bool) -> Iterator[Session]:
    """This thread's session, or a new one."""
    if (session := _session.get()) is not None:
        session.keeps_caches |= keeps_caches
        yield session
        return
    session = Session(keeps_caches)
    token = _session.set(session)
    try:
        yield session
    finally:
        _session.reset(token)
        session.close()


class _Engine:
    """Takes each forward of one model. The first that has a cache finds the plan."""

    def __init__(
        self, session: Session, model: Any, plans: dict[Hashable, Plan], dtype: Any
    ) -> None:
        self._session, self._model, self._plans, self._cache_dtype = session, model, plans, dtype
        self._handlers: Handlers | None = None
        self._as_team = self._is_step = False
        self._misses = self._uncached = 0

    def __call__(self, args: tuple, kwargs: dict) -> Any:
        model, checked = self._model, self._session.shared.checked
        if captured := [n for n in _CAPTURES if kwargs.get(n, vars(model.config).get(n))]:
            warn_once(f"compile_ does not cover {captured[0]}, so generate runs uncompiled.")
            return NotImplemented
        if torch.is_grad_enabled() or not any(map(is_cache, kwargs.values())):
            self._uncached += 1  # one or two may be the model's own, as to detect a language
            if self._uncached == 3 and self._handlers is None:
                warn_once("compile_ covers only steps with a cache, so generate runs uncompiled.")
            return NotImplemented
        encoded = kwargs.get("encoder_outputs") if model.config.is_encoder_decoder else None
        self._is_step = self._handlers is not None
        if self._handlers is None:
            self._handlers = _handlers.get() | self._prepare(encoded)
        ids = kwargs.get("input_ids" if encoded is None else "decoder_input_ids")
        few = isinstance(ids, Tensor) and ids.numel() <= FEW_ROWS
        forward = partial(upstream.call_plainly, model, *args, **kwargs)
        token = _handlers.set(self._handlers)
        try:
            return with_team(forward) if self._as_team and self._is_step and few else forward()
        finally:
            _handlers.reset(token)
            checked.clear()

    def _prepare(self, encoded: Any) -> Handlers:
        model, session, blocks = self._model, self._session, dict(candidates(self._model))
        plan = plan_for(model, blocks, encoded, self._cache_dtype, self._plans)
        handlers = Handlers()
        left, ready = dict(plan.left), dict[str | None, Compiled]()
        for path, planned in plan.blocks.items():
            block = blocks[path]
            if why := needs_python(block) or (not _is_free(block) and "a compile of its own"):
                left[path] = f"it has {why}"
            else:
                compiled = ready[path] = Compiled(block, planned, session.shared)
                if planned.follows in ready:
                    ready[planned.follows].precede(compiled)
                handlers[id(block)] = partial(self._run_block, compiled, type(block).__name__)
                session.divert(block)
        warn_of_left(model, left, "That part of generate")
        for head in model.children():
            plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter
            if plain and _is_free(head) and not needs_python(head):
                handlers[id(head)] = partial(_float_head, head)
                session.divert(head)
        weights = (weight for path in plan.blocks for weight in blocks[path].parameters())
        # Torch's own ops get one thread in a team, so none may be large.
        small = all(
            isinstance(w, AffineQuantizedTensor) or w.numel() <= _SMALL_WEIGHT for w in weights
        )
        head = model.get_output_embeddings()
        served = id(head) in handlers or isinstance(
            getattr(head, "weight", None), AffineQuantizedTensor
        )
        self._as_team = (
            bool(plan.blocks) and not left and small and served and upstream.uses_sdpa(model)
        )
        return handlers

    def _run_block(self, compiled: Compiled, name: str, args: tuple, kwargs: dict) -> Any:
        result = compiled(args, kwargs)
        if result is NotImplemented and self._is_step:
            self._note_miss(name, (*args, *kwargs.values())[0])
        return result

    def _note_miss(self, name: str, hidden: Any) -> None:
        """A prompt may run the block's own code, and so may the first steps of a short one."""
        if isinstance(hidden, Tensor) and hidden.shape[-2:-1] == (1,):
            self._misses += 1
            if self._misses > 8 * len(self._handlers or ()):
                self._as_team = False
                warn_once(
                    f"{name} gets other arguments than it was compiled for, so it runs uncompiled "
                    "on them. The results are right, but slower."
                )


def _float_head(layer: nn.Linear, args: tuple, kwargs: dict) -> Any:
    if len(args) != 1 or kwargs or type(x := args[0]) is not Tensor:
        return NotImplemented
    few = x.numel() <= FEW_ROWS * x.shape[-1] and x.dtype == layer.weight.dtype != torch.float64
    if few and layer.weight.is_contiguous():
        return dense_linear(x, layer.weight, layer.bias)
    return NotImplemented
