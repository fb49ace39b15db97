"""`torch.onnx.export`, run in onnxruntime. An export takes a second, so each holds many layers."""

import subprocess
import sys

import families
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from reference import assert_near, linear_with, random_weight
from torch import nn
from torch.export import Dim

from qsubclass import (
    AffineQuantizedTensor,
    CpuBlockedLayout,
    FragmentLayout,
    MarlinLayout,
    PlainLayout,
    TensorCoreTiledLayout,
    decompositions,
    gptq_auto,
    int4_weight_only,
    int8_dynamic,
    int8_static,
    quantize_,
)
from qsubclass.export.onnx_blocks import to_blocks
from qsubclass.runtimes.onnx import Onnx

N, K = 24, 400
ROWS = [{0: Dim.DYNAMIC}]
SCHEMES = [
    {"bits": 2, "group_size": 96, "symmetric": False},
    {"bits": 3, "group_size": 40, "symmetric": False, "act_order": True},
    {"bits": 4, "group_size": -1},
    {"bits": 5, "group_size": 192},
    {"bits": 6, "group_size": 8, "symmetric": False},
    {"bits": 8, "group_size": -1, "symmetric": False},
    {"layout": MarlinLayout(), "symmetric": False},
    {"layout": TensorCoreTiledLayout(2)},
    {"layout": FragmentLayout(), "bits": 3},
]


class Each(nn.Module):
    """Every weight as a linear layer, and as a table."""

    def __init__(self, weights):
        super().__init__()
        self.layers = nn.ModuleList(linear_with(w, bias=i % 3 != 0) for i, w in enumerate(weights))

    def forward(self, x, ids):
        return [y for layer in self.layers for y in (layer(x), F.embedding(ids, layer.weight))]


def export(model, example=(), shapes=None, **options):
    model = model.eval() if isinstance(model, nn.Module) else model
    return torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False, **options)


def run(program, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def op_types(program):
    return [node.op_type for node in program.model.graph]


def stored_bytes(program):
    return sum(value.const_value.nbytes for value in program.model.graph.initializers.values())


def check_each(schemes, dtype=torch.float32, lower=None, k=K):
    weights, truths = zip(*(random_weight(N, k, dtype=dtype, **s) for s in schemes), strict=True)
    model, example = Each(weights), (torch.randn(2, k, dtype=dtype), torch.randint(N, (2, 3)))
    source = lower(torch.export.export(model, example, dynamic_shapes=ROWS * 2)) if lower else model
    program = export(source, example, ROWS * 2)
    for rows in (1, 5):
        x, ids = torch.randn(rows, k, dtype=dtype), torch.randint(N, (rows + 6, 3))
        results = iter(run(program, x, ids))
        for scheme, layer, dense in zip(schemes, model.layers, truths, strict=True):
            bias = None if layer.bias is None else layer.bias.double()
            assert_near(next(results), F.linear(x.double(), dense, bias))
            assert torch.equal(next(results), dense[ids].to(dtype)), scheme
    assert all(isinstance(layer.weight, AffineQuantizedTensor) for layer in model.layers)
    return program


def test_every_scheme_and_layout():
    ops = op_types(check_each(SCHEMES))
    assert ops.count("MatMulNBits") == ops.count("GatherBlockQuantized") == len(SCHEMES)
    moves = {"Gather", "Slice", "Reshape", "Cast", "ScatterElements"}
    assert set(ops) - moves == {"Add", "Div", "MatMulNBits", "GatherBlockQuantized"}


def test_float16_and_an_odd_width():
    schemes = [{}, {"bits": 2, "symmetric": False}, {"bits": 8, "group_size": -1}]
    check_each(schemes, torch.float16, k=77)


def test_a_lowered_program():
    ops = op_types(check_each([{"layout": PlainLayout()}], lower=lambda p: p.run_decompositions()))
    assert ops.count("MatMulNBits") == ops.count("GatherBlockQuantized") == 1


def test_core_aten_is_right_too():
    schemes = [{}]
    program = check_each(schemes, lower=lambda p: p.run_decompositions(decompositions()))
    assert "MatMulNBits" not in op_types(program)


def test_scales_past_float16_stay_exact_in_a_float16_model():
    codes, scales = torch.randint(16, (8, 64)), (torch.rand(8, 1) + 1) * 1e-8
    weight = AffineQuantizedTensor.from_codes(
        codes, scales, bits=4, group_size=64, dtype=torch.float16
    )
    x = torch.randn(3, 64).half() * 1e4
    [y] = run(export(linear_with(weight, bias=False), (x,)), x)
    assert_near(y, x.double() @ ((codes - 8) * scales.double()).T)


@torch.no_grad()
def test_int8_activations():
    class Three(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model, x = Three(nn.Linear(128, 32) for _ in range(3)), torch.randn(9, 128) + 1
    configs = [int8_static(symmetric=False), int8_dynamic(), int4_weight_only(activations="int8")]
    quantize_(model, dict(zip("012", configs, strict=True)), calibration=[x / 2])
    program = export(model, (x,))
    nodes = [node for node in program.model.graph if node.op_type == "MatMulNBits"]
    assert [node.attributes["accuracy_level"].value for node in nodes] == [0, 4, 4]
    for y, expected, tolerance in zip(run(program, x), model(x), (1e-5, 2e-2, 2e-2), strict=True):
        assert_near(y, expected, tolerance)


@torch.no_grad()
def test_slices_transposes_and_experts():
    class Views(nn.Module):
        def __init__(self):
            super().__init__()
            experts = [random_weight(40, 64, 4, 32, False, act_order=True)[0] for _ in range(3)]
            self.experts = nn.Parameter(torch.stack(experts))
            self.conv1d = nn.Parameter(random_weight(40, 64, layout=CpuBlockedLayout())[0].t())

        def forward(self, x, ends):
            routed = torch.ops.aten._grouped_mm(x, self.experts.mT, ends)
            return (
                routed,
                F.linear(x, self.experts[1]),
                x[None] @ self.conv1d,
                x @ self.conv1d[:, 3:9],
            )

    model, ends = Views().bfloat16(), torch.tensor([2, 2, 5], dtype=torch.int32)
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(), inputs[1]))
    model.register_forward_hook(lambda _, inputs, outputs: [y.float() for y in outputs])
    program = export(model, (torch.randn(6, 64), ends), [*ROWS, None])
    assert op_types(program).count("MatMulNBits") == 6
    inputs = torch.randn(9, 64), torch.tensor([0, 4, 7], dtype=torch.int32)
    for y, expected in zip(run(program, *inputs), model(*inputs), strict=True):
        assert_near(y, expected, 1e-2)
    assert_near(program.exported_program.module()(*inputs)[0], model(*inputs)[0])


def test_a_tied_table_is_stored_once():
    weight, _ = random_weight(9000, 64)
    program = export(Each([weight]), (torch.randn(2, 64), torch.tensor([1])))
    assert stored_bytes(program) < 1.01 * weight.nbytes


@torch.no_grad()
@pytest.mark.slow
def test_a_mixture_of_experts_for_the_onnx_target():
    config = families.mixtral(tie_word_embeddings=True, use_cache=False).config
    config.num_hidden_layers = 1
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(96, (3, 11))
    quantize_(model.eval(), gptq_auto(6, target="onnx", fast=True), calibration=[ids])
    program = export(model, (ids[:2, :5].clone(),), [{0: "batch", 1: "length"}])
    assert_near(run(program, ids)[0], model(ids).logits, 1e-4)
    ops = op_types(program)
    assert (ops.count("MatMulNBits"), ops.count("GatherBlockQuantized")) == (4 + 2 * 4 + 1, 1)


def test_the_onnx_target_chooses_only_grids_that_keep_their_size():
    for bits in Onnx.bits:
        for size in Onnx.group_sizes:
            weight, _ = random_weight(16, 768, bits, size)
            blocks = to_blocks(weight.unpack())
            assert blocks.codes.nbytes + blocks.scales.nbytes == weight.nbytes


def test_refusals(tmp_path):
    class Picks(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.stack([random_weight(8, 64)[0]] * 2))

        def forward(self, x, ids):
            return torch.bmm(x, self.experts[ids].mT)

    with pytest.raises(torch.onnx.OnnxExporterError, match="set_experts_implementation"):
        export(Picks(), (torch.randn(3, 1, 64), torch.tensor([0, 1, 0])))
    model, x = nn.Sequential(linear_with(random_weight(8, 64, 4, 4)[0])), torch.randn(2, 64)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"'0.weight' has groups of 4"):
        export(model, (x,))
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        torch.onnx.export(model, (x,), tmp_path / "old.onnx", dynamo=False)


@pytest.mark.slow
def test_a_new_process_needs_only_the_import(tmp_path):
    model = linear_with(random_weight(8, 64)[0])
    program = torch.export.export(model, (torch.randn(2, 64),)).run_decompositions()
    torch.export.save(program, tmp_path / "m.pt2")
    code = """
import sys, torch, qsubclass
assert not {"onnx", "onnxscript", "executorch", "torchao"} & set(sys.modules)
torch.onnx.export(torch.export.load("m.pt2"), f="m.onnx", optimize=False)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    onnx.checker.check_model(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert {t.name for t in graph.initializer} == {"bias", "weight.codes", "weight.scales"}


def test_an_id_past_a_tables_end_is_an_error():
    table = nn.Sequential(nn.Embedding(50, 64))
    quantize_(table, {"0": int4_weight_only(32)})
    program = export(table, (torch.tensor([49]),))
    assert_near(run(program, torch.tensor([49]))[0], table(torch.tensor([49])))
    with pytest.raises(Exception, match="out of data bounds"):
        run(program, torch.tensor([50]))
