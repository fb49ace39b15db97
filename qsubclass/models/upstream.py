"""What loading and saving need of transformers' private parts, each behind one name.

`test_transformers_internals.py` checks each, so that a change upstream fails there first.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Tables that old releases of transformers stored, and that models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


def construct(model_class: Any, config: Any, **options: Any) -> Any:
    """A model of a concrete class, without loading or, on the meta device, making any weight."""
    return model_class._from_config(config, **options)


def meta_safe_creation() -> Any:
    """A context in which tables that a model reads as it is built stay off the meta device."""
    from transformers import initialization

    return getattr(initialization, "meta_device_safe_creation_ops", contextlib.nullcontext)()


def mark_initialized(tensor: Any) -> None:
    """Make `initialize_weights` pass over this tensor."""
    tensor._is_hf_initialized = True


def initializers(module: Any, owner: Any = None) -> Iterator[Callable[[], None]]:
    """The calls that `initialize_weights` makes: one a module, by the nearest model around it."""
    owner = module if hasattr(module, "initialize_weights") else owner
    for child in module.children():
        yield from initializers(child, owner)
    yield partial(owner._initialize_weights, module, owner.is_custom_code())


def unpacks_while_loading() -> bool:
    """Whether, under `dequantize`, the compressed-tensors reader leaves every module as it is."""
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

    return "get_load_operations" in vars(CompressedTensorsHfQuantizer)


def generates_from_parts(model: Any) -> bool:
    """Whether `generate` may call a submodule, such as the encoder, before the model itself."""
    from transformers import GenerationMixin

    if not model.can_generate():
        return False
    return model.config.is_encoder_decoder or type(model).generate is not GenerationMixin.generate


def loaded_dtype(model: Any, name: str, usual: torch.dtype) -> torch.dtype:
    """Some architectures keep a few tensors in float32, such as T5's `wo` in a float16 model."""
    plan = model._get_dtype_plan(model.config.dtype)
    return next((plan[glob] for glob in plan if re.search(glob.replace("*", ".*"), name)), usual)


def optional_names(model: Any) -> list[str]:
    """The tensors that a checkpoint may leave out, because the architecture computes them."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    return [name for name in model.state_dict() if any(re.search(p, name) for p in patterns)]


def is_obsolete(key: str) -> bool:
    return any(re.search(pattern, key) for pattern in _OBSOLETE)


def may_be_spare(model: Any, key: str) -> bool:
    """Whether the architecture passes over a checkpoint's tensor."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return is_obsolete(key) or any(re.search(pattern, key) for pattern in patterns)


def allow_spare(model: Any, pattern: str) -> None:
    others = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*others, pattern}


def saves_only_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def has_own_code(model: Any) -> bool:
    """Whether the model's class came with its checkpoint."""
    return bool(getattr(model, "_auto_class", None))


def save_unconverted(model: Any) -> None:
    """Make `save_pretrained` keep the model's own names and shapes."""
    model._weight_conversions = []


def to_checkpoint(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, as its architecture's checkpoints name and shape them."""
    from transformers.core_model_loading import revert_weight_conversion

    twin = copy.copy(model)
    twin._weight_conversions = None  # not those of whichever file it was loaded from
    return revert_weight_conversion(twin, dict(tensors))


class Conversions:
    """The architecture's table of how a checkpoint's tensors become the model's."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading as api
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._rename = model, api.rename_source_key
        steps = get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, api.WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, api.WeightConverter)]
        self.expected = model.state_dict(keep_vars=True)
        self.key_order: Callable[[str], Any] = api.dot_natural_key

    def rename(self, key: str) -> tuple[str, str | None]:
        """The model's name for `key`, and the pattern of the converter that it needs, if any."""
        scope = self._model.base_model_prefix, self.expected
        name, pattern = self._rename(key, self._renamings, self._converters, *scope)
        if name not in self.expected and key in self.expected:
            return key, None
        return name, pattern

    def split_weights(self) -> list[str]:
        """The patterns of the weights that the table cuts into several, if a model has them."""
        ends = (
            (c._original_source_patterns, c._original_target_patterns) for c in self._converters
        )
        return [a[0] for a, b in ends if len(a) == 1 < len(b) and a[0].endswith(".weight")]

    def only_renames(self, stored: str, module: str, part: str) -> bool:
        """Whether the weight of `stored`, and a new tensor beside it, reach `module` unchanged."""
        self.expected[f"{module}.{part}"] = None
        return all(
            self.rename(f"{stored}.{p}") == (f"{module}.{p}", None) for p in ("weight", part)
        )

    def convert(self, name: str, sources: list[tuple[str, str, Tensor]]) -> dict[str, Tensor]:
        """The model's tensors that come of these (key, pattern, tensor), all renamed to `name`."""
        pattern = sources[0][1]
        step = copy.deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
        while sources:  # the step then holds the only references, and frees them as it goes
            step.add_tensor(name, *sources.pop(0))
        results = step.convert(name, model=self._model, config=self._model.config)
        return {key: one[0] if isinstance(one, list) else one for key, one in results.items()}
