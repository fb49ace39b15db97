"""PEFT's adapters on a quantized model."""

import copy

import pytest
import torch
from reference import DEVICES, assert_near, tiny_llama

from qsubclass import dequantize_, int4_weight_only, quantize_

peft = pytest.importorskip("peft")


def adapted(device="cpu"):
    model = tiny_llama().to(device)
    quantize_(model, int4_weight_only())
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), torch.randint(128, (2, 16), device=device)


def gradients(model, tokens):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])


@pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_match_the_dequantized_model(device):
    model, tokens = adapted(device)
    twin = copy.deepcopy(model)
    dequantize_(twin)
    assert_near(gradients(model, tokens), gradients(twin, tokens), 1e-4)


def test_training_lowers_the_loss():
    model, tokens = adapted()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(input_ids=tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize("safe_merge", [False, True])
@torch.no_grad()
def test_merging_raises_and_shows_a_way_that_works(safe_merge):
    model, tokens = adapted()
    expected = model(input_ids=tokens).logits
    with pytest.raises(NotImplementedError, match=r"qsubclass\.dequantize_\(model\)"):
        model.merge_adapter(safe_merge=safe_merge)
    assert torch.equal(model(input_ids=tokens).logits, expected)
    dequantize_(model)
    assert_near(model.merge_and_unload(safe_merge=safe_merge)(tokens).logits, expected, 1e-4)
