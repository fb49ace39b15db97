"""What calibration/upstream.py assumes of torch and transformers. A failure means they changed."""

import families
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from qsubclass.calibration import upstream
from qsubclass.calibration.upstream import pytree


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_pytree_maps_over_several_trees_and_by_type():
    leaves, structure = pytree.tree_flatten(((1,), {"a": 2.0}))
    tree = pytree.tree_unflatten(leaves, structure)
    assert pytree.tree_leaves(tree) == [1, 2.0]
    assert pytree.tree_map(lambda a, b: a + b, tree, tree) == ((2,), {"a": 4.0})
    assert pytree.tree_map_only(int, str, tree) == (("1",), {"a": 2.0})


def test_a_modules_buffers_are_apart_from_its_other_registries():
    module = nn.BatchNorm1d(2)
    holders = {key for key, value in vars(module).items() if isinstance(value, dict) and value}
    assert holders & upstream.MODULE_REGISTRIES == {"_parameters"}
    assert holders - upstream.MODULE_REGISTRIES == {"_buffers"}


def test_a_view_knows_its_base_and_shares_its_version():
    base = torch.zeros(4)
    view, before = base.view(2, 2)[0], upstream.version(base)
    assert upstream.view_base(view) is base and upstream.view_base(base) is None
    view.add_(1)
    assert upstream.version(base) == before + 1
    with torch.inference_mode():
        assert upstream.version(torch.zeros(1)) is None


def test_a_wrapper_has_the_tensors_metadata():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    wrapper = upstream.wrapper_like(Wrapper, torch.zeros(2, 3).half())
    assert (type(wrapper), wrapper.shape, wrapper.dtype) == (Wrapper, (2, 3), torch.float16)


def test_schemas_mark_the_functions_that_write_in_place():
    assert all(map(upstream.writes_first_argument, ["add_", "add_.Tensor", "__setitem__"]))
    assert not any(map(upstream.writes_first_argument, ["add", "view", "sort", "no_such_op"]))


def test_function_modes_are_put_back():
    with Calls() as outer:
        with upstream.function_modes_kept():
            outer.__exit__(None, None, None)
            inner = Calls().__enter__()
        torch.ones(1)
    assert (outer.names, inner.names) == (["ones"], [])


def test_a_mode_sees_the_projections_inside_the_attention_body():
    x, w_in, w_out = torch.randn(3, 1, 4), torch.randn(12, 4), torch.randn(4, 4)
    args = (x, x, x, 4, 2, w_in, None, None, None, False, 0.0, w_out, None)
    with Calls() as calls:
        result = upstream.attention_body()(*args)
    assert calls.names.count("linear") == 2
    torch.testing.assert_close(result, F.multi_head_attention_forward(*args))


def test_each_way_to_compile_a_module_is_recognized():
    plain, in_place, by_forward = (nn.ReLU() for _ in range(3))
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    wrapped = torch.compile(plain, backend="eager")
    assert all(map(upstream.is_compiled, [in_place, by_forward, wrapped]))
    assert not upstream.is_compiled(plain)


@pytest.mark.parametrize(("given", "used"), [("batched_mm", "grouped_mm"), ("eager", "eager")])
def test_transformers_reads_the_settings_that_the_calibration_config_changes(given, used):
    config = families.mixtral(experts_implementation=given, attn_implementation="eager").config
    keys = ["use_cache", "output_hidden_states", "output_attentions"]
    config.update(dict.fromkeys(keys, True))
    changed = upstream.calibration_config(config)
    assert not any(getattr(changed, key) for key in keys)
    assert all(getattr(config, key) for key in keys)
    assert (config._experts_implementation, changed._experts_implementation) == (given, used)


def test_the_registries_that_a_first_forward_may_add_to():
    module = nn.Module()
    module.weight, module.child = nn.Parameter(torch.ones(1)), nn.ReLU()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    filled = {key for key, value in vars(module).items() if isinstance(value, dict) and value}
    assert filled == upstream.LAZY_REGISTRIES


def test_accelerates_offloading_is_recognized():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    layer = nn.Linear(2, 2)
    assert not upstream.is_offloading(layer)
    add_hook_to_module(layer, AlignDevicesHook("cpu"))
    assert not upstream.is_offloading(layer)
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True), append=True)
    assert upstream.is_offloading(layer)


def test_every_setting_takes_back_what_it_gave():
    before = [read() for read, _ in upstream.SETTINGS]
    with torch.autocast("cpu"):
        assert [read() for read, _ in upstream.SETTINGS] != before  # its depth
    for (read, write), value in zip(upstream.SETTINGS, before, strict=True):
        write(value)
        assert read() == value
