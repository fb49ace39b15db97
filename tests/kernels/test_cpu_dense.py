"""The float product against PyTorch's in float64."""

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


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 600), st.booleans(), st.booleans())
def test_the_float32_product_takes_any_strides(m, n, k, turn_a, turn_b):
    assert cpu.load()
    a = torch.randn(k, m + 3).T[3:] if turn_a else torch.randn(m, k + 1)[:, 1:]
    b = torch.randn(n, k).T if turn_b else torch.randn(k, 2 * n)[:, :: 2 if m % 2 else 1][:, :n]
    room = torch.randn(m, n + 2)
    expected = room.double()
    expected[:, 1:-1] = (0 if k % 2 else expected[:, 1:-1]) - 0.5 * a.double() @ b.double()
    torch.ops.qsubclass.gemm(room[:, 1:-1], a, b, -0.5, bool(k % 2))
    torch.testing.assert_close(room.double(), expected, rtol=0, atol=1e-4)
