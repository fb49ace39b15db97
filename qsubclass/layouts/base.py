"""What a layout is: an order for the bits, and the op that multiplies by them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from qsubclass.affine import Affine, round_activations
from qsubclass.diagnostics import warn_once
from qsubclass.kernels.lookup import define_embedding
from qsubclass.kernels.ops import define_linear
from qsubclass.layouts import plain_products
from qsubclass.number_types import TYPES
from qsubclass.rotation import BLOCKS

Activations = Literal["int8", "int8_static", "fp8", "fp8_static", "nvfp4"] | None
ACTIVATIONS = (None, "int8", "int8_static", "fp8", "fp8_static", "nvfp4")
CALIBRATED = ("int8_static", "fp8_static", "nvfp4")
"""The activations that have a grid, which calibration finds"""
SMALL_FLOATS = ("fp8", "fp8_static", "nvfp4")
"""Those that the tensor rounds, so that a layout need know nothing of them"""


class Scheme(NamedTuple):
    """Everything about a quantized weight but its shape and its values."""

    bits: int
    group_size: int
    symmetric: bool = True
    activations: Activations = None
    type: str | None = None
    """The name of a number type; None for plain integers"""
    rotation: int | None = None
    """The block of the Hadamard matrix that the inputs go through, if they do"""

    @classmethod
    def of(cls, affine: Affine, activations: Activations = None) -> "Scheme":
        type, block = affine.type and affine.type.name, affine.rotation and affine.rotation.block
        return cls(affine.bits, affine.group_size, affine.symmetric, activations, type, block)  # type: ignore[arg-type]

    @property
    def is_wide(self) -> bool:
        """Whether the weight is more than (q - z) * s."""
        return self.type is not None or self.rotation is not None

    def cut_refusal(self, column: int) -> str | None:
        """Why a type or a rotation does not let the inputs be cut before this column."""
        if self.rotation and column % self.rotation:
            fix = f"rotate={column & -column}" if column & -column in BLOCKS else "rotate=False"
            return f"cut through the rotation's blocks of {self.rotation}: quantize with {fix}"
        if self.type and (block := TYPES[self.type].block) > 0 and column % block:
            return f"cut through {self.type}'s blocks of {block}: quantize to a type such as iq4_nl"
        return None

    def stated(self) -> dict[str, Any]:
        """The fields by name, without `type` and `rotation` where there are none."""
        fields = self._asdict().items()
        return {k: v for k, v in fields if v is not None or k not in ("type", "rotation")}


class Packed(NamedTuple):
    """A weight's tensors, in one layout's order. `zeros` is None when symmetric."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed._make(None if part is None else fn(part) for part in self)


@dataclass(frozen=True)
class Layout(ABC):
    """A frozen value that says how a weight is stored. Subclasses use `@register_layout`.

    `pack` and `unpack` are plain PyTorch that never branches on values, so they also run on meta
    tensors and in a traced graph. They see consecutive groups only: the tensor sorts act-order
    columns first.
    """

    name: ClassVar[str]
    op: ClassVar[OpOverload]
    embedding_op: ClassVar[OpOverload]
    block_rows: ClassVar[int | None] = None
    """If the first axis of every packed tensor counts blocks of this many rows, their number.
    Slices on block boundaries are then views, and a lookup unpacks only the blocks it needs."""
    holds_types: ClassVar[bool] = False
    """Whether `pack` and `unpack` know the number types. Otherwise they see only plain integers."""

    def objection(self, scheme: Scheme) -> str | None:
        """`refusal`, for any scheme. The tensor can rotate inputs, and round them to floats."""
        if scheme.type and not self.holds_types:
            return "takes only plain integers"
        activations = None if scheme.activations in SMALL_FLOATS else scheme.activations
        return self.refusal(scheme._replace(activations=activations, rotation=None))

    @abstractmethod
    def refusal(self, scheme: Scheme) -> str | None:
        """What this layout takes instead, if it cannot hold the scheme; otherwise None."""

    @abstractmethod
    def pack(self, affine: Affine) -> Packed:
        """Contiguous tensors that hold `affine` exactly, padded as the kernel needs."""

    @abstractmethod
    def unpack(self, packed: Packed, n: int, k: int, scheme: Scheme) -> Affine:
        """The inverse of `pack`, for an [n, k] weight."""

    def unpack_rows(self, packed: Packed, rows: Tensor, n: int, k: int, scheme: Scheme) -> Affine:
        """The given rows of an [n, k] weight, for a lookup. `rows` is int64 [R], each in 0..n-1."""
        height, count = self.block_rows, rows.shape[0]
        if height is None:
            warn_once(
                f"{type(self).__name__} has neither `block_rows` nor `unpack_rows`, so each lookup "
                "unpacks the whole table. The results are right, but slow."
            )
            return self.unpack(packed, n, k, scheme).map(lambda t: t.index_select(0, rows))
        block = rows if height == 1 else rows // height
        blocks = packed.map(lambda part: part.index_select(0, block))
        affine = self.unpack(blocks, count * height, k, scheme)
        if height == 1:
            return affine
        places = torch.arange(count, device=rows.device) * height + rows % height
        return affine.map(lambda t: t.index_select(0, places))

    def __deepcopy__(self, memo: object) -> "Layout":
        # Dynamo compares a copy of each weight's layout on every call; identity makes that cheap.
        return self

    @classmethod
    def reference_linear(
        cls,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bias: Tensor | None,
        input_grid: Tensor | None,
        n: int,
        bits: int,
        group_size: int,
        int8_inputs: bool,
        product: Callable[..., Tensor] = plain_products.dequantized,
    ) -> Tensor:
        """What `op` computes, in plain PyTorch: the export decomposition, and the fallback."""
        packed, scheme = Packed(codes, scales, zeros), Scheme(bits, group_size, zeros is None)
        inputs = round_activations(x, group_size, input_grid) if int8_inputs else x.float()
        unpack = partial(cls().unpack, packed, n, x.shape[-1], scheme)
        return product(inputs, packed, unpack, bias).to(x.dtype)

    @classmethod
    def reference_embedding(
        cls,
        indices: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        n: int,
        k: int,
        bits: int,
        group_size: int,
        dtype: torch.dtype,
    ) -> Tensor:
        """Rows of the weight, in plain PyTorch: what `embedding_op` computes, for any layout."""
        # PyTorch's own lookup refuses a bad index, even one that would fall in a layout's padding.
        rows = F.embedding(indices, torch.arange(n, device=codes.device)[:, None]).flatten()
        scheme = Scheme(bits, group_size, zeros is None)
        affine = cls().unpack_rows(Packed(codes, scales, zeros), rows, n, k, scheme)
        return affine.dequantize(dtype).reshape(*indices.shape, k)


LAYOUTS: dict[str, type[Layout]] = {}

L = TypeVar("L", bound=type[Layout])


def register_layout(name: str) -> Callable[[L], L]:
    """Class decorator: defines the op `qsubclass::<name>_linear`. Saved tensors carry `name`."""

    def register(cls: L) -> L:
        if name in LAYOUTS:
            raise ValueError(f"the layout name {name!r} is taken by {LAYOUTS[name].__name__}")
        cls.name = name
        cls.op = define_linear(name, partial(cls.reference_linear, product=plain_products.fastest))
        cls.embedding_op = define_embedding(name, cls.reference_embedding)
        LAYOUTS[name] = cls
        return cls

    return register
