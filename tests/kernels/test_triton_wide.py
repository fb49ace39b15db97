"""The number types, the rotation and attention: in Triton's interpreter, and on any GPU."""

import pytest
import torch
import torch.nn.functional as F
import triton_driver as driver
from reference import DEVICES, assert_near

from qsubclass import AffineQuantizedTensor, rounding
from qsubclass.number_types import TYPES

pytest.importorskip("triton")
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(scope="module", params=DEVICES)
def run(request):
    """run(function, *arguments) gives its result with each of the autotuner's candidates."""
    if request.param == "cuda":
        yield lambda *call: driver.every_candidate_by_name("cuda", *call)
        return
    with driver.interpreter() as pool:
        yield lambda *call: pool.submit(driver.every_candidate_by_name, "cpu", *call).result()


def weight_of(name, n, k, dtype=F32, **options):
    values = torch.randn(n, k) * torch.rand(n, k // 4).repeat_interleave(4, 1)
    return AffineQuantizedTensor.from_float(values.to(dtype), rounding(name, **options))


def product_matches(run, weight, rows):
    x, bias = (
        torch.randn(shape).to(weight.dtype) for shape in [(rows, weight.shape[1]), len(weight)]
    )
    expected = F.linear(x.double(), weight.dequantize(F32).double(), bias.double())
    for result in run("wide_linear", x, *weight.parts.wide_arguments(weight.spec), False, bias):
        assert_near(result, expected, {F32: 1e-5, F16: 2e-3, BF16: 1e-2}[weight.dtype])


@pytest.mark.parametrize("name", TYPES)
def test_each_type(run, name):
    product_matches(run, weight_of(name, 40, 512 if TYPES[name].block > 0 else 160), 3)


@pytest.mark.parametrize(
    "name, k, dtype, options, rows",
    [
        ("bell4", 300, F16, {"rotate": True, "group_size": 96}, 2),
        ("bell3", 1024, BF16, {"rotate": 1024}, 1),
        ("nvfp4", 64, F32, {"rotate": 16}, 70),
    ],
)
def test_rotations_in_each_dtype(run, name, k, dtype, options, rows):
    product_matches(run, weight_of(name, 20, k, dtype, **options), rows)


@pytest.mark.parametrize("name, rotate", [("mxfp4", False), ("bell4", True)])
def test_experts(run, name, rotate):
    stack = torch.stack([weight_of(name, 24, 128, rotate=rotate) for _ in range(3)])
    x, ends = torch.randn(6, 128), torch.tensor([2, 2, 5]).int()
    dense = stack.dequantize()
    expected = torch.cat([x[:2] @ dense[0].T, x[2:5] @ dense[2].T, torch.zeros(1, 24)])
    for y in run("wide_grouped_linear", x, ends, *stack.parts.wide_arguments(stack.spec), False):
        assert_near(y, expected, 1e-5)


@pytest.mark.parametrize("kind", [None, torch.bool, F32])
def test_attention_never_reads_what_is_hidden(run, kind):
    q, k, v = torch.randn(2, 4, 1, 24), torch.randn(2, 2, 150, 24), torch.randn(2, 2, 150, 20)
    seen = (torch.arange(150) < torch.tensor([[70], [3]]))[:, None, None] | (kind is None)
    expected = F.scaled_dot_product_attention(q, k, v, seen, scale=0.3, enable_gqa=True)
    k, v = (t.where(seen.mT, torch.nan) for t in (k, v))
    mask = {None: None, torch.bool: seen, F32: ~seen * torch.finfo(F32).min}[kind]
    (result,) = run("decode_attention", q, k, v, mask, 0.3)
    assert_near(result, expected, 1e-5)
