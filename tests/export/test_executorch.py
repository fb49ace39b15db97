"""`for_executorch`, lowered to XNNPACK and run in ExecuTorch's own runtime."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from reference import assert_near, linear_with, random_codes, random_weight
from torch import nn
from torch.export import Dim, export

from qsubclass import (
    AffineQuantizedTensor,
    FallbackWarning,
    MarlinLayout,
    PlainLayout,
    for_executorch,
    gptq_auto,
    int8_static,
    quantize_,
)

pytestmark = pytest.mark.filterwarnings("ignore::qsubclass.FallbackWarning")


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def lower(program):
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return edge.to_executorch().buffer


def run(file, *inputs):
    import executorch.kernels.quantized  # noqa: F401 (the lookups)

    return Runtime.get().load_program(file).load_method("forward").execute(inputs)


def positive_weight(n, k, bits=4, group_size=64, act_order=False, factor=1, **how):
    (codes, scales, zeros, g_idx), dense = random_codes(n, k, bits, group_size, True, act_order)
    how = {"bits": bits, "group_size": group_size, "dtype": torch.float32} | how
    weight = AffineQuantizedTensor.from_codes(codes, scales.abs() * factor, zeros, g_idx, **how)
    return weight, dense * scales.sign()[:, g_idx]


def whole_steps(*shape):
    """Inputs that int8 holds exactly, so that any error is the weights'."""
    x = torch.randint(-128, 128, shape).float()
    x[..., 0], x[..., 1] = -128, 127
    return x / 64


@torch.no_grad()
@pytest.mark.slow
def test_products_are_exact_and_stay_packed():
    schemes = [{"bits": 4, "group_size": 32}, {"bits": 8, "group_size": -1}]
    schemes += [{"group_size": -1, "layout": MarlinLayout()}, {"group_size": 96, "act_order": True}]
    weights, truths = zip(*(positive_weight(100, 768, **s) for s in schemes), strict=True)
    model = Each(linear_with(w, bias=i % 2) for i, w in enumerate(weights))
    program = export(model, (torch.randn(2, 3, 768),), dynamic_shapes=[{1: Dim("t", max=16)}])
    with pytest.warns(FallbackWarning, match="rounds the inputs"):
        file = lower(for_executorch(program))
    assert len(file) < 1.15 * sum(w.nbytes for w in weights)
    x = whole_steps(2, 7, 768)
    for y, layer, dense in zip(run(file, x), model, truths, strict=True):
        assert_near(y, F.linear(x, dense.float(), layer.bias))
    assert_near(program.module()(x)[0], model(x)[0])


@torch.no_grad()
@pytest.mark.slow
def test_transposed_sliced_and_repeated_weights():
    class Views(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1d = nn.Parameter(positive_weight(40, 128)[0].t())
            self.odd = nn.Parameter(positive_weight(5, 77, 8, -1)[0])

        def forward(self, x):
            w = self.conv1d
            return x @ w, (x * 2) @ w, x @ w[:, 3:9], F.linear(x[:, :77], self.odd)

    model, x = Views(), whole_steps(3, 128)
    file = lower(for_executorch(export(model, (x,)).run_decompositions()))
    for y, expected in zip(run(file, x), model(x), strict=True):
        assert_near(y, expected)


@pytest.mark.slow
def test_lookups_are_exact_in_any_scheme():
    schemes = [{"bits": bits, "symmetric": bits % 2 == 0} for bits in (2, 3, 4, 5, 8)]
    schemes += [{"group_size": -1}, {"group_size": 20, "layout": PlainLayout(), "act_order": True}]
    weights, truths = zip(*(random_weight(30, 101, **s) for s in schemes), strict=True)
    model, ids = Each(map(nn.Embedding.from_pretrained, weights)), torch.randint(30, (2, 9))
    program = export(model, (ids[:, :3].clone(),), dynamic_shapes=[{1: Dim("t", max=16)}])
    for rows, dense in zip(run(lower(for_executorch(program)), ids), truths, strict=True):
        assert torch.equal(rows, dense[ids].float())


@torch.no_grad()
def test_the_executorch_target():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 50))
    ids = torch.randint(50, (4, 32))
    quantize_(model, gptq_auto(14, target="executorch", fast=True), calibration=[ids])
    assert all(isinstance(model[i].weight, AffineQuantizedTensor) for i in (1, 3))
    [y] = run(lower(for_executorch(export(model, (ids,)))), ids)
    assert_near(y, model(ids), 3e-2)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: random_weight(8, 128), "signed_scales=False"),
        (lambda: random_weight(8, 128, symmetric=False), "symmetric=True"),
        (lambda: positive_weight(8, 128, 3), "to 4 or 8"),
        (lambda: positive_weight(8, 128, 8), "group_size=-1"),
        (lambda: positive_weight(8, 128, 4, 16), "multiple of 32"),
        (lambda: positive_weight(8, 128, 4, 96), "divides the row"),
        (lambda: positive_weight(8, 77, 4, -1), "int8_weight_only"),
        (lambda: positive_weight(8, 128, factor=1.001), "do not fit bfloat16"),
        (lambda: positive_weight(8, 128, dtype=torch.float16), r"model.float\(\)"),
    ],
)
def test_what_xnnpack_would_misread_is_refused(make, advice):
    weight, _ = make()
    program = export(
        Each([linear_with(weight)]), (torch.randn(2, weight.shape[1], dtype=weight.dtype),)
    )
    with pytest.raises(ValueError, match=f"'0.weight'.*{advice}"):
        for_executorch(program)


def test_other_mistakes_name_the_way_out():
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(2, 64)
    quantize_(model, int8_static(), calibration=[x])
    with pytest.raises(ValueError, match="int8_dynamic"):
        for_executorch(export(model, (x,)))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        for_executorch(model)
    with pytest.raises(NotImplementedError, match=r"qsubclass\.for_executorch\(program\)"):
        lower(export(model, (x,)))
