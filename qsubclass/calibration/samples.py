"""What an observer is given: the rows that each batch sends through a matrix."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.calibration import tokens
from qsubclass.calibration.forward import Forward
from qsubclass.calibration.weights import MatrixId, Product

Calls = dict[int, tuple[Forward, Product]]  # by batch: its forward, and its lane of a product

_MAX_STRAYS, _SEQUENCES_A_STRAY, _STANDS_OUT = 4, 4, 5.0


class Sample(NamedTuple):
    """The rows that one batch sends through one matrix: float32, finite, without padding."""

    batch: int
    inputs: Tensor  # [T, K], in the model as quantized so far
    reference: Tensor | None = None  # [T, K], the same tokens in the float model, if they pair up
    stream: Tensor | None = None  # [T, N], the residual that the output is added to
    reference_stream: Tensor | None = None  # [T, N], the same in the float model
    positions: Tensor | None = None  # int64 [T], of the tokens in their sequences, where known
    shrink: Tensor | None = None  # [T] on the CPU: under 1 for stray outliers, if there are any

    def weighted(self, by_position: Mapping[int, float]) -> "Sample":
        """For a Hessian: tokens at these positions count so many times, and strays as others do."""
        roots = self.shrink
        if by_position and self.positions is not None:
            roots = torch.ones(len(self.inputs), device="cpu") if roots is None else roots.clone()
            for position, weight in by_position.items():
                roots[self.positions == position] *= weight**0.5
        if roots is None:
            return self
        roots = roots.to(self.inputs.device)[:, None]
        return Sample(self.batch, *(t if t is None else t * roots for t in self[1:5]))  # type: ignore[arg-type]


def samples(
    matrix: MatrixId, calls: Calls, references: Calls, device: torch.device
) -> Iterator[Sample]:
    """One batch at a time, so that only one is on the device."""
    shrink = _shrink_strays(calls, matrix[1])
    for batch in sorted(calls):
        inputs, residual, numbers = _real_rows(*calls[batch], matrix[1], batch, device)
        sample = Sample(batch, inputs)
        if batch in references:
            x, float_residual, theirs = _real_rows(*references[batch], matrix[1], batch, device)
            if torch.equal(numbers, theirs):
                sample = Sample(batch, inputs, x)
                if residual is not None and float_residual is not None:
                    sample = Sample(batch, inputs, x, residual, float_residual)
        if len(inputs):
            yield sample._replace(positions=_positions(calls[batch][1]), shrink=shrink.get(batch))


def _positions(product: Product) -> Tensor | None:
    positions = None if product.per_expert else tokens.positions(product.x)
    return None if positions is None else positions[tokens.token_numbers(product.x) >= 0]


def _shrink_strays(calls: Calls, part: int) -> dict[int, Tensor]:
    """By batch, factors [T] that bring a few rows that dwarf all others down to their size.

    A solver would spoil every other row to fit one of those. Outliers that come with most
    sequences, as a language model's first token does, are real, and stay.
    """
    norms, sequences = {}, 0
    for batch in sorted(calls):
        inputs, residual, _ = _real_rows(*calls[batch], part, batch, None)
        sizes = inputs.norm(dim=1)
        norms[batch] = torch.stack([sizes, sizes if residual is None else residual.norm(dim=1)])
        positions = _positions(calls[batch][1])
        sequences += len(inputs) if positions is None else int((positions == 0).sum())
    strays = min(_MAX_STRAYS, sequences // _SEQUENCES_A_STRAY)
    if not strays:
        return {}
    usual = torch.cat(list(norms.values()), 1).topk(strays + 1).values[:, -1:]
    shrink = {}
    for batch, own in norms.items():
        stray = (own > _STANDS_OUT * usual) & (usual > 0)
        if stray.any():
            shrink[batch] = (usual / own).where(stray, 1).amin(0).cpu()
    return shrink


def _real_rows(
    forward: Forward, product: Product, part: int, batch: int, device: torch.device | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """A lane's inputs [T, K] and residual [T, N] without padding, and their tokens' numbers [T]."""
    weight, x = product.weight, product.x
    k = weight.matrix(part).shape[1]
    if x.shape[-1:] != (k,):
        raise ValueError(
            f"{weight.name!r} takes {k} features, but calibration batch {batch} gives it a tensor "
            f"of shape {list(x.shape)}"
        )
    span = product.rows(part)
    numbers = tokens.token_numbers(x)[span]
    real = numbers != tokens.PADDING

    def rows(tensor: Tensor) -> Tensor:
        values = forward.offloader.read(tensor).detach().reshape(-1, tensor.shape[-1])[span]
        return (values if real.all() else values[real]).to(device).float()

    inputs, residual = rows(x), None if product.residual is None else rows(product.residual)
    if not inputs.sum().isfinite() and not inputs.isfinite().all():
        culprit, where = forward.overflow, f"the input of {weight.name!r}"
        if culprit and culprit[1] == batch:
            where = f"the output of {culprit[0].name!r}, and so {where},"
        raise not_finite(where, batch)
    if residual is not None and not residual.sum().isfinite():
        residual = None
    return inputs, residual, numbers[real]


def not_finite(where: str, batch: int) -> ValueError:
    return ValueError(
        f"{where} is not finite (NaN or infinity) in calibration batch {batch}: check that batch, "
        "or, if a float16 model overflows, load it in bfloat16 or float32"
    )
