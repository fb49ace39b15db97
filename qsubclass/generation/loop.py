"""Greedy decoding and sampling, without the bookkeeping that other inputs and models need.

After a step has streamed all the weights through the caches, every line of Python starts cold.
transformers' own loop then takes a tenth of the step.
"""

import inspect
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from qsubclass.diagnostics import warn_once
from qsubclass.generation import upstream
from qsubclass.generation.block import is_cache
from qsubclass.generation.warpers import draw
from qsubclass.kernels.cpu.team import with_team

FEW_ROWS = 16
_PLAIN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class Steps:
    """The forwards that follow one prompt, whose keys and values are in the cache of `inputs`.

    `on_our_kernels`: in a step of a few rows, no op of torch's own is large enough to need threads.
    """

    compiled_in_any_loop = True

    def __init__(self, model: Any, inputs: dict[str, Any], on_our_kernels: bool = False) -> None:
        self.model, self.inputs, self._on_our_kernels = model, inputs, on_our_kernels
        self._device = model.device

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits [B, 1, V] after tokens [B, 1]. The next call may overwrite them."""
        self.advance(1)
        inputs = self.inputs | {"input_ids": tokens}
        if (device := self._device).type != "cpu":  # a prompt may stay on the host
            inputs = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        with torch.inference_mode():
            step = partial(self.model, **inputs, return_dict=True)
            as_team = self._on_our_kernels and len(tokens) <= FEW_ROWS
            return (with_team(step) if as_team else step()).logits

    def advance(self, count: int) -> None:
        """Make the position and the mask those of `count` tokens later."""
        inputs = self.inputs
        inputs["position_ids"] = inputs["position_ids"][:, -1:] + count
        if (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), count)], 1)

    def close(self) -> None:
        """Leave every step's keys and values in the cache. Here they already are."""


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    streamer: Any,
    steps: Callable[[Any, dict[str, Any]], Steps],
    **inputs: Any,
) -> Any:
    """For `generate(custom_generate=...)`, which has prepared all but the keyword arguments."""
    config, step = generation_config, steps(model, inputs)
    if not _is_plain(model, inputs):
        if not step.compiled_in_any_loop:
            warn_once(
                "compile_ does not cover inputs other than tokens, their positions and their mask "
                "on a GPU, so generate runs uncompiled."
            )
        arguments = input_ids, logits_processor, stopping_criteria, config
        return upstream.own_loop(model, *arguments, streamer=streamer, **inputs)
    logits = upstream.prefill(model, input_ids, config, inputs).logits
    cache_name, cache = next(item for item in inputs.items() if is_cache(item[1]))
    ends = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    pad = upstream.pad_token(config) if ends and len(input_ids) > 1 else None
    keep = config.return_dict_in_generate
    kept_scores: Any = () if keep and config.output_scores else None
    kept_logits: Any = () if keep and config.output_logits else None
    done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    with closing(step):
        while True:
            logits = logits[:, -1].to(input_ids.device, torch.float32, copy=True)
            scores = logits_processor(input_ids, logits)
            if kept_scores is not None:
                kept_scores += (scores,)
            if kept_logits is not None:
                kept_logits += (logits,)
            if config.do_sample:
                tokens = draw(scores)
            elif scores.is_cpu:  # NumPy's is faster
                tokens = torch.from_numpy(scores.float().numpy().argmax(-1, keepdims=True))
            else:
                tokens = scores.argmax(-1, keepdim=True)
            if pad is not None:
                tokens = tokens.where(~done[:, None], pad)
            input_ids = torch.cat([input_ids, tokens], 1)
            if streamer is not None:
                streamer.put(tokens[:, 0].cpu())
            for criterion in stopping_criteria:
                done |= criterion(input_ids, kept_scores)
            if all(done.tolist()):
                break
            logits = step(tokens)

    if streamer is not None:
        streamer.end()
    if not keep:
        return input_ids
    return GenerateDecoderOnlyOutput(input_ids, kept_scores, kept_logits, **{cache_name: cache})


def has_plain_steps(model: Any) -> bool:
    """Whether a step can do with only the next token, its position, the mask and the cache."""
    usual = (
        type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
    )
    accepted = inspect.signature(model.forward).parameters
    return usual and "cache_position" not in accepted


def _is_plain(model: Any, inputs: dict[str, Any]) -> bool:
    others = [value for name, value in inputs.items() if name not in _PLAIN_INPUTS]
    positions = inputs.get("position_ids")
    plain_inputs = len(others) == 1 and is_cache(others[0]) and getattr(positions, "ndim", 0) == 2
    return plain_inputs and has_plain_steps(model)
