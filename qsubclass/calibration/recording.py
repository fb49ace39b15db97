"""Calibration by use: the calls that reach a model while the user's own function runs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.calibration.batches import Call, copied, with_plain_dicts
from qsubclass.calibration.multitensor import tensors_in

_CACHES = ("past_key_values", "cache_params")
_OF_ONE_STEP = (
    *(*_CACHES, "use_cache", "position_ids", "cache_position", "logits_to_keep", "inputs_embeds"),
    *("next_sequence_length", "is_first_iteration", "encoder_outputs", "decoder_attention_mask"),
    "decoder_position_ids",
)


def record(
    model: nn.Module, function: Callable[[], object], cost: Callable[[Call], int], room: int
) -> list[Call]:
    """The outermost calls of the model and its parts. Past `room`, an even sample of them.

    A `generate` gives one call, on the whole text that it wrote.
    """
    recorder = _Recorder(cost, room)
    with ExitStack() as stack:
        for path, module in model.named_modules():
            if next(module.parameters(), None) is not None:
                stack.enter_context(_around(module, "forward", recorder.forward, path))
            if hasattr(module, "prepare_inputs_for_generation"):
                stack.enter_context(
                    _around(module, "prepare_inputs_for_generation", recorder.step, path)
                )
        function()
    recorder.flush()
    if not recorder.calls:
        raise ValueError(
            "the calibration function never called this model: it must use the very object that is "
            "being quantized, as `lambda: encoder.encode(texts)` does"
        )
    return recorder.calls


@contextmanager
def _around(module: nn.Module, name: str, wrapper: Callable[..., Any], path: str) -> Iterator[None]:
    """Libraries call `forward` directly too, which a hook would miss."""
    usual, own = getattr(module, name), vars(module).get(name)

    @functools.wraps(usual)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, module, path, args, kwargs)

    vars(module)[name] = wrapped
    try:
        yield
    finally:
        del vars(module)[name]
        if own is not None:
            vars(module)[name] = own


class _Recorder:
    def __init__(self, cost: Callable[[Call], int], room: int) -> None:
        self.calls: list[Call] = []
        self._cost, self._room, self._used = cost, room, 0
        self._seen, self._stride, self._depth = 0, 1, 0
        self._pending: Call | None = None
        """The last call, which the steps of a `generate` may yet take the place of"""
        self._text: tuple[Any, int] | None = None
        """The cache and the length of the `generate` that is running"""
        self._encoded: dict[str, Any] = {}
        self._is_step = False

    def forward(self, usual: Any, module: Any, path: str, args: tuple, kwargs: dict) -> Any:
        if not self._depth and not self._is_step:
            self.flush()
            caches = (kwargs[name] for name in _CACHES if kwargs.get(name) is not None)
            # A call that goes on from a cache could not be made again.
            if not any(getattr(cache, "get_seq_length", lambda: 1)() for cache in caches):
                self._hold(args, {k: v for k, v in kwargs.items() if k not in _CACHES}, path)
        self._depth += 1
        try:
            return usual(*args, **kwargs)
        finally:
            self._depth -= 1
            self._is_step &= bool(self._depth)

    def step(self, usual: Any, module: Any, path: str, args: tuple, kwargs: dict) -> Any:
        """Before each step of `generate`, which passes all the tokens so far."""
        if self._depth:
            return usual(*args, **kwargs)
        fields = {key: value for key, value in kwargs.items() if key not in _OF_ONE_STEP}
        ids, cache = args[0] if args else fields.pop("input_ids"), kwargs.get(_CACHES[0])
        if self._text is None or cache is not self._text[0] or ids.shape[1] <= self._text[1]:
            self._begin_text(module)
        self._text, self._is_step = (cache, ids.shape[1]), True
        if self._encoded:
            beams = len(ids) // len(next(iter(tensors_in(self._encoded))))
            ids = ids[:: max(beams, 1)]
            mask = _unfinished(ids, module.generation_config.pad_token_id)
            fields = self._encoded | {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        elif module.config.is_encoder_decoder:  # the caller ran the encoder earlier
            fields |= {"encoder_outputs": kwargs["encoder_outputs"], "decoder_input_ids": ids}
        else:
            fields["input_ids"] = ids
        if ids.numel():
            self._hold((), fields | {"use_cache": False}, path)
        return usual(*args, **kwargs)

    def _begin_text(self, module: Any) -> None:
        """An encoder's call, just before, becomes part of the whole model's."""
        last = self._pending
        if (
            module.config.is_encoder_decoder
            and self._text is None
            and last
            and not last.args
            and "encoder" in last.entry.rpartition(".")[2]
        ):
            self._encoded, self._pending = last.kwargs, None
        else:
            self.flush()

    def _hold(self, args: tuple, kwargs: dict[str, Any], path: str) -> None:
        with torch.inference_mode(False):
            own_args, own_kwargs = copied(with_plain_dicts((args, kwargs)), "cpu")
        has_tensors = any(True for _ in tensors_in((own_args, own_kwargs)))
        self._pending = Call(own_args, own_kwargs, path) if has_tensors else None

    def flush(self) -> None:
        call, self._pending, self._text, self._encoded = self._pending, None, None, {}
        if call is None:
            return
        if self._seen % self._stride == 0:
            self.calls.append(call)
            self._used += self._cost(call)
        self._seen += 1
        while self._used > self._room and len(self.calls) > 1:
            self.calls, self._stride = self.calls[::2], 2 * self._stride
            self._used = sum(map(self._cost, self.calls))


def _unfinished(ids: Tensor, pad: int | None) -> Tensor:
    """1 for each token up to a text's end. The first may be a pad, as T5's is."""
    mask = torch.ones_like(ids) if pad is None else (ids != pad).long()
    mask[:, :1] = 1
    return mask
