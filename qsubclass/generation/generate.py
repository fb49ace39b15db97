"""What `compile_` puts in place of a model's `generate`.

Each call runs transformers' own `generate` on a shallow copy of the model with compiled blocks.
The model itself is never changed, and the copy takes the weights that it has at that moment.
On a GPU the prompt runs uncompiled, and each later step is a CUDA graph: see `graphs.py`.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from qsubclass.diagnostics import warn_once
from qsubclass.generation import upstream
from qsubclass.generation.block import CompiledBlock, is_cache
from qsubclass.generation.cache import growing_layer
from qsubclass.generation.fingerprint import state_of
from qsubclass.generation.graphs import Graphs, graph_obstacle
from qsubclass.generation.loop import FEW_ROWS, Steps, decode
from qsubclass.generation.plan import Planned, candidates, plan_blocks, with_children
from qsubclass.generation.warpers import quickened
from qsubclass.kernels import cpu
from qsubclass.kernels.cpu.dense import dense_linear
from qsubclass.kernels.ops import triton_for
from qsubclass.tensor import AffineQuantizedTensor

_MAX_PLANS = 16
_SMALL_WEIGHT = 1 << 17  # such as an adapter or a router
_PLAIN_CACHES = (None, "dynamic", "dynamic_full", "static", "hybrid", "sliding_window")
_NOT_COMPILED = ("output_attentions", "output_hidden_states", "custom_generate", "penalty_alpha")
# Speculation, and what transformers does not hand to a custom loop. The blocks stay compiled.
_NEED_THE_OWN_LOOP = (
    *(
        "assistant_model",
        "prompt_lookup_num_tokens",
        "assistant_early_exit",
        "is_assistant",
        "use_mtp",
    ),
    *("tokenizer", "synced_gpus", "dola_layers"),
)


class Generate:
    """Pickled models name this class, so it can never move."""

    def __init__(self, model: Any, cache_dtype: torch.dtype | None = None) -> None:
        self.model, self.cache_dtype = model, cache_dtype
        self._plans: dict[Hashable, dict[str, Planned] | None] = {}
        self._whole: Any = None
        self._graphs = Graphs()

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self.model, self.cache_dtype)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).generate.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        names = list(self.__signature__.parameters)[1 : len(args)]
        args, kwargs = args[:1], dict(zip(names, args[1:], strict=True)) | kwargs
        if obstacle := _obstacle(model, kwargs):
            warn_once(f"compile_ does not cover {obstacle}, so generate runs uncompiled.")
            return type(model).generate(model, *args, **kwargs)
        if _is_on_gpu(model):
            own_loop = (name for name in _NEED_THE_OWN_LOOP if _setting(model, kwargs, name))
            if not (obstacle := next(own_loop, None) or graph_obstacle(model)):
                with self._graphs.lock:
                    return _Blockwise(model, self._graphs.steps)(*args, **kwargs)
            warn_once(
                f"compile_ has no CUDA graph for {obstacle}, so each step is compiled whole and "
                "launched from Python. The results are right, but slower."
            )
        twin = self._twin()
        if isinstance(twin.generate, _Blockwise):
            for cache in filter(is_cache, kwargs.values()):
                for index in range(len(cache.layers)):
                    growing_layer(cache, index, self.cache_dtype)
        if (assistant := kwargs.get("assistant_model")) is not None:
            compiled = vars(assistant).get("generate")
            compiled = compiled if isinstance(compiled, Generate) else self._for(assistant)
            if not _obstacle(assistant, {}):
                kwargs["assistant_model"] = compiled._twin()
        return twin.generate(*args, **kwargs)

    def _for(self, assistant: Any) -> "Generate":
        """An assistant that was not compiled shares our plans: they are keyed by its state."""
        other = Generate(assistant, self.cache_dtype)
        other._plans = self._plans
        return other

    def _twin(self) -> Any:
        model = self.model
        blocks = dict(candidates(model))
        plan = None if _is_on_gpu(model) else self._plan(blocks)
        if plan is None:
            return self._compiled_whole()
        shared: dict[Any, Any] = {}
        replacements: dict[str, Any] = {
            path: CompiledBlock(blocks[path], *planned, shared, first=not number)
            for number, (path, planned) in enumerate(plan.items())
        }
        for path, child in model.named_children():
            if type(child) is nn.Linear and type(child.weight) is nn.Parameter:
                replacements[path] = head = with_children(child, {})
                vars(head).setdefault("forward", functools.partial(_float_head, child))
        twin = with_children(model, replacements)
        steps = functools.partial(Steps, on_our_kernels=_is_on_our_kernels(model))
        twin.generate = _Blockwise(twin, steps)
        upstream.edit_logits_processors(twin, quickened)
        return twin

    def _plan(self, blocks: dict[str, nn.Module]) -> dict[str, Planned] | None:
        state: Any = type(self.model), tuple(blocks), state_of(blocks.values())
        if state not in self._plans:
            if len(self._plans) >= _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            try:
                with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
                    self._plans[state] = plan_blocks(self.model, self.cache_dtype)
            except Exception as error:  # any model's code runs here, and may fail in any way
                cause = str(error).strip().partition("\n")[0]
                warn_once(
                    f"{type(self.model).__name__} cannot be compiled a block at a time ({cause}), "
                    "so it is compiled whole, which takes longer and keeps its own cache dtype."
                )
                self._plans[state] = None
        return self._plans[state]

    def _compiled_whole(self) -> Any:
        """The prompt runs eagerly, and each later step through `torch.compile`."""
        twin, forward = with_children(self.model, {}), self.model.forward
        step = self._whole = self._whole or torch.compile(forward, backend="qsubclass")
        calls = iter([forward])

        @functools.wraps(forward)  # generate reads the signature
        def prompt_then_steps(*args: Any, **kwargs: Any) -> Any:
            return next(calls, step)(*args, **kwargs)

        twin.forward = prompt_then_steps
        return twin


class _Blockwise:
    """`generate` with our loop. Its cache is written in place, so a static one adds nothing."""

    def __init__(self, twin: Any, steps: Callable[..., Steps]) -> None:
        self._twin, self._decode = twin, functools.partial(decode, steps=steps)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _setting(self._twin, kwargs, "cache_implementation"):
            kwargs["cache_implementation"] = None
        if not any(_setting(self._twin, kwargs, name) for name in _NEED_THE_OWN_LOOP):
            loop = functools.partial(self._decode, streamer=kwargs.get("streamer"))
            kwargs["custom_generate"] = loop
        return type(self._twin).generate(self._twin, *args, **kwargs)


def _is_on_gpu(model: Any) -> bool:
    return triton_for(model.device) is not None


def _is_on_our_kernels(model: Any) -> bool:
    """Whether attention and every large product are. A float head that is a child gets one."""
    served: list[Any] = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    served += [child for child in model.children() if type(child) is nn.Linear]
    known = {id(module.weight) for module in served}
    return upstream.uses_sdpa(model) and all(
        isinstance(p, AffineQuantizedTensor) or id(p) in known or p.numel() <= _SMALL_WEIGHT
        for p in model.parameters()
    )


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    given = getattr(kwargs.get("generation_config"), name, None)
    own = getattr(model.generation_config, name, None)
    return kwargs.get(name, own if given is None else given)


def _obstacle(model: Any, kwargs: dict[str, Any]) -> str | None:
    """What about this call needs the model's own Python."""
    if (_setting(model, kwargs, "num_beams") or 1) > 1:
        return "beam search"
    if name := next((name for name in _NOT_COMPILED if _setting(model, kwargs, name)), None):
        return name
    if _setting(model, kwargs, "use_cache") is False:
        return "use_cache=False"
    if (kind := _setting(model, kwargs, "cache_implementation")) not in _PLAIN_CACHES:
        return f"cache_implementation={kind!r}"
    device, on_gpu = model.device.type, _is_on_gpu(model)
    if device != "cpu" and not on_gpu:
        return f"a {device} device that has no fused kernels"
    for cache in filter(is_cache, kwargs.values()):
        if not model.config.is_encoder_decoder and not isinstance(cache, DynamicCache):
            return f"a {type(cache).__name__} of your own"
        if getattr(cache, "offloading", False):
            return "an offloaded cache"
    if torch.is_autocast_enabled(device):
        return "autocast"
    for path, block in candidates(model):
        for module in block.modules():
            if module.training and isinstance(module, nn.Dropout) and module.p:
                return "dropout in training mode (call model.eval())"
            if upstream.has_foreign_hooks(module):
                return f"forward hooks inside blocks, such as {path!r}"
    return None if on_gpu or cpu.load() else "a machine without a C++ compiler"


def _float_head(layer: nn.Linear, x: Tensor) -> Tensor:
    few = x.numel() <= FEW_ROWS * x.shape[-1] and x.dtype == layer.weight.dtype != torch.float64
    if few and layer.weight.is_contiguous():
        return dense_linear(x, layer.weight, layer.bias)
    return layer.forward(x)
