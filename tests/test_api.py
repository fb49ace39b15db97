"""quantize_ as its users call it."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import families
import pytest
import torch
from families import assert_equal_weights, quantized
from reference import DTYPES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qsubclass
from qsubclass import (
    AffineQuantizedTensor,
    FallbackWarning,
    Int4WeightOnlyGPTQQuantizer,
    MultiTensor,
    gptq_int4,
    gptq_intx,
    int4_weight_only,
    int8_dynamic,
    int8_static,
    int8_weight_only,
    quantize_,
)


def mlp(k=64, dtype=torch.float32):
    torch.manual_seed(1)
    layers = [nn.Linear(k, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*layers).to(dtype)


def data(k=64, count=4):
    torch.manual_seed(2)
    return list(torch.randn(count, 128, k // 4) @ torch.randn(k // 4, k))


def result_of(model, config, calibration=None, **options):
    model = copy.deepcopy(model)
    quantize_(model, config, calibration=calibration, **options)
    return model


@torch.no_grad()
def error(model, original, x):
    actual, expected = (m(**x).logits if isinstance(x, dict) else m(x) for m in (model, original))
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


# Results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [32, 100])
def test_gptq_beats_rounding_on_unseen_data(dtype, k):
    model, (*batches, unseen) = mlp(k, dtype), [x.to(dtype) for x in data(k, 9)]
    rounded, solved = result_of(model, int4_weight_only()), result_of(model, gptq_int4(), batches)
    assert error(solved, model, unseen) < 0.7 * error(rounded, model, unseen)
    assert solved(unseen).dtype == dtype
    assert len(quantized(solved)) == 3
    assert all(
        isinstance(p, nn.Parameter) and not p.requires_grad for p in quantized(solved).values()
    )


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family(family):
    model = family()
    batches = [families.batch_for(model, *lengths) for lengths in [(20, 9, 20), (16,) * 8, (30,)]]
    rounded, solved = result_of(model, int4_weight_only(32)), copy.deepcopy(model)
    report = quantize_(solved, gptq_int4(32), calibration=iter(batches))
    assert all(layer.method == "gptq" and layer.error < layer.rounding_error for layer in report)
    assert quantized(solved).keys() == quantized(rounded).keys()
    assert error(solved, model, batches[1]) < error(rounded, model, batches[1]) < 0.6
    reasons = {"embedding", "tied to an embedding", "output head", "router"}
    assert set(report.skipped.values()) <= reasons | {
        "not the weight of a linear layer",
        "convolutions are not quantized",
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_transformer_encoder_on_its_fast_and_slow_paths(mode):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
    ).eval()
    x, mask = torch.randn(4, 12, 64), torch.arange(12) >= torch.tensor([[12], [5], [9], [12]])
    with mode():
        report = quantize_(model, gptq_int4(), calibration=[(x, None, mask)])
        actual = model(x, src_key_padding_mask=mask)
    assert [layer.tokens for layer in report] == [38] * 8
    qsubclass.dequantize_(model)
    expected = model(x, src_key_padding_mask=mask)
    torch.testing.assert_close(actual[~mask], expected[~mask], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kdim", [None, 48])
def test_cross_attention(kdim):
    model = nn.MultiheadAttention(64, 4, kdim=kdim, vdim=kdim).eval()
    query, memory = torch.randn(5, 2, 64), torch.randn(9, 2, kdim or 64)
    solved = result_of(model, gptq_int4(), [(query, memory, memory)])
    assert len(quantized(solved)) == (4 if kdim else 2)
    actual, expected = solved(query, memory, memory)[0], model(query, memory, memory)[0]
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_every_form_of_calibration_gives_the_same_codes():
    model, batches = mlp(), data()
    expected = result_of(model, gptq_int4(), batches)
    for calibration in (
        (x for x in batches),
        tuple(batches),
        [(x,) for x in batches],
        [{"input": x} for x in batches],
        DataLoader(TensorDataset(torch.cat(batches)), batch_size=128),
        MultiTensor(batches),
        (MultiTensor(batches),),
        {"input": MultiTensor(batches)},
    ):
        assert_equal_weights(result_of(model, gptq_int4(), calibration), expected)
    quantizer = Int4WeightOnlyGPTQQuantizer(128, 0.01, 64, 8, True, "cpu")
    assert quantizer.quantize(model, [MultiTensor(batches)]) is model
    assert_equal_weights(model, expected)


def test_use_cache_changes_nothing():
    model, batch = families.llama(), families.padded(families.sentences(9, 5))
    on, off = (result_of(model, gptq_int4(), [batch | {"use_cache": b}]) for b in (True, False))
    assert_equal_weights(on, off)
    assert on.config.use_cache


@pytest.mark.parametrize("wrap", ["whole", "child", "method"])
def test_a_compiled_model(wrap):
    model, expected = mlp(), result_of(mlp(), gptq_int4(), data())
    if wrap == "whole":
        model = torch.compile(model, backend="eager", fullgraph=True)
    elif wrap == "child":
        model[2] = torch.compile(model[2], backend="eager", fullgraph=True)
    else:
        model.compile(backend="eager")
    model(data()[0])
    report = quantize_(model, {"2": gptq_int4(), "*": gptq_int4()}, calibration=data())
    assert [layer.name for layer in report] == ["0", "2", "4"]
    torch.testing.assert_close(model(data()[0]), expected(data()[0]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_with_a_scripted_part():
    model = nn.Sequential(nn.Linear(64, 64), torch.jit.script(nn.LayerNorm(64)), nn.Linear(64, 8))
    assert [layer.tokens for layer in quantize_(model, gptq_int4(), calibration=data())] == [
        512
    ] * 2


def test_two_threads_do_not_affect_each_other():
    barrier, models, batches = threading.Barrier(2, timeout=60), [mlp(), mlp()], data()
    jobs = [(gptq_int4(), batches), (gptq_intx(3), batches[:2])]
    expected = [result_of(mlp(), *job) for job in jobs]

    def run(model, job):
        met = []
        model[2].register_forward_pre_hook(lambda *_: None if met else met.append(barrier.wait()))
        quantize_(model, job[0], calibration=job[1])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, models, jobs))
    for model, one in zip(models, expected, strict=True):
        assert_equal_weights(model, one)


def test_text_is_tokenized_with_the_tokenizer():
    def tokenizer(text, **options):
        return {"input_ids": [ord(letter) % families.VOCABULARY for letter in text]}

    model, texts = families.llama(), ["a few words", "and some more"]
    expected = result_of(model, gptq_int4(), qsubclass.text_batches(texts, tokenizer))
    assert_equal_weights(result_of(model, gptq_int4(), texts, tokenizer=tokenizer), expected)


# Without data


def test_a_language_model_samples_its_own_text_the_same_each_time(recwarn):
    first, state = families.llama().train(), torch.get_rng_state()
    second = copy.deepcopy(first)
    report = quantize_(first, gptq_int4())
    assert torch.equal(torch.get_rng_state(), state) and first.training
    assert report.calibration == "self-sampled"
    assert {(layer.method, layer.tokens) for layer in report} == {("gptq", 1024)}
    torch.manual_seed(5)
    second.generation_config.repetition_penalty = 3.0
    quantize_(second, gptq_int4())
    assert_equal_weights(first, second)
    assert second.generation_config.repetition_penalty == 3.0
    assert not [w for w in recwarn if w.category is FallbackWarning]


def test_any_other_model_gets_the_data_free_solution_and_one_warning():
    model = mlp()
    expected = AffineQuantizedTensor.from_float(model[0].weight, gptq_int4())
    with pytest.warns(FallbackWarning, match="calibration=") as caught:
        report = quantize_(model, gptq_int4())
    assert len(caught) == 1 and report.calibration == "none"
    assert all(
        layer.method == "data-free" and layer.error < layer.rounding_error for layer in report
    )
    assert torch.equal(model[0].weight.dequantize(), expected.dequantize())


@pytest.mark.parametrize("config", [int4_weight_only(), int8_weight_only(), int8_dynamic()])
def test_rounding_needs_no_forward_and_prints_nothing(config, capfd):
    model = mlp()
    expected = AffineQuantizedTensor.from_float(model[0].weight, config)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    assert quantize_(model, config, calibration=data()).calibration == "not needed"
    assert torch.equal(model[0].weight.dequantize(), expected.dequantize())
    assert capfd.readouterr() == ("", "")


def test_a_meta_model_can_be_rounded_but_not_calibrated():
    with torch.device("meta"):
        model = nn.Linear(64, 8)
    with pytest.raises(ValueError, match="meta device"):
        quantize_(model, gptq_int4(), calibration=data())
    assert quantize_(model, int4_weight_only()).layers[0].shape == (8, 64)
    assert model.weight.is_meta and quantized(model)


@pytest.mark.parametrize("symmetric", [True, False])
def test_static_input_ranges_come_from_the_real_tokens(symmetric):
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x = Masked(nn.Linear(8, 8)), torch.rand(2, 3, 8)
    x[0, 0, :2], x[1, 2] = torch.tensor([-1.0, 3.0]), 1000
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    quantize_(model, int8_static(symmetric=symmetric), calibration=[(x, mask)])
    grid = (3 / 127, 0) if symmetric else (4 / 255, -64)
    assert model[0].weight.parts.input_grid.tolist() == pytest.approx(grid)


# Experts


class Experts(nn.Module):
    """Routes each row by its first feature, and stores its experts as [E, K, N]."""

    def __init__(self, count):
        super().__init__()
        self.w = nn.Parameter(torch.randn(count, 32, 32))

    def forward(self, x):
        out = torch.zeros_like(x)
        for e in x[:, 0].long().unique():
            out[x[:, 0] == e] = x[x[:, 0] == e] @ self.w[e]
        return out


def test_experts_are_solved_on_their_own_rows_and_unreached_ones_without_data():
    model, x = Experts(4), torch.randn(2, 300, 6) @ torch.randn(2, 6, 32)
    x[0, :, 0], x[1, :, 0] = 0, 2
    solved = copy.deepcopy(model)
    report = quantize_(solved, gptq_int4(), calibration=[x[0], x[1], x[0, :0]])
    assert report["w"].expert_tokens == (300, 0, 300, 0)
    for expert, rows in [(0, x[0]), (2, x[1]), (3, None)]:
        alone = nn.Linear(32, 32, bias=False)
        alone.weight.data = model.w[expert].T.contiguous()
        if rows is None:
            expected = AffineQuantizedTensor.from_float(alone.weight, gptq_int4())
        else:
            expected = result_of(alone, gptq_int4(), [rows]).weight
        assert torch.equal(solved.w[expert].dequantize().T, expected.dequantize())
    assert error(solved, model, x[1]) < 0.05


def test_most_experts_unreached_by_four_tokens():
    model = families.qwen3_moe()
    report = quantize_(model, gptq_int4(), calibration=[torch.tensor([[5]])])
    layer = report["model.layers.0.mlp.experts.down_proj"]
    assert sorted(layer.expert_tokens) == [0, 0, 1, 1] and layer.error < 0.15
    assert "Some experts saw no data" in str(report) and 0 < report.float_share < 0.5
    assert model(torch.tensor([[7, 8, 9]])).logits.isfinite().all()


def test_a_layer_that_is_never_reached_or_not_used_as_a_linear_map():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused, self.read = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            return self.used(x) * self.read.weight.sum(0)

    model = Odd()
    with pytest.warns(FallbackWarning, match="no calibration data reached 'unused'"):
        report = quantize_(model, gptq_int4(), calibration=data())
    assert [layer.method for layer in report] == ["gptq", "data-free"]
    assert report.skipped == {"read": "the model reads it with sum, not as a linear map"}
    assert model(data()[0]).isfinite().all()


# Bad input


def assert_refused(model, error, message, *args, **kwargs):
    before = {
        module: (vars(module).copy(), module._parameters.copy()) for module in model.modules()
    }
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize_(model, *args, **kwargs)
    for module, (attributes, parameters) in before.items():
        assert (
            vars(module).keys() == attributes.keys() and module.training == attributes["training"]
        )
        assert all(module._parameters[name] is p for name, p in parameters.items())
    if not quantized(model):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)
    assert torch.is_grad_enabled() and not torch._C._len_torch_function_stack()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": [torch.empty(0, 64)]}, ValueError, "calibration is empty"),
        ({"calibration": 3}, TypeError, "calibration must be an iterable"),
        ({"calibration": "notes.txt"}, TypeError, "text_batches"),
        ({"calibration": ["some text"]}, TypeError, "text_batches"),
        ({"calibration": [{"text": ["some text"]}]}, TypeError, "text_batches"),
        ({"calibration": [{"input_ids": [1, 2]}]}, TypeError, "batch 0 .* holds no tensor"),
        ({"calibration": [torch.ones(2, 9)]}, ValueError, "'0' takes 64 features.* batch 0"),
        ({"calibration": [torch.full((2, 64), 1e25)]}, ValueError, "'0'.* too large"),
        ({"device": "cuda:99"}, ValueError, "device='cuda:99' cannot be used"),
        ({"filter_fn": [torch.ones(2, 64)]}, TypeError, "pass data as calibration="),
        ({"filter_fn": lambda module, name: False}, ValueError, "nothing to quantize"),
        ({"config": gptq_int4}, TypeError, r"call it: gptq_int4\(\)"),
        ({"config": {"7": gptq_int4()}}, ValueError, "'7' matches no layer"),
        ({"config": int8_static()}, ValueError, "'0' has static .* pass calibration="),
    ],
)
def test_bad_arguments(arguments, error, message):
    assert_refused(mlp(), error, message, **{"config": gptq_int4()} | arguments)


def test_bad_weights_are_found_before_the_data_is_read():
    unread = (pytest.fail("calibration was read") for _ in range(1))
    model = mlp()
    model[4].weight.data[0, 0] = torch.nan
    assert_refused(
        model, ValueError, "weight of '4' is not finite", gptq_int4(), calibration=unread
    )
    assert_refused(
        mlp().double(), TypeError, "'0' is torch.float64", gptq_int4(), calibration=unread
    )
    model = result_of(mlp(), {"2": int8_weight_only()})
    assert_refused(model, ValueError, "'2' is already quantized", gptq_int4(), calibration=unread)
    quantize_(model, {"2": None, "*": gptq_int4()}, calibration=data())
    assert len(quantized(model)) == 3


def test_a_nan_activation_names_its_layer_and_batch():
    batches = data()
    batches[2][5, 5] = torch.nan
    message = "input of '0' is not finite .* batch 2"
    assert_refused(mlp(), ValueError, message, gptq_int4(), calibration=batches)


@pytest.mark.parametrize("depth", [3, 5])
def test_an_overflow_names_the_first_layer_that_it_reaches(depth):
    model, batches = mlp(dtype=torch.float16)[:depth], [x.half() for x in data()]
    model[2].weight.data *= 1000
    batches[1] *= 100
    message = "output of '2'.* not finite .* batch 1"
    assert_refused(model, ValueError, message, gptq_int4(), calibration=batches)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "solver", "torchao"])
def test_after_an_exception_the_model_is_as_it_was(error, where, monkeypatch):
    from torchao.quantization import Int8WeightOnlyConfig

    def fail(*args):
        raise error("stop here")

    model = mlp()
    if where == "forward":
        model[3].register_forward_hook(fail)
    else:
        monkeypatch.setattr(
            "qsubclass.methods.base.Config.solve"
            if where == "solver"
            else "torchao.quantization.quantize_",
            fail,
        )
    config = {"2": Int8WeightOnlyConfig(), "*": gptq_int4()}
    assert_refused(model, error, "stop here", config, calibration=data())
