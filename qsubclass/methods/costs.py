"""What quantizing a matrix will cost, predicted without solving it; and how to share out bytes."""

import functools
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qsubclass.affine import to_groups
from qsubclass.methods.base import Config
from qsubclass.methods.factors import Factor, normal


def cost_at_4_bits(
    weight: Tensor, rows: Tensor, columns: Tensor, group_sizes: Iterable[int]
) -> dict[int, float]:
    """Σ rows[n] · columns[k] · E[e²] for the rounding errors e of weight [N, K], by group size.

    An error is uniform over a step, which is an eighth of its group's largest weight. GPTQ leaves
    each column's error at the price of its pivot, so those are its `columns`.
    """
    sizes = weight.abs()
    costs = {}
    for group_size in group_sizes:
        steps = to_groups(sizes, group_size).amax(-1).float() / 8
        costs[group_size] = (
            rows @ steps.square() @ to_groups(columns, group_size).sum(-1)
        ).item() / 12
    return costs


@functools.cache
def relative_cost(config: Config) -> float:
    """The squared error that this grid leaves, over what `cost_at_4_bits` predicts for its groups.

    It is measured on normal values, which a rotated weight's are.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        weight, ones = normal(128, 768), torch.ones(768)
        grid = replace(config, rotate=False, activations=None)
        error = grid.solve(weight).squares[0]
        return (
            error / cost_at_4_bits(weight, ones[:128], ones, [config.group_size])[config.group_size]
        )


def amplification(factor: Factor) -> float:
    """How much larger GPTQ's squared errors in the weights themselves are than plain rounding's."""
    identity = torch.eye(len(factor.feedback), device=factor.feedback.device)
    inverse = torch.linalg.solve_triangular(factor.feedback, identity, upper=False)
    return inverse.square().sum().item() / len(inverse)


def coherent_cost(factor: Factor, pulls: Tensor) -> float:
    """Σ E[(v·d)²] over the columns v of `pulls` [K, R], for GPTQ's error d from unit roundings.

    With v = Σ_t g_t·x_t, tokens whose errors push the output the same way add up before squaring.
    """
    pulls = pulls[factor.order]
    return torch.linalg.solve_triangular(factor.feedback.T, pulls, upper=True).square().sum().item()


class Choice(NamedTuple):
    bytes: int
    cost: float


def share_out(choices: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """The index of one choice from each list, for a low total cost within `budget` bytes.

    The smallest choices must fit. Small changes could use up the room for one large one, such as
    a wider head, so each choice of the largest item is tried.
    """
    largest = max(range(len(choices)), key=lambda item: max(choices[item]).bytes)
    rest = [*choices[:largest], *choices[largest + 1 :]]
    least, trials = sum(min(options).bytes for options in rest), []
    for index, fixed in enumerate(choices[largest]):
        if least + fixed.bytes <= budget:
            chosen = _greedily(rest, budget - fixed.bytes)
            chosen.insert(largest, index)
            trials.append(chosen)
    return min(trials, key=lambda trial: sum(choices[i][c].cost for i, c in enumerate(trial)))


def _greedily(choices: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """From the smallest choices, take the change that gains most for each byte, until none fits.

    That is the search for a price of a byte, and then a use for what is left.
    """
    chosen = [min(range(len(options)), key=options.__getitem__) for options in choices]
    left = budget - sum(
        options[index].bytes for options, index in zip(choices, chosen, strict=True)
    )

    def best_change(item: int) -> list[tuple[float, int, int]]:
        now = choices[item][chosen[item]]
        changes = [
            ((new.cost - now.cost) / (new.bytes - now.bytes), item, index)
            for index, new in enumerate(choices[item])
            if 0 < new.bytes - now.bytes <= left and new.cost < now.cost
        ]
        return sorted(changes)[:1]

    queue = sorted(change for item in range(len(choices)) for change in best_change(item))
    while queue:
        _, item, index = heapq.heappop(queue)
        if (extra := choices[item][index].bytes - choices[item][chosen[item]].bytes) <= left:
            chosen[item], left = index, left - extra
        for change in best_change(item):
            heapq.heappush(queue, change)
    return chosen
