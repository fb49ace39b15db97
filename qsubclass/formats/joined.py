"""The names of the layers that servers join into one. A config must give its rules under these.

vLLM looks a joined layer's scheme up under the joined name or the first part's.
"""

import re
from collections.abc import Iterable, Sequence

from qsubclass.formats.base import Layer

_FUSIONS = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("gate_up_proj", "w13"),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj",),
    ("wq_a", "wkv"): ("fused_wqa_wkv",),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
}
"""Sibling modules, and what vLLM's models call them once joined."""
_JOINED = {part: joined for parts, joined in _FUSIONS.items() for part in parts}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.)?\w+")


def joined_names(name: str) -> tuple[str, ...]:
    """The names that vLLM may give the layer of which this module is a part; or just its own."""
    if match := _EXPERT.fullmatch(name):
        return (match[1],)
    parent, dot, leaf = name.rpartition(".")
    return tuple(parent + dot + joined for joined in _JOINED.get(leaf, (leaf,)))


def fused_name(name: str) -> str:
    """Equal for the modules whose rows vLLM puts in one matrix. Each expert has its own."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + _JOINED.get(leaf, (leaf,))[0]


def joined_layers(layers: Iterable[Layer]) -> dict[tuple[str, ...], list[Layer]]:
    """The parts of each of vLLM's layers, by `joined_names`."""
    joined: dict[tuple[str, ...], list[Layer]] = {}
    for layer in layers:
        joined.setdefault(joined_names(layer.name), []).append(layer)
    return joined


def with_joined_names(float_modules: Sequence[str], layers: Iterable[Layer]) -> list[str]:
    """The float modules, and the names of the joined layers that are wholly float."""
    joined = set(map(joined_names, float_modules)) - joined_layers(layers).keys()
    return sorted(set(float_modules).union(*joined))


def share_zero_points(layers: Sequence[Layer]) -> list[Layer]:
    """The same layers, each asymmetric if one that it is joined with is.

    Writing a symmetric layer's zero points, 2^(bits - 1), changes none of its values.
    """
    uneven = {
        (joined_names(layer.name), layer.header.scheme)
        for layer in layers
        if not layer.header.scheme.symmetric
    }
    shared = []
    for layer in layers:
        scheme = layer.header.scheme._replace(symmetric=False)
        if (joined_names(layer.name), scheme) in uneven:
            layer = layer._replace(header=layer.header._replace(scheme=scheme))
        shared.append(layer)
    return shared
