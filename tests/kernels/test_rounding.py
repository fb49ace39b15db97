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
from qsubclass.number_types import nearest_table

TABLE = (1.0, -7.0, -3.0, -1.5, 4.0, 9.0)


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


def one_block(device, columns, scales, shifts, table):
    columns = rounding.Columns._make(t.to(device) for t in columns)
    levels = levels_of(table, torch.device(device))
    return [
        t.cpu()
        for t in rounding.round_columns(columns, scales.to(device), shifts.to(device), levels)
    ]


def levels_of(table, device=torch.device("cpu")):  # noqa: B008
    return rounding.Levels(table and nearest_table(table, device)[0], -8, 7)


def exact_block(count, n, table=None, grids=3):
    """In eighths, every sum is exact in any order. No value lies halfway between a table's levels."""
    values, anchors = torch.randint(-40, 40, (2, count, n)) / 8
    feedback = torch.randint(-1, 2, (count, count)) * (torch.rand(count, count) < 2 / count) * 1.0
    scales = torch.tensor([0.25, -0.5, 1.0, 0.0])[torch.randint(4, (grids, n))]
    columns = rounding.Columns(values + bool(table) / 32, anchors, feedback.T, torch.ones(count))
    return columns, scales, torch.randint(3, (grids, n)) / 4, table


def by_hand(columns, scales, shifts, table):
    """Every grid in float64, by trying every level."""
    values, anchors, feedback, costs = (t.double() for t in columns)
    levels = torch.tensor(table or sorted(range(-8, 8), key=lambda level: level % 2)).double()
    found, errors = torch.zeros(2, len(values), *scales.shape).double()
    total = 0
    for j in range(len(values)):
        target = values[j] + torch.einsum("i,ign->gn", feedback[j, :j], errors[:j])
        steps = ((target + shifts) / scales).nan_to_num(0, 0, 0)
        found[j] = levels[(steps[..., None] - levels).abs().argmin(-1)]
        errors[j] = anchors[j] - (found[j] * scales - shifts)
        total = total + costs[j] * (target - anchors[j] + errors[j]) ** 2
    best, rows = total.argmin(0), torch.arange(values.shape[1])
    return [found[:, best, rows].float(), errors[:, best, rows].float(), best[None]]


@pytest.mark.parametrize("table", [None, TABLE], ids=["even", "table"])
@pytest.mark.parametrize(("count", "n"), [(1, 1), (7, 40), (131, 3)])
def test_a_block_equals_the_loop(on_kernel, count, n, table):
    block = exact_block(count, n, table)
    torch.testing.assert_close(on_kernel(one_block, *block), by_hand(*block), rtol=0, atol=0)


@given(st.integers(1, 70), st.integers(1, 100), st.sampled_from([None, TABLE]), st.integers(1, 5))
def test_a_block_on_the_cpu_equals_the_loop(count, n, table, grids):
    torch.manual_seed(0)
    columns, *grid, _ = exact_block(count, n, table, grids)
    alone = columns._replace(feedback=None), columns._replace(feedback=0 * columns.feedback)
    for ours, theirs in ((columns, columns), alone):
        for function in (rounding.round_columns, rounding.in_pytorch):
            actual = list(function(ours, *grid, levels_of(table)))
            torch.testing.assert_close(actual, by_hand(theirs, *grid, table), rtol=0, atol=0)


def test_the_cpu_kernel_refuses_what_it_would_read_past():
    columns, scales, shifts, _ = exact_block(5, 9)
    with pytest.raises(RuntimeError, match=r"nearest \[65536\]"):
        rounding.round_columns(columns, scales, shifts, rounding.Levels(torch.zeros(9), 0, 1))
    with pytest.raises(RuntimeError, match=r"the grids \[C, N\]"):
        rounding.round_columns(columns, scales, shifts[1:], levels_of(None))


def solved(device, weight, inputs):
    statistics = Statistics(weight.shape[1], torch.device(device))
    statistics.add(inputs.to(device))
    solution = gptq_int4(8, block_size=7, fast=True).solve(weight.to(device), statistics)
    return solution.affine.codes.cpu(), solution.error


def test_a_solve_agrees_with_the_loop(on_kernel):
    layer = torch.randn(8, 12), torch.randn(200, 12) @ torch.randn(12, 12)
    (codes, error), (expected, least) = on_kernel(solved, *layer), solved("cpu", *layer)
    assert (codes == expected).float().mean() > 0.8
    assert error == pytest.approx(least, rel=0.03)


@pytest.mark.parametrize("target", [80, 90])
def test_it_compiles(target):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from qsubclass.kernels.triton.rounding import TILE, round_columns

    signature = dict.fromkeys(round_columns.arg_names, "*fp32") | dict.fromkeys(TILE, "constexpr")
    signature |= dict.fromkeys(["count", "n", "lanes"], "i32") | {"low": "fp32", "high": "fp32"}
    signature["nearest"] = "constexpr"
    source = ASTSource(round_columns, signature, TILE | {"nearest": None})
    ptx = triton.compile(source, GPUTarget("cuda", target, 32), {"enable_fp_fusion": False}).asm[
        "ptx"
    ]
    assert "div.rn.f32" in ptx and "0f4B400000" in ptx  # the rounding was not optimized away
    assert "ld.global.nc" not in ptx  # which could miss the errors that the kernel has written
