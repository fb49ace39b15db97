"""`gptq_auto`: a size for the whole model, from which a run makes a config for each weight."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from qsubclass.diagnostics import parse_size
from qsubclass.layouts.base import CALIBRATED, Activations
from qsubclass.methods.base import Request
from qsubclass.methods.gptq import GPTQConfig
from qsubclass.number_types import type_named
from qsubclass.rotation import check_block


@dataclass(frozen=True, kw_only=True)
class Budget(Request):
    like: GPTQConfig
    """What every weight gets, but for its width and group size"""
    mean_bits: float | None = None
    size: int | None = None
    target: str | None = None
    float_dtype: torch.dtype | None = None
    """What the tensors that stay float will be saved as, if not as they are"""
    format: str | None = None
    """What the model will be saved as, if not in the target's usual format"""
    types: tuple[str, ...] = ()
    """The number types to choose from, beside the target's usual ones"""
    rotate: bool | int | None = None
    """None leaves it to the target"""

    def __post_init__(self) -> None:
        if (self.mean_bits is None) == (self.size is None):
            raise ValueError('gptq_auto takes either bits, such as 4.25, or size, such as "80MB"')
        bits = self.mean_bits
        is_number = isinstance(bits, Real) and not isinstance(bits, bool)
        if bits is not None and not (is_number and 0 < bits < float("inf")):
            raise ValueError(f"bits must be a positive number, not {bits!r}")
        if self.like.layout or self.like.per_tensor or self.like.activations in CALIBRATED:
            raise ValueError("gptq_auto takes no layout, per_tensor or static activations")
        if self.rotate is not None and not isinstance(self.rotate, bool):
            check_block(self.rotate)
        if self.target and not self.like.symmetric:
            raise ValueError("gptq_auto's targets take only symmetric weights")


def gptq_auto(
    bits: float | None = None,
    *,
    size: int | str | None = None,
    target: str | None = None,
    types: Iterable[str] | None = None,
    rotate: bool | int | None = None,
    activations: Activations = None,
    fast: bool = False,
    **options: Any,
) -> Budget:
    """GPTQ with each weight's width, type and group size chosen, heads and embeddings included.

    Args:
        bits: The mean over all the model's parameters, with scales counted.
        size: Or else the bytes of the whole model, as a number or as in "80MB".
        target: A format of `save_pretrained`, "transformers", "vllm", "onnx" or "executorch". Only
            what that reader runs exactly is chosen. Without one, the model is the best for PyTorch.
        types: Number types to choose from, beside the target's usual ones.
        rotate: Whether inputs go through a Hadamard matrix. By default they do without a target.
    """
    if chosen := options.keys() & {"group_size", "type"}:
        raise TypeError(f"gptq_auto chooses each weight's {min(chosen)} itself")
    named = [types] if isinstance(types, str) else types or ()
    more: Any = {"types": tuple(type_named(name).name for name in named), "rotate": rotate}
    limit = None if size is None else parse_size(size, "size")
    like = GPTQConfig(activations=activations, fast=fast, **{"weigh_tokens": True, **options})
    return Budget(
        like=like, mean_bits=bits, size=limit, target=target and str(target).lower(), **more
    )
