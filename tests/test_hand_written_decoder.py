"""The decoder of the tutorial: a fused q/k/v, a cache in buffers, and a head named `output`."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from families import assert_equal_weights, quantized
from torch import nn

import qsubclass
from qsubclass import CheckpointError, MultiTensor, gptq_int4, int4_weight_only, quantize_

TUTORIAL = runpy.run_path(str(Path(__file__).parents[1] / "tutorials/08_hand_written_decoder.py"))
Decoder, generate = TUTORIAL["Decoder"], TUTORIAL["generate"]


def batches(count=2):
    return [(torch.randint(500, (1, 24)), torch.arange(24)) for _ in range(count)]


def test_gptq_auto_has_its_gradient_and_leaves_the_cache_empty():
    model = Decoder().setup_caches(32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize_(model, qsubclass.gptq_auto(6), calibration=batches())
    assert not any(buffer.any() or buffer.requires_grad for buffer in model.buffers())


@pytest.mark.parametrize("name", ["output", "to_logits"])
@pytest.mark.parametrize("vocabulary", [500, 504])
def test_a_head_is_known_by_what_it_does(name, vocabulary):
    model = Decoder()
    del model.output
    model.add_module(name, nn.Linear(64, vocabulary))
    assert quantize_(model, int4_weight_only()).skipped[name] == "output head"
    assert len(quantized(model)) == 10


@pytest.mark.parametrize("vocabulary", [64, 192, 256])
def test_a_blocks_layer_as_wide_as_the_vocabulary_is_no_head(vocabulary):
    model = Decoder(vocabulary)
    quantize_(model, int4_weight_only())
    assert len(quantized(model.layers)) == 10


def test_torchaos_way_to_call_the_quantizer():
    model, data = Decoder().setup_caches(32), batches()
    twin, (idx, positions) = copy.deepcopy(model), map(MultiTensor, zip(*data, strict=True))
    qsubclass.Int4WeightOnlyGPTQQuantizer().quantize(model, idx, input_pos=positions)
    qsubclass.Int4WeightOnlyGPTQQuantizer().quantize(twin, inputs=[idx, positions])
    assert_equal_weights(model, twin)


@pytest.mark.parametrize(("saved", "loaded"), [(32, 48), (32, None), (None, 48)])
@torch.no_grad()
def test_loading_with_another_cache(saved, loaded, tmp_path):
    model, other = (Decoder().setup_caches(n) if n else Decoder() for n in (saved, loaded))
    quantize_(model, int4_weight_only())
    qsubclass.save(model, tmp_path / "file")
    with pytest.warns(UserWarning, match=r"left out 'layers\.0\.kv_cache\.(keys|values)'"):
        qsubclass.load_(other, tmp_path / "file")
    assert not loaded or other.layers[0].kv_cache.keys.shape[2] == loaded
    other, prompt = other if loaded else other.setup_caches(40), torch.randint(500, (1, 5))
    assert generate(other, other, prompt, 6) == generate(model.setup_caches(40), model, prompt, 6)


def test_other_buffers_and_weights_must_still_match(tmp_path):
    plain, tracking = (nn.BatchNorm1d(4, track_running_stats=on) for on in (False, True))
    for saved, loaded in ((plain, tracking), (tracking, plain), (Decoder(), Decoder(layers=1))):
        qsubclass.save(saved, tmp_path / "file")
        with pytest.raises(CheckpointError, match=r"missing|no place"):
            qsubclass.load_(loaded, tmp_path / "file")


@torch.no_grad()
def test_it_compiles_and_exports():
    model, prompt = Decoder().setup_caches(32), torch.randint(500, (1, 5))
    quantize_(model, gptq_int4(), calibration=batches())
    expected = generate(model, model, prompt, 6)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(model, (prompt[:, :1], torch.tensor([0]))).module()
    assert generate(model, compiled, prompt, 6) == generate(model, exported, prompt, 6) == expected
