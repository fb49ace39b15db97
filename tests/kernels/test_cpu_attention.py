"""The decode attention kernel against PyTorch's attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qsubclass.kernels import attention, cpu
from qsubclass.kernels.attention import decode_attention, narrow_rows, widen_rows

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def tensors(batch=2, key_heads=2, group=3, positions=200, size=64, dtype=torch.float32):
    q = torch.randn(batch, key_heads * group, 1, size, dtype=dtype)
    return q, *torch.randn(2, batch, key_heads, positions, size, dtype=dtype)


def check(q, k, v, mask=None, scale=0.2, function=decode_attention):
    wide = [t if t is None or t.dtype == torch.bool else t.double() for t in (q, k, v, mask)]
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
    q, k, _ = tensors(*sizes)
    queries, width = data.draw(st.sampled_from([1, 1, 2, 7, 45])), data.draw(st.integers(1, 130))
    q = torch.randn(*q.shape[:2], queries, q.shape[3], dtype=data.draw(DTYPES))
    k, v = k.to(data.draw(DTYPES)), torch.randn(*k.shape[:3], width, dtype=data.draw(DTYPES))
    leading = [data.draw(st.sampled_from([1, size])) for size in q.shape[:3]]
    mask = torch.randn(*leading, k.shape[2], dtype=q.dtype)
    mask[torch.rand(mask.shape) < data.draw(st.sampled_from([0, 0.5, 0.99]))] = -torch.inf
    mask[..., data.draw(st.integers(0, 400)) :] = -torch.inf
    check(q, k, v, mask)
    check(q, k, v, mask.isfinite())
    check(q, k, v)


@pytest.mark.parametrize("window", [300, 50])
def test_a_query_gets_the_same_bits_alone_as_among_others(window):
    """So that speculation and chunked prefill attend exactly as plain decoding does."""
    q, (k, v) = torch.randn(1, 6, 300, 64), torch.randn(2, 1, 2, 400, 64).half()
    mask = torch.ones(1, 1, 300, 400, dtype=torch.bool).tril().triu(1 - window)
    expected = check(q, k, v, mask)
    for begin, end in ((0, 1), (125, 133), (200, 204), (299, 300)):
        cache = k[:, :, :end], v[:, :, :end]
        result = decode_attention(q[:, :, begin:end], *cache, mask[..., begin:end, :end], 0.2)
        assert torch.equal(result, expected[:, :, begin:end])


def test_masked_positions_may_hold_anything():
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
    q, k, v = tensors()
    for mask in (torch.randn(2, 1, 1, 200), torch.randn(2, 1, 1, 200) > 0):
        check(q, k.half(), v[..., :9].bfloat16(), mask, function=attention._first_call)


def test_it_traces_as_it_runs():
    checks = "test_schema", "test_faketensor"
    q, k, v = tensors()
    torch.library.opcheck(decode_attention, (q, k.half(), v[..., :9], None, 0.2), test_utils=checks)


def test_bad_arguments_are_refused():
    assert cpu.load()
    q, k, v = tensors()
    wrong = [
        (q[0], k, v, None),
        (q[:, :5], k, v, None),
        (q[:1], k, v, None),
        (q[..., :32], k, v, None),
        (q, k, v[:, :, :100], None),
        (q, k[:, :0], v[:, :0], None),
        (q, k.bool(), v, None),
        (q.double(), k.double(), v.double(), None),
        (q, k, v, torch.zeros(1, 1, 1, 199)),
        (q, k, v, torch.zeros(1, 2, 1, 200)),
        (q, k, v, torch.zeros(1, 1, 2, 200)),
        (q, k, v, torch.ones(1, 1, 1, 200, dtype=torch.uint8)),
    ]
    for arguments in wrong:
        with pytest.raises(RuntimeError, match=r"^qsubclass::decode_attention: .* must"):
            decode_attention(*arguments, 1.0)


@pytest.mark.parametrize("size", [4, 16, 64, 80, 200, 256])
@pytest.mark.parametrize(("group", "queries"), [(1, 1), (4, 1), (2, 9)])
def test_an_int8_cache(size, group, queries):
    q, (k, v) = torch.randn(2, 2 * group, queries, size), torch.randn(2, 2, 2, 301, size)
    v[:, :, 5] = 0
    mask, narrow = torch.rand(2, 1, queries, 301) > 0.2, [narrow_rows(t) for t in (k, v)]
    wide = [widen_rows(t, torch.float64) for t in narrow]
    assert ((wide[0] - k).abs() <= k.abs().amax(-1, keepdim=True) / 245).all()
    mask[..., 7] = False
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), *wide, mask, enable_gqa=True
    )
    for rows in narrow:
        rows[:, :, 7] = narrow_rows(torch.full((size,), torch.nan))
    assert widen_rows(narrow[0], torch.float32)[:, :, 7].isnan().all()
    actual = decode_attention(q, *narrow, mask, size**-0.5)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"is_causal": True, "scale": 0.5},
        {"attn_mask": torch.arange(150).expand(2, 1, 1, 150) % 3 > 0},
        {"attn_mask": torch.arange(150)[None] % 3 > 0},
    ],
)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_the_stand_in_for_pytorchs_attention_gives_its_results(dtype, options, key_heads):
    q = torch.randn(2, 140, 4, 24, dtype=dtype).transpose(1, 2)
    k, v = torch.randn(2, 2, key_heads, 150, 24, dtype=dtype)
    options = options | {"enable_gqa": key_heads == 2}
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    atol = 0.02 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(
        attention.attention(q, k, v, **options).double(), expected, atol=atol, rtol=0
    )
