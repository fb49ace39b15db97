"""What generation needs of transformers' private parts, each behind one name."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor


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


def step_inputs(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> dict[str, Any]:
    """The arguments of the forward that `generate` would make for the last tokens, `ids`."""
    accepted = inspect.signature(model.forward).parameters
    given = {cache_argument(model): cache, "use_cache": True}
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    optional = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
    given |= {name: value for name, value in optional.items() if name in accepted}
    return model.prepare_inputs_for_generation(ids, **given)


def edit_logits_processors(model: Any, edit: Callable[[Any], Any]) -> None:
    """Pass the processors of each of this model's calls of `generate` through `edit`."""
    make = model._get_logits_processor
    model._get_logits_processor = lambda *args, **kwargs: edit(make(*args, **kwargs))


def has_foreign_hooks(module: Any) -> bool:
    """Whether it has forward hooks besides transformers' own, which collect hidden states."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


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
