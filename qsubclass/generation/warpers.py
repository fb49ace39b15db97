"""Sampling that looks only at the likeliest tokens. Sorting all takes a quarter of a step."""

import math

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

_CANDIDATES = (64, 1024)


class PartialTopP(TopPLogitsWarper):
    """Keeps the tokens that transformers' warper does, but for ties and rounding at the edge."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if (tokens := _survivors(scores)) is not None:  # as after top-k
            kept = super().__call__(input_ids, scores[:, tokens])
            return torch.full_like(scores, self.filter_value).index_copy_(1, tokens, kept)
        total = scores.logsumexp(-1, keepdim=True)
        for count in _CANDIDATES:
            if not self.min_tokens_to_keep <= count < scores.shape[-1]:
                continue
            top, tokens = scores.topk(count)
            mass = (top - total).exp().cumsum(-1)
            if (mass[:, -1] >= self.top_p).all():
                dropped = mass.roll(1, -1) >= self.top_p
                dropped[:, : self.min_tokens_to_keep] = False
                top = top.masked_fill(dropped, self.filter_value)
                return torch.full_like(scores, self.filter_value).scatter_(1, tokens, top)
        return super().__call__(input_ids, scores)


def draw(scores: Tensor) -> Tensor:
    """One token [B, 1] a row. `multinomial` draws a random number for every column that it gets."""
    if (tokens := _survivors(scores)) is None:
        return torch.multinomial(scores.softmax(-1), 1)
    return tokens[torch.multinomial(scores[:, tokens].softmax(-1), 1)]


def _survivors(scores: Tensor) -> Tensor | None:
    """The tokens that any row still allows, if they are a few of many."""
    if scores.shape[-1] <= 4 * _CANDIDATES[-1] or not scores.is_cpu:  # a GPU would have to wait
        return None
    (tokens,) = (scores.float().numpy() != -math.inf).any(0).nonzero()
    return torch.from_numpy(tokens) if 0 < len(tokens) <= _CANDIDATES[-1] else None


def quickened(processors: list) -> list:
    """The same list, with transformers' top-p warper replaced."""
    for index, one in enumerate(processors):
        if type(one) is TopPLogitsWarper:
            processors[index] = PartialTopP(one.top_p, one.filter_value, one.min_tokens_to_keep)
    return processors
