"""A small model guesses ahead, so that one read of the large one's weights gives several tokens."""

import inspect
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from qsubclass.generation import upstream
from qsubclass.generation.calls import is_cache
from qsubclass.generation.loop import Steps, has_plain_steps
from qsubclass.generation.warpers import Chooser, PartialTopP
from qsubclass.models.info import context_length

_MOST_GUESSES, _BINS = 8, 8
_REST = 16  # steps without a draft that does not pay, before it is tried again
# These keep no state, so the draft can use them too. Without the others it only guesses worse.
_SHARED = (
    PartialTopP,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.RepetitionPenaltyLogitsProcessor,
)


def can_draft(model: Any, draft: Any, config: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the call is one sequence of tokens, which both models can take back again."""
    ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    if not isinstance(ids, Tensor) or len(ids) != 1 or config.num_return_sequences != 1:
        return False
    caches = [transformers.DynamicCache(config=one.config) for one in (model, draft)]
    caches += filter(is_cache, kwargs.values())
    layers = (layer for cache in caches for layer in getattr(cache, "layers", [None]))
    texts = [one.config.get_text_config(decoder=True) for one in (model, draft)]
    return (
        all(getattr(layer, "usual", type(layer)) is transformers.DynamicLayer for layer in layers)
        and texts[0].vocab_size == texts[1].vocab_size
        and all(
            has_plain_steps(one) and upstream.takes_dynamic_cache(one) for one in (model, draft)
        )
        and not (model.config.is_encoder_decoder or draft.config.is_encoder_decoder)
    )


class Draft:
    """Guesses for as long as the chance that all guesses are right repays the time of one more.

    That chance is learnt as it goes, for each level of the draft's own confidence.
    """

    def __init__(self, model: Any) -> None:
        cache = transformers.DynamicCache(config=model.config)
        self._steps = Steps(model, {upstream.cache_argument(model): cache, "use_cache": True})
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self._steps.inputs["logits_to_keep"] = 1
        self._limit = context_length(model.config)
        self._held: list[int] = []
        self._levels: list[int] = []
        # Right guesses and all guesses at each level. They start as if the confidence were true.
        self._counts = [[2 * (level + 0.5) / _BINS, 2.0] for level in range(_BINS)]
        self._guessing: list[float] = []
        self._checking: dict[int, float] = {}
        """The least seconds that the large model has taken, by the number of guesses"""
        self._since, self._resting = 0.0, 0
        self._gained = self._spent = 0.0

    def guess(self, ids: Tensor, processors: list[Any], choose: Chooser, most: int) -> Tensor:
        start, length, chance = time.perf_counter(), ids.shape[1], 1.0
        most = min(most, _MOST_GUESSES, (self._limit or length + most) - length)
        self._levels, self._resting = [], max(0, self._resting - 1)
        if not self._checking or self._resting:  # a plain step first, to compare with
            most = 0
        for ahead in range(most):
            if ahead and chance * self._usual_chance() < self._price():
                break
            scores = self._logits(ids)
            for processor in processors:
                scores = processor(ids, scores) if type(processor) in _SHARED else scores
            token = choose.preview(scores, ahead)
            level = min(int(scores.softmax(-1)[0, token].nan_to_num() * _BINS), _BINS - 1)
            chance *= self._counts[level][0] / self._counts[level][1]
            if chance < self._price(guessed=True):
                break
            ids = torch.cat([ids, token], 1)
            self._levels.append(level)
        self._since = time.perf_counter()
        self._spent += self._since - start
        return ids[:, length:]

    def learn(self, guessed: int, right: int) -> None:
        if not self._since:
            return
        seconds = time.perf_counter() - self._since
        self._checking[guessed] = min(seconds, self._checking.get(guessed, seconds))
        for number, level in enumerate(self._levels[: right + 1]):
            self._counts[level][0] += number < right
            self._counts[level][1] += 1
        self._gained = 0.9 * self._gained + (right + 1) * self._checking[0]
        self._spent = 0.9 * self._spent + seconds
        if self._spent > 1.3 * self._gained and sum(all for _, all in self._counts) > 4 * _BINS:
            self._resting, self._gained, self._spent = _REST, 0.0, 0.0

    def _logits(self, ids: Tensor) -> Tensor:
        """The draft's logits [1, V] after `ids`. It reads only what it does not hold yet."""
        wanted, held = ids[0].tolist(), self._held
        shared = min(len(held), len(wanted) - 1)
        while held[:shared] != wanted[:shared]:
            shared -= 1
        if shared < len(held):
            self._steps.rewind(len(held) - shared)
        start, self._held = time.perf_counter(), wanted
        logits = self._steps(ids[:, shared:], last_only=True)[:, -1].float()
        self._guessing = [*self._guessing[-7:], time.perf_counter() - start]
        return logits

    def _usual_chance(self) -> float:
        return sum(right for right, _ in self._counts) / sum(all for _, all in self._counts)

    def _price(self, guessed: bool = False) -> float:
        """The time to check one more guess, and to make it, in tokens that the time would give."""
        plain = self._checking[0]
        rows = [(seconds - plain) / count for count, seconds in self._checking.items() if count]
        row = max(0.0, sorted(rows)[len(rows) // 2]) if rows else 0.1 * plain
        speed = max(1.0, self._gained / self._spent) if self._spent else 1.0
        return speed * (row + (0 if guessed else min(self._guessing))) / plain
