"""The names under which configs were pickled."""

from dataclasses import fields
from typing import Any

from qsubclass.methods.budget import Budget
from qsubclass.methods.gptq import GPTQConfig
from qsubclass.methods.rounding import RoundingConfig  # noqa: F401


class AutoConfig(Budget):
    def __setstate__(self, state: dict[str, Any]) -> None:
        like = {f.name: state.pop(f.name) for f in fields(GPTQConfig) if f.name in state}
        vars(self).update(state, like=GPTQConfig(**like))
        object.__setattr__(self, "__class__", Budget)
