"""Checkpoints of the original Marlin kernel: symmetric 4 bits, already in `MarlinLayout`'s order.

B: int32 [K/16, 2N]. s: float16 [G, N]. The config is GPTQ's.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qsubclass.formats.base import (
    Header,
    Layer,
    Matrix,
    Slot,
    Stored,
    fp16_scales,
    halves,
    words,
)
from qsubclass.formats.gptq import GptqV2
from qsubclass.layouts import Packed, Scheme
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.storage.reading import FLOATS, WORDS


class Marlin(GptqV2):
    name = "marlin"
    methods = ("marlin",)
    # GPTQ's tensors mark a module too, so that a mislabelled file is reported as lacking B.
    markers = ("B", "qweight")
    parts = ("B", "s", "workspace")

    def describe(self, stored: Stored) -> Header:
        tiles, _ = stored.size("B", WORDS)
        groups, n = stored.size("s", FLOATS)
        header = Header(n, 16 * tiles, self.scheme(stored, groups))
        if refusal := self.refusal(Layer(stored.name, stored.name, header), []):
            raise stored.error("B", f"holds {header.scheme} of [{n}, {header.k}]; Marlin {refusal}")
        return stored.expect_all(header, self.tensors(header))

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        return {"B": words(header.k // 16, 2 * header.n), "s": halves(header.groups, header.n)}

    def decode(self, stored: Stored, header: Header) -> Matrix:
        packed = Packed(stored.read("B"), stored.read("s"), None)
        return Matrix(MarlinLayout().unpack(packed, header.n, header.k, header.scheme))

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        if scheme not in (Scheme(4, 128), Scheme(4, -1)):
            return "takes symmetric 4 bits with group_size 128 or -1, and exact activations"
        return None

    @classmethod
    def shape_refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        n, k, _, act_order = layer.header
        if k % 128 or n % 256:
            return "needs an input width divisible by 128 and an output width divisible by 256"
        return "has no place for act-order" if act_order else None

    @classmethod
    def encode(cls, matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
        packed = MarlinLayout().pack(replace(matrix.affine, scales=fp16_scales(matrix.affine).t()))
        return {"B": packed.codes, "s": packed.scales}
