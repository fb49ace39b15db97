"""The architectures that we exchange with llama.cpp: their configs, and their tensors' names."""

import functools
import re
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.formats.gguf.writing import ARCHITECTURE
from qsubclass.runtimes.llama_cpp import context_length
from qsubclass.storage.reading import CheckpointError


class Architecture(NamedTuple):
    name: str
    """llama.cpp's"""
    model_class: str
    fixed: dict[str, Any]
    """Fields of the config for which llama.cpp has one value built in"""
    experts: bool = False
    any_head_dim: bool = True

    @property
    def is_llama(self) -> bool:
        """Only there are rotary pairs adjacent, and can each frequency have its own factor."""
        return self.name == "llama"


_SILU: dict[str, Any] = {"hidden_act": "silu"}
_QWEN3 = _SILU | {"attention_bias": False}
_ALL_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", _SILU),
    "mistral": Architecture("llama", "MistralForCausalLM", _SILU),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _SILU, any_head_dim=False),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _QWEN3),
    "qwen3_moe": Architecture("qwen3moe", "Qwen3MoeForCausalLM", _QWEN3 | _ALL_SPARSE, True),
}
"""By transformers' `model_type`"""


def short_key(template: str) -> str:
    """Without the architecture's prefix."""
    return template.removeprefix("{arch}.")


_LLM, _ATTENTION = gguf.Keys.LLM, gguf.Keys.Attention
_SIZES = {
    "hidden_size": short_key(_LLM.EMBEDDING_LENGTH),
    "intermediate_size": short_key(_LLM.FEED_FORWARD_LENGTH),
    "num_hidden_layers": short_key(_LLM.BLOCK_COUNT),
    "num_attention_heads": short_key(_ATTENTION.HEAD_COUNT),
}
_EXPERT_SIZES = {
    "num_experts": short_key(_LLM.EXPERT_COUNT),
    "num_experts_per_tok": short_key(_LLM.EXPERT_USED_COUNT),
    "moe_intermediate_size": short_key(_LLM.EXPERT_FEED_FORWARD_LENGTH),
}
_KV_HEADS, _EPSILON = short_key(_ATTENTION.HEAD_COUNT_KV), short_key(_ATTENTION.LAYERNORM_RMS_EPS)
_HEAD_DIMS = tuple(
    map(short_key, (_ATTENTION.KEY_LENGTH, _ATTENTION.VALUE_LENGTH, gguf.Keys.Rope.DIMENSION_COUNT))
)
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@functools.cache
def _tensor_names(architecture: str, blocks: int) -> gguf.TensorNameMap:
    (found,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(found, blocks)


def keys_of(name: str, config: Any) -> list[str]:
    """The file's tensors that share the rows of the model's tensor `name`. Empty if unknown."""
    names = _tensor_names(ARCHITECTURES[config.model_type].name, config.num_hidden_layers)
    module, kind = (name[:-5], "bias") if name.endswith(".bias") else (name, "weight")
    module = module.removesuffix(".weight")
    parts = dict.fromkeys(module.replace("gate_up_", f"{half}_") for half in ("gate", "up"))
    return [f"{key}.{kind}" for key in map(names.get_name, parts) if key]


def is_router(key: str) -> bool:
    return ".ffn_gate_inp." in key


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def reorder_rows(rows: Tensor, key: str, config: Any, *, back: bool = False) -> Tensor:
    """In each head of Llama's q and k, the file's row 2i + j is our row j * head_dim / 2 + i."""
    if not ARCHITECTURES[config.model_type].is_llama or not re.search(r"\.attn_[qk]\.", key):
        return rows
    half = head_dim(config) // 2
    heads = rows.unflatten(0, (-1, half, 2) if back else (-1, 2, half))
    return torch.transpose(heads, 1, 2).flatten(0, 2)


def architecture_of(model: Any) -> Architecture:
    """Raises unless llama.cpp computes what this model does."""
    config, classes = model.config, [one.model_class for one in ARCHITECTURES.values()]
    found = ARCHITECTURES.get(config.model_type)
    if found is None or found.model_class not in (cls.__name__ for cls in type(model).__mro__):
        raise ValueError(
            f"format 'gguf' takes {', '.join(classes)}, but not {type(model).__name__} "
            f"({config.model_type!r}): use format='compressed-tensors'"
        )
    fixed = dict(found.fixed)
    if not found.any_head_dim:
        fixed["head_dim"] = config.hidden_size // config.num_attention_heads
    for field, value in fixed.items():
        if getattr(config, field, value) != value:
            raise ValueError(
                f"llama.cpp runs {found.name} only with {field}={value!r}, but this model has "
                f"{getattr(config, field)!r}: use format='compressed-tensors'"
            )
    return found


def to_metadata(config: Any) -> dict[str, Any]:
    """The sizes, under keys that lack the architecture's prefix."""
    sizes = _SIZES | (_EXPERT_SIZES if ARCHITECTURES[config.model_type].experts else {})
    return {
        **{key: getattr(config, field) for field, key in sizes.items()},
        **dict.fromkeys(_HEAD_DIMS, head_dim(config)),
        _KV_HEADS: config.num_key_value_heads,
        _EPSILON: float(config.rms_norm_eps),
        "context_length": context_length(config),
        "vocab_size": config.vocab_size,
    }


def from_metadata(file: GgufFile, model_type: object = None) -> dict[str, Any]:
    """The fields of a config.json, without RoPE. `model_type` chooses among a name's several."""
    name = file.get(ARCHITECTURE, str)
    types = [key for key, one in ARCHITECTURES.items() if one.name == name]
    if not types or (name == "llama" and file.get("llama.expert_count", int, 0)):
        known = ", ".join(dict.fromkeys(one.name for one in ARCHITECTURES.values()))
        raise CheckpointError(
            f"{file.path}: the architecture {name!r:.60}{' with experts' * bool(types)} is not "
            f"supported; this library reads {known}"
        )
    model_type = next((one for one in types if one == model_type), types[0])
    found, embedding = ARCHITECTURES[model_type], file.entry(EMBEDDING)
    longest = max(max(shape) for shape in file.shapes.values())

    def size(key: str, default: int | None = None) -> int:
        value = file.get(f"{name}.{key}", int, default)
        limit = {"block_count": len(file.entries) // 8, "context_length": 2**32}.get(key, longest)
        unused = found.experts and key == "feed_forward_length"
        if not 0 < value <= limit and not unused:
            raise CheckpointError(f"{file.path}: {name}.{key}={value:,} does not fit its tensors")
        return value

    sizes = _SIZES | (_EXPERT_SIZES if found.experts else {})
    values: dict[str, Any] = {field: size(key) for field, key in sizes.items()}
    heads = values["num_attention_heads"]
    width, kv_heads = size(_HEAD_DIMS[0], values["hidden_size"] // heads), size(_KV_HEADS, heads)
    if width % 2 or any(size(key, width) != width for key in _HEAD_DIMS):
        raise CheckpointError(f"{file.path}: {', '.join(_HEAD_DIMS)} must be one even number")
    if heads % kv_heads or values.get("num_experts_per_tok", 0) > values.get("num_experts", 0):
        raise CheckpointError(f"{file.path}: its counts of heads or of experts do not agree")
    if model_type == "llama":
        biases = [key for key in file.entries if key.endswith(".bias")]
        values["attention_bias"] = any(".attn_" in key for key in biases)
        values["mlp_bias"] = any(".ffn_" in key for key in biases)
    return {
        **values,
        **found.fixed,
        "model_type": model_type,
        "architectures": [found.model_class],
        "head_dim": width,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": float(f"{file.get(f'{name}.{_EPSILON}', float):.7g}"),  # float32's digits
        "max_position_embeddings": size("context_length"),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": HEAD not in file.entries,
    }
