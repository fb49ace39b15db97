"""`calibration=` a function. The reference is the same calls, written out as batches."""

import copy

import families
import pytest
import torch
from families import assert_equal_weights, batch_for, llama, padded, sentences
from torch import nn

from qsubclass import gptq_auto, gptq_int4, quantize_
from qsubclass.calibration.recording import record

CONFIG = gptq_int4(32)


@pytest.mark.parametrize("config", [CONFIG, gptq_auto(8)], ids=["int4", "auto"])
@pytest.mark.parametrize("family", [llama, families.distilbert, families.vit])
def test_recorded_calls_give_what_the_batches_give(family, config):
    model = family()
    twin, batches = copy.deepcopy(model), [batch_for(model, 9, 4), batch_for(model, 7, 7, 2)]

    @torch.inference_mode()
    def use():
        for batch in batches:
            model.forward(**batch)

    quantize_(model, config, calibration=use)
    quantize_(twin, config, calibration=batches)
    assert_equal_weights(model, twin)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_generate_counts_once_with_all_its_text():
    model, prompts = llama(), padded(sentences(6, 3), "left")
    how = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    written = model.generate(**prompts, **how)
    (call,) = record(model, lambda: model.generate(**prompts, **how), lambda _: 1, 10)
    assert torch.equal(call.kwargs["input_ids"], written[:, :-1])
    report = quantize_(model, CONFIG, calibration=lambda: model.generate(**prompts, **how))
    assert report.layers[0].tokens == 6 + 3 + 2 * 4


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [families.t5, families.whisper])
def test_an_encoder_and_its_decoder_are_one_call(family, beams):
    model = family()
    inputs = {key: x for key, x in batch_for(model, 6, 4).items() if "decoder" not in key}
    how = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams}
    (call,) = record(model, lambda: model.generate(**inputs, **how), lambda _: 1, 10)
    assert torch.equal(call.kwargs[model.main_input_name], inputs[model.main_input_name])
    assert call.kwargs["decoder_input_ids"].shape == (2, 4)
    report = quantize_(model, CONFIG, calibration=lambda: model.generate(**inputs, **how))
    assert all(layer.tokens for layer in report.layers)


def test_parts_that_are_called_by_themselves():
    model = nn.ModuleDict({"text": nn.Linear(32, 8), "image": nn.Linear(64, 8)})
    text, image = torch.randn(5, 32), torch.randn(7, 64)
    report = quantize_(model, CONFIG, calibration=lambda: (model.text(text), model.image(image)))
    assert [layer.tokens for layer in report.layers] == [5, 7]


def test_past_the_room_an_even_sample_is_kept():
    model = nn.Linear(1, 1)
    calls = record(model, lambda: list(map(model, torch.arange(100.0)[:, None])), lambda _: 1, 10)
    assert [int(call.args[0]) for call in calls] == list(range(0, 100, 16))


def test_a_function_that_fails_or_misses_the_model_changes_nothing():
    model = llama()
    with pytest.raises(ZeroDivisionError):
        quantize_(model, CONFIG, calibration=lambda: 1 / 0)
    with pytest.raises(ValueError, match="never called this model"):
        quantize_(model, CONFIG, calibration=lambda: llama()(sentences(4)[0][None]))
    assert not families.quantized(model) and "forward" not in vars(model)


def test_rows_of_a_tokenized_dataset_are_batches_of_one():
    model, rows = llama(), sentences(9, 5)
    twin = copy.deepcopy(model)
    quantize_(model, CONFIG, calibration=[{"input_ids": r, "attention_mask": r > 0} for r in rows])
    quantize_(twin, CONFIG, calibration=[padded([row]) for row in rows])
    assert_equal_weights(model, twin)
