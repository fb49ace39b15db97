from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qsubclass import gptq, gptq_int4, gptq_intx, scale_bytes
from qsubclass.methods.hessian import Statistics
from qsubclass.number_types import TYPES
from qsubclass.rotation import with_signs


def correlated(tokens, k):
    mixing = torch.randn(k, k) * torch.logspace(0, -1.5, k)[:, None]
    return torch.randn(tokens, k) @ mixing * torch.rand(k).add(0.2)


def statistics_of(inputs, reference=None):
    statistics = Statistics(inputs.shape[1])
    for start in range(0, len(inputs), 100):
        rows = slice(start, start + 100)
        statistics.add(inputs[rows], None if reference is None else reference[rows])
    return statistics


def output_error(x, affine, expected):
    actual = x.double() @ affine.dequantize(torch.float64).T
    return ((actual - expected).norm() / expected.norm()).item()


def textbook_gptq(weight, x, affine, damping):
    """Optimal brain quantization in float64, a column at a time, on the grids of `affine`."""
    weight, hessian = weight.double().clone(), x.double().T @ x.double()
    k = len(hessian)
    inverse = (hessian + damping * hessian.diagonal().mean() * torch.eye(k)).inverse()
    codes = torch.zeros_like(weight)
    width, diagonal = k if affine.group_size == -1 else affine.group_size, hessian.diagonal()
    tops = [float(group.max()) for group in diagonal.split(width)]
    for j in sorted(range(k), key=lambda j: (-tops[j // width], -diagonal[j])):
        group = j // width
        scale, zero = affine.scales[:, group].double(), affine.zeros[:, group].double()
        codes[:, j] = ((weight[:, j] / scale).round() + zero).clamp(0, 2**affine.bits - 1)
        error = weight[:, j] - (codes[:, j] - zero) * scale
        weight -= torch.outer(error / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 64), (4, 64), (4, -1), (8, 128)])
def test_it_agrees_with_an_unblocked_float64_gptq(bits, group_size, symmetric):
    weight, x = torch.randn(24, 200), correlated(3000, 200)
    config = gptq_intx(bits, group_size, symmetric=symmetric, fast=True, block_size=48)
    solution = config.solve(weight, statistics_of(x))
    expected = textbook_gptq(weight, x, solution.affine, 0.01)
    assert solution.damping == 0.01
    # One float32 tie that falls the other way changes the rest of its row.
    assert (solution.affine.codes == expected).all(1).sum() >= (22 if bits < 8 else 16)


def test_the_hessian_is_the_gram_matrix_even_if_read_midway():
    x = torch.randn(300, 900)
    statistics = statistics_of(x[:200])
    torch.testing.assert_close(statistics.hessian, x[:200].T @ x[:200], rtol=1e-4, atol=1e-3)
    statistics.add(x[200:])
    torch.testing.assert_close(statistics.hessian, x.T @ x, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("fast", [True, False])
def test_block_size_does_not_change_the_codes(fast):
    weight, statistics = torch.randn(32, 256), statistics_of(correlated(1000, 256))
    a, b = (gptq_int4(fast=fast, block_size=n).solve(weight, statistics).affine for n in (64, 128))
    assert (a.codes == b.codes).all(1).sum() >= 30


def test_each_stage_lowers_the_error_and_the_solution_states_it():
    weight, x = torch.randn(64, 192), correlated(4000, 192)
    original, expected, statistics = weight.clone(), (x @ weight.T).double(), statistics_of(x)
    fast, full = (gptq_int4(fast=fast).solve(weight, statistics) for fast in (True, False))
    affines = [gptq_int4().round(weight), gptq_int4().without_data(weight)]
    errors = [output_error(x, a, expected) for a in (*affines, fast.affine, full.affine)]
    assert errors == sorted(errors, reverse=True)
    assert errors[3] < 0.6 * errors[0]
    assert (full.rounding_error, full.error) == pytest.approx((errors[0], errors[3]), rel=0.05)
    assert torch.equal(weight, original)


def test_a_reference_repairs_the_error_of_earlier_layers():
    weight, x = torch.randn(32, 64), correlated(2000, 64)
    drifted, expected = x + x @ torch.randn(64, 64) * 0.03, (x @ weight.T).double()
    blind, guided = (gptq_int4().solve(weight, statistics_of(drifted, r)) for r in (None, x))
    errors = [output_error(drifted, one.affine, expected) for one in (blind, guided)]
    assert errors[1] < 0.6 * errors[0]


def test_a_weight_that_writes_to_a_stream_repairs_the_streams_error():
    weight, x, stream = torch.randn(32, 64), correlated(2000, 64), torch.randn(2000, 32)
    drifted = stream + x @ torch.randn(64, 32) * 0.3
    expected, guided = (stream + x @ weight.T - drifted).double(), Statistics(64)
    guided.add_with_stream(weight, x, x, drifted, stream)
    solutions = [gptq_int4().solve(weight, one) for one in (statistics_of(x), guided)]
    errors = [output_error(x, solution.affine, expected) for solution in solutions]
    assert errors[1] < 0.6 * errors[0]


@given(
    n=st.integers(1, 9),
    k=st.integers(1, 70),
    tokens=st.integers(1, 90),
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([-1, 1, 7, 32, 512]),
    options=st.fixed_dictionaries(
        dict.fromkeys(["symmetric", "signed_scales", "fast"], st.booleans())
    ),
    size=st.sampled_from([1e-3, 1.0, 300.0]),
)
def test_any_shape_gives_a_valid_result_no_worse_than_rounding(
    n, k, tokens, bits, group_size, options, size
):
    torch.manual_seed(0)
    weight, x = torch.randn(n, k) * size, correlated(tokens, k)
    config = gptq_intx(bits, group_size, damping=0, **options)
    affine, rounded = config.solve(weight, statistics_of(x)).affine, config.round(weight)
    assert affine.codes.shape == (n, k) and affine.g_idx is None
    assert max(affine.codes.max(), affine.zeros.max()).item() < 2**bits
    assert torch.equal(affine.scales.half().float(), affine.scales.float())
    assert not config.symmetric or (affine.zeros == 2 ** (bits - 1)).all()
    assert (config.symmetric and config.signed_scales) or (affine.scales > 0).all()
    expected = x.double() @ weight.double().T
    assert output_error(x, affine, expected) <= output_error(x, rounded, expected) + 1e-4


def test_few_tokens_raise_the_damping_and_do_no_harm_on_other_data():
    weight, x = torch.randn(64, 256), correlated(1004, 256)
    solution = gptq_int4(damping=0).solve(weight, statistics_of(x[:4]))
    assert solution.damping > 0.01
    assert solution.error < solution.rounding_error
    expected = (x @ weight.T).double()
    rounded = output_error(x, gptq_int4().round(weight), expected)
    assert output_error(x, solution.affine, expected) < 1.15 * rounded


def test_a_singular_hessian_raises_the_damping():
    statistics = statistics_of(torch.randn(500, 4) @ torch.randn(4, 16))
    solution = gptq_int4(damping=0).solve(torch.randn(8, 16), statistics)
    assert solution.damping == 0.01
    assert solution.error < solution.rounding_error


def test_damping_rises_where_tokens_do_not_predict_the_next_ones():
    weight, x = torch.randn(64, 128), torch.cat([correlated(40, 128) for _ in range(8)])
    unseen = torch.cat([correlated(40, 128) for _ in range(50)])
    solution, expected = gptq_int4().solve(weight, statistics_of(x)), (unseen @ weight.T).double()
    assert solution.damping > 0.1
    textbook = replace(solution.affine, codes=textbook_gptq(weight, x, solution.affine, 0.01))
    assert output_error(unseen, solution.affine, expected) < output_error(
        unseen, textbook, expected
    )


def test_one_huge_channel_does_not_drown_the_others():
    weight, x = torch.randn(64, 128), correlated(4000, 128)
    x[:, 5] = 1e4
    solution = gptq_int4().solve(weight, statistics_of(x))
    assert solution.error < 0.5 * solution.rounding_error
    typical = (x.T @ x).diagonal().median()
    assert statistics_of(x).factor(0.01).ridge < typical


@pytest.mark.parametrize("dead", [slice(3, 4), slice(0, 64), slice(None)])
def test_columns_that_calibration_never_lit_are_rounded_not_erased(dead):
    weight, x = torch.randn(32, 128), correlated(500, 128)
    x[:, dead] = 0
    result = gptq_int4().solve(weight, statistics_of(x)).affine.dequantize()
    assert (result - weight)[:, dead].norm() < 0.2 * weight[:, dead].norm()


@pytest.mark.parametrize("symmetric", [True, False])
def test_zero_weights_stay_zero(symmetric):
    weight = torch.randn(4, 128)
    weight[0] = 0
    affine = (
        gptq_int4(symmetric=symmetric).solve(weight, statistics_of(correlated(500, 128))).affine
    )
    assert not affine.dequantize()[0].any()
    assert affine.scales.isfinite().all() and affine.scales.all()


def test_per_tensor_keeps_one_scale():
    config = gptq_intx(8, -1, per_tensor=True)
    solution = config.solve(torch.randn(16, 64), statistics_of(correlated(500, 64)))
    assert solution.affine.scales.unique().numel() == 1
    assert solution.error < solution.rounding_error


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("name", TYPES)
def test_every_type_beats_its_rounding_and_can_be_stored(name, rotate):
    weight, x = torch.randn(20, 288) * 0.05, correlated(3000, 288)
    config, expected = gptq(name, rotate=rotate), (x @ weight.T).double()
    affine = config.solve(weight, statistics_of(x)).affine
    assert scale_bytes.is_exact(affine)
    errors = [output_error(x, one, expected) for one in (affine, config.round(weight))]
    assert errors[0] < 0.6 * errors[1]


def test_a_rotation_turns_the_repair_with_the_hessian():
    weight, x, stream = torch.randn(32, 96), correlated(2000, 96), torch.randn(2000, 32)
    drifted, pushed = x + x @ torch.randn(96, 96) * 0.01, stream + x @ torch.randn(96, 32) * 0.1
    by_input, by_stream = statistics_of(drifted, x), Statistics(96)
    by_stream.add_with_stream(weight, x, x, pushed, stream)
    for statistics, inputs, more in ((by_input, drifted, 0), (by_stream, x, stream - pushed)):
        expected = (x @ weight.T + more).double()
        # One after another, as siblings with different configs would.
        solutions = [
            gptq_intx(8, rotate=r).solve(weight, statistics) for r in (False, 64, 16, False)
        ]
        errors = [output_error(inputs, one.affine, expected) for one in solutions]
        assert (
            max(errors)
            < 1.2 * min(errors)
            < 0.5 * output_error(inputs, gptq_intx(8).round(weight), expected)
        )


def test_the_stated_error_is_that_of_unseen_tokens():
    weight, x = torch.randn(64, 256), correlated(6000, 256)
    solution = gptq_int4().solve(weight, statistics_of(x[:500]))
    seen, unseen = (
        output_error(t, solution.affine, (t @ weight.T).double()) for t in x.split([500, 5500])
    )
    assert unseen > 1.15 * seen
    assert solution.error == pytest.approx(unseen, rel=0.12)


def test_our_levels_beat_even_ones_of_the_same_size():
    weight = torch.randn(64, 1024)
    for bits in (2, 3, 4, 5):
        bell, even = (
            c.solve(weight).error for c in (gptq(f"bell{bits}", group_size=32), gptq_intx(bits, 64))
        )
        assert bell**2 < 0.75 * even**2


@pytest.mark.parametrize("then", [64, 128, None])
def test_wide_inputs_that_are_rotated_as_they_come_give_the_same_hessian(then):
    x, cpu = correlated(300, 2048), torch.device("cpu")
    statistics = Statistics(2048, cpu, with_signs(64, 2048, cpu))
    statistics.add(x, x + 1)
    statistics.turn_(rotation := then and with_signs(then, 2048, cpu))
    seen = rotation.apply(x.double()) if rotation else x.double()
    expected = seen.T @ seen
    assert (statistics.hessian - expected).norm() < 1e-3 * expected.norm()
