"""Facts about a model that transformers records. Where it is any module, there is a default."""

from typing import Any

from torch import nn

_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def is_pretrained(model: Any) -> bool:
    """Whether it is a transformers model. This does not import transformers."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def context_length(config: Any) -> int | None:
    """The most tokens that a config allows. It has None or -1 for any number."""
    configs = [config, config.get_text_config()] if hasattr(config, "get_text_config") else [config]
    limits = [getattr(one, name, None) for one in configs for name in _LIMITS]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def fitting_length(model: nn.Module, wanted: int) -> int:
    return min(wanted, context_length(getattr(model, "config", None)) or wanted)


def active_experts(model: nn.Module) -> int | None:
    """How many of a layer's experts each token is sent to."""
    active = getattr(getattr(model, "config", None), "num_experts_per_tok", None)
    return active if isinstance(active, int) else None


def output_head(module: Any) -> nn.Module | None:
    try:
        return module.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def declared_ties(model: Any) -> dict[str, str]:
    """The tensors that the config ties, each with the name of its source."""
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def names_to_store(model: Any, names: list[str]) -> list[str]:
    """Of one tensor's names, those that loading does not restore by tying it again."""
    ties = declared_ties(model) if len(names) > 1 else {}
    return [name for name in names if ties.get(name) not in names]


def untie_config_(model: Any, config: Any) -> None:
    """If `model` has broken every tie that it declares, make `config` say so."""
    ties, tensor = declared_ties(model), model.get_parameter_or_buffer
    if ties and all(tensor(name) is not tensor(source) for name, source in ties.items()):
        for holder in (config, config.get_text_config()):
            holder.tie_word_embeddings = False


def processor_of(model: Any) -> Any:
    """What prepares a model's audio or images, if it lies where the model was loaded from."""
    is_text = model.main_input_name == "input_ids" and not hasattr(model.config, "vision_config")
    if is_text or not model.name_or_path:
        return None
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError):  # it has none, or none that loads here
        return None
