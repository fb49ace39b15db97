"""AWQ GEMM checkpoints: 4 bits, packed along N in the order 0, 2, 4, 6, 1, 3, 5, 7.

qweight: int32 [K, N/8]. qzeros: int32 [G, N/8], the true zero points. scales: float16 [G, N].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.bits import pack_bits
from qsubclass.formats import joined
from qsubclass.formats.base import (
    FolderFormat,
    Header,
    Layer,
    Matrix,
    Slot,
    Stored,
    fp16_scales,
    halves,
    words,
)
from qsubclass.formats.settings import Settings
from qsubclass.layouts import Scheme
from qsubclass.storage.reading import WORDS


class Awq(FolderFormat):
    name = "awq"
    methods = ("awq",)
    scales_activations = True
    markers = ("qweight", "qzeros")
    parts = (*markers, "scales")

    def configure(self, settings: Settings) -> None:
        if str(settings.get("backend")).lower() == "llm-awq":
            raise settings.error("backend 'llm-awq' is not supported; only AWQ GEMM is")
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ("gemm",), "gemm")
        self._scheme = Scheme(settings.choice("bits", (4,), 4), settings.group_size() or 128, False)

    def describe(self, stored: Stored) -> Header:
        k, width = stored.size("qweight", WORDS)
        header = Header(8 * width, k, self._scheme)
        return stored.expect_all(header, self.tensors(header))

    @classmethod
    def tensors(cls, header: Header) -> dict[str, Slot]:
        n, k, groups = header.n, header.k, header.groups
        codes, zeros = words(k, n // 8), words(groups, n // 8)
        return {"qweight": codes, "scales": halves(groups, n), "qzeros": zeros}

    def decode(self, stored: Stored, header: Header) -> Matrix:
        codes, zeros = _unpack(stored.read("qweight")), _unpack(stored.read("qzeros"))
        return Matrix(stored.affine(header.scheme, codes, stored.read("scales").t(), zeros))

    @classmethod
    def scheme_refusal(cls, scheme: Scheme) -> str | None:
        if scheme.bits != 4 or scheme.activations:
            return "takes 4 bits, with exact activations"
        return None

    @classmethod
    def shape_refusal(cls, layer: Layer, layers: Sequence[Layer]) -> str | None:
        n, k, scheme, act_order = layer.header
        if scheme.group_size != layers[0].header.scheme.group_size:
            return f"has one group size for the whole model, and {layers[0].name!r} has another"
        if k % scheme.group_size or n % 8:
            return "needs an input width divisible by the group size, and an output width by 8"
        return "has no place for act-order" if act_order else None

    @classmethod
    def encode(cls, matrix: Matrix, dtype: torch.dtype) -> dict[str, Tensor]:
        affine = matrix.affine
        codes, zeros = _pack(affine.codes), _pack(affine.zeros)
        return {"qweight": codes, "qzeros": zeros, "scales": fp16_scales(affine)}

    @classmethod
    def config(
        cls, encoded: dict[Layer, dict[str, Tensor]], float_modules: list[str]
    ) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": next(iter(encoded)).header.scheme.group_size,
            "zero_point": True,
            "modules_to_not_convert": joined.with_joined_names(float_modules, encoded) or None,
            **({"lm_head": True} if any(layer.kind == "head" for layer in encoded) else {}),
        }


def _pack(values: Tensor) -> Tensor:
    """uint8 [N, C] to int32 [C, N/8]."""
    slots = values.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)
    return pack_bits(slots.t(), 4)


def _unpack(packed: Tensor) -> Tensor:
    """int32 [C, N/8] to uint8 [N, C]. Transposing words is cheaper than transposing values."""
    columns = packed.t().contiguous()
    values = packed.new_empty((len(columns), 8, len(packed)), dtype=torch.uint8)
    for slot, row in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        values[:, row] = columns >> 4 * slot
    return values.bitwise_and_(15).flatten(0, 1)


class ScaledActivation(nn.Module):
    """An activation whose output AWQ divides by `scales`, where no weight could absorb them."""

    def __init__(self, act: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(torch.empty(width, dtype=dtype, device="meta"), False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales
