"""What every registered layout must do. A new layout joins by being imported."""

import copy
import io
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import DEVICES, DTYPES, assert_near, linear_with, random_codes, random_weight

from qsubclass import (
    AffineQuantizedTensor,
    FallbackWarning,
    PlainLayout,
    TensorCoreTiledLayout,
    decompositions,
)
from qsubclass.layouts import LAYOUTS, Scheme

# A layout that lost its kernel would still give right results.
pytestmark = pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")

SCHEMES = list(itertools.product([4, 8, 3, 2, 5, 6], [64, 32, 128, 256, 24, -1], [False, True]))


@pytest.fixture(
    scope="module",
    params=[*(cls() for cls in LAYOUTS.values()), *map(TensorCoreTiledLayout, (2, 4))],
    ids=repr,
)
def layout(request):
    return request.param


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def allow_a_layout_without_a_cpu_kernel(request):
    """Those are the GPU's own, and any that a user adds."""
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    fused = ("blocked", "plain", "tiled", "marlin", "int8")
    if "layout" in given and given["layout"].name not in fused and given.get("device") != "cuda":
        warnings.simplefilter("ignore", FallbackWarning)


def schemes(layout):
    return [scheme for scheme in SCHEMES if layout.refusal(Scheme(*scheme)) is None]


@pytest.fixture
def make(layout, device):
    return lambda n, k, **how: random_weight(
        n, k, *schemes(layout)[0], layout=layout, device=device, **how
    )


@given(data=st.data(), n=st.integers(1, 140), k=st.integers(1, 300), act_order=st.booleans())
def test_packing_is_lossless(layout, data, n, k, act_order):
    bits, group_size, symmetric = data.draw(st.sampled_from(schemes(layout)))
    arguments, dense = random_codes(n, k, bits, group_size, symmetric, act_order)
    weight = AffineQuantizedTensor.from_codes(
        *arguments, bits=bits, group_size=group_size, dtype=torch.float32, layout=layout
    )
    for w in (weight, weight.to_layout(PlainLayout()).to_layout(layout)):
        unpacked = w.unpack()
        actuals = unpacked.codes, unpacked.scales, unpacked.zeros, unpacked.g_idx
        for actual, expected in zip(actuals, arguments, strict=True):
            actual = expected.sort().values if actual is None else actual
            assert torch.equal(actual.double(), expected.double())
        assert torch.equal(w.dequantize(), dense.float())
        assert w.packing == layout


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n, k", [(1, 100), (10, 32), (130, 288)])
def test_linear(layout, device, dtype, n, k):
    held = schemes(layout)
    for scheme in held if device == "cpu" else held[:: max(1, len(held) // 2)]:
        weight, dense = random_weight(n, k, *scheme, layout=layout, dtype=dtype, device=device)
        bias = torch.randn(n, dtype=dtype, device=device)
        for batch in [(0,), (12,), (3, 50)] + [(), (1,)] * (n > 1):
            x = torch.randn(*batch, 2 * k, dtype=dtype, device=device)[..., ::2]
            y = F.linear(x, weight, bias)
            assert y.dtype == dtype
            assert_near(y, x.double() @ dense.T + bias.double())


def test_act_order(make, device):
    weight, dense = make(24, 200, act_order=True)
    x = torch.randn(3, 200, device=device)
    assert_near(F.linear(x, weight), x.double() @ dense.T)


def test_large_activations_are_not_cast_to_fp16(make, device):
    weight, dense = make(64, 128, dtype=torch.bfloat16)
    x = (torch.randn(2, 128, device=device) * 1e5).bfloat16()
    assert_near(F.linear(x, weight), x.double() @ dense.T)


def test_op_is_well_registered(make, layout, device):
    weight, _ = make(24, 100)
    x, (bits, group_size, *_) = torch.randn(2, 3, 100, device=device), weight.spec.scheme
    arguments = x, *weight.parts[:3], None, None, 24, bits, group_size, False
    torch.library.opcheck(layout.op, arguments, test_utils=["test_schema", "test_faketensor"])


def test_slices_and_cat(make, device):
    weight, dense = make(70, 600)
    for index in [
        (slice(16, 48),),
        (slice(64, None),),
        (slice(3, 60, 2),),
        (slice(None), slice(256, 512)),
        (slice(5, 9), slice(512, None)),
    ]:
        assert torch.equal(weight[index].dequantize(), dense[index].float())
        x = torch.randn(2, dense[index].shape[1], device=device)
        assert_near(F.linear(x, weight[index]), x.double() @ dense[index].T)
    for dim, size in [(0, 25), (1, 256)]:
        joined = torch.cat(weight.split(size, dim), dim)
        assert joined.packing == weight.packing
        assert torch.equal(joined.dequantize(), dense.float())


def test_experts(make, device):
    weights, denses = zip(*(make(20, 96) for _ in range(3)), strict=True)
    x, ends = torch.randn(7, 96, device=device), torch.tensor([2, 2, 7], device=device).int()
    y = torch._grouped_mm(x, torch.stack(weights).transpose(1, 2), ends)
    assert_near(y, torch.cat([x[:2].double() @ denses[0].T, x[2:].double() @ denses[2].T]))


def test_saving_and_copying(make, layout):
    weight, dense = make(20, 100, act_order=True)
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    blank = torch.empty_like(weight.to("meta"), device="cpu")
    for twin in (torch.load(file, weights_only=True), copy.deepcopy(weight), blank.copy_(weight)):
        assert twin.packing == layout
        assert torch.equal(twin.dequantize().cpu(), dense.float().cpu())


@pytest.mark.parametrize("compiled", [False, True])
def test_input_gradient_saves_no_float_weight(make, device, compiled):
    weight, dense = make(48, 128)
    layer = linear_with(weight)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x, saved = torch.randn(2, 3, 128, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = run(x)
    y.backward(grad := torch.randn_like(y))
    assert_near(x.grad, grad.double() @ dense)
    floats = [t for t in saved if type(t) is torch.Tensor and t.is_floating_point()]
    assert all(t.numel() < 48 * 128 for t in floats)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.no_grad()
def test_compile(make, device, backend):
    layer = linear_with(make(24, 100)[0])
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    compiled(torch.randn(2, 5, 100, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(3, 4, 100, device=device), torch.randn(7, 90, 100, device=device)):
            assert_near(compiled(x), layer(x))


def test_export(make, layout, device):
    layer = linear_with(make(24, 100)[0])
    example, x = torch.randn(2, 100, device=device), torch.randn(5, 100, device=device)
    program = torch.export.export(layer, (example,), dynamic_shapes=[{0: torch.export.Dim("b")}])
    fused, core = program.run_decompositions(), program.run_decompositions(decompositions())
    assert layout.op in {node.target for node in fused.graph.nodes}
    ops = {node.target for node in core.graph.nodes if hasattr(node.target, "tags")}
    assert {op for op in ops if torch.Tag.core not in op.tags} <= {
        torch.ops.aten._assert_tensor_metadata.default
    }
    assert sum(t.nbytes for t in core.state_dict.values()) == layer.weight.nbytes + 24 * 4
    for variant in (program, fused, core):
        assert_near(variant.module()(x), layer(x))
