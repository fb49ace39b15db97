"""Reading typed values from a checkpoint's quantization config."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from qsubclass.storage.reading import CheckpointError

_MATCHING_SECONDS = 2.0
_ALIASES = {
    "quant_method": ("method",),
    "bits": ("w_bit", "wbits"),
    "group_size": ("q_group_size",),
}


@dataclass(frozen=True)
class Settings:
    """A JSON object from a config. Words may be in any letter case; null means absent."""

    values: dict[str, Any]
    where: str

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.where}: {cause}")

    def get(self, key: str, default: Any = None) -> Any:
        found = (self.values.get(name) for name in (key, *_ALIASES.get(key, ())))
        return next((value for value in found if value is not None), default)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """The member of `allowed` that the value spells."""
        value = self.get(key, default)
        for option in allowed:
            if _word(option) == _word(value):
                return option
        shown = ", ".join(repr(option) for option in allowed if option is not None)
        problem = f"{key} is missing" if value is None else f"{key}={value!r} is not supported"
        raise self.error(f"{problem}; this library reads {shown}")

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def group_size(self) -> int | None:
        value = self.get("group_size")
        if value is not None and not re.fullmatch(r"-1|[1-9]\d{0,8}", _word(value)):
            raise self.error(f"group_size must be a positive integer or -1, not {value!r}")
        return None if value is None else int(_word(value))

    def section(self, key: str) -> "Settings":
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.error(f"{key} must be a JSON object, not {values!r}")
        return Settings(values, f"{self.where}, {key}")

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise self.error(f"{key} must be a list of strings, not {value!r}")
        return names

    def pattern(self, text: str) -> "Pattern":
        return Pattern(text, self)

    @property
    def method(self) -> str:
        """`quant_method`. Old GPTQ and AWQ files have none, and differ only in their other keys."""
        if self.get("quant_method") is not None:
            return _word(self.get("quant_method"))
        if self.get("quant_algo") or self.section("quantization").get("quant_algo"):
            return "modelopt"
        if "config_groups" in self.values:
            return "compressed-tensors"
        if self.get("load_in_4bit") or self.get("load_in_8bit"):
            return "bitsandbytes"
        awq_keys = {"w_bit", "q_group_size", "zero_point"}
        is_awq = _word(self.get("version")).startswith("gem") or self.values.keys() == awq_keys
        return "awq" if is_awq else "gptq"


class Pattern:
    """A config's regular expression. One that backtracks without end is an error that names it."""

    def __init__(self, text: str, settings: Settings) -> None:
        self.pattern, self._settings, self._seconds_left = text, settings, _MATCHING_SECONDS
        try:
            re.compile(text)  # whose syntax the format's other readers have
            self._compiled = regex.compile(text)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise settings.error(f"{text!r} is not a valid regular expression: {error}") from None

    def match(self, name: str) -> bool:
        started = time.process_time()
        try:
            return bool(self._compiled.match(name, timeout=max(self._seconds_left, 1e-3)))
        except TimeoutError:
            raise self._settings.error(f"{self.pattern!r:.200} takes too long to match") from None
        finally:  # what a sound pattern takes does not add up
            self._seconds_left -= max(0.0, time.process_time() - started - 1e-3)


def _word(value: object) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return f"{value:.0f}" if whole else str(value).strip().lower()


def merge(main: Settings, side: Settings) -> Settings:
    """Readers differ on which file wins, so a disagreement that changes the values is an error."""
    for keys in (("bits",), ("group_size",), ("format", "checkpoint_format")):
        ours, theirs = (next(filter(None, map(one.get, keys)), None) for one in (main, side))
        if ours is not None and theirs is not None and _word(ours) != _word(theirs):
            raise side.error(f"{keys[-1]}={theirs!r}, but {main.where} says {ours!r}")
    stated = {key: value for key, value in side.values.items() if value is not None}
    return Settings({**main.values, **stated}, f"{main.where} with {Path(side.where).name}")
