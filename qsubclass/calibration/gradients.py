"""One backward pass through the float model: how much each weight's outputs matter.

An error D in a matrix costs ½·mean((gᵀ·D·x)²), where g is the gradient at its output. For a model
with logits that is KL divergence, and g comes from labels that the model itself samples. For any
other it is the outputs' relative squared error, and g comes from random signs.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qsubclass.calibration import tokens
from qsubclass.calibration.batches import Batch, copied
from qsubclass.calibration.multitensor import tensors_in
from qsubclass.calibration.offload import OffloadBudget, saved_within, trim_heap
from qsubclass.calibration.settings import settings_kept
from qsubclass.calibration.state import Sandbox, eagerly
from qsubclass.calibration.upstream import attention_body
from qsubclass.calibration.weights import MatrixId, Product, Weight, WeightTracker
from qsubclass.kernels import dense

_MIXES = 8
_STANDS_OUT, _MOST, _LEAST_SEQUENCES = 8.0, 512.0, 3


@dataclass
class Gradient:
    """Sums of g² at one matrix's output, over real tokens."""

    by_output: Tensor  # [N]
    tokens: int = 0
    by_position: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # positions, and ‖g‖²
    mixed: dict[int, list[Tensor]] = field(default_factory=dict)
    """By batch, for each use: [T, _MIXES], each token's g times the same few random signs"""

    def token_weights(self) -> dict[int, float]:
        """The positions whose gradient is many times the usual one, and how many times.

        Every token attends to the first, for one. A single token's gradient is too noisy to weigh
        it by, so this takes the geometric mean over the sequences.
        """
        if not self.by_position:
            return {}
        positions, squares = map(torch.cat, zip(*self.by_position, strict=True))
        counts = positions.bincount()
        logs = positions.bincount(squares.clamp(min=1e-30).log()) / counts
        usual = (counts >= _LEAST_SEQUENCES) & (logs > math.log(1e-29))
        if not usual.any():
            return {}
        ratios = (logs - logs[usual].median()).exp().clamp(max=_MOST)
        chosen = (usual & (ratios >= _STANDS_OUT)).nonzero()[:, 0].tolist()
        return {position: 2.0 ** round(math.log2(ratios[position])) for position in chosen}

    def of_a_token(self, weighted: Iterable[int]) -> Tensor:
        """[N]: the mean g² of the tokens at other positions than those."""
        mean = self.by_output / max(self.tokens, 1)
        if not (weighted := list(weighted)):
            return mean
        positions, squares = map(torch.cat, zip(*self.by_position, strict=True))
        return mean * squares[~torch.isin(positions, torch.tensor(weighted))].mean() / mean.sum()


@dataclass
class Gradients:
    products: dict[MatrixId, Gradient] = field(default_factory=dict)
    lookups: dict[Weight, Tensor] = field(default_factory=dict)  # [rows]: the sum of ‖g‖² at each
    other_uses: dict[Weight, str] = field(default_factory=dict)  # as the tracker finds them
    outputs: int = 0  # rows of the model's output, over which a cost is a mean


def measure_gradients(
    model: nn.Module,
    batches: Iterable[Batch],
    weights: list[Weight],
    device: torch.device | None,
    budget: OffloadBudget,
) -> Gradients:
    """Leaves the model as it was. Raises RuntimeError if it has no gradient."""
    mode = _Recorder(weights, device)
    home = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    with eagerly(model), settings_kept(), torch.enable_grad():
        for batch in batches:
            args, kwargs = copied((batch.args, batch.kwargs), home)
            tokens.tag_inputs(replace(batch, args=args, kwargs=kwargs).named(model), False)
            torch.default_generator.manual_seed(batch.index)
            # A new one each time: a buffer that is written in place joins this batch's graph.
            sandbox = mode.sandbox = Sandbox(model)
            mode.batch = batch.index
            with sandbox.entered(sandbox.fork()), saved_within(budget):
                with mode:
                    result = model.get_submodule(batch.entry)(*args, **kwargs)
                outputs, seeds, rows = _seeds(result, generator)
                torch.autograd.grad(outputs, mode.source, seeds)
            mode.found.outputs += rows
            del result, outputs, seeds
            trim_heap()
    sums = [*(g.by_output for g in mode.found.products.values()), *mode.found.lookups.values()]
    if not all(total.isfinite().all() for total in sums) or not any(map(Tensor.any, sums)):
        raise RuntimeError("its gradient is zero or not finite")
    return mode.found


@torch.no_grad()
def _seeds(result: Any, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor], int]:
    """The outputs to differentiate, their gradients, and how many rows these stand for."""
    logits = result.get("logits") if isinstance(result, dict) else getattr(result, "logits", None)
    is_distribution = isinstance(logits, Tensor) and logits.shape[-1] > 1
    leaves: Any = [logits] if is_distribution else tensors_in(result)
    outputs = [leaf for leaf in leaves if leaf.requires_grad and leaf.dim()]
    if not outputs:
        raise RuntimeError("none of its outputs has a gradient")
    masks = [(tokens.token_numbers(y) != tokens.PADDING).to(y.device)[:, None] for y in outputs]
    seeds, rows = [], int(masks[0].sum())
    for output, real in zip(outputs, masks, strict=True):
        y = output.flatten(0, -2).float() if output.dim() > 1 else output[None].float()
        if is_distribution:
            seed = y.softmax(-1)
            levels = torch.rand(len(y), 1, generator=generator, device="cpu").to(y.device)
            labels = torch.searchsorted(seed.cumsum(-1), levels).clamp_(max=y.shape[1] - 1)
            seed.scatter_add_(1, labels, torch.full_like(levels, -1))
        else:
            signs = torch.randint(2, y.shape, generator=generator, device="cpu").to(y) * 2 - 1
            seed = signs * math.sqrt(2 * rows) / y.where(real, 0).norm().clamp(min=1e-30)
        seeds.append(seed.masked_fill_(~real, 0).view(output.shape).to(output.dtype))
    return outputs, seeds, rows


class _Recorder(TorchFunctionMode):
    """Makes the products itself, so that autograd keeps neither their inputs nor their weights."""

    sandbox: Sandbox
    batch: int

    def __init__(self, weights: list[Weight], device: torch.device | None) -> None:
        super().__init__()
        self._tracker, self._device = WeightTracker(weights), device
        self.found = Gradients(other_uses=self._tracker.other_uses)
        self.source = torch.zeros((), device="cpu", requires_grad=True)  # all depends on it

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, tracker = kwargs or {}, self._tracker
        if func is F.multi_head_attention_forward:
            with self:
                return attention_body()(*args, **kwargs)
        if func == Tensor.device.__get__ and (found := tracker.find(args[0])):  # type: ignore[attr-defined]
            return found[0].device
        if product := tracker.product(func, args, kwargs):
            result = self._multiply(product)
            tokens.inherit(result, product.x)
            return result
        self.sandbox.before_op(func, args)
        result = func(*args, **kwargs)
        if func is F.embedding and (found := tracker.find(args[1])):
            result = result.detach() + self.source.to(result)
            result.register_hook(lambda g: self._add_lookup(found[0], args[0], g))
        tokens.propagate(func, args, kwargs, result, True)
        tracker.record(func, args, kwargs, result)
        return result

    def _multiply(self, product: Product) -> Tensor:
        x, numbers = product.x, tokens.token_numbers(product.x)
        rows, positions = x.reshape(-1, x.shape[-1]), tokens.positions(x)
        results = []
        for matrix in product.matrices:
            span = product.rows(matrix[1])
            y = _Frozen.apply(rows[span], self.source, matrix, self._device or matrix[0].device)
            real = numbers[span] != tokens.PADDING
            at = None if positions is None or product.per_expert else positions[real]
            sizes = rows[span].detach().float().norm(dim=1)[real.to(x.device)]
            y.register_hook(partial(self._add, matrix, real.to(x.device), sizes, at))
            results.append(y)
        y = torch.cat(results, 0 if product.per_expert else 1)
        if len(y) < len(rows):
            y = F.pad(y, (0, 0, 0, len(rows) - len(y)))
        y = y.view(*x.shape[:-1], -1)
        return y if product.bias is None else y + product.bias

    def _add(
        self, matrix: MatrixId, real: Tensor, sizes: Tensor, positions: Tensor | None, g: Tensor
    ) -> None:
        # A norm gives a vanishing input a huge gradient, but no error in the weight reaches it.
        share = (2 * sizes / sizes.median().clamp(min=1e-30)).clamp(max=1) if len(sizes) else sizes
        g = g[real].float().mul_(share[:, None])
        signs = torch.randint(
            2, (g.shape[1], _MIXES), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        mixed = g @ (2.0 * signs - 1).to(g)
        squares = g.square_()
        blank = Gradient(torch.zeros(g.shape[1], device="cpu"))
        total = self.found.products.setdefault(matrix, blank)
        total.by_output += squares.sum(0).cpu()
        total.tokens += len(squares)
        total.mixed.setdefault(self.batch, []).append(mixed.cpu())
        if positions is not None:
            total.by_position.append((positions, squares.sum(1).cpu()))

    def _add_lookup(self, weight: Weight, indices: Tensor, g: Tensor) -> None:
        total = self.found.lookups.setdefault(weight, torch.zeros(len(weight.tensor), device="cpu"))
        total.index_add_(0, indices.flatten().cpu(), g.float().square().sum(-1).flatten().cpu())


class _Frozen(torch.autograd.Function):
    """x times a matrix that is read anew for the backward pass, since it may be streamed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Tensor, matrix: MatrixId, device: Any) -> Tensor:
        ctx.read = lambda dtype: matrix[0].values(matrix[1]).to(device, dtype)
        weight = ctx.read(x.dtype)
        return dense.linear(x.to(weight.device), weight, rough=True).to(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        to_input = None
        if ctx.needs_input_grad[0]:
            weight = ctx.read(g.dtype)
            to_input = dense.matmul(g.to(weight.device), weight, rough=True).to(g)
        return to_input, torch.zeros((), device="cpu"), None, None
