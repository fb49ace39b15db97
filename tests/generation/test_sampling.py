"""The fast paths of sampling, against the model's plain forward."""

import families
import pytest
import torch
import transformers as hf

from qsubclass.generation import sampling
from qsubclass.pipeline.ranks import Ranks


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_tokens_are_drawn_by_their_cumulative_probability(vocabulary):
    logits, levels = 3 * torch.randn(200, vocabulary), torch.rand(200, 1)
    logits[:, -2:], levels[0], levels[1] = -torch.inf, 0.0, 1.0
    tokens = sampling._quantiles(logits, levels)
    chances = logits.double().softmax(-1)
    high, chance = chances.cumsum(-1).gather(1, tokens), chances.gather(1, tokens)
    assert ((high - chance - 1e-6 <= levels) & (levels <= high + 1e-6) & (chance > 0)).all()


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        sampling._quantiles(torch.full((2, 9), torch.nan), torch.rand(2, 1))


def windowed():
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**families.DECODER, **window)).eval()


@torch.no_grad()
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("family", [families.llama, families.gpt2, families.mixtral, windowed])
def test_each_step_has_the_logits_of_a_forward_without_a_cache(family, rounded, monkeypatch):
    model, steps, products = family(), [], []
    quantiles, fused = sampling._quantiles, sampling.fused_linear
    monkeypatch.setattr(sampling, "_MIN_INT8_WEIGHTS", 1024)
    monkeypatch.setattr(
        sampling, "_quantiles", lambda x, levels: steps.append(x.clone()) or quantiles(x, levels)
    )
    monkeypatch.setattr(sampling, "fused_linear", lambda *a: products.append(1) or fused(*a))
    text = torch.cat(sampling.sample_text(model, Ranks(), memory=10**9 if rounded else 1000))
    expected = model(text).logits[:, :-1]
    errors = (torch.stack(steps, 1) - expected).norm(dim=-1) / expected.norm(dim=-1).mean()
    assert errors.quantile(0.95) < (0.03 if rounded else 1e-5)  # rounding may change an expert
    assert bool(products) == rounded
    assert not families.quantized(model) and not model._forward_pre_hooks


@torch.no_grad()
def test_the_cache_grows_in_place():
    model, cache, places = families.llama(), hf.DynamicCache(config=families.llama().config), set()
    with sampling._cache_in_place(model):
        for token in range(4):
            model(torch.tensor([[token]]), past_key_values=cache)
            places.add(cache.layers[1].keys.data_ptr())
    assert len(places) <= 2 and cache.get_seq_length() == 4
