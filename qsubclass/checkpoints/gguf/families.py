"""The architectures that we exchange with llama.cpp. Each is a row, and a few have two functions.

`write` gives the keys that a config needs beyond the usual sizes, and `read` gives the fields back.
Keys lack the architecture's prefix.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch


class Keys(Protocol):
    """A file's keys for its architecture."""

    layers: int

    def size(self, key: str, default: int | None = None) -> int: ...
    def get(self, key: str, kind: type, default: Any = None) -> Any: ...
    def by_layer(self, key: str, default: int | None = None) -> list[int]: ...
    def is_array(self, key: str) -> bool: ...
    def has_tensor(self, key: str) -> bool: ...


class Family(NamedTuple):
    name: str
    """llama.cpp's"""
    model_class: str
    fixed: Mapping[str, Any]
    """Fields of the config for which llama.cpp has one value built in"""
    sizes: Mapping[str, str] = {}
    """The key of each further field that is a size"""
    write: Callable[[Any], dict[str, Any]] = lambda config: {}
    read: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    names: Mapping[str, str] = {}
    """By the end of a tensor's name, its keys, where the `gguf` package does not have them"""
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    any_head_dim: bool = True
    partial_rope: bool = False
    adjacent_pairs: bool = False
    """Whether llama.cpp rotates neighbouring rows of q and k, and not each head's two halves"""
    shifted_norms: bool = False
    """Whether the model adds 1 to its norms' weights, which the file holds with that added"""
    rotates: bool = False
    """Whether llama.cpp applies a Hadamard rotation in it"""


class Unlike(ValueError):
    """What llama.cpp needs of a config, which this one lacks."""


_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
KV_HEADS, FFN = "attention.head_count_kv", "feed_forward_length"
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _every(period: int, layers: int, usual: str) -> list[str]:
    return [_FULL if period and (i + 1) % period == 0 else usual for i in range(layers)]


def _period(config: Any, usual: str) -> int:
    types = list(config.layer_types)
    period = types.index(_FULL) + 1 if _FULL in types else len(types) + 1
    if types != _every(period, len(types), usual):
        raise Unlike("full attention at even intervals")
    return period


def _layer_types(keys: Keys, period: int) -> list[str]:
    if keys.is_array(_PATTERN):
        return [_SLIDING if slides else _FULL for slides in keys.by_layer(_PATTERN)]
    return _every(keys.get(_PATTERN, int, period), keys.layers, _SLIDING)


def _gemma_keys(config: Any) -> dict[str, Any]:
    local = config.rope_parameters.get(_SLIDING) or {"rope_theta": 1e4}
    if local.get("rope_type", "default") != "default" or config.use_bidirectional_attention in (
        True,
        "all",
    ):
        raise Unlike("causal attention, and plain RoPE in the sliding layers")
    keys = {_WINDOW: config.sliding_window, "rope.freq_base_swa": float(local["rope_theta"])}
    cap = config.final_logit_softcapping
    return keys | ({"final_logit_softcapping": float(cap)} if cap else {})


def _gemma_fields(keys: Keys) -> dict[str, Any]:
    window = keys.get(_WINDOW, int, 0)
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return {
        "sliding_window": window or keys.size("context_length"),
        "layer_types": _layer_types(keys, 6) if window else [_FULL] * keys.layers,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {_SLIDING: local},
    }


def _gemma3_scalar(layers: int, hidden: int, heads: int, head_dim: int) -> int:
    return hidden // heads if layers == 62 else head_dim  # llama.cpp knows the 27B by its depth


def _write_gemma3(c: Any) -> dict[str, Any]:
    scalar = _gemma3_scalar(c.num_hidden_layers, c.hidden_size, c.num_attention_heads, c.head_dim)
    if c.query_pre_attn_scalar != scalar:
        raise Unlike(f"query_pre_attn_scalar={scalar}")
    return _gemma_keys(c) | {_PATTERN: _period(c, _SLIDING)}


def _read_gemma3(keys: Keys) -> dict[str, Any]:
    sizes = map(keys.size, ("embedding_length", "attention.head_count", "attention.key_length"))
    return _gemma_fields(keys) | {"query_pre_attn_scalar": _gemma3_scalar(keys.layers, *sizes)}


def _write_gemma4(config: Any) -> dict[str, Any]:
    types, shared = list(config.layer_types), config.num_kv_shared_layers
    own, layers = len(types) - shared, [config.per_layer_config[i] for i in range(len(types))]
    if own < 2 or (shared and types[own - 2 : own] != [_SLIDING, _FULL]):
        raise Unlike("a sliding and then a full layer before those that share keys")
    widths = {(kind, layer.head_dim) for kind, layer in zip(types, layers, strict=True)}
    if len(widths) != len(set(types)):
        raise Unlike("one head_dim for each kind of layer")
    full = dict(widths)[_FULL]
    keys = _gemma_keys(config) | {_PATTERN: [kind == _SLIDING for kind in types]}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full, f"{key}_swa": dict(widths).get(_SLIDING, full)}
    doubled = [config.use_double_wide_mlp and i >= own for i in range(len(types))]
    keys[FFN] = [config.intermediate_size * (1 + twice) for twice in doubled]
    keys[KV_HEADS] = [layer.num_key_value_heads for layer in layers]
    keys["attention.shared_kv_layers"] = shared
    keys["embedding_length_per_layer_input"] = config.hidden_size_per_layer_input or 0
    if config.enable_moe_block:
        keys |= {key: getattr(config, field) for field, key in _GEMMA_EXPERTS.items()}
    return keys


def _read_gemma4(keys: Keys) -> dict[str, Any]:
    fields, heads, widths = _gemma_fields(keys), keys.by_layer(KV_HEADS), keys.by_layer(FFN)
    full = [i for i, kind in enumerate(fields["layer_types"]) if kind == _FULL]
    wide = {"head_dim": keys.size("attention.key_length")}
    has_experts = bool(keys.get("expert_count", int, 0))
    if has_experts:
        fields |= {field: keys.size(key) for field, key in _GEMMA_EXPERTS.items()}
    return fields | {
        "head_dim": keys.size("attention.key_length_swa"),
        "num_key_value_heads": heads[0],
        "per_layer_config": {i: wide | {"num_key_value_heads": heads[i]} for i in full},
        "attention_k_eq_v": bool(full) and not keys.has_tensor(f"blk.{full[0]}.attn_v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "enable_moe_block": has_experts,
    }


def _write_smollm3(config: Any) -> dict[str, Any]:
    if any(bool(uses) != bool((i + 1) % 4) for i, uses in enumerate(config.no_rope_layers)):
        raise Unlike("RoPE in all but every fourth layer")
    return {}


def _write_lfm2(config: Any) -> dict[str, Any]:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    with torch.device("meta"):
        width = Lfm2MLP(config).w1.out_features  # the config's is only where a formula starts
    heads = [config.num_key_value_heads * (kind == _FULL) for kind in config.layer_types]
    return {FFN: width, KV_HEADS: heads}


def _read_lfm2(keys: Keys) -> dict[str, Any]:
    heads = keys.by_layer(KV_HEADS)
    if keys.get(_WINDOW, int, 0):
        raise Unlike("no sliding window")
    return {
        "num_key_value_heads": max(heads),
        "layer_types": [_FULL if count else "conv" for count in heads],
        "block_auto_adjust_ff_dim": False,
    }


def _write_qwen35(config: Any) -> dict[str, Any]:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise Unlike("linear_key_head_dim equal to linear_value_head_dim")
    # For text, every section has the same positions.
    pairs = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    sections = config.rope_parameters.get("mrope_section") or [(pairs + i) // 3 for i in (2, 1, 0)]
    return {
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "full_attention_interval": _period(config, "linear_attention"),
        "rope.dimension_sections": [*sections, 0][:4],
    }


def _read_qwen35(keys: Keys) -> dict[str, Any]:
    types = _every(keys.get("full_attention_interval", int, 4), keys.layers, "linear_attention")
    if keys.is_array(listed := "attention.recurrent_layers"):
        types = ["linear_attention" if recurs else _FULL for recurs in keys.by_layer(listed)]
    width = keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")
    return {"layer_types": types, "linear_value_head_dim": width}


def _write_gpt_oss(config: Any) -> dict[str, Any]:
    return {
        _WINDOW: config.sliding_window,
        _PATTERN: _period(config, _SLIDING),
        "expert_feed_forward_length": config.intermediate_size,
    }


def _read_gpt_oss(keys: Keys) -> dict[str, Any]:
    return {
        "sliding_window": keys.get(_WINDOW, int),
        "layer_types": _layer_types(keys, 2),
        "intermediate_size": keys.size("expert_feed_forward_length"),
    }


_SILU: dict[str, Any] = {"hidden_act": "silu"}
_UNBIASED = _SILU | {"attention_bias": False}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
_ALL_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_GEMMA_EXPERTS = {"top_k_experts" if "tok" in field else field: k for field, k in _EXPERTS.items()}
_DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_SPLIT_EXPERTS = {"experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight"}
_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    _SILU,
    ropes=("default", "linear", "yarn", "llama3", "longrope"),
    adjacent_pairs=True,
    rotates=True,
)
_QWEN35 = Family(
    "qwen35",
    "Qwen3_5ForCausalLM",
    _UNBIASED,
    _DELTA_NET,
    _write_qwen35,
    _read_qwen35,
    {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a", **_SPLIT_EXPERTS},
    partial_rope=True,
    shifted_norms=True,
    rotates=True,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(model_class="MistralForCausalLM"),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM", _SILU, any_head_dim=False),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _UNBIASED, rotates=True),
    "qwen3_moe": Family(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        _UNBIASED | _ALL_SPARSE,
        _EXPERTS,
        names=_SPLIT_EXPERTS,
        rotates=True,
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35._replace(
        name="qwen35moe",
        model_class="Qwen3_5MoeForCausalLM",
        sizes=_DELTA_NET
        | _EXPERTS
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    ),
    "gemma3_text": Family(
        "gemma3",
        "Gemma3ForCausalLM",
        _GEMMA | {"attn_logit_softcapping": None},
        write=_write_gemma3,
        read=_read_gemma3,
        ropes=("default", "linear"),
        shifted_norms=True,
    ),
    "gemma4_text": Family(
        "gemma4",
        "Gemma4ForCausalLM",
        _GEMMA,
        write=_write_gemma4,
        read=_read_gemma4,
        names={"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"},
        ropes=("proportional",),
    ),
    "phi3": Family(
        "phi3",
        "Phi3ForCausalLM",
        _SILU,
        write=lambda config: {_WINDOW: 0},
        ropes=("default", "longrope"),
        any_head_dim=False,
        partial_rope=True,
    ),
    "smollm3": Family(
        "smollm3",
        "SmolLM3ForCausalLM",
        _UNBIASED | {"mlp_bias": False},
        write=_write_smollm3,
        adjacent_pairs=True,
    ),
    "lfm2": Family(
        "lfm2",
        "Lfm2ForCausalLM",
        {"conv_bias": False},
        {"conv_L_cache": "shortconv.l_cache"},
        _write_lfm2,
        _read_lfm2,
        any_head_dim=False,
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "GptOssForCausalLM",
        {
            "attention_bias": True,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            "tie_word_embeddings": False,
        },
        {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"},
        _write_gpt_oss,
        _read_gpt_oss,
        {
            **_SPLIT_EXPERTS,
            "gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
            "down_proj_bias": "ffn_down_exps.bias",
        },
    ),
}
"""By transformers' `model_type`"""
