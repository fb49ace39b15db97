"""A tensor that stands for several, so that one forward serves several batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class LanesDiverge(ValueError):
    """One run of some Python code cannot serve every lane of a MultiTensor."""


class MultiTensor(Tensor):
    """One tensor a batch (a lane). Any torch function on it runs once a lane.

        model(MultiTensor([a, b])).values == [model(a), model(b)]

    A plain tensor, or a MultiTensor of one lane, is given to every lane. Where the lanes would
    need different Python values (a shape, the outcome of an `if`), or would all write into one
    plain tensor, the call raises a ValueError. `quantize_` runs such lanes separately instead.
    """

    values: list[Tensor]  # type: ignore[assignment]

    def __new__(cls, tensors: Tensor | Iterable[Tensor]) -> "MultiTensor":
        values = _lanes_of(tensors)
        if not values:
            raise ValueError("a MultiTensor needs at least one tensor")
        self = Tensor._make_wrapper_subclass(
            cls, values[0].shape, dtype=values[0].dtype, device=values[0].device
        )
        self.values = values
        return self

    def __init__(self, tensors: Tensor | Iterable[Tensor]) -> None:
        """`__new__` does the work: `tensors` may be an iterator that it has used up."""

    @property
    def count(self) -> int:
        """The number of lanes."""
        return len(self.values)

    def add_tensors(self, *tensors: Tensor | Iterable[Tensor]) -> "MultiTensor":
        """Append lanes: tensors, sequences of them or other MultiTensors. Returns self."""
        self.values.extend([lane for item in tensors for lane in _lanes_of(item)])
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        shapes = ", ".join(dict.fromkeys(str(list(lane.shape)) for lane in self.values))
        return f"MultiTensor(count={self.count}, shapes={shapes}, dtype={self.values[0].dtype})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return MultiTensor, (self.values,)

    def __deepcopy__(self, memo: dict) -> "MultiTensor":
        return MultiTensor(lane.detach().clone() for lane in self.values)

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return map_lanes(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return map_lanes(func, args, kwargs or {})


def _lanes_of(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, MultiTensor):
        return list(tensors.values)
    if isinstance(tensors, Tensor):
        return [tensors]
    if isinstance(tensors, str) or not isinstance(tensors, Iterable):
        raise TypeError(f"a MultiTensor holds tensors, not {type(tensors).__name__}")
    return [lane for item in tensors for lane in _lanes_of(item)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, dicts and slices, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(tuple(value.values()))
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def lane_of(value: Any, lane: int) -> Any:
    """`value`, with each MultiTensor in it replaced by one of its lanes."""
    if isinstance(value, MultiTensor):
        return value.values[lane if len(value.values) > 1 else 0]
    if type(value) in (tuple, list):
        return type(value)([lane_of(item, lane) for item in value])
    if type(value) is dict:
        return {key: lane_of(item, lane) for key, item in value.items()}
    if type(value) is slice:
        return slice(*lane_of((value.start, value.stop, value.step), lane))
    if isinstance(value, tuple | list | dict):
        return pytree.tree_map_only(MultiTensor, lambda item: lane_of(item, lane), value)
    return value


def lane_count(tensors: Iterable[Tensor]) -> int:
    """How many lanes the MultiTensors among `tensors` have; 0 if there is none."""
    counts = {len(tensor.values) for tensor in tensors if isinstance(tensor, MultiTensor)}
    if len(counts - {1}) > 1:
        raise ValueError(
            f"MultiTensors of {' and '.join(map(str, sorted(counts - {1})))} lanes cannot meet in "
            "one call: give each the same number of lanes, or one"
        )
    return max(counts, default=0)


def _call(func: Callable, args: tuple, kwargs: dict) -> Any:
    return func(*args, **kwargs)


def map_lanes(func: Callable, args: tuple, kwargs: dict, call: Callable = _call) -> Any:
    """Run `call(func, args, kwargs)` once a lane, and gather the results."""
    tensors = list(tensors_in((args, kwargs)))
    count = lane_count(tensors)
    if count == 0:
        return call(func, lane_of(args, 0), lane_of(kwargs, 0))
    name = getattr(func, "__name__", str(func))
    common = [lane_of(t, 0) for t in tensors if count > 1 and lane_count([t]) <= 1]
    written = [kwargs.get("out"), args[0] if args and writes_first_argument(name) else None]
    if common and any(lane_count([t]) <= 1 for t in tensors_in(written)):
        raise _shared_write(name)
    versions = [version(tensor) for tensor in common]
    results = []
    for lane in range(count):
        results.append(call(func, lane_of(args, lane), lane_of(kwargs, lane)))
        if lane == 0 and versions != [version(tensor) for tensor in common]:
            raise _shared_write(name)
    return _gather(results, name, tensors, common)


def version(tensor: Tensor) -> int | None:
    """How often a tensor has been written in place, if it keeps count."""
    return None if tensor.is_inference() else tensor._version


@cache
def writes_first_argument(name: str) -> bool:
    """Whether the schema of the torch function of this name marks its first tensor as written."""
    if name == "__setitem__":
        return True
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name.partition('.')[0]}")
    firsts = [schema.arguments[0] for schema in schemas if schema.arguments]
    return any(
        isinstance(first.type, torch.TensorType)
        and not first.kwarg_only
        and first.alias_info is not None
        and first.alias_info.is_write
        for first in firsts
    )


def _shared_write(name: str) -> LanesDiverge:
    return LanesDiverge(
        f"{name} would write every lane of a MultiTensor into one tensor; make that tensor a "
        "MultiTensor too, with a copy for each lane"
    )


def _gather(results: list, name: str, inputs: list[Tensor], common: list[Tensor]) -> Any:
    first = results[0]
    if all(isinstance(result, Tensor) for result in results):
        return _gather_tensors(results, name, inputs, common)
    if any(True for _ in tensors_in(first)):
        flat = [pytree.tree_flatten(result) for result in results]
        if all(spec == flat[0][1] for _, spec in flat):
            columns = zip(*(leaves for leaves, _ in flat), strict=True)
            leaves = [_gather(list(column), name, inputs, common) for column in columns]
            return pytree.tree_unflatten(leaves, flat[0][1])
    elif all(_same(result, first) for result in results[1:]):
        return first
    what = "an attribute" if name == "__get__" else name
    raise LanesDiverge(
        f"{what} differs between the lanes of a MultiTensor, so one run of this code cannot serve "
        "them all; run it on each of `.values`"
    )


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (a == b) is True


def _gather_tensors(results: list, name: str, inputs: list[Tensor], common: list[Tensor]) -> Tensor:
    first = results[0]
    for tensor in inputs:  # an in-place op returns the very tensor that it was given
        if lane_of(tensor, 0) is first and all(
            lane_of(tensor, lane) is result for lane, result in enumerate(results)
        ):
            return tensor
    # A view of a tensor that all lanes share must stay plain, or a write to it would go unseen.
    if first._base is not None and any(first._base is t or first._base is t._base for t in common):
        if all(result.is_set_to(first) for result in results):
            return first
        raise LanesDiverge(f"{name} gives each lane of a MultiTensor its own view of one tensor")
    return MultiTensor(results)
