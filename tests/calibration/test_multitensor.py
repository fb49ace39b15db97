import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from families import llama
from torch import nn

from qsubclass import MultiTensor, int4_weight_only, quantize_


def assert_lanes(multi, expected):
    assert isinstance(multi, MultiTensor)
    torch.testing.assert_close(multi.values, expected, rtol=0, atol=0)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_model_runs_once_a_lane_whatever_the_lanes_sizes(quantized):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    if quantized:
        quantize_(model, int4_weight_only())
    lanes = [torch.randn(3, 8), torch.randn(5, 8)]
    assert_lanes(model(MultiTensor(lanes)), [model(x) for x in lanes])


@torch.no_grad()
def test_a_transformers_model_runs_on_lanes():
    model, lanes = llama(), list(torch.randint(90, (3, 2, 7)))
    assert_lanes(model(MultiTensor(lanes)).logits, [model(x).logits for x in lanes])


def test_count_values_and_add_tensors():
    a, b, c, d = torch.randn(4, 2)
    multi = MultiTensor(a)
    assert multi.add_tensors(b, [c]).add_tensors(MultiTensor(x for x in [d])) is multi
    assert multi.count == 4
    assert all(x is y for x, y in zip(multi.values, [a, b, c, d], strict=True))
    assert f"{multi}" == "MultiTensor(count=4, shapes=[2], dtype=torch.float32)"
    assert_lanes(copy.deepcopy(multi), multi.values)
    assert_lanes(pickle.loads(pickle.dumps(multi)), multi.values)


@pytest.mark.parametrize(("bad", "error"), [([], ValueError), ([1.0], TypeError), ("a", TypeError)])
def test_it_holds_only_tensors(bad, error):
    with pytest.raises(error, match="MultiTensor"):
        MultiTensor(bad)


def test_every_in_place_call_reaches_every_lane():
    multi = MultiTensor([torch.zeros(2), torch.ones(2)])
    for _ in range(8):
        assert multi.add_(1) is multi
    assert_lanes(multi, [torch.full((2,), 8.0), torch.full((2,), 9.0)])


def test_views_keep_aliasing():
    multi = MultiTensor([torch.zeros(2, 2), torch.ones(2, 2)])
    multi.T[0] += MultiTensor([torch.tensor(2.0), torch.tensor(-5.0)])
    F.relu(multi.view(4), inplace=True)
    assert_lanes(multi, [torch.tensor([[2.0, 0], [2, 0]]), torch.tensor([[0.0, 1], [0, 1]])])


def test_nested_arguments_and_results():
    lanes, plain = list(torch.randn(2, 3, 4)), torch.randn(1, 4)
    top = torch.cat([MultiTensor(lanes), plain]).max(dim=0)
    assert_lanes(top.indices, [torch.cat([x, plain]).argmax(0) for x in lanes])


def test_one_lane_broadcasts_but_unequal_counts_are_refused():
    three = MultiTensor(list(torch.arange(3.0)))
    assert_lanes(three + MultiTensor([torch.tensor(1.0)]), list(torch.arange(1.0, 4)))
    with pytest.raises(ValueError, match="2 and 3 lanes"):
        three + MultiTensor(list(torch.arange(2.0)))


@pytest.mark.parametrize(
    "read", [lambda x: bool(x.all()), lambda x: x.shape, len, lambda x: x.tolist()]
)
def test_python_never_follows_one_lane(read):
    assert read(MultiTensor([torch.ones(2), torch.ones(2)])) == read(torch.ones(2))
    with pytest.raises(ValueError, match="differs between the lanes"):
        read(MultiTensor([torch.ones(2), torch.zeros(3)]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda plain, x: plain.add_(x),
        lambda plain, x: plain.__setitem__(slice(None), x),
        lambda plain, x: torch.neg(x, out=plain),
        lambda plain, x: plain.view_as(x).copy_(x),
        lambda plain, x: torch.ops.aten.add_.Tensor(plain, x),
    ],
)
def test_lanes_cannot_overwrite_one_another_in_a_plain_tensor(write, mode):
    plain = torch.zeros(2)
    with mode(), pytest.raises(ValueError, match="every lane"):
        write(plain, MultiTensor([torch.ones(2), torch.ones(2)]))
    assert not plain.any()
