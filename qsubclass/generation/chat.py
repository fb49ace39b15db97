"""Text in, text out: one streamed answer, or a conversation that keeps its key/value cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsubclass.diagnostics import warn_once
from qsubclass.generation import upstream
from qsubclass.models.info import context_length

Writer = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How tokens are chosen. What is None follows the model's own generation config."""

    max_new_tokens: int
    temperature: float | None = None
    """0 takes the likeliest token"""
    top_p: float | None = None
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    """The answer ends just before the first of these"""
    draft: Any = None
    """A smaller model with the same tokens, which guesses ahead"""

    def sampling_options(self) -> dict[str, Any]:
        if self.temperature == 0:
            return {"do_sample": False}
        options = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        given = {name: value for name, value in options.items() if value is not None}
        return {"do_sample": True, **given} if given else {}


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    tokens: int
    seconds: float
    """With the prompt's time"""
    tokens_per_second: float | None
    """From the first token to the last; None if there was only one"""
    prompt_tokens: int
    reused_tokens: int
    """Those of the prompt that were in the cache already"""
    stop: str
    """One of "end", "length", "context" and "interrupt" """


def encode_messages(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None


def warm_up(model: Any, draft: Any = None) -> None:
    """Decode a few tokens, so that compiling comes before an answer and not in the middle of it."""
    ids = torch.arange(3, device=model.device)[None]
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    for one in filter(None, (model, draft)):
        one.generate(ids, attention_mask=torch.ones_like(ids), **options)


def room_after(model: Any, prompt: list[int]) -> int | None:
    """How many tokens an answer may have, if there is a limit. Raises if there is no room."""
    limit = context_length(model.config)
    if limit is not None and len(prompt) >= limit:
        raise ValueError(
            f"the context is full: the text so far has {len(prompt)} tokens, and the model takes "
            f"{limit} with its answer. Start again with less."
        )
    return limit and limit - len(prompt)


def _refuse_nan(ids: Tensor, scores: Tensor) -> Tensor:
    if scores.max().isnan():
        raise FloatingPointError(
            "the model's logits are NaN: a weight is damaged, or a float16 model has overflowed"
        )
    return scores


def complete(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    decoding: Decoding,
    write: Writer | None = None,
    cache: "PrefixCache | None" = None,
    cancelled: Callable[[], bool] = bool,
) -> Answer:
    """Continue `prompt`, giving `write` the text as it comes. Ctrl-C ends the answer early."""
    most = min(room_after(model, prompt) or decoding.max_new_tokens, decoding.max_new_tokens)
    options = {"max_new_tokens": most, "num_beams": 1, **decoding.sampling_options()}
    if decoding.draft is not None:
        options["assistant_model"] = decoding.draft
    reused = 0
    if cache is not None:
        reused = cache.rewind(prompt)
        options |= {upstream.cache_argument(model): cache.states, "cache_implementation": None}
        options["use_cache"] = True
    ids, stream = (
        torch.tensor([prompt], device=model.device),
        _Streamer(tokenizer, write, decoding.stop),
    )

    def is_over(ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.tensor([stream.has_stopped or cancelled()], device=ids.device)

    options |= {"logits_processor": [_refuse_nan], "stopping_criteria": [is_over]}
    started, stop = time.perf_counter(), "end"
    try:
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=stream, **options)
        if cache is not None:
            cache.tokens = (prompt + stream.tokens)[: cache.states.get_seq_length()]
    except KeyboardInterrupt:
        stop = "interrupt"
        stream.end()
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list | tuple) else [ends]
    if (
        stop == "end"
        and not stream.has_stopped
        and len(stream.tokens) >= most
        and stream.tokens[-1] not in ends
    ):
        stop = "length" if most == decoding.max_new_tokens else "context"
    return Answer(
        text=stream.text,
        tokens=len(stream.tokens),
        seconds=time.perf_counter() - started,
        tokens_per_second=stream.rate(),
        prompt_tokens=len(prompt),
        reused_tokens=reused,
        stop=stop,
    )


class Chat:
    """A conversation. Each turn computes only what follows the tokens that it shares."""

    def __init__(self, model: Any, tokenizer: Any, decoding: Decoding, system: str | None = None):
        self.model, self.tokenizer, self.decoding = model, tokenizer, decoding
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._cache = PrefixCache(model.config) if upstream.takes_dynamic_cache(model) else None
        if self._cache is None:
            warn_once(
                f"{type(model).__name__} keeps a state of its own, not a key/value cache, so each "
                "turn reads the whole conversation again."
            )

    def ask(self, text: str, write: Writer | None = None) -> Answer:
        """One turn. If it fails, or is interrupted before any text, it is forgotten."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = encode_messages(self.tokenizer, messages)
        answer = complete(self.model, self.tokenizer, prompt, self.decoding, write, self._cache)
        if answer.text or answer.stop != "interrupt":
            self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer


class PrefixCache:
    """A key/value cache, and the tokens that it holds."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.states: Any = None
        self.tokens: list[int] = []
        """Empty during a call, since one that is cut short leaves the layers at unequal lengths"""

    def rewind(self, prompt: list[int]) -> int:
        """Keep what `prompt` starts with, short of its last token. Returns how much that is."""
        from transformers import DynamicCache, DynamicLayer

        held, self.tokens = self.tokens, []
        shared, most = 0, min(len(held), len(prompt) - 1)
        while shared < most and held[shared] == prompt[shared]:
            shared += 1
        if 0 < shared < len(held):
            # A sliding window has forgotten what it would need to go back.
            if all(type(layer) is DynamicLayer for layer in self.states.layers):
                self.states.crop(shared - len(held))
            else:
                shared = 0
        if not shared:
            self.states = DynamicCache(config=self._config)
        return shared


class _Streamer:
    """Turns tokens into text as they come. transformers' own waits for the end of each word."""

    def __init__(self, tokenizer: Any, write: Writer | None, stop: tuple[str, ...] = ()) -> None:
        from tokenizers.decoders import DecodeStream

        self.tokens: list[int] = []
        self.text, self.has_stopped = "", False
        self._stop, self._waiting = stop, ""
        self._backend, self._write = tokenizer.backend_tokenizer, write
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._saw_prompt = False
        self._arrivals: list[tuple[float, int]] = []

    def put(self, ids: Tensor) -> None:
        if not self._saw_prompt:
            self._saw_prompt = True
            return
        if self.has_stopped:
            return
        new = ids.flatten().tolist()
        self.tokens += new
        self._arrivals.append((time.perf_counter(), len(self.tokens)))
        self._emit(self._decoder.step(self._backend, new))

    def end(self) -> None:
        """What the decoder still holds back: a character that was never finished."""
        if not self.has_stopped:
            rest = self._backend.decode(self.tokens)[len(self.text + self._waiting) :]
            self._emit(rest, last=True)

    def rate(self) -> float | None:
        if len(self._arrivals) < 2:
            return None
        (began, first), (ended, last) = self._arrivals[0], self._arrivals[-1]
        return (last - first) / (ended - began)

    def _emit(self, piece: str | None, last: bool = False) -> None:
        """An end that may be the start of a stop string waits for what follows."""
        text = self._waiting + (piece or "")
        found = [text.index(stop) for stop in self._stop if stop in text]
        begun = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        end = min(found) if found else len(text) if last else next(begun, len(text))
        self.text, self._waiting, self.has_stopped = self.text + text[:end], text[end:], bool(found)
        if end and self._write:
            self._write(text[:end])
