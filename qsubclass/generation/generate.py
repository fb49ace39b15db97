"""What `compile_` puts in place of a model's `generate`.

Each call runs the model's own `generate`. On a CPU its blocks are compiled: see `session.py`. On a
GPU each step after the prompt is a CUDA graph: see `graphs.py`. Our loop replaces transformers'
only in a call that we know in every part.
"""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin

from qsubclass.diagnostics import warn_once
from qsubclass.generation import session, upstream
from qsubclass.generation.calls import is_cache
from qsubclass.generation.draft import Draft, can_draft
from qsubclass.generation.graphs import Graphs, graph_obstacle
from qsubclass.generation.loop import Steps, decode
from qsubclass.generation.plan import Plan
from qsubclass.kernels import cpu
from qsubclass.kernels.ops import triton_for

_STATIC_CACHES = ("static", "hybrid", "sliding_window")
# transformers does not hand these to a custom loop.
_FOR_ITS_OWN_LOOP = ("custom_generate", "synced_gpus", "assistant_tokenizer")
_NOT_IN_OUR_LOOP = ("output_attentions", "output_hidden_states", "is_assistant", "token_healing")


class Generate:
    """Pickled models name this class, so it can never move."""

    def __init__(self, model: Any, cache_dtype: torch.dtype | None = None, own: Any = None) -> None:
        """`own` is a `generate` that the model had as an attribute, as a checkpoint may bring."""
        self.model, self.cache_dtype, self.own = model, cache_dtype, own
        self.plans: dict[Hashable, Plan] = {}
        self._graphs = Graphs()

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self.model, self.cache_dtype, *([self.own] if self.own else []))

    @property
    def _usual(self) -> Callable[..., Any]:
        return self.own or type(self.model).generate.__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._usual)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, usual = self.model, self._usual
        if obstacle := _obstacle(model):
            warn_once(f"compile_ does not cover {obstacle}, so generate runs uncompiled.")
            return usual(*args, **kwargs)
        config = None
        if getattr(usual, "__func__", None) is GenerationMixin.generate:
            names = list(self.__signature__.parameters)[1 : len(args)]
            args, kwargs = args[:1], dict(zip(names, args[1:], strict=True), **kwargs)
            config = upstream.settled(model, kwargs)
            # Our cache is written in place already, and nobody will see which kind it was.
            if config.cache_implementation in _STATIC_CACHES and not _shows_cache(config, kwargs):
                kwargs["cache_implementation"] = config.cache_implementation = None
        if not _is_on_gpu(model):
            return self._on_cpu(config, args, kwargs)
        if obstacle := _not_for_our_loop(model, config, kwargs) or graph_obstacle(model):
            warn_once(f"compile_ has no CUDA graph for {obstacle}, so generate runs uncompiled.")
            return usual(*args, **kwargs)
        with self._graphs.lock:
            return self._in_our_loop(args, kwargs, steps=self._graphs.steps)

    def _on_cpu(self, config: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        model, assistant = self.model, kwargs.get("assistant_model")
        with session.opened(config is None or _shows_cache(config, kwargs)) as ours:
            ours.add(model, self.plans, self.cache_dtype)
            if assistant is not None and not _obstacle(assistant) and not _is_on_gpu(assistant):
                theirs = vars(assistant).get("generate")
                theirs = (
                    theirs if isinstance(theirs, Generate) else self
                )  # plans go by a model's state
                ours.add(assistant, theirs.plans, theirs.cache_dtype)
            alone = {name: value for name, value in kwargs.items() if name != "assistant_model"}
            if _not_for_our_loop(model, config, alone):
                return self._usual(*args, **kwargs)
            if assistant is None:
                return self._in_our_loop(args, alone, steps=Steps)
            if can_draft(model, assistant, config, args, alone):
                return self._in_our_loop(args, alone, steps=Steps, draft=Draft(assistant))
            return self._usual(*args, **kwargs)

    def _in_our_loop(self, args: tuple, kwargs: dict[str, Any], **how: Any) -> Any:
        loop = partial(decode, streamer=kwargs.get("streamer"), **how)
        return self._usual(*args, **kwargs | {"custom_generate": loop})


def _is_on_gpu(model: Any) -> bool:
    return triton_for(model.device) is not None


def _shows_cache(config: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the caller can get at the cache."""
    given = any(map(is_cache, kwargs.values())) or kwargs.get("custom_generate") is not None
    return given or bool(config.return_dict_in_generate)


def _obstacle(model: Any) -> str | None:
    """What keeps every part of a call to the model's own code."""
    device, on_gpu = model.device.type, _is_on_gpu(model)
    if device != "cpu" and not on_gpu:
        return f"a {device} device that has no fused kernels"
    if torch.is_autocast_enabled(device):
        return "autocast"
    if upstream.has_global_hooks():
        return "forward hooks on every module"
    return None if on_gpu or cpu.load() else "a machine without a C++ compiler"


def _not_for_our_loop(model: Any, config: Any, kwargs: dict[str, Any]) -> str | None:
    """What makes this more than greedy decoding or sampling, in transformers' usual way."""
    if config is None or not upstream.has_usual(model, "_sample"):
        return f"{type(model).__name__}, which has its own way to generate"
    mode = config.get_generation_mode(kwargs.get("assistant_model")).value
    if mode not in ("greedy_search", "sample"):
        return mode.replace("_", " ")
    if config.stop_strings and "tokenizer" in kwargs:
        return "stop_strings"
    if config.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation={config.cache_implementation!r}"
    given = [name for name in _FOR_ITS_OWN_LOOP if kwargs.get(name) is not None]
    given += [name for name in _NOT_IN_OUR_LOOP if getattr(config, name, None)]
    return given[0] if given else None if config.use_cache else "use_cache=False"
