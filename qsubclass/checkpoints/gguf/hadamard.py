"""The rotations of a file's weights, as llama.cpp's `prism.hadamard.*` keys."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from qsubclass.checkpoints.gguf.families import Family
from qsubclass.checkpoints.gguf.tensors import EMBEDDING, HEAD
from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.rotation import BLOCKS, Rotation
from qsubclass.storage.reading import CheckpointError

_KEY = "prism.hadamard."
MODEL_ORDER = _KEY + "gdn_v_grouped"
"""Whether a delta net's rotated output layer keeps the model's order of columns"""
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_TAKEN = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_out"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?))\.weight"
)


def to_metadata(rotations: Mapping[str, Rotation], keys: Any, family: Family) -> dict[str, Any]:
    """For the rotations of some of the file's `keys`. Raises for what llama.cpp cannot apply."""
    if not rotations:
        return {}
    by_width: dict[int, Rotation] = {}
    block = next(iter(rotations.values())).block
    for key, rotation in rotations.items():
        if not (family.rotates and _TAKEN.fullmatch(key)):
            raise ValueError(f"llama.cpp does not rotate {family.name}'s {key}: use rotate=False")
        alike = by_width.setdefault(len(rotation.signs), rotation)
        if rotation.block != block or not rotation.same_as(alike):
            raise ValueError(
                f"llama.cpp needs one block for a file's rotations, and the same signs for each "
                f"width, but those of {key} differ: give every layer the same rotate="
            )
    outputs = [key in rotations for key in keys if key.endswith("ssm_out.weight")]
    names = [key for key in rotations if key != EMBEDDING]
    if not names or len(set(outputs)) > 1:
        raise ValueError("llama.cpp cannot rotate only these layers: rotate all of them, or none")
    signs = ([1] * k if r.signs.is_meta else r.signs.tolist() for k, r in by_width.items())
    tied = EMBEDDING in rotations and HEAD not in keys
    values = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": block,
        "sign_mode": "explicit",
        "sign_widths": list(by_width),
        "sign_values": [sign for some in signs for sign in some],
        "weight_names": names,
        **({"inverse_weight_names": [EMBEDDING]} if EMBEDDING in rotations else {}),
        **_FIXED,
    }
    return {_KEY + key: value for key, value in values.items()} | {MODEL_ORDER: any(outputs)}


def from_metadata(file: GgufFile) -> dict[str, Rotation]:
    """By the key of each rotated tensor."""
    if _KEY + "version" not in file:
        return {}

    def check(valid: object, what: str) -> None:
        if not valid:
            raise CheckpointError(f"{file.path}: {_KEY}{what} is damaged, or is not supported")

    check(file.get(_KEY + "version", int) in (1, 2), "version")
    for key, value in _FIXED.items():
        check(file.get(_KEY + key, str) == value, key)
    check((block := file.get(_KEY + "block_size", int)) in BLOCKS, "block_size")
    check((mode := file.get(_KEY + "sign_mode", str)) in ("identity", "explicit"), "sign_mode")
    signs = {}
    if mode == "explicit":
        widths, values = (file.array(_KEY + key, int) for key in ("sign_widths", "sign_values"))
        check(widths and min(widths) > 0 and sum(widths) == len(values), "sign_widths")
        check(set(values) <= {1, -1}, "sign_values")
        signs = dict(
            zip(
                widths,
                torch.tensor(values, dtype=torch.int8, device="cpu").split(widths),
                strict=True,
            )
        )
    rotations = {}
    for key in file.array(_KEY + "weight_names", str) + file.array(
        _KEY + "inverse_weight_names", str, []
    ):
        check(key in file.shapes and _TAKEN.fullmatch(key), "weight_names")
        width = file.shapes[key][-1]
        check(width % block == 0 and (mode == "identity" or width in signs), "sign_widths")
        rotations[key] = Rotation(
            block, signs.get(width, torch.ones(width, dtype=torch.int8, device="cpu"))
        )
    return rotations
