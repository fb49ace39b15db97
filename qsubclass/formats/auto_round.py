"""AutoRound's config, which describes GPTQ's or AWQ's tensors in words of its own."""

import re
from typing import Any

from qsubclass.formats.settings import Settings

METHODS = ("auto-round", "auto_round", "intel/auto-round")
_PACKINGS = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
_PACKINGS |= dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2")  # true zero points


def translate(settings: Settings) -> Settings:
    """The config that the format's own writers would have left."""
    method = _PACKINGS[settings.choice("packing_format", _PACKINGS)]
    layers, rules = settings.section("extra_config"), {}
    for one in (settings, *map(layers.section, layers.values)):
        if one.get("bits") not in (16, 32):  # such a layer is stored as float
            one.choice("data_type", ("int",), "int")
            one.choice("act_bits", (16, 32), 16)
    for name in layers.values:
        is_plain = re.fullmatch(r"[\w.]+", name)
        rules[f"+:{re.escape(name)}$" if is_plain else f"+:.*(?:{name})"] = layers.values[name]
    own: dict[str, Any]
    own = {"version": "gemm", "zero_point": True} if method == "awq" else {"dynamic": rules}
    if method == "gptq_v2":
        method, own = "gptq", own | {"checkpoint_format": method, "format": method}
    return Settings({**settings.values, "quant_method": method, **own}, settings.where)
