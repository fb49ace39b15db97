"""Whole models through torch.compile, torch.export and AOTInductor."""

import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from reference import DEVICES, assert_near, linear_with, random_weight, tiny_llama
from torch import nn
from torch.export import Dim, export

from qsubclass import (
    AffineQuantizedTensor,
    PlainLayout,
    decompositions,
    gptq_int4,
    int4_weight_only,
    int8_dynamic,
    int8_static,
    quantize_,
)

SHAPES = [{0: Dim("batch"), 1: Dim("length", max=512)}]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def tokens(*shape, device="cpu"):
    return torch.randint(128, shape, device=device)


def mlp(device="cpu"):
    first, second = (random_weight(*shape, device=device)[0] for shape in [(64, 100), (10, 64)])
    return nn.Sequential(linear_with(first), nn.ReLU(), linear_with(second, bias=False))


def run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = Logits(tiny_llama(layers=1))
    quantize_(model, gptq_int4(group_size=64), calibration=[tokens(2, 64), tokens(2, 64)])
    return model


def test_exported_graph_holds_the_fused_op_and_packed_weights():
    program = export(mlp(), (torch.randn(2, 100),)).run_decompositions()
    graph = [
        f"{node.target if node.op == 'call_function' else 'input'} {value.dtype} {list(value.shape)}"
        for node in program.graph.nodes
        if isinstance(value := node.meta.get("val"), torch.Tensor)
    ]
    assert_expected_inline(
        "\n".join(graph),
        """\
input torch.float32 [64]
input torch.int32 [4, 16, 16]
input torch.bfloat16 [4, 2, 16]
input torch.int32 [1, 8, 16]
input torch.bfloat16 [1, 1, 16]
input torch.float32 [2, 100]
qsubclass.blocked_linear.default torch.float32 [2, 64]
aten.relu.default torch.float32 [2, 64]
qsubclass.blocked_linear.default torch.float32 [2, 10]""",
    )


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_export_with_dynamic_batch_and_length(llama, strict):
    program, x = export(llama, (tokens(2, 8),), dynamic_shapes=SHAPES, strict=strict), tokens(3, 5)
    for variant in (program, program.run_decompositions()):
        assert_near(variant.module()(x), llama(x))
    assert isinstance(llama.model.model.layers[0].mlp.up_proj.weight, AffineQuantizedTensor)


@torch.no_grad()
@pytest.mark.slow
def test_compile_with_dynamic_batch_and_length(llama):
    torch.compiler.reset()
    compiled = torch.compile(llama, fullgraph=True, dynamic=True)
    compiled(tokens(2, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(compiled(x := tokens(3, 21)), llama(x))


@torch.no_grad()
@pytest.mark.slow
def test_saved_programs_run_in_a_new_process(tmp_path):
    model, x = mlp(), torch.randn(4, 3, 100)
    program = export(model, (torch.randn(2, 5, 100),), dynamic_shapes=SHAPES)
    torch.export.save(program, tmp_path / "subclass.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "fused.pt2")
    torch.export.save(program.run_decompositions(decompositions()), tmp_path / "core.pt2")
    torch.save((x, model(x)), tmp_path / "io.pt")
    run_python(
        """
import sys, torch
x, y = torch.load(sys.argv[1] + "/io.pt")
def check(name):
    torch.testing.assert_close(torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()(x), y)
check("core")
assert "qsubclass" not in sys.modules
import qsubclass
check("subclass")
check("fused")
""",
        tmp_path,
    )


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
@pytest.mark.slow
def test_aot_inductor(tmp_path, device):
    model, x = mlp(device), torch.randn(4, 3, 100, device=device)
    program = export(model, (torch.randn(2, 5, 100, device=device),), dynamic_shapes=SHAPES)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    torch.save((x, model(x)), tmp_path / "io.pt")
    run_python(
        """
import sys, torch, qsubclass
x, y = torch.load(sys.argv[2])
torch.testing.assert_close(torch._inductor.aoti_load_package(sys.argv[1])(x), y)
""",
        path,
        tmp_path / "io.pt",
    )


@torch.no_grad()
def test_freezing():
    model, x = mlp().eval(), torch.randn(3, 100)
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        assert_near(torch.compile(model, fullgraph=True)(x), model(x))


@torch.no_grad()
def test_quantizing_a_compiled_model():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), torch.randn(30, 64)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = compiled(x)
    quantize_(compiled, gptq_int4(), calibration=[x])
    assert isinstance(model[0].weight, AffineQuantizedTensor)
    assert_near(compiled(x), model(x))
    assert not torch.allclose(compiled(x), before)
    compiled.bfloat16()
    assert_near(compiled(x.bfloat16()), model(x.bfloat16()))


@pytest.mark.parametrize(
    "config", [int8_dynamic, int8_static, lambda: int4_weight_only(32, activations="int8")]
)
@torch.no_grad()
def test_int8_activations_decompose(config):
    model, x = nn.Sequential(nn.Linear(100, 12)), torch.randn(5, 100)
    quantize_(model, config(), calibration=[x] if config is int8_static else None)
    assert_near(export(model, (x,)).run_decompositions(decompositions()).module()(x), model(x))


@torch.no_grad()
def test_experts_and_tied_embedding_compile_and_decompose():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            pack = AffineQuantizedTensor.from_float
            self.table = nn.Parameter(pack(torch.randn(128, 64), int8_dynamic()))
            self.experts = nn.Parameter(pack(torch.randn(3, 64, 64), int4_weight_only()))

        def forward(self, ids, ends):
            x = torch._grouped_mm(nn.functional.embedding(ids, self.table), self.experts.mT, ends)
            return x @ self.table.T

    model, inputs = Mixture(), (tokens(6), torch.tensor([1, 1, 6], dtype=torch.int32))
    torch.compiler.reset()
    compiled = torch.compile(model.bfloat16(), fullgraph=True, backend="aot_eager")
    assert_near(compiled(*inputs), model(*inputs))
    core = export(model, inputs).run_decompositions(decompositions())
    assert "qsubclass" not in core.graph_module.code
    assert_near(core.module()(*inputs), model(*inputs))


@pytest.mark.slow
@torch.no_grad()
def test_core_aten_through_aot_inductor(tmp_path):
    schemes = [{}, {"bits": 3, "symmetric": False}, {"bits": 5}, {"layout": PlainLayout()}]
    model = nn.Sequential(*(linear_with(random_weight(64, 64, **how)[0]) for how in schemes))
    x = torch.randn(3, 64)
    program = export(model, (x,)).run_decompositions(decompositions())
    assert "qsubclass" not in str(program.graph)
    file = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert_near(torch._inductor.aoti_load_package(file)(x), model(x))
