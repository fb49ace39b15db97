"""What generation needs of transformers' and torch's private parts, each behind one name."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.tensor.upstream import in_func_transform

DETOUR = "_compiled_call_impl"
"""A module's attribute that, if set, takes its calls. Pickles and deep copies leave it out."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
KEY_FIELDS = (
    *("keys", "values", "is_initialized", "device"),
    *("cumulative_length", "sliding_window", "_sliding_window_tensor"),
)
_SIDES = ("self_attention_cache", "cross_attention_cache")
_OF_A_STEP = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")


def takes_dynamic_cache(model: Any) -> bool:
    """Whether the model's whole state is keys and values, which any number of tokens can extend."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    # Newer releases have only the first of these names.
    if not model._supports_default_dynamic_cache() or getattr(model, "_is_stateful", False):
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def cache_argument(model: Any) -> str:
    """The name under which the model, and its `generate`, take a key/value cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def call_plainly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its forward, whatever detour it has."""
    return module._call_impl(*args, **kwargs)


@functools.cache
def _caches() -> Any:
    from transformers import cache_utils

    return cache_utils


def parts_of(cache: Any) -> dict[str | None, Any]:
    """The plain caches that this one is made of, by attribute. Empty if it is of another kind."""
    parts: dict[str | None, Any] = {None: cache}
    if type(cache) is _caches().EncoderDecoderCache:
        parts = {name: getattr(cache, name) for name in _SIDES}
    plain = all(type(p) is _caches().DynamicCache and not p.offloading for p in parts.values())
    return parts if plain else {}


def appends_plainly(layer: Any) -> bool:
    """Whether the layer's `update` joins the new keys to the old, perhaps within a window."""
    update = (
        None if "update" in getattr(layer, "__dict__", ()) else getattr(type(layer), "update", 0)
    )
    if update is _caches().DynamicSlidingWindowLayer.update:
        return layer.sliding_window > 1
    return update is _caches().DynamicLayer.update


def has_only_keys(layer: Any) -> bool:
    kind = getattr(layer, "usual", type(layer))
    return kind is _caches().DynamicLayer or kind is _caches().DynamicSlidingWindowLayer


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def records_past(layer: Any) -> bool:
    """Whether a window keeps what has left it, until the cache is cropped."""
    return getattr(layer, "record_past", False)


def plain_crop() -> Any:
    return _caches().DynamicLayer.crop


def initialize(layer: Any, like: Tensor) -> None:
    if not layer.is_initialized:
        layer.lazy_initialization(like, like)


def attention_functions() -> tuple[Any, ...]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return tuple(ALL_ATTENTION_FUNCTIONS.values())


def forwards(
    model: Any, prompt: dict[str, Any], ids: Tensor, counts: Sequence[int]
) -> Iterator[Any]:
    """The outputs of the forwards that `generate` would make: the prompt's, and then of steps.

    `counts` are how many of `ids` each takes. The model's generation config is replaced.
    """
    from transformers import GenerationConfig, GenerationMixin

    def prepared(model: Any, input_ids: Tensor, generation_config: Any, **inputs: Any) -> Any:
        return input_ids, generation_config, inputs

    tokens = {"bos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": int(ids[0, 0])}
    model.generation_config = GenerationConfig(max_new_tokens=8, use_cache=True, **tokens)
    so_far, config, inputs = GenerationMixin.generate(model, **prompt, custom_generate=prepared)
    del inputs["logits_processor"], inputs["stopping_criteria"]
    yield (outputs := prefill(model, so_far, config, inputs))
    for new in ids.split(list(counts), 1)[1:]:
        count, so_far = new.shape[1], torch.cat([so_far, new], 1)
        how = {"is_encoder_decoder": model.config.is_encoder_decoder, "num_new_tokens": count}
        inputs = model._update_model_kwargs_for_generation(outputs, inputs, **how)
        step = model.prepare_inputs_for_generation(so_far, next_sequence_length=count, **inputs)
        yield (outputs := model(**step, return_dict=True))


def has_usual(model: Any, *names: str) -> bool:
    """Whether these methods are transformers' own. By default, those that make the steps."""
    from transformers import GenerationMixin

    return all(
        getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
        for name in names or _OF_A_STEP
    )


def settled(model: Any, kwargs: dict[str, Any]) -> Any:
    """The generation config that a call with these arguments ends up with."""
    fields = {k: v for k, v in kwargs.items() if hasattr(model.generation_config, k)}
    return model._prepare_generation_config(kwargs.get("generation_config"), **fields)[0]


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def has_foreign_hooks(module: Any) -> bool:
    """Whether it has forward hooks besides transformers' own, which collect hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks
    )


def is_intercepted() -> bool:
    """Whether a mode or a tracer wants to see every op."""
    modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    return bool(modes or torch.jit.is_tracing() or in_func_transform())


def collects_outputs() -> bool:
    """Whether those hooks are at work in this forward."""
    return bool(_collector().get())


@functools.cache
def _collector() -> Any:
    from transformers.utils import output_capturing

    return output_capturing._active_collector


def own_loop(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' loop for greedy decoding and sampling."""
    return model._sample(*args, **kwargs)


def prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """The model's output for the part of a prompt that the cache in `inputs` does not hold."""
    return model._prefill(ids, config, inputs)


def pad_token(config: Any) -> Tensor:
    """What follows a sequence's end, in a config that `generate` has prepared."""
    return config._pad_token_tensor


def takes_static_cache(model: Any) -> bool:
    """Whether the architecture, and its attention, leave a cache's unused end to the mask."""
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    return model._can_compile_fullgraph and attention in ("sdpa", "eager")


def uses_sdpa(model: Any) -> bool:
    return model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
