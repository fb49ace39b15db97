"""Rotary embeddings and their scalings, between a config and a file's keys and tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from qsubclass.checkpoints.gguf.families import FAMILIES, Family
from qsubclass.checkpoints.gguf.tensors import head_dim
from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.formats.gguf.writing import ARCHITECTURE
from qsubclass.storage.reading import CheckpointError

_BASE, _TYPE, _FACTOR = "rope.freq_base", "rope.scaling.type", "rope.scaling.factor"
_GAIN, _ORIGINAL = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
_STILL = 1e30
"""The divisor of a pair that does not turn"""
_DIVISORS = "rope_freqs.weight"
_LONGROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
TENSORS = (_DIVISORS, *_LONGROPE.values())

_BUILT_IN = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _parameters(config: Any) -> dict[str, Any]:
    """Those of the layers with full attention."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def rotated_width(config: Any) -> int:
    rope = _parameters(config)
    if rope.get("rope_type") == "proportional":  # the whole head, though some pairs stand still
        return config.per_layer_config[config.num_hidden_layers - 1].head_dim
    return int(head_dim(config) * rope.get("partial_rotary_factor", 1))


def to_file(config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Keys, without the architecture's prefix, and tensors. Raises for what llama.cpp lacks."""
    from transformers import ROPE_INIT_FUNCTIONS

    rope, architecture = _parameters(config), FAMILIES[config.model_type]
    kind = rope.get("rope_type", "default")
    allowed: dict[str, Any] = {field: [value] for field, value in _BUILT_IN.items()}
    allowed["rope_type"] = architecture.ropes
    if architecture.partial_rope or kind == "proportional":
        del allowed["partial_rotary_factor"]
    if architecture.name == "gpt-oss":  # llama.cpp runs it so, with its ramp's ends rounded
        del allowed["truncate"]
    for field, values in allowed.items():
        if rope.get(field) not in (None, *values):
            raise ValueError(
                f"llama.cpp runs {architecture.name} only with a {field} of "
                f"{' or '.join(map(repr, values))}, but this model has {rope[field]!r}: change "
                "the config's rope_parameters, or use format='compressed-tensors'"
            )
    keys: dict[str, Any] = {_BASE: float(rope["rope_theta"])}
    if kind == "default":
        return keys, {}
    if kind == "linear":
        return keys | {_TYPE: kind, _FACTOR: float(rope["factor"])}, {}
    if kind == "proportional":
        pairs = rotated_width(config) // 2
        turning = torch.arange(pairs, device="cpu") < int(
            pairs * rope.get("partial_rotary_factor", 1)
        )
        return keys, {_DIVISORS: torch.where(turning, float(rope.get("factor", 1)), _STILL)}
    if kind == "llama3":
        return keys, {_DIVISORS: _llama3_divisors(rope, head_dim(config))}
    original = rope["original_max_position_embeddings"]
    gain = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    keys |= {_TYPE: kind, _ORIGINAL: int(original)}
    if kind == "yarn":
        factor = float(rope.get("factor") or config.max_position_embeddings / original)
        return keys | {_FACTOR: factor, _GAIN: gain / _yarn_gain(factor)}, {}
    tensors = {key: torch.tensor(rope[field], device="cpu") for field, key in _LONGROPE.items()}
    return keys | {_GAIN: gain}, {key: tensor.float() for key, tensor in tensors.items()}


def from_file(
    file: GgufFile, family: Family, head: int, width: int, context: int
) -> dict[str, Any]:
    """The `rope_parameters` of a model whose heads have `width` rotated values of `head`."""
    rope = _scaling(file, family, width, context)
    if family.name == "gpt-oss" and rope.get("rope_type") == "yarn":
        rope["truncate"] = False
    return rope | ({"partial_rotary_factor": width / head} if family.partial_rope else {})


def _scaling(file: GgufFile, family: Family, width: int, context: int) -> dict[str, Any]:
    prefix = file.get(ARCHITECTURE, str)

    def positive(key: str, default: Any) -> Any:
        value = file.get(f"{prefix}.{key}", type(default), default)
        if value < 0:
            raise CheckpointError(f"{file.path}: {prefix}.{key}={value} must be positive")
        return value or default

    def divisors(key: str) -> list[float]:
        file.entry(key, [torch.float32], [width // 2], f"a head of {width}")
        if not ((values := file.read(key)).isfinite() & (values > 0)).all():
            raise file.error(key, "must be positive and finite")
        return values.tolist()

    rope, gain = {"rope_theta": positive(_BASE, 10000.0)}, positive(_GAIN, 1.0)
    kind = file.get(f"{prefix}.{_TYPE}", str, "linear")
    factor = 1.0 if kind == "none" else positive(_FACTOR, positive("rope.scale_linear", 1.0))
    stretched = {"original_max_position_embeddings": positive(_ORIGINAL, context)}
    if "proportional" in family.ropes:
        turning = [value for value in divisors(_DIVISORS) if value < _STILL / 2]
        if len(set(turning)) != 1 or divisors(_DIVISORS)[: len(turning)] != turning:
            raise file.error(_DIVISORS, "is not supported: its first pairs must turn alike")
        rope |= {"rope_type": "proportional", "partial_rotary_factor": 2 * len(turning) / width}
        return rope | ({} if turning[0] == 1 else {"factor": turning[0]})
    if _LONGROPE["long_factor"] in file.entries and factor == 1:
        lists = {field: divisors(key) for field, key in _LONGROPE.items()}
    elif kind in ("none", "linear") and _DIVISORS in file.entries:
        values = [factor * value for value in divisors(_DIVISORS)]
        usual = rope | _LLAMA3 | {"rope_type": "llama3", "factor": max(values)}
        expected = _llama3_divisors(usual, width)
        if gain == 1 and torch.allclose(expected, expected.new_tensor(values)):
            return usual
        lists = dict.fromkeys(_LONGROPE, values)  # the one type that takes any divisors
    elif kind == "yarn" and _DIVISORS not in file.entries:
        rope |= {} if gain == 1 else {"attention_factor": gain * _yarn_gain(factor)}
        return rope | stretched | {"rope_type": kind, "factor": factor}
    elif kind in ("none", "linear") and gain == 1:
        return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {})
    else:
        raise CheckpointError(f"{file.path}: this RoPE scaling, {kind!r:.60}, is not supported")
    factor = context / stretched["original_max_position_embeddings"]
    return {**rope, **stretched, **lists, "rope_type": "longrope", "factor": factor} | {
        "attention_factor": gain
    }


def _yarn_gain(factor: float) -> float:
    """What llama.cpp multiplies queries and keys by, before the file's own factor."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _llama3_divisors(rope: dict[str, Any], width: int) -> Tensor:
    """1 for a frequency that turns often within the original context, `factor` for a slow one."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width
    turns = rope["original_max_position_embeddings"] / (
        2 * math.pi * rope["rope_theta"] ** exponents
    )
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).float()
