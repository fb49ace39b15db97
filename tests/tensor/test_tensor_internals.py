"""torch's private parts that the tensor relies on."""

import weakref

import pytest
import torch
import torch.distributed as dist
from reference import random_weight
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from qsubclass.tensor import upstream

aten = torch.ops.aten


def test_a_subclass_can_turn_torch_function_off():
    class Plain(torch.Tensor):
        __torch_function__ = upstream.NO_TORCH_FUNCTION

    assert type(torch.ones(1).as_subclass(Plain) + 1) is torch.Tensor


def test_data_can_be_assigned_across_dtypes_but_not_layouts():
    x = torch.ones(2)
    assert upstream.can_assign_data(x, x.half())
    assert not upstream.can_assign_data(x, x.to_sparse())


def test_autocast_and_backward_are_noticed():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(upstream.in_backward()))
    x.sum().backward()
    with torch.autocast("cpu"):
        seen.append(upstream.any_autocast())
    assert seen == [True, True]
    assert not upstream.in_backward() and not upstream.any_autocast()


def test_transforms_and_forward_mode_are_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(upstream.in_func_transform()) or x)(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(upstream.in_forward_ad())
    assert seen == [True, True]
    assert not upstream.in_func_transform() and not upstream.in_forward_ad()


def test_only_a_composite_op_decomposes(monkeypatch):
    x, w, linear = torch.randn(2, 3), torch.randn(4, 3), aten.linear.default
    assert upstream.decompose(aten.mm.default, x, w.T) is NotImplemented
    torch.testing.assert_close(upstream.decompose(linear, x, w), x @ w.T)
    monkeypatch.setattr(linear, "decompose", lambda *_: NotImplemented)  # as in an export
    torch.testing.assert_close(upstream.decompose(linear, x, w), x @ w.T)


def test_schemas_say_what_an_op_writes():
    assert upstream.written(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert upstream.written(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert upstream.written(aten.view.default, ("a", [1]), {}) == []


def test_meta_and_fake_tensors_have_no_values():
    x = torch.ones(1)
    tensors = x, x.to("meta"), FakeTensorMode().from_tensor(x)
    assert list(map(upstream.has_values, tensors)) == [True, False, False]


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_fsdp_marks_the_modules_that_it_manages():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert not upstream.is_fsdp_managed(model[0])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
    finally:
        dist.destroy_process_group()
    assert upstream.is_fsdp_managed(model[0])


@pytest.mark.parametrize("hold", [weakref.ref, lambda x: x.view(1, 2)], ids=["weakref", "view"])
def test_swapping_is_foreseen(hold):
    x = torch.ones(2)
    holder = hold(x)
    assert not upstream.can_swap(x)
    with pytest.raises(RuntimeError):
        torch.utils.swap_tensors(x, torch.zeros(2))
    del holder
    assert upstream.can_swap(x)
    torch.utils.swap_tensors(x, torch.zeros(2))


def test_subclasses_are_asked_before_their_data_is_shared():
    plain, weight = torch.ones(2), random_weight(32, 64)[0]
    assert callable(upstream.ask_subclasses_about_sharing)  # which importing the library has called
    assert upstream.can_share_data_as_usual(plain, torch.zeros(3))
    assert not upstream.can_share_data_as_usual(plain, plain.to_sparse())
    assert not upstream.can_assign_data(plain, weight)
