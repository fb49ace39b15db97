"""The solver's kernels against its loop: C++, and Triton in the interpreter and on any GPU."""

from unittest import mock

import pytest
import torch
import triton_driver
from hypothesis import given
from hypothesis import strategies as st
from reference import DEVICES

from qsubclass import gptq_int4
from qsubclass.kernels import rounding
from qsubclass.methods.hessian import Statistics


def with_kernel(device, function, *arguments):
    """`function`, as a supported GPU runs it."""
    with mock.patch.object(rounding, "triton_for", lambda device: True):
        return function(device, *arguments)


@pytest.fixture(scope="module", params=DEVICES)
def on_kernel(request):
    pytest.importorskip("triton")
    if request.param == "cuda":
        yield lambda function, *arguments: function("cuda", *arguments)
        return
    with triton_driver.interpreter() as pool:
        yield lambda *call: pool.submit(with_kernel, "cpu", *call).result()


def one_block(device, *tensors):
    return [result.cpu() for result in rounding.round_in_turn(*(t.to(device) for t in tensors))]


def exact_block(count, n):
    """In eighths, every sum is exact in any order, and many fall halfway between two codes."""
    values, anchors = torch.randint(-40, 40, (2, count, n)) / 8
    feedback = torch.randint(-1, 2, (count, count)) * (torch.rand(count, count) < 3 / count) / 2
    scales = torch.tensor([0.25, -0.5, 1.0])[torch.randint(3, (4, n))]
    lows = -torch.randint(16, (4, n)).float()
    return values, anchors, feedback.T, scales, lows, lows + 15, torch.randint(4, (count,))


@pytest.mark.parametrize(("count", "n"), [(1, 1), (7, 70), (131, 5)])
def test_a_block_equals_the_loop(on_kernel, count, n):
    block = exact_block(count, n)
    expected = rounding.column_by_column(*block)
    torch.testing.assert_close(on_kernel(one_block, *block), expected, rtol=0, atol=0)


@given(count=st.integers(1, 140), n=st.integers(1, 200))
def test_a_block_on_the_cpu_equals_the_loop(count, n):
    torch.manual_seed(0)
    block = exact_block(count, n)
    expected = rounding.column_by_column(*block)
    torch.testing.assert_close(rounding.round_in_turn(*block), expected, rtol=0, atol=0)


def test_the_cpu_kernel_refuses_what_it_would_read_past():
    *tensors, groups = exact_block(5, 9)
    with pytest.raises(RuntimeError, match="groups must be rows of the grids"):
        rounding.round_in_turn(*tensors, groups + 4)
    with pytest.raises(RuntimeError, match=r"and groups \[B\]"):
        rounding.round_in_turn(*tensors, groups[1:])


@given(
    grids=st.integers(1, 5),
    groups=st.integers(1, 4),
    width=st.integers(1, 70),
    n=st.integers(1, 50),
)
def test_the_errors_of_grids(grids, groups, width, n):
    torch.manual_seed(0)
    values, costs = torch.randn(groups, width, n), torch.rand(groups, width)
    inverses, points = (
        3 * torch.randn(grids, groups, n),
        torch.randint(8, (grids, groups, n)).float(),
    )
    exact = values.double() * inverses[:, :, None] + points[:, :, None]
    nearest = (exact[..., None] - torch.arange(8)).square().amin(-1)
    expected = torch.einsum("cgwn,gw->cgn", nearest, costs.double()).float()
    for function in (rounding.grid_errors, rounding.grid_by_grid):
        errors = function(values, costs, inverses, points, 7)
        torch.testing.assert_close(errors, expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(RuntimeError, match=r"costs \[G, W\]"):
        rounding.grid_errors(values, costs[:, 1:], inverses, points, 7)


def solved(device, weight, inputs):
    statistics = Statistics(weight.shape[1], torch.device(device))
    statistics.add(inputs.to(device))
    solution = gptq_int4(8, block_size=7).solve(weight.to(device), statistics)
    return solution.affine.codes.cpu(), solution.error


def test_a_solve_agrees_with_the_loop(on_kernel):
    layer = torch.randn(20, 12), torch.randn(200, 12) @ torch.randn(12, 12)
    (codes, error), (expected, least) = on_kernel(solved, *layer), solved("cpu", *layer)
    assert (codes == expected).float().mean() > 0.9
    assert error == pytest.approx(least, rel=0.03)


@pytest.mark.parametrize("target", [80, 90])
def test_it_compiles(target):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from qsubclass.kernels.triton.rounding import TILE, round_columns

    signature = dict.fromkeys(round_columns.arg_names, "*fp32") | dict.fromkeys(TILE, "constexpr")
    signature |= {"groups": "*i64", "count": "i32", "n": "i32"}
    source = ASTSource(round_columns, signature, TILE)
    ptx = triton.compile(source, GPUTarget("cuda", target, 32), {"enable_fp_fusion": False}).asm[
        "ptx"
    ]
    assert "div.rn.f32" in ptx and "0f4B400000" in ptx  # the rounding was not optimized away
    assert "ld.global.nc" not in ptx  # which could miss the errors that the kernel has written
