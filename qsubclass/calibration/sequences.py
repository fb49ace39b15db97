"""What an encoder-decoder's decoder reads, where a batch gives only the encoder's inputs."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass.calibration.batches import Batch, copied
from qsubclass.calibration.state import Sandbox, eagerly
from qsubclass.diagnostics import progress
from qsubclass.models.info import fitting_length

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
_MOST_GENERATED = 128


def with_decoder_inputs(model: Any, batches: list[Batch], quiet: bool = False) -> list[Batch]:
    """Where an encoder-decoder is given only its encoder's inputs, add what it generates."""
    lacking = [batch for batch in batches if _lacks_decoder_inputs(model, batch)]
    if not lacking or any(parameter.is_meta for parameter in model.parameters()):
        return batches
    sandbox, completed = Sandbox(model), {}
    with eagerly(model):
        if _runs(model, sandbox, lacking[0]):  # some make their decoder's input from the encoder's
            return batches
        with progress("Generating the decoder's inputs", len(lacking), "batch", quiet) as bar:
            for batch in lacking:
                with sandbox.entered(sandbox.fork()):
                    completed[batch] = _completed(model, batch)
                bar.update()
    return [completed.get(batch, batch) for batch in batches]


def advice(model: Any, batch: Batch) -> str:
    """What to add to an error that this batch met, if a streamed model could not complete it."""
    if not _lacks_decoder_inputs(model, batch) or not any(p.is_meta for p in model.parameters()):
        return ""
    return (
        ", which has neither decoder_input_ids nor labels: add one, or load the model and call "
        "quantize_, which generates them"
    )


def _lacks_decoder_inputs(model: Any, batch: Batch) -> bool:
    return (
        not batch.entry
        and getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        and hasattr(model, "generate")
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
        and all(batch.named(model).get(name) is None for name in _DECODER_INPUTS)
    )


def _runs(model: Any, sandbox: Sandbox, batch: Batch) -> bool:
    with sandbox.entered(sandbox.fork()):
        try:
            model(**copied(batch.named(model), model.device))
        except Exception:  # `generate` will meet any other fault again
            return False
    return True


def _completed(model: Any, batch: Batch) -> Batch:
    """The batch with the model's greedy output, masked from the end token on."""
    inputs = copied(batch.named(model), model.device)
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    options = {"max_length": fitting_length(model, _MOST_GENERATED), "use_cache": True, **greedy}
    try:
        # Only the dict is sure to open with the decoder's prompt.
        sequences = model.generate(**inputs | options, return_dict_in_generate=True)["sequences"]
    except Exception as error:
        raise ValueError(
            f"calibration batch {batch.index} has nothing for the decoder, and the model cannot "
            f"generate from it ({error}): add decoder_input_ids or labels to each batch, or "
            "quantize a module whose forward is `return self.model.generate(**batch, ...)`"
        ) from error
    ids = sequences[:, :-1].cpu()
    added = {"decoder_input_ids": ids}
    if "decoder_attention_mask" in inspect.signature(model.forward).parameters:
        added["decoder_attention_mask"] = _before_the_end(ids, model.generation_config.eos_token_id)
    return Batch(batch.index, batch.args, batch.kwargs | added)


def _before_the_end(ids: Tensor, ends: int | list[int] | None) -> Tensor:
    """int64 [B, T]: 1 up to the first end token. The start token may be the same one."""
    is_end = torch.isin(ids[:, 1:], torch.tensor([] if ends is None else ends, device="cpu"))
    return F.pad(is_end.cumsum(1) == 0, (1, 0), value=True).long()
