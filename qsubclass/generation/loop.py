"""Greedy decoding and sampling, without the bookkeeping that other inputs and models need.

After a step has streamed all the weights through the caches, every line of Python starts cold.
transformers' own loop then takes a tenth of the step.
"""

import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from qsubclass.diagnostics import warn_once
from qsubclass.generation import upstream
from qsubclass.generation.calls import is_cache
from qsubclass.generation.warpers import Chooser, quickened

_USUAL_CRITERIA = (EosTokenCriteria, MaxLengthCriteria)
_PLAIN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "encoder_outputs"}


class Steps:
    """The forwards that follow one prompt, whose state is in the cache of `inputs`."""

    compiled_in_any_loop = True

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self.model, self.inputs, self._device = model, inputs, model.device
        self._side = "decoder_" if model.config.is_encoder_decoder else ""

    def __call__(self, tokens: Tensor, last_only: bool = False) -> Tensor:
        """The logits [B, T, V] after tokens [B, T]. The next call may overwrite them."""
        self.advance(count := tokens.shape[1])
        inputs = self.inputs | {f"{self._side}input_ids": tokens}
        if count > 1 and not last_only and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        if (device := self._device).type != "cpu":  # a prompt may stay on the host
            inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        return self.model(**inputs, return_dict=True).logits

    def advance(self, count: int) -> None:
        """Make the positions and the mask those of the next `count` tokens."""
        inputs = self.inputs
        if (positions := inputs.get("position_ids")) is not None:
            ahead = 1 if count == 1 else torch.arange(1, count + 1, device=positions.device)
            inputs["position_ids"] = positions[:, -1:] + ahead
        if not self._side and (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), count)], 1)

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""
        inputs = self.inputs
        cache_in(inputs)[1].crop(-count)
        if inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"][:, -1:] - count
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = inputs["attention_mask"][:, :-count]

    def close(self) -> None:
        """Leave every step's state in the cache. Here it already is."""


class Guesser(Protocol):
    def guess(self, ids: Tensor, processors: list[Any], choose: Chooser, most: int) -> Tensor:
        """Up to `most` tokens [1, T] that may follow `ids`."""

    def learn(self, guessed: int, right: int) -> None: ...


class _Ending:
    """Which rows go on. The usual criteria take a few comparisons, and no tensors."""

    def __init__(self, criteria: Any, rows: int) -> None:
        self.going = [True] * rows
        self._criteria, self._ends = criteria, set[int]()
        self._others = type(criteria)(c for c in criteria if type(c) not in _USUAL_CRITERIA)
        for criterion in criteria:
            if type(criterion) is EosTokenCriteria:
                self._ends.update(criterion.eos_token_id.flatten().tolist())
        limits = [c for c in criteria if type(c) is MaxLengthCriteria]
        # From here on, they stop or warn.
        self._length = min(
            (min(c.max_length, c.max_position_embeddings or c.max_length) for c in limits),
            default=0,
        )

    def is_over(self, ids: Tensor, tokens: Tensor, scores: Any) -> bool:
        stops = [token in self._ends for (token,) in tokens.tolist()]
        if criteria := self._criteria if ids.shape[1] >= self._length else self._others:
            stops = [a or b & 1 for a, b in zip(stops, criteria(ids, scores).tolist(), strict=True)]
        self.going = [going and not stop for going, stop in zip(self.going, stops, strict=True)]
        return not any(self.going)


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    streamer: Any,
    steps: Callable[[Any, dict[str, Any]], Steps],
    draft: Guesser | None = None,
    **inputs: Any,
) -> Any:
    """For `generate(custom_generate=...)`, which has prepared all but the keyword arguments.

    With a draft, a step also takes its guesses. Their logits are used for as long as each guess is
    the token that was chosen, so the tokens are those of a run without it.
    """
    config, step = generation_config, steps(model, inputs)
    keep = config.return_dict_in_generate
    if not _is_plain(model, inputs) or (keep and model.config.is_encoder_decoder):
        if not step.compiled_in_any_loop:
            warn_once(
                "compile_ does not cover inputs other than tokens, their positions and their mask "
                "on a GPU, so generate runs uncompiled."
            )
        arguments = input_ids, logits_processor, stopping_criteria, config
        return upstream.own_loop(model, *arguments, streamer=streamer, **inputs)
    processors = type(logits_processor)(quickened(logits_processor))
    logits = (outputs := upstream.prefill(model, input_ids, config, inputs)).logits[:, -1:]
    cache_name = cache_in(inputs)[0]
    inputs[cache_name] = outputs.get(cache_name, inputs[cache_name])
    del outputs
    ends = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    pad = upstream.pad_token(config) if ends and len(input_ids) > 1 else None
    kept_scores: Any = () if keep and config.output_scores else None
    kept_logits: Any = () if keep and config.output_logits else None
    ending = _Ending(stopping_criteria, len(input_ids))
    choose, guesses, used = Chooser(config.do_sample), list[int](), 0
    with closing(step):
        while True:
            raw = logits[:, used].to(input_ids.device, torch.float32, copy=True)
            scores = processors(input_ids, raw)
            if kept_scores is not None:
                kept_scores += (scores,)
            if kept_logits is not None:
                kept_logits += (raw,)
            tokens = choose(scores)
            if pad is not None and not all(ending.going):
                tokens[[not going for going in ending.going]] = pad.to(tokens.device)
            input_ids = torch.cat([input_ids, tokens], 1)
            stop = ending.is_over(input_ids, tokens, kept_scores)
            if streamer is not None:
                streamer.put(tokens[:, 0].cpu())
            if not stop and used < len(guesses) and guesses[used] == tokens.item():
                used += 1
                continue
            if used < len(guesses):
                step.rewind(len(guesses) - used)
            if stop:
                break
            if draft is not None:
                draft.learn(len(guesses), used)
                most = config.max_length - input_ids.shape[1] - 1
                ahead = draft.guess(input_ids, processors, choose, most)
                guesses, tokens = ahead[0].tolist(), torch.cat([tokens, ahead], 1)
            logits, used = step(tokens), 0

    if streamer is not None:
        streamer.end()
    if not keep:
        return input_ids
    cache = {cache_name: inputs[cache_name]}
    return GenerateDecoderOnlyOutput(input_ids, kept_scores, kept_logits, **cache)


def cache_in(inputs: dict[str, Any]) -> tuple[str, Any]:
    return next(item for item in inputs.items() if is_cache(item[1]))


def has_plain_steps(model: Any) -> bool:
    """Whether a step can do with only the next token, its position, the mask and the cache."""
    accepted = inspect.signature(model.forward).parameters
    return upstream.has_usual(model) and "cache_position" not in accepted


def _is_plain(model: Any, inputs: dict[str, Any]) -> bool:
    others = [value for name, value in inputs.items() if name not in _PLAIN_INPUTS]
    flat = all(getattr(inputs.get(n), "ndim", 2) == 2 for n in ("position_ids", "attention_mask"))
    known_cache = len(others) == 1 and is_cache(others[0]) and upstream.parts_of(others[0])
    return bool(flat and known_cache) and has_plain_steps(model)
