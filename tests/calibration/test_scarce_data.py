"""Calibration that is scarce, or holds an outlier, is no worse than rounding on unseen input."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

from qsubclass import gptq_int4, int4_weight_only, quantize_


@torch.no_grad()
def error_over_rounding(model, calibration, run, group_size=64):
    solved, rounded = copy.deepcopy(model), copy.deepcopy(model)
    quantize_(solved, gptq_int4(group_size), calibration=calibration)
    quantize_(rounded, int4_weight_only(group_size))
    return ((run(solved) - run(model)).norm() / (run(rounded) - run(model)).norm()).item()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.tanh())
        return x


@pytest.mark.parametrize("make", [lambda: nn.Linear(128, 64), Residual])
@pytest.mark.parametrize("size", [1e2, 1e3, 1e5, 1e6])
@pytest.mark.parametrize("where", [(0, 5), (1999, 5), 700, ([3, 900, 1600], [1, 70, 70])])
@pytest.mark.parametrize("shape", [(8, 256, 128), (1, 2048, 128), (8, 4, 64, 128)])
@pytest.mark.slow
def test_an_outlier(make, size, where, shape):
    model, data, unseen = make(), torch.randn(2048, 128), torch.randn(512, 128)
    data[where] = size
    assert error_over_rounding(model, list(data.view(shape)), lambda m: m(unseen)) < 1.1


def test_an_outlier_in_every_sequence_is_still_fitted():
    model, data = nn.Linear(128, 64), torch.randn(3, 64, 128)
    data[:, 0] = 100 * torch.randn(128)
    assert error_over_rounding(model, [data], lambda m: m(data[0, 0])) < 0.5


@pytest.mark.parametrize("rows", [8, 64, 128, 256, 512])
def test_few_rows_behind_a_quantized_layer(rows):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    unseen = torch.randn(512, 64)
    assert error_over_rounding(model, [torch.randn(rows, 64)], lambda m: m(unseen)) < 1.05


@pytest.mark.parametrize("batches", [8, 32])
def test_a_connector_that_sees_fewer_rows_than_it_has_inputs(batches):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 4
    config = hf.Idefics3Config(
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        text_config={**sizes, "model_type": "llama", "vocab_size": 96, "pad_token_id": 0},
        image_token_id=95,
        pad_token_id=0,
    )

    def batch():
        ids = torch.randint(3, 95, (4, 32)).index_fill(1, torch.arange(1, 5), 95)
        return {"input_ids": ids, "pixel_values": torch.randn(4, 1, 3, 32, 32)}

    model, unseen = hf.Idefics3ForConditionalGeneration(config).eval(), batch()
    model(**unseen)
    calibration = [batch() for _ in range(batches)]
    assert error_over_rounding(model, calibration, lambda m: m(**unseen).logits, 32) < 1.0
