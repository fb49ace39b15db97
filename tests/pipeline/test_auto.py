"""`gptq_auto`: its budget, its choices, and its predictions against the measured cost."""

import copy
import itertools
import re
import warnings

import families
import pytest
import torch
import torch.nn.functional as F
from families import assert_equal_weights, batch_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qsubclass import (
    FallbackWarning,
    gptq_auto,
    gptq_int4,
    int8_weight_only,
    quantize_,
    quantize_pretrained,
)
from qsubclass.calibration.batches import read_batches
from qsubclass.calibration.gradients import measure_gradients
from qsubclass.calibration.offload import OffloadBudget
from qsubclass.methods.costs import Choice, share_out
from qsubclass.pipeline.plan import make_plan


def data(model):
    return [batch_for(model, 14, 9, 14) for _ in range(5)]


def size_of(model):
    return sum(p.nbytes for p in model.parameters())


class Unequal(nn.Module):
    """The output depends on `loud` thirty times as much as on `quiet`."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)

    def forward(self, x):
        return self.loud(x) + self.quiet(x) / 30


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_budget_is_met_and_used(family):
    model = family()
    batches, count = data(model), sum(p.numel() for p in model.parameters())
    bits = {families.vit: 12, families.whisper: 17}.get(family, 6.5)  # convolutions stay float
    report = quantize_(model, gptq_auto(bits), calibration=batches)
    assert size_of(model) <= bits * count / 8
    assert size_of(model) > 0.97 * bits * count / 8 or {layer.bits for layer in report} == {8}
    assert model(**batches[0]).logits.isfinite().all()
    assert not {"embedding", "output head", "tied to an embedding"} & set(report.skipped.values())


def test_bits_go_where_they_matter_and_the_cost_is_predicted():
    original, x = Unequal(), torch.randn(8, 512, 128)
    auto, uniform = copy.deepcopy(original), copy.deepcopy(original)
    report = quantize_(auto, gptq_auto(4.25), calibration=list(x))
    quantize_(uniform, gptq_int4(), calibration=list(x))
    assert report["loud"].bits >= 6 > 3 > report["quiet"].bits
    y = original(unseen := torch.randn(2000, 128))
    ours, theirs = ((m(unseen) - y).square().sum() / y.square().sum() for m in (auto, uniform))
    assert ours < theirs / 5
    assert 0.5 < sum(layer.cost for layer in report) / ours < 2


def test_the_predicted_kl_is_the_measured_one():
    original = families.llama(
        hidden_size=64, intermediate_size=128, initializer_range=0.1, tie_word_embeddings=True
    )
    model, ids = copy.deepcopy(original), torch.randint(96, (12, 8, 48))
    report = quantize_(model, gptq_auto(5.5, fast=True), calibration=list(ids[:8]))
    exact, rounded = (m(ids[8:].flatten(0, 1)).logits.log_softmax(-1) for m in (original, model))
    kl = F.kl_div(rounded, exact, log_target=True, reduction="none").sum(-1).mean()
    assert 0.5 < sum(layer.cost for layer in report) / kl < 2
    assert report["lm_head"].method == "gptq"


def gradients_of(model, batches, budget):
    weights = [target.weight for target in make_plan(model, gptq_int4(), None).tasks]
    found = measure_gradients(model, read_batches(batches), weights, None, budget)
    return {weight.name: gradient for (weight, _), gradient in found.products.items()}


def test_tokens_are_weighed_by_their_gradients_wherever_they_stand():
    class Sink(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y + 2 * y[:, 3:4]

    (gradient,) = gradients_of(Sink(16, 64), [torch.randn(6, 40, 16)], OffloadBudget()).values()
    assert gradient.token_weights() == {3: 128}  # 4 · 39 + 9, to the nearest power of two


def test_a_backward_pass_past_the_budget_spills_and_changes_nothing(tmp_path):
    model = families.llama()
    batches = data(model)
    free, spilled = (
        gradients_of(model, batches, OffloadBudget(room, tmp_path)) for room in (None, 5000)
    )
    assert all(torch.equal(free[name].by_output, spilled[name].by_output) for name in free)
    assert {gradient.tokens for gradient in free.values()} == {5 * 37}
    assert all(p.grad is None for p in model.parameters())


def test_a_budget_that_cannot_be_met_names_the_least_that_can():
    model = families.llama()
    hook = model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match="cannot be met") as caught:
        quantize_(model, gptq_auto(size="1kB"))
    hook.remove()
    least = int(re.search(r"least is ([\d,]+)", str(caught.value))[1].replace(",", ""))
    with pytest.raises(ValueError, match="cannot be met"):
        quantize_(model, gptq_auto(size=least - 1))
    quantize_(model, gptq_auto(size=least), calibration=data(model))
    assert size_of(model) == least


def test_inside_a_dict_the_budget_covers_the_rest():
    model = families.llama()
    config = {"lm_head": int8_weight_only(), "*.0.mlp": None, "*": gptq_auto(size=42_000)}
    report = quantize_(model, config, calibration=data(model))
    assert 41_000 < size_of(model) <= 42_000
    assert report["lm_head"].method == "rounding" and "model.layers.0.mlp.up_proj" in report.skipped
    with pytest.raises(ValueError, match="give only one"):
        quantize_(families.llama(), {"*.mlp": gptq_auto(4), "*": gptq_auto(5)})


def test_without_data_or_without_a_gradient():
    class Detached(Unequal):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    for calibration, message in (
        (None, "no data"),
        ([torch.randn(300, 128)], "no usable gradient"),
    ):
        with pytest.warns(FallbackWarning, match=message) as caught:
            report = quantize_(model := Detached(), gptq_auto(4.25), calibration=calibration)
        assert len(caught) == 1 and size_of(model) <= 4.25 * 128 * 128 / 4
        assert {layer.bits for layer in report} == {4}


def test_a_target_gets_only_what_it_runs():
    model = families.llama(hidden_size=64, intermediate_size=128, tie_word_embeddings=True)
    report = quantize_(model, gptq_auto(8, target="vllm"), calibration=data(model))
    assert "does not take it" in report.skipped["lm_head"]
    for pattern in (r"0.*[qkv]_proj", r"1.*[qkv]_proj", r"0.*(gate|up)_proj", r"1.*(gate|up)_proj"):
        assert (
            len({(one.bits, one.group_size) for one in report if re.search(pattern, one.name)}) == 1
        )
    assert len({layer.bits for layer in report}) > 1
    with pytest.raises(ValueError, match="target must be one of"):
        quantize_(families.llama(), gptq_auto(4, target="tpu"))


def test_streaming_and_resuming_give_the_same_weights(tmp_path, monkeypatch):
    model = families.llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "float")
    options = {"calibration": data(model), "work_dir": tmp_path / "work"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        streamed, _ = quantize_pretrained(tmp_path / "float", gptq_auto(5), **options)
    quantize_(model, gptq_auto(5), calibration=options["calibration"])
    assert_equal_weights(streamed, model)
    max((tmp_path / "work").rglob("solved-*")).unlink()
    monkeypatch.setattr("qsubclass.pipeline.run.measure", lambda *_: pytest.fail("measured again"))
    assert_equal_weights(quantize_pretrained(tmp_path / "float", gptq_auto(5), **options)[0], model)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(0, 24))
def test_equal_sizes_are_shared_out_as_well_as_by_trying_all(costs, spare):
    choices = [[Choice(bits, cost / 4**bits) for bits in range(2, 7)] for cost in costs]
    budget = 2 * len(costs) + spare
    fitting = (
        picks for picks in itertools.product(*choices) if sum(p.bytes for p in picks) <= budget
    )
    best = min(sum(pick.cost for pick in picks) for picks in fitting)
    ours = [options[i] for options, i in zip(choices, share_out(choices, budget), strict=True)]
    assert sum(pick.bytes for pick in ours) <= budget
    assert sum(pick.cost for pick in ours) == pytest.approx(best)


def test_a_last_layer_of_zeros_leaves_the_budget_to_the_others():
    model = nn.Sequential(*(nn.Linear(64, 64, False) for _ in range(3)))
    nn.init.zeros_(model[2].weight)
    report = quantize_(model, gptq_auto(6), calibration=[torch.randn(200, 64)])
    assert min(report["0"].bits, report["1"].bits) >= 6


@torch.no_grad()
def test_errors_of_alike_tokens_are_expected_to_add_up():
    """Each sequence is one frame many times over, and the model takes their mean."""

    class Pooling(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).mean(1))

    def frames(count):
        return torch.randn(count, 1, 64) + 0.1 * torch.randn(count, 100, 64)

    model, unseen = Pooling(nn.Linear(64, 64, False), nn.Linear(64, 64, False)), frames(500)
    expected = model(unseen)
    report = quantize_(
        model,
        gptq_auto(5.3, target="compressed-tensors"),
        calibration=[frames(64) for _ in range(4)],
    )
    assert (report["0"].bits, report["1"].bits) == (5, 5)
    error = ((model(unseen) - expected).norm() / expected.norm()).item() ** 2
    assert 0.4 < sum(layer.cost for layer in report) / error < 2.5
