"""Kernels that are broken on purpose. CPU tensors stand in for a GPU's, and fakes for Triton's."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import families
import pytest
import torch
from reference import assert_near, random_weight

from qsubclass import AffineQuantizedTensor, MarlinLayout, gptq_int4, int4_weight_only, quantize_
from qsubclass import rounding as to_type
from qsubclass.kernels import attention, cpu, cuda, fp8, grouped, ops, proof, rounding, wide
from qsubclass.layouts.wide import reference_linear
from qsubclass.methods.hessian import Statistics


def no_compiler(result):
    raise RuntimeError("Failed to find C compiler")


def one_wrong_output(result):
    result[..., -1] += 3
    return result


FAULTS = {None: lambda y: y, "wrong results": one_wrong_output, "C compiler": no_compiler}


@pytest.fixture(params=FAULTS)
def spoiled(request, monkeypatch):
    """spoiled(function) is a kernel. Afterwards, it must have served, or been retired once."""
    kernels = []

    def spoiled(function):
        def kernel(*args):
            result = function(*args)
            FAULTS[request.param](result[0] if isinstance(result, list | tuple) else result)
            return result

        kernels.append(mock.Mock(side_effect=kernel))
        return kernels[-1]

    monkeypatch.setattr(proof, "_verdicts", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spoiled.verify = lambda: verify(kernels[0], caught, request.param)
        yield spoiled


def verify(kernel, caught, fault):
    said = [str(one.message) for one in caught if "slower path" in str(one.message)]
    assert len(said) == bool(fault) and all(fault in text for text in said)
    assert kernel.call_count == 1 if fault else kernel.call_count > 2


def on_a_card(name, reference, trial, kernel, monkeypatch):
    """What `dispatch_lazily` registers for CUDA."""
    registered = {}
    impl = lambda _, function, key: registered.update({key: function})  # noqa: E731
    monkeypatch.setattr(ops, "library", SimpleNamespace(impl=impl))
    monkeypatch.setattr(ops, "triton_for", lambda device: SimpleNamespace(**{name: kernel}))
    monkeypatch.setattr(ops, "_has_kernel", lambda _, device: device == "cpu")
    ops.dispatch_lazily(lambda x: None, name, "", reference, trial)
    registered["CompositeExplicitAutograd"](torch.ones(1))
    return registered["CUDA"]


def marlin_on_a_card(kernel, monkeypatch):
    weight, dense = random_weight(1000, 128, layout=MarlinLayout())
    trial = lambda *call: proof.linear_trial("marlin", *call)  # noqa: E731
    op = on_a_card("marlin_linear", MarlinLayout.reference_linear, trial, kernel, monkeypatch)
    return lambda x: op(x, *weight.parts[:3], None, None, 1000, 4, 64, False), dense


def test_a_product(spoiled, monkeypatch):
    product, dense = marlin_on_a_card(spoiled(MarlinLayout.reference_linear), monkeypatch)
    state = torch.get_rng_state()
    assert not product(torch.zeros(3, 128)).any()  # a warm-up's inputs hide no fault
    assert torch.equal(state, torch.get_rng_state())
    assert_near(product(x := torch.randn(4, 128)), x.double() @ dense.T)
    spoiled.verify()


def test_no_proof_runs_inside_a_capture(monkeypatch):
    kernel = mock.Mock(side_effect=MarlinLayout.reference_linear)
    monkeypatch.setattr(proof, "_verdicts", {})
    (product, dense), x = marlin_on_a_card(kernel, monkeypatch), torch.randn(2, 128)
    for capturing, calls in ((True, 0), (False, 2), (True, 3)):
        monkeypatch.setattr(proof, "is_capturing", lambda device, now=capturing: now)
        assert_near(product(x), x.double() @ dense.T)
        assert kernel.call_count == calls


@pytest.mark.parametrize("int8_inputs", [False, True])
def test_a_type(spoiled, int8_inputs, monkeypatch):
    weight = AffineQuantizedTensor.from_float(torch.randn(40, 128), to_type("bell4", rotate=True))
    op = on_a_card(
        "wide_linear", reference_linear, wide._trial, spoiled(reference_linear), monkeypatch
    )
    for x in torch.randn(2, 3, 128):
        y = op(x, *weight.parts.wide_arguments(weight.spec), int8_inputs, None)
        assert_near(y, x @ weight.dequantize().T, 2e-2)
    spoiled.verify()


def test_merged_linears(spoiled, monkeypatch):
    weights = [random_weight(64, 128, layout=MarlinLayout()) for _ in range(2)]
    module = SimpleNamespace(merged_linear=spoiled(cuda._one_by_one))
    monkeypatch.setitem(sys.modules, "qsubclass.kernels.triton.merged", module)
    monkeypatch.setattr(cuda, "has_decoder", lambda *_: True)
    parts = map(list, zip(*(weight.parts[:3] for weight, _ in weights), strict=True))
    call = "marlin", *parts, [None] * 2, [64] * 2, 4, 64
    for x in torch.randn(2, 3, 128):
        assert_near(cuda.merged_linear(x, *call)[0], x.double() @ weights[0][1].T)
    spoiled.verify()


def test_experts(spoiled, monkeypatch):
    dense, ends = torch.randn(3, 8, 16), torch.tensor([1, 1, 4]).int()
    kernel = spoiled(lambda x, ends: grouped.every_expert(one, x, ends, dense))

    def one(expert, x, dense):
        return x @ dense[expert].T

    for capturing, x in zip((False, True), torch.randn(2, 4, 16), strict=True):
        monkeypatch.setattr(proof, "is_capturing", lambda device, now=capturing: now)
        y = grouped.by_a_proven_kernel(kernel, one, x, ends, "", [dense], 8)
        assert_near(y, torch.cat([x[:1] @ dense[0].T, x[1:] @ dense[2].T]))
    spoiled.verify()


def test_the_solver(spoiled, monkeypatch):
    weight, statistics = torch.randn(8, 64), Statistics(64)
    statistics.add(torch.randn(99, 64))
    expected = gptq_int4(32).solve(weight, statistics).error
    module = SimpleNamespace(on_every_grid=spoiled(rounding._on_every_grid))
    monkeypatch.setitem(sys.modules, "qsubclass.kernels.triton.rounding", module)
    monkeypatch.setattr(rounding, "triton_for", lambda device: True)
    assert gptq_int4(32).solve(weight, statistics).error == pytest.approx(expected, rel=0.02)
    spoiled.verify()


def test_attention(spoiled, monkeypatch):
    backend = SimpleNamespace(decode_attention=spoiled(attention._plainly))
    monkeypatch.setattr(attention, "triton_for", lambda device: backend)
    monkeypatch.setattr(cpu, "load", lambda: False)
    for q, k, v in torch.randn(2, 3, 1, 2, 5, 8):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)
        assert_near(attention._first_call(q, k, v, None, 0.5), expected)
    spoiled.verify()


@pytest.mark.parametrize("grid", [None, torch.tensor([0.01, 0.0])])
def test_fp8_tensor_cores(spoiled, grid, monkeypatch):
    """torch has `_scaled_mm` on a CPU too."""
    weight = AffineQuantizedTensor.from_float(torch.randn(40, 64), to_type("fp8"))
    monkeypatch.setattr(fp8, "_on_tensor_cores", spoiled(fp8._on_tensor_cores))
    monkeypatch.setattr(fp8, "has_tensor_cores", lambda device: True)
    for x in torch.randn(2, 7, 10, 64):
        steps = x.abs().amax(-1, keepdim=True) / 448 if grid is None else grid[0]
        rounded = (x / steps).clamp(-448, 448).to(torch.float8_e4m3fn).float() * steps
        y = fp8.fp8_linear(x, *weight.parts[:2], grid, 40, bias := torch.randn(40))
        assert_near(y, rounded @ weight.dequantize().T + bias, 1e-3)
    spoiled.verify()


def test_packed_experts_are_never_copied_for_a_step(monkeypatch):
    from transformers.integrations import moe

    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda device: (3e12, True))
    model, token = families.mixtral(), (torch.ones(1, 32), torch.tensor([[0, 1]]))
    experts = model.model.layers[0].mlp.experts
    with torch.no_grad():
        assert moe.get_best_experts_implementation(experts, *token) == "batched_mm"
        quantize_(model, int4_weight_only(32))
        assert moe.get_best_experts_implementation(experts, *token) == "grouped_mm"
