"""torch's private parts that the backend relies on."""

import importlib
import inspect
from unittest.mock import Mock

import pytest
import torch
from reference import linear_with, random_weight
from torch._subclasses import FakeTensorMode

from qsubclass.compiler import upstream
from qsubclass.generation import packages

aten = torch.ops.aten


def test_inductor_takes_our_defaults_and_checks_the_users_options():
    defaults = {"size_asserts": False, "cpp_wrapper": True}
    backend = upstream.inductor(None, {"cpp_wrapper": False}, defaults)
    assert backend.config == {"size_asserts": False, "cpp_wrapper": False}
    with pytest.raises(RuntimeError, match="nonesuch"):
        upstream.inductor(None, {"nonesuch": 1}, {})


def test_an_added_node_has_a_fake_result():
    graph, mode = torch.fx.Graph(), FakeTensorMode()
    x = graph.placeholder("x")
    x.meta["val"] = mode.from_tensor(torch.ones(2, 3))
    result = upstream.call(graph, torch.ops.aten.t.default, x).meta["val"]
    assert (result.shape, result.fake_mode) == ((3, 2), mode)


@torch.no_grad()
def test_a_weight_costs_one_guard(monkeypatch):
    monkeypatch.setattr(upstream, "guard_only", Mock(wraps=upstream.guard_only))
    layer = linear_with(random_weight(8, 64)[0])

    def function(x):
        return layer(x)

    torch.compile(function, backend="qsubclass", fullgraph=True)(torch.randn(30, 64))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function)
    guards = str(entry.guard_manager)
    assert upstream.guard_only.called and ".signature ==" in guards
    assert "__tensor_flatten__" not in guards and "._codes" not in guards


def test_new_arguments_drop_what_inductor_noted_of_the_old():
    graph = torch.fx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    node = graph.call_function(aten.t.default, (x,))
    node.meta["eager_input_vals"] = (torch.ones(1),), {}
    upstream.set_args(node, y)
    assert (node.args, node.meta, list(x.users)) == ((y,), {}, [])
    assert "eager_input_vals" in inspect.getsource(importlib.import_module("torch._inductor.graph"))
    assert upstream.is_call(node, aten.mm.default, aten.t.default)
    assert not any(upstream.is_call(other, aten.mm.default) for other in (node, x, 1))


ROWS = [([(1, "rows"), (4, None)], torch.float32)]


def test_a_symbolic_trace_knows_the_sizes_that_it_holds_for():
    def function(x):
        assert torch.compiler.is_compiling()
        return [x.sum(0) * x.shape[0] if x.shape[0] < 10 else x]

    graph, (fake,), guards = upstream.trace_symbolically(function, ROWS, {"rows": 3})
    assert isinstance(fake.shape[0], torch.SymInt) and fake.shape[1] == 4
    assert [all(packages.holds(g, {"rows": n}) for g in guards) for n in (9, 10)] == [True, False]
    assert graph(torch.ones(7, 4))[0].tolist() == [49] * 4
    assert not torch.compiler.is_compiling()


@pytest.mark.slow
def test_a_package_runs_at_another_size(tmp_path):
    graph, fakes, _ = upstream.trace_symbolically(lambda x: [2 * x + 1], ROWS, {"rows": 3})
    upstream.compile_ahead(
        graph,
        fakes,
        {"aot_inductor.metadata": {packages.CONDITION: "a > 1"}},
        file := tmp_path / "package.pt2",
    )
    x = torch.randn(7, 4)
    run, condition = packages._open(file)
    torch.testing.assert_close(run([x]), [2 * x + 1])
    assert condition == "a > 1"


def test_a_direct_call_is_declared_as_inductor_takes_it():
    declarations = upstream.direct_call(op := aten.embedding.default)
    setting = {"aot_inductor.custom_ops_to_c_shims": {op: declarations}}
    assert upstream.inductor(None, setting, {}).config == setting
    assert declarations == [
        "AOTITorchError (*const aoti_torch_cpu_embedding)"
        "(AtenTensorHandle, AtenTensorHandle, int64_t, int32_t, int32_t, AtenTensorHandle*)"
    ]
