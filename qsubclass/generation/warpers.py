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


class Chooser:
    """Picks the tokens [B, 1] that transformers would, from the same random numbers.

    `multinomial` takes the largest probability / noise. A draft that is shown the noise of the
    coming tokens can therefore guess even sampled ones.
    """

    def __init__(self, samples: bool) -> None:
        self._samples = samples
        self._noise: list[Tensor] = []

    def __call__(self, scores: Tensor) -> Tensor:
        if self._samples and not scores.is_cpu:
            return torch.multinomial(scores.softmax(-1), 1)
        tokens = self.preview(scores, 0)
        del self._noise[:1]
        return tokens

    def preview(self, scores: Tensor, ahead: int) -> Tensor:
        """What these scores would give, so many tokens from now."""
        if not self._samples:
            return _largest(scores)
        while len(self._noise) <= ahead:
            self._noise.append(torch.empty_like(scores).exponential_())
        noise, tokens = self._noise[ahead], _survivors(scores)
        odds = (scores if tokens is None else scores[:, tokens]).softmax(-1)
        if odds.sum().isnan():
            return torch.multinomial(odds, 1)  # which raises
        return (
            _largest(odds / noise) if tokens is None else tokens[_largest(odds / noise[:, tokens])]
        )


def _largest(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's is faster
        return torch.from_numpy(scores.float().numpy().argmax(-1, keepdims=True))
    return scores.argmax(-1, keepdim=True)


def _survivors(scores: Tensor) -> Tensor | None:
    """The tokens that any row still allows, if they are a few of many."""
    if scores.shape[-1] <= 4 * _CANDIDATES[-1] or not scores.is_cpu:  # a GPU would have to wait
        return None
    (tokens,) = (scores.float().numpy() != -math.inf).any(0).nonzero()
    return torch.from_numpy(tokens) if 0 < len(tokens) <= _CANDIDATES[-1] else None


def quickened(processors: list) -> list:
    """With transformers' top-p warper replaced."""
    return [
        PartialTopP(one.top_p, one.filter_value, one.min_tokens_to_keep)
        if type(one) is TopPLogitsWarper
        else one
        for one in processors
    ]
