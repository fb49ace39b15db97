"""Between a transformers model's tensors and those of its checkpoint.

transformers renames, splits, joins, stacks and permutes tensors as it loads and saves; fused
experts, for one, are stored as a gate and an up matrix each. Rather than teach every such step to
packed weights, we send a probe through in each weight's place: two columns that number its rows.
What comes out says which rows of which weights make each result, and which way it faces.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import Affine
from qsubclass.diagnostics import listed
from qsubclass.formats.base import Matrix
from qsubclass.layouts import Scheme
from qsubclass.models.upstream import Conversions, is_obsolete
from qsubclass.storage.reading import CheckpointError, TensorFiles
from qsubclass.tensor.projections import merge_input_grids

_ROW_BITS = 32


def probe(first: int, n: int, experts: int | None, transposed: bool) -> Tensor:
    """A stand-in for matrix number `first`, of n rows, or for a stack numbered from there."""
    numbers = torch.arange(first, first + (experts or 1), device="cpu")[:, None, None]
    ids = (numbers << _ROW_BITS + 1) + torch.arange(2 * n, device="cpu").view(n, 2)
    ids = ids if experts else ids[0]
    return ids.mT if transposed else ids


class Rows(NamedTuple):
    """One matrix of a converted weight: row i is row `rows[i]` of matrix number `sources[i]`."""

    sources: Tensor
    rows: Tensor

    @property
    def numbers(self) -> list[int]:
        return sorted(set(self.sources.unique_consecutive().tolist()))


class Traced(NamedTuple):
    matrices: list[Rows]
    stacked: bool
    transposed: bool


def trace(name: str, converted: Tensor) -> Traced:
    """Read a probe that has been through the conversions."""
    for transposed in (False, True) if converted.dim() in (2, 3) else ():
        ids = converted.mT if transposed else converted
        if ids.shape[-1] == 2 and (ids[..., 0] | 1).equal(ids[..., 1]):
            rows = (ids[..., 0] >> 1).reshape(-1, ids.shape[-2])
            matrices = [Rows(one >> _ROW_BITS, one & (1 << _ROW_BITS) - 1) for one in rows]
            return Traced(matrices, ids.dim() == 3, transposed)
    raise ValueError(
        f"transformers stores {name!r} cut or reshaped along its inputs, which a quantized weight "
        "cannot follow. Leave that layer float, or use qsubclass.save and load_."
    )


def gather(wanted: Rows, read: Callable[[int], Matrix]) -> Matrix:
    """The wanted rows as one matrix, given a way to get each source by its number."""
    numbers = wanted.numbers
    matrices = [read(number) for number in numbers]
    affines = [matrix.affine for matrix in matrices]
    first, activations, grid = matrices[0]
    if len(affines) == 1 and wanted.rows.equal(torch.arange(len(first.codes), device="cpu")):
        return matrices[0]
    kinds = {(Scheme.of(a, x)._replace(symmetric=True), a.codes.shape[1]) for a, x, _ in matrices}
    orders = {None if a.g_idx is None else tuple(a.g_idx.tolist()) for a in affines}
    if len(kinds) > 1 or len(orders) > 1:
        raise ValueError("the matrices that it joins differ in scheme, input width or act-order")
    starts = torch.tensor([0, *(len(a.codes) for a in affines)], device="cpu").cumsum(0)
    which = torch.searchsorted(torch.tensor(numbers, device="cpu"), wanted.sources)
    index = (starts[which] + wanted.rows).to(first.codes.device)
    if grid is not None:
        grid = merge_input_grids([m.input_grid for m in matrices if m.input_grid is not None])
    return Matrix(Affine.cat(affines).map(lambda t: t.index_select(0, index)), activations, grid)


class Converter(Conversions):
    """Reads a checkpoint as the model's tensors. `unplaced` collects the keys that it lacks."""

    def __init__(self, model: Any, files: TensorFiles) -> None:
        super().__init__(model)
        self._files = files
        self.unplaced: list[str] = []

    def run(
        self, keys: Sequence[str], read: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor, str]]:
        """Yields the model's name, the tensor, and a key that it came from, one at a time."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(keys, key=self.key_order):
            name, pattern = self.rename(key)
            if name not in self.expected:
                self.unplaced.append(key)
            elif pattern is None:
                yield name, read(key), key
            else:
                groups.setdefault(name, []).append((key, pattern))
        for name, members in groups.items():
            first, sources = members[0][0], [(key, pattern, read(key)) for key, pattern in members]
            try:
                results = self.convert(name, sources)
            except (RuntimeError, ValueError, IndexError) as error:
                raise CheckpointError(
                    f"{self._files.path}: {first!r} and its siblings do not make up the model's "
                    f"{name!r}; one is missing or misshapen ({error})"
                ) from None
            yield from ((result, value, first) for result, value in results.items())


def unused(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that the model has no place for, such as a multi-token predictor's."""
    table = Conversions(model)
    return [k for k in keys if table.rename(k)[0] not in table.expected and not is_obsolete(k)]


def warn_of_unused(model: Any, files: TensorFiles, keys: Iterable[str]) -> None:
    if names := listed(unused(model, keys)):
        warnings.warn(
            f"{files.path}: a {type(model).__name__} does not use {names}, so what is saved of it "
            "will lack them",
            stacklevel=2,
        )


def module_names(key: str, experts: int | None) -> list[str]:
    """The prefixes under which the matrices of the checkpoint's tensor `key` are stored."""
    module = key.removesuffix(".weight")
    return [module] if experts is None else [f"{module}.{index}" for index in range(experts)]
