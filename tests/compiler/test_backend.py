"""`torch.compile(backend="qsubclass")`: its passes, its guards, and `generate`."""

import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from reference import DEVICES, assert_near, linear_with, random_weight, tiny_llama
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from qsubclass import PlainLayout, int4_weight_only, int8_dynamic, quantize_
from qsubclass.compiler.backend import Passes


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def ops_after_passes(function, *inputs):
    """The calls that Inductor would get. The edited graph must also give eager's results."""
    lines = []

    def edit(module, _):
        Passes()(module.graph)
        module.graph.lint()
        module.recompile()
        for node in module.graph.nodes:
            if re.search("qsubclass|attention", str(node.target)):
                shapes = [list(arg.meta["val"].shape) for arg in node.all_input_nodes[:2]]
                lines.append(f"{node.target} {shapes}")
        return module

    compiled = torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=edit))
    torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
    return "\n".join(lines)


class Siblings(nn.Module):
    def __init__(self, *weights):
        super().__init__()
        self.layers = nn.ModuleList(linear_with(w, bias=i % 2) for i, (w, _) in enumerate(weights))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_a_decoder_layer_takes_four_calls():
    model = tiny_llama(layers=1)
    quantize_(model, {"lm_head": int8_dynamic(), "*": int4_weight_only(activations="int8")})
    ops = ops_after_passes(lambda x: model(x, use_cache=False).logits, torch.randint(128, (2, 5)))
    assert_expected_inline(
        ops,
        """\
qsubclass.merged_blocked_linear.default [[10, 64], [4, 8, 16]]
aten._scaled_dot_product_flash_attention_for_cpu.default [[2, 4, 5, 16], [2, 2, 5, 16]]
qsubclass.blocked_linear.default [[10, 64], [4, 8, 16]]
qsubclass.merged_blocked_linear.default [[10, 64], [10, 8, 16]]
qsubclass.blocked_linear.default [[10, 160], [4, 20, 16]]
qsubclass.int8_linear.default [[10, 64], [128, 64]]""",
    )


@pytest.mark.parametrize("rows", [1, 17])
def test_a_float_head_is_streamed_for_a_few_rows(rows):
    ops = ops_after_passes(nn.Linear(256, 4096, bias=False), torch.randn(rows, 256))
    assert ("dense_linear" in ops) == (rows == 1)


def test_only_alike_weights_merge():
    alike = [random_weight(n, 64, symmetric=n < 20) for n in (10, 16, 33, 7, 48)]
    others = [random_weight(8, 64, 4, 32), random_weight(8, 64, layout=PlainLayout())]
    assert_expected_inline(
        ops_after_passes(Siblings(*alike, *others), torch.randn(2, 3, 64)),
        """\
qsubclass.merged_blocked_linear.default [[6, 64], [1, 8, 16]]
qsubclass.merged_blocked_linear.default [[6, 64], [1, 8, 16]]
qsubclass.blocked_linear.default [[6, 64], [1, 8, 16]]
qsubclass.plain_linear.default [[6, 64], [8, 8]]""",
    )


def test_an_input_changed_in_between_is_not_shared():
    first, second = Siblings(random_weight(8, 64), random_weight(8, 64)).layers

    def function(x):
        x = x + 1
        return first(x), second(x.mul_(2))

    assert "merged" not in ops_after_passes(function, torch.randn(3, 64))


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("interleaved", [True, False])
def test_attention_reads_each_head_once(length, interleaved):
    def attend(q, k, v, mask):
        k, v = (t.repeat_interleave(3, 1) if interleaved else t.repeat(1, 3, 1, 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    q, (k, v) = torch.randn(2, 6, length, 16), torch.randn(2, 2, 2, 9, 16)
    ops = ops_after_passes(attend, q, k, v, torch.rand(2, 1, length, 9) < 0.7)
    assert ("decode_attention" in ops) == (length == 1)
    assert ("[2, 2, 9, 16]" in ops) == interleaved


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_reloaded_and_replaced_weights_are_seen(device):
    def make(**how):
        return Siblings(*(random_weight(n, 64, device=device, **how) for n in (16, 24)))

    def check():
        for actual, expected in zip(compiled(x), model(x), strict=True):
            assert_near(actual, expected)

    model, x = make(), torch.randn(30, 64, device=device)
    compiled = torch.compile(model, backend="qsubclass", fullgraph=True)
    check()
    with torch.compiler.set_stance("fail_on_recompile"):
        for assign in (False, True):
            model.load_state_dict(make().state_dict(), assign=assign)
            check()
    model.load_state_dict(make(symmetric=False).state_dict(), assign=True)
    check()
    model.layers[0].weight.data = make(layout=PlainLayout()).layers[0].weight
    check()
    model.layers[1].weight = nn.Parameter(torch.randn(24, 64, device=device), requires_grad=False)
    check()


@pytest.mark.parametrize(
    "rows, options, wrapped", [(1, {}, True), (9, {}, False), (1, {"cpp_wrapper": False}, False)]
)
@pytest.mark.slow
def test_short_calls_get_the_cpp_wrapper(rows, options, wrapped):
    model, x = Siblings(random_weight(8, 64)), torch.randn(rows, 64)
    compiled = torch.compile(model, backend="qsubclass", options=options)
    (result,), (code,) = run_and_get_code(compiled, x)
    assert_near(result, model(x)[0])
    assert ("CppWrapperCodeCache" in code) == wrapped


@pytest.mark.slow
def test_dynamic_mode_and_gradients():
    model = Siblings(random_weight(16, 64), random_weight(24, 64))
    mode = "max-autotune-no-cudagraphs"
    compiled = torch.compile(model, backend="qsubclass", fullgraph=True, dynamic=True, mode=mode)
    with torch.enable_grad():
        compiled(torch.randn(2, 3, 64, requires_grad=True))
        x = torch.randn(4, 7, 64, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile"):
            grads = [
                torch.autograd.grad(torch.cat(f(x), -1).square().sum(), x)
                for f in (compiled, model)
            ]
    assert_near(grads[0][0], grads[1][0])
    with pytest.raises(Exception, match="Unrecognized mode"):
        torch.compile(lambda x: x + 1, backend="qsubclass", mode="fastest")(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_generate_does_not_recompile(device):
    model = tiny_llama(layers=1).to(device)
    quantize_(model, int4_weight_only())
    prompts = [torch.randint(128, (1, length), device=device) for length in (5, 9, 14, 7)]

    def generate(prompt):
        options = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
        return model.generate(prompt, max_new_tokens=6, **options)

    expected = [generate(prompt) for prompt in prompts]
    model.compile(backend="qsubclass", fullgraph=True, dynamic=True)
    counters.clear()
    for prompt, tokens in zip(prompts, expected, strict=True):
        assert torch.equal(generate(prompt), tokens)
    assert counters["stats"]["unique_graphs"] <= 2  # the prompt's, and the step's


@pytest.mark.parametrize("by_option", [False, True])
def test_the_users_passes_run_beside_ours(by_option):
    seen = []

    def stop(graph):
        seen.append(sum("qsubclass" in str(node.target) for node in graph.nodes))
        raise RuntimeError("seen enough")  # spares the C++ compiler

    first = {"post_grad_custom_pre_pass": lambda graph: seen.append("pre")}
    patches = {"post_grad_custom_post_pass": stop} | ({} if by_option else first)
    model = Siblings(random_weight(32, 64), random_weight(32, 64))
    compiled = torch.compile(model, backend="qsubclass", options=first if by_option else None)
    with torch._inductor.config.patch(patches), pytest.raises(Exception, match="seen enough"):
        compiled(torch.randn(16, 64))
    assert seen == ["pre", 1]
