"""The float product against PyTorch's in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from qsubclass.kernels import cpu
from qsubclass.kernels.cpu import dense
from qsubclass.kernels.cpu.dense import dense_linear


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (50, 7), (97, 130), (500, 256), (0, 8)])
def test_any_shape_and_dtype(n, k, dtype):
    weight, bias = (torch.randn(n, k) / k**0.5).to(dtype), torch.randn(2 * n, dtype=dtype)[::2]
    for leading in ((), (0,), (2,), (3,), (2, 4), (69,)):
        x = torch.randn(*leading, 2 * k, dtype=dtype)[..., ::2]
        expected = F.linear(x.double(), weight.double())
        torch.testing.assert_close(dense_linear(x, weight, None), expected.to(dtype))
        torch.testing.assert_close(dense_linear(x, weight, bias), (expected + bias).to(dtype))


def test_a_row_gets_the_same_bits_alone_as_among_others():
    x, weight = torch.randn(7, 300), torch.randn(400, 300)
    alone = torch.stack([dense_linear(row, weight, None) for row in x])
    assert torch.equal(dense_linear(x, weight, None), alone)


def test_the_fallback_agrees(monkeypatch):
    arguments = torch.randn(2, 9), torch.randn(5, 9), torch.randn(5)
    expected = dense_linear(*arguments)
    monkeypatch.setattr(cpu, "load", lambda: False)
    torch.testing.assert_close(dense._first_call(*arguments), expected)


def test_it_traces_as_it_runs():
    arguments = torch.randn(2, 3, 9), torch.randn(5, 9), None
    torch.library.opcheck(dense_linear, arguments, test_utils=("test_schema", "test_faketensor"))


def test_bad_arguments_are_refused():
    assert cpu.load()
    x, weight = torch.randn(2, 9), torch.randn(5, 9)
    wrong = [
        (x[:, :8], weight, None),
        (x[0, 0], weight, None),
        (x, weight[0], None),
        (x, weight.half(), None),
        (x.double(), weight.double(), None),
        (x, weight.T.contiguous().T, None),
        (x, weight, torch.zeros(4)),
        (x, weight, torch.zeros(5).half()),
    ]
    for arguments in wrong:
        with pytest.raises(RuntimeError, match=r"^qsubclass::dense_linear: .* must"):
            dense_linear(*arguments)


@given(
    st.tuples(st.integers(1, 600), st.integers(1, 70), st.integers(1, 600)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_solvers_product_takes_any_strides(sizes, choices, dtype):
    assert cpu.load()
    (m, n, k), (turn_a, turn_b, rough) = sizes, choices
    new = functools.partial(torch.randn, dtype=dtype)
    a = new(k, m + 3).T[3:] if turn_a else new(m, k + 1)[:, 1:]
    b = new(n, k).T if turn_b else new(k, 2 * n)[:, :: 2 if m % 2 else 1][:, :n]
    room = torch.randn(m, n + 2)
    expected = room.double()
    expected[:, 1:-1] = (0 if k % 2 else expected[:, 1:-1]) - 0.5 * a.double() @ b.double()
    torch.ops.qsubclass.gemm(room[:, 1:-1], a, b, -0.5, bool(k % 2), rough)
    atol = 1e-3 * k**0.5 if rough else 1e-4
    torch.testing.assert_close(room.double(), expected, rtol=0, atol=atol)


def rough_product(a, b):
    assert cpu.load()
    torch.ops.qsubclass.gemm(total := torch.empty(len(a), b.shape[1]), a, b, 1.0, True, True)
    return total.double()


@pytest.mark.parametrize("size", [1e-17, 1e-9, 1.0, 1e9, 1e17])
def test_a_rough_product_does_not_overflow_on_equal_or_lone_values(size):
    a = torch.cat([torch.ones(12, 512), -torch.ones(12, 512), torch.eye(512)[:24]]) * size
    torch.testing.assert_close(rough_product(a, a.T), a.double() @ a.double().T, rtol=1e-3, atol=0)


def test_a_massive_input_does_not_drown_the_others_in_a_rough_product():
    x, weight = torch.randn(64, 512), torch.randn(512, 128)
    x[::7, 3], weight[3] = 1e6, 0
    expected = x.double() @ weight.double()
    torch.testing.assert_close(rough_product(x, weight), expected, rtol=0, atol=0.05)
    torch.testing.assert_close(rough_product(weight.T, x.T), expected.T, rtol=0, atol=0.05)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_rough_product_keeps_what_is_not_finite_to_its_own_row(bad):
    x = torch.randn(64, 300)
    x[9, 270] = bad
    finite = rough_product(x, torch.randn(300, 128)).isfinite()
    assert not finite[9].any() and finite.sum() == 63 * 128
