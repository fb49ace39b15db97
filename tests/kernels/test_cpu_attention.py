"""The decode attention kernel against PyTorch's attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qsubclass.kernels import cpu
from qsubclass.kernels.cpu import attention
from qsubclass.kernels.cpu.attention import decode_attention


def tensors(batch=2, key_heads=2, group=3, positions=200, size=64, dtype=torch.float32):
    q = torch.randn(batch, key_heads * group, 1, size, dtype=dtype)
    return q, *torch.randn(2, batch, key_heads, positions, size, dtype=dtype)


def check(q, k, v, mask=None, scale=0.2, function=decode_attention):
    wide = [None if tensor is None else tensor.double() for tensor in (q, k, v, mask)]
    expected = F.scaled_dot_product_attention(*wide, scale=scale, enable_gqa=True)
    result = function(q, k, v, mask, scale)
    assert result.is_contiguous()
    torch.testing.assert_close(result, expected.to(q.dtype), equal_nan=True)
    return result


@settings(max_examples=100)
@given(data=st.data())
def test_any_shape_dtype_and_mask(data):
    torch.manual_seed(0)
    sizes = [data.draw(st.integers(1, most)) for most in (3, 4, 5, 400, 130)]
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    q, k, v = tensors(*sizes, dtype)
    leading = [data.draw(st.sampled_from([1, size])) for size in q.shape[:2]]
    mask = torch.randn(*leading, 1, k.shape[2], dtype=dtype)
    mask[torch.rand(mask.shape) < data.draw(st.sampled_from([0, 0.5, 0.99]))] = -torch.inf
    mask[..., data.draw(st.integers(0, 400)) :] = -torch.inf
    check(q, k, v, mask)
    check(q, k, v)


def test_masked_positions_are_not_read():
    q, k, v = tensors()
    mask = torch.zeros(2, 1, 1, 200)
    mask[0, ..., 37:] = mask[1, ..., :70] = mask[1, ..., 150:] = -torch.inf
    expected = check(q, k, v, mask)
    hidden = mask.isinf().mT
    k, v = k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.nan)
    assert torch.equal(decode_attention(q, k, v, mask, 0.2), expected)


def test_a_query_that_sees_nothing_gives_zeros():
    mask = torch.zeros(1, 6, 1, 200)
    mask[:, 4] = -torch.inf
    assert not check(*tensors(), mask)[:, 4].any()
    assert not decode_attention(*tensors(positions=0), None, 1.0).any()
    assert decode_attention(*tensors(batch=0), None, 1.0).shape == (0, 6, 1, 64)


def test_large_scores_and_finite_masks():
    q, k, v = (tensor.round() for tensor in tensors())  # so that the scores are exact
    mask = torch.zeros(1, 1, 1, 200)
    mask[..., :130] = torch.finfo(torch.float32).min
    check(q, k, v, mask, scale=64.0)


@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_the_result(which):
    inputs = tensors()
    inputs[which][0, 0, -1, 5] = torch.nan
    result = decode_attention(*inputs, None, 0.2)
    assert result[0, 0, 0, 5].isnan()
    assert result[1].isfinite().all()


def test_any_strides():
    q, k, v = tensors()
    mask = torch.randn(1, 1, 1, 400)[..., ::2].expand(2, 6, 1, 200)
    by_position = k.transpose(1, 2).contiguous().transpose(1, 2)
    check(q[:1].expand_as(q), by_position, v.mT.contiguous().mT, mask)


def test_threads_do_not_change_the_bits():
    inputs, before = tensors(positions=3000), torch.get_num_threads()
    expected = check(*inputs)
    try:
        torch.set_num_threads(5)
        assert torch.equal(decode_attention(*inputs, None, 0.2), expected)
    finally:
        torch.set_num_threads(before)


def test_the_fallback_agrees(monkeypatch):
    monkeypatch.setattr(cpu, "load", lambda: False)
    check(*tensors(), torch.randn(2, 1, 1, 200), function=attention._first_call)


def test_it_traces_as_it_runs():
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(decode_attention, (*tensors(), None, 0.2), test_utils=checks)


def test_bad_arguments_are_refused():
    assert cpu.load()
    q, k, v = tensors()
    wrong = [
        (q[0], k, v, None),
        (q.repeat(1, 1, 2, 1), k, v, None),
        (q[:, :5], k, v, None),
        (q[:1], k, v, None),
        (q[..., :32], k, v, None),
        (q, k, v[:, :, :100], None),
        (q, k[:, :0], v[:, :0], None),
        (q, k.half(), v, None),
        (q.double(), k.double(), v.double(), None),
        (q, k, v, torch.zeros(1, 1, 1, 199)),
        (q, k, v, torch.zeros(1, 2, 1, 200)),
        (q, k, v, torch.ones(1, 1, 1, 200, dtype=torch.bool)),
    ]
    for arguments in wrong:
        with pytest.raises(RuntimeError, match=r"^qsubclass::decode_attention: .* must"):
            decode_attention(*arguments, 1.0)
