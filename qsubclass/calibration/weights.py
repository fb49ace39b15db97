"""The weights that the pass tracks, and the calls that use one as a linear map."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qsubclass.calibration.multitensor import lane_of, name_of, tensors_in, writes_first

_CASTS = {"to", "float", "half", "bfloat16", "double", "type", "type_as", "contiguous"}
_READS_METADATA = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


@dataclass(eq=False)
class Weight:
    """A parameter that holds `parts` linear maps, each an [N, K] matrix.

    The parts are the experts of a 3-D parameter, or equal blocks of a 2-D one's rows.
    """

    name: str
    tensor: Tensor
    parts: int = 1
    transposed: bool | None = False  # whether maps are stored as [K, N]; None: first use decides
    read: Callable[[], Tensor] | None = None  # gives the CPU values of a streamed (meta) `tensor`

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.read else self.tensor.device

    def matrix(self, part: int) -> Tensor:
        """A view of one map, [N, K]. For a streamed weight it has a shape but no values."""
        return self._part(self.tensor.detach(), part)

    def values(self, part: int) -> Tensor:
        """One map's values, [N, K]."""
        return self._part(self.read(), part) if self.read else self.matrix(part)

    def _part(self, stored: Tensor, part: int) -> Tensor:
        stored = stored[part] if stored.dim() == 3 else stored.chunk(self.parts)[part]
        return stored.T if self.transposed else stored


MatrixId = tuple[Weight, int]  # a weight, and one of its parts


class Product(NamedTuple):
    """One call that multiplies `x` by some parts of a weight. `x` may be a MultiTensor."""

    weight: Weight
    parts: range
    x: Tensor
    bias: Tensor | None = None
    ends: Tensor | None = None  # in a grouped_mm, where each expert's rows of x [rows, K] end
    stacked: bool = False  # whether x is [experts, rows, K]
    residual: Tensor | None = None  # what the result is about to be added to, if that is known

    @property
    def per_expert(self) -> bool:
        return self.stacked or self.ends is not None

    @property
    def matrices(self) -> list[MatrixId]:
        return [(self.weight, part) for part in self.parts]

    def lane(self, lane: int) -> "Product":
        """The product of one lane, with its own copy of `ends`, on the CPU."""
        x, bias, ends, residual = lane_of((self.x, self.bias, self.ends, self.residual), lane)
        if ends is not None:
            ends = ends.to("cpu", copy=True)
        return self._replace(x=x, bias=bias, ends=ends, residual=residual)

    def rows(self, part: int) -> slice:
        """Which rows of one lane's flattened x this part multiplies."""
        if self.stacked:
            return slice(part * self.x.shape[1], (part + 1) * self.x.shape[1])
        if self.ends is not None:
            return slice(int(self.ends[part - 1]) if part else 0, int(self.ends[part]))
        return slice(None)


class WeightTracker:
    """Recognizes the weights among an op's arguments, through views and casts."""

    def __init__(self, weights: list[Weight]) -> None:
        # Each view or cast maps to its weight and to the equal view of the parameter itself.
        self._derived = WeakIdKeyDictionary()
        self._parameters = {id(weight.tensor): weight for weight in weights}
        self.other_uses: dict[Weight, str] = {}  # the first op, products aside, that read each
        self.writes: dict[Weight, str] = {}  # the first op that changed each

    def find(self, tensor: Any) -> tuple[Weight, Tensor] | None:
        if weight := self._parameters.get(id(tensor)):
            return weight, tensor
        return self._derived.get(tensor) if isinstance(tensor, Tensor) else None

    def product(self, func: Callable, args: tuple, kwargs: dict) -> Product | None:
        """The call as a Product, if it multiplies by a weight."""
        name = name_of(func).partition(".")[0]
        if name in ("linear", "mm", "matmul", "bmm"):
            names: tuple[str, ...] = ("input", "weight", "bias")
        elif name == "addmm":
            names = ("bias", "input", "weight")
        elif "grouped_mm" in name:
            names = ("input", "weight", "offs", "bias")
        else:
            return None
        given = dict(zip(names, args, strict=False))
        given |= {key: value for key, value in kwargs.items() if value is not None}
        found = self.find(given.get("weight"))
        if found is None or not given.keys() <= set(names) or self.find(given["input"]):
            return None
        weight, view = found
        if view.dim() < 2 or weight in self.writes:
            return None
        parts = _locate(weight, view if name == "linear" else view.mT)
        if parts is None:
            return None
        x, ends = given["input"], given.get("offs")
        stacked = view.dim() == 3 and ends is None
        if stacked and (x.dim() != 3 or x.shape[0] != weight.parts):
            return None
        if ends is not None and (x.dim() != 2 or given.get("bias") is not None):
            return None
        return Product(weight, parts, x, given.get("bias"), ends, stacked)

    def is_left_product(self, func: Callable, args: tuple, kwargs: dict) -> bool:
        """Whether the call is W @ x, for a weight W [N, K] and x [..., K, T]."""
        if name_of(func) not in ("mm", "matmul") or kwargs or len(args) != 2:
            return False
        return self.find(args[0]) is not None and args[0].dim() == 2 and args[1].dim() >= 2

    def rescaling(self, func: Callable, args: tuple, kwargs: dict) -> tuple[Weight, float] | None:
        """The weight and the factor, if the call multiplies all of it by a power of two, in place.

        A packed weight takes that exactly.
        """
        name = name_of(func)
        if name not in ("mul_", "div_") or kwargs or type(args[-1]) not in (int, float):
            return None
        found = self.find(args[0])
        if found is None or args[0].numel() != found[0].tensor.numel():
            return None
        if abs(math.frexp(args[1])[0]) != 0.5:
            return None
        if not _aliases(args[0].detach(), found[0].tensor):  # a cast is the forward's own
            return None
        return found[0], args[1] if name == "mul_" else 1 / args[1]

    def record(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        """Note the views and casts of a weight that an op made, or that it read one."""
        outputs, name = list(tensors_in(result)), name_of(func)
        if args and writes_first(func) and (found := self.find(args[0])):
            self.writes.setdefault(found[0], name)
        if not outputs or name.startswith("new_") or name.endswith("_like"):
            return
        for index, tensor in enumerate(tensors_in((args, kwargs))):
            if not (found := self.find(tensor)):
                continue
            weight, view = found
            if index == 0 and name in _CASTS:
                views = [view]
            elif index == 0 and all(_aliases(output, tensor) for output in outputs):
                again = result if view is tensor else func(view, *args[1:], **kwargs)
                views = [out.detach() for out in tensors_in(again)]
            else:
                if name not in _READS_METADATA:
                    self.other_uses.setdefault(weight, name)
                continue
            for output, equal in zip(outputs, views, strict=True):
                if output is not tensor:
                    self._derived[output] = (weight, equal)


def _aliases(a: Tensor, b: Tensor) -> bool:
    return type(a) is Tensor and not a.is_sparse and a.untyped_storage() is b.untyped_storage()


def _locate(weight: Weight, view: Tensor) -> range | None:
    """Which parts of the weight `view` is. The first match decides `weight.transposed`."""
    if not _aliases(view.detach(), weight.tensor):
        return None
    for transposed in (False, True) if weight.transposed is None else (weight.transposed,):
        if parts := _matching_parts(replace(weight, transposed=transposed), view):
            weight.transposed = transposed
            return parts
    return None


def _matching_parts(weight: Weight, view: Tensor) -> range | None:
    """`view` may be all experts [parts, N, K], one expert [N, K] or blocks of rows [c · N, K]."""
    first = weight.matrix(0)
    n, k = first.shape
    if weight.tensor.dim() == 3:
        step = weight.tensor.stride(0)  # from one part to the next, in the storage
        count = weight.parts if view.dim() == 3 else 1
        shape = (count, n, k) if view.dim() == 3 else (n, k)
    else:
        step = weight.tensor.stride(0) * n
        count = view.shape[0] // n
        shape = (count * n, k)
    start, rest = divmod(int(view.storage_offset() - first.storage_offset()), step or 1)
    if view.shape != shape or rest or start < 0 or start + count > weight.parts:
        return None
    # From the last axis on. An axis of size 1 may have any stride.
    axes = zip((k, n, count), view.stride()[::-1], (*first.stride()[::-1], step), strict=False)
    if any(size != 1 and actual != expected for size, actual, expected in axes):
        return None
    return range(start, start + count)


def result_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a product with x, under whatever autocast is on."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
