"""The `config` of `quantize_`, as patterns in order, and the layers that each one picks."""

import glob
import re
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from qsubclass.methods.base import Request
from qsubclass.pipeline.roles import HEAD_NAMES, Place

_REGEX = "re:"


def read_rules(config: Any) -> dict[str, Any]:
    if hasattr(config, "fqn_to_config"):
        config = _in_order(config.fqn_to_config)
    rules = dict(config) if isinstance(config, Mapping) else {"*": config}
    torchao = getattr(sys.modules.get("torchao.core.config"), "AOBaseConfig", Request)
    for pattern, value in rules.items():
        if not isinstance(pattern, str):
            raise TypeError(f"config's keys must be module-name patterns, not {pattern!r}")
        allowed = value is None and isinstance(config, Mapping)
        if not (allowed or isinstance(value, Request | torchao)) or hasattr(value, "fqn_to_config"):
            hint = f"; call it: {value.__name__}()" if hasattr(value, "__name__") else ""
            raise TypeError(
                "config must be a config such as gptq_int4(), or a dict from patterns to configs "
                f"or None, not {value!r}{hint}"
            )
    return rules


def _in_order(table: Mapping[str, Any]) -> dict[str, Any]:
    """torchao's FqnToConfig: exact names, the longest first; then regexes; then the default."""
    regexes = {key: value for key, value in table.items() if key.startswith(_REGEX)}
    exact = sorted(table.keys() - regexes.keys() - {"_default"}, key=len, reverse=True)
    default = {"*": table["_default"]} if "_default" in table else {}
    return {glob.escape(name): table[name] for name in exact} | regexes | default


def matches(place: Place, pattern: str) -> bool:
    """A pattern picks a parameter, its module, or any module that contains it."""
    parts = f"{place.path}.{place.attribute}".lstrip(".").split(".")
    if pattern.startswith(_REGEX):
        regex = pattern.removeprefix(_REGEX)
        return any(re.fullmatch(regex, name) for name in (place.path, ".".join(parts)))
    paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return place.path == pattern or any(fnmatchcase(path, pattern) for path in paths)


def names(pattern: str, place: Place) -> bool:
    """Whether the pattern spells out the layer's own name, and does not just cover it."""
    between = r"\W" if pattern.startswith(_REGEX) else r"[*?.]"
    words = [word for word in re.split(between, pattern) if word not in ("", "weight")]
    *around, own = place.name.split(".")
    return pattern == place.path or any(
        words[-1:] == [name] for name in (own, *HEAD_NAMES.intersection(around))
    )


def check_patterns(rules: dict[str, Any], places: list[Place]) -> None:
    for pattern in rules:
        if pattern != "*" and not any(matches(place, pattern) for place in places):
            examples = ", ".join(repr(place.name) for place in places[1:3] + places[-1:])
            raise ValueError(
                f"the pattern {pattern!r} matches no layer; layers here are named like {examples}"
            )
