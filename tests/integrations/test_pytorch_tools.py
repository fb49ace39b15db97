"""What PyTorch does with a quantized module gives its numbers, or raises and names a way."""

import pytest
import torch
from reference import linear_with, random_weight
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from qsubclass import AffineQuantizedTensor, dequantize_
from qsubclass.compiler import backend

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def mlp():
    return nn.Sequential(*(linear_with(random_weight(n, k)[0]) for n, k in [(32, 64), (8, 32)]))


def test_torchscript_is_refused():
    model, x = mlp(), torch.randn(2, 64)
    for convert in (
        lambda: torch.jit.script(model),
        lambda: torch.jit.trace(model, x, check_trace=False),
        lambda: torch.jit.trace(lambda x: model[0](x), x, check_trace=False),
    ):
        with pytest.raises(NotImplementedError, match=r"use torch\.export\.export"):
            convert()
    dequantize_(model)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("target", ["meta", torch.bfloat16])
def test_a_model_moves_whole_while_an_output_lives(target):
    model = mlp()
    y = model(torch.randn(2, 64))
    model.to(target)
    assert all(target in (p.device.type, p.dtype) for p in model.parameters())
    assert all(type(layer.weight) is AffineQuantizedTensor for layer in model)
    assert all(isinstance(layer.weight, nn.Parameter) for layer in model)
    assert model(torch.randn(2, 64).to(target)).shape == y.shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_flops_are_those_of_the_float_model(mode):
    model, x = mlp(), torch.randn(2, 3, 64)
    with mode(), FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * 6 * (32 * 64 + 8 * 32)


@torch.no_grad()
def test_plain_compile_gets_our_passes_only_with_a_quantized_weight(monkeypatch):
    graphs, usual = [], backend.merge_linears
    monkeypatch.setattr(backend, "merge_linears", lambda g: (usual(g), graphs.append(str(g))))
    (a, b), x = (linear_with(random_weight(32, 64)[0], False) for _ in "ab"), torch.randn(9, 64)
    with torch._inductor.config.patch(force_disable_caches=True):
        torch.compile(nn.Linear(64, 8, False))(x)
        assert not graphs
        torch.testing.assert_close(torch.compile(lambda x: (a(x), b(x)))(x), (a(x), b(x)))
    assert len(graphs) == 1 and "merged_blocked_linear" in graphs[0]
