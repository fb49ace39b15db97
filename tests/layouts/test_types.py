"""What every number type and the rotation must do. A new type joins by being in the table."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import DEVICES, DTYPES, assert_near, linear_with

import qsubclass
from qsubclass import AffineQuantizedTensor, MarlinLayout, decompositions, rounding
from qsubclass.methods.rounding import RoundingConfig
from qsubclass.number_types import E4M3, TYPES
from qsubclass.pipeline import merge
from qsubclass.tensor import collectives, views

pytestmark = pytest.mark.filterwarnings("error::qsubclass.FallbackWarning")

CONFIGS = {name: rounding(name, rotate=name.startswith(("bell", "q6"))) for name in TYPES}
CONFIGS["rotated"] = RoundingConfig(rotate=True)
CONFIGS["rotated-marlin"] = RoundingConfig(rotate=128, layout=MarlinLayout())
SOME = ["bell4", "q4_k", "nvfp4", "fp8", "rotated", "rotated-marlin"]
every = pytest.mark.parametrize("name", CONFIGS)
some = pytest.mark.parametrize("name", SOME)


def hadamard_matrix(k, block):
    blocks = []
    while k:
        size = min(block, 1 << k.bit_length() - 1)
        parity = [[(i & j).bit_count() % 2 for j in range(size)] for i in range(size)]
        blocks.append((1 - 2 * torch.tensor(parity).double()) / size**0.5)
        k -= size
    return torch.block_diag(*blocks)


def make(name, n, k, dtype=torch.float32, device="cpu", activations=None):
    """A weight, and in float64 its stored values and the matrix R of its step: W = stored · R."""
    config = CONFIGS[name]
    affine = config.round(torch.randn(n, k) * torch.rand(n, 1))
    groups = torch.arange(k) // (k if affine.group_size == -1 else affine.group_size)
    table = torch.tensor(affine.type.levels if affine.type else range(256)).double()
    stored = (table[affine.codes.long()] - affine.zeros[:, groups]) * affine.scales[:, groups]
    stored = stored if affine.offsets is None else stored - affine.offsets[:, groups]
    step = torch.eye(k).double()
    if affine.rotation:
        step = hadamard_matrix(k, affine.rotation.block) * affine.rotation.signs
    options = {"dtype": dtype, "layout": config.layout, "activations": activations}
    weight = AffineQuantizedTensor.from_affine(affine.to(device), **options)
    return weight, (stored @ step).to(device), step


def test_the_fp8_table_is_pytorchs():
    theirs = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(torch.tensor(E4M3), theirs, rtol=0, atol=0, equal_nan=True)


@every
def test_rounding_is_close_and_takes_the_types_bytes(name):
    config, weight = CONFIGS[name], torch.randn(128, 1024)
    packed = AffineQuantizedTensor.from_float(weight, config)
    assert_near(packed.dequantize(), weight, max(2.2 * 2.0**-config.bits, 0.03))
    assert packed.nbytes * 8 / weight.numel() <= config.bits + (1 if name.endswith("_1") else 0.65)
    assert not AffineQuantizedTensor.from_float(0 * weight, config).dequantize().abs().max() > 1e-6


@every
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "n, k, dtype",
    [(1, 100, DTYPES[0]), (70, 304, DTYPES[0]), (10, 48, DTYPES[1]), (33, 256, DTYPES[2])],
)
def test_products_lookups_and_gradients(name, device, n, k, dtype):
    weight, dense, _ = make(name, n, k, dtype, device)
    bias = torch.randn(n, dtype=dtype, device=device)
    assert_near(weight.dequantize(), dense)
    for batch in [(0,), (7,), (3, 20)] + [(), (2,)] * (n > 1):
        x = torch.randn(*batch, k, dtype=dtype, device=device)
        assert_near(F.linear(x, weight, bias), x.double() @ dense.T + bias.double())
    rows = torch.randint(n, (2, 3), device=device)
    assert_near(F.embedding(rows, weight), dense[rows])
    F.linear(x.requires_grad_(), weight).backward(grad := torch.randn_like(x @ dense.T.to(x)))
    assert_near(x.grad, grad.double() @ dense)


@pytest.mark.parametrize("name", [name for name in CONFIGS if "marlin" not in name])
def test_int8_inputs_are_rounded_after_the_rotation(name):
    weight, dense, step = make(name, 40, 256, activations="int8")
    size = CONFIGS[name].group_size % 512 % 511 or 256
    for rows in (1, 5, 30):
        # Whole numbers under one of 127.5 in each group stay, so only that one moves.
        turned = torch.randint(-127, 128, (rows, 256 // size, size)).double()
        rounded = turned.clone()
        turned[..., 0], rounded[..., 0] = 127.5, 127
        x = (turned.flatten(1) + 0.3 * (turned.flatten(1) < 127)) @ step
        assert_near(F.linear(x.float(), weight), rounded.flatten(1) @ step @ dense.T)


@every
def test_the_largest_products_do_not_wrap(name):
    affine = CONFIGS[name].round(torch.randn(16, 256))
    levels = torch.tensor(affine.type.levels if affine.type else range(16)).nan_to_num()
    affine.codes.fill_(levels.argmax())
    weight = AffineQuantizedTensor.from_affine(affine, dtype=torch.float32, activations="int8")
    for rows in (1, 30):
        x = torch.full((rows, 256), -1.0)
        x = affine.rotation.restore(x) if affine.rotation else x
        assert_near(F.linear(x, weight), x @ weight.dequantize().T, 5e-3)


@every
def test_slices_and_joins(name):
    weight, dense, _ = make(name, 70, 600)
    for index in [slice(16, 48), slice(3, 60, 2), (..., slice(256, 512)), (..., slice(512, None))]:
        assert_near(weight[index].dequantize(), dense[index])
    for dim, size in [(0, 25), (0, 32), (1, 256)]:
        pieces = weight.split(size, dim)
        assert torch.equal(torch.cat(pieces, dim).dequantize(), weight.dequantize())
    blank = collectives.blank(weight, 80)
    blank[:70].copy_(weight)
    assert_near(blank.dequantize(), F.pad(dense, (0, 0, 0, 10)))


@pytest.mark.parametrize(
    "name, way_out", [("bell4", "rotate=32"), ("q4_k", "iq4_nl"), ("rotated", "rotate=32")]
)
def test_a_cut_through_a_block_names_the_setting_that_would_do(name, way_out):
    weight, _, _ = make(name, 16, 512)
    with pytest.raises(ValueError, match=way_out):
        views.slice_(weight, 1, 96)


@some
def test_experts(name):
    weights, denses, _ = zip(*(make(name, 20, 96) for _ in range(3)), strict=True)
    x, ends = torch.randn(7, 96), torch.tensor([2, 2, 7]).int()
    y = torch._grouped_mm(x, torch.stack(weights).transpose(1, 2), ends)
    assert_near(y, torch.cat([x[:2].double() @ denses[0].T, x[2:].double() @ denses[2].T]))


@every
def test_saving_copying_and_scaling(name, tmp_path):
    weight, _, _ = make(name, 20, 100)
    torch.save(weight, file := io.BytesIO())
    qsubclass.save(linear_with(weight), tmp_path / "file")
    qsubclass.load_(layer := torch.nn.Linear(100, 20), tmp_path / "file")
    blank = torch.empty_like(weight.to("meta"), device="cpu")
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin in (pickled, layer.weight, blank.copy_(weight), copy.deepcopy(weight).mul_(4).div_(4)):
        assert torch.equal(twin.dequantize(), weight.dequantize())


@every
def test_a_merged_update_survives(name):
    weight, dense, _ = make(name, 16, 256)
    merged = weight.dequantize()
    merged[0] += 0.1 * merged[0].std() * torch.randn(256)
    new, line = merge.store("w", weight, merged, 8, torch.Generator())
    assert line.kept == pytest.approx(1, abs=0.05)
    assert_near(
        new.dequantize()[1:], dense[1:], 1e-5 if name in ("bell4", "iq4_xs", "rotated") else 0.01
    )


class Tied(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.first, self.second = linear_with(weight), linear_with(weight.clone(), bias=False)

    def forward(self, ids):
        x = F.embedding(ids, self.first.weight)
        return self.first(x) * self.second(x)


@some
@torch.no_grad()
def test_compile_and_export(name):
    model, ids = Tied(make(name, 24, 96)[0]), torch.tensor([3, 23, 0])
    torch.compiler.reset()
    program = torch.export.export(model, (ids[:2],), dynamic_shapes=[{0: torch.export.Dim("b")}])
    core = program.run_decompositions(decompositions())
    assert "qsubclass" in str(program.run_decompositions().graph) and "qsubclass" not in str(
        core.graph
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    for variant in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        loaded.module(),
        core.module(),
    ):
        assert_near(variant(ids), model(ids))


@pytest.mark.slow
@torch.no_grad()
def test_inductor_merges_siblings_that_share_a_rotation():
    model, ids = Tied(make("bell4", 24, 96)[0]), torch.tensor([3, 23, 0])
    compiled = torch.compile(model, fullgraph=True)
    with torch.profiler.profile() as profile:
        assert_near(compiled(ids), model(ids))
        model.second.weight.parts.signs.neg_()  # it is data, so one graph serves both
        assert_near(compiled(ids), model(ids))
    assert "qsubclass::merged_wide_linear" in {event.name for event in profile.events()}


@given(k=st.integers(1, 700), block=st.sampled_from([16, 64, 512]))
def test_any_width_rotates(k, block):
    torch.manual_seed(0)
    weight = AffineQuantizedTensor.from_float(
        torch.randn(5, k), RoundingConfig(bits=8, rotate=block)
    )
    x = torch.randn(3, k)
    assert_near(F.linear(x, weight), x @ weight.dequantize().T)


@pytest.mark.parametrize("kind", ["fp8", "fp8_static", "nvfp4"])
def test_small_float_inputs_are_rounded_as_compressed_tensors_does(kind):
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    affine, x = CONFIGS["fp8"].round(torch.randn(8, 64)), torch.randn(1, 5, 64)
    grid = None if kind == "fp8" else torch.tensor([2.0**-8, 0])
    weight = AffineQuantizedTensor.from_affine(
        affine, dtype=x.dtype, activations=kind, input_grid=grid
    )
    fields = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    fields = (
        {"num_bits": 4, "dynamic": "local", **fields}
        if kind == "nvfp4"
        else {"strategy": "token", "dynamic": True}
    )
    arguments, outer = (
        QuantizationArgs(type="float", **fields),
        torch.tensor([256.0]) if kind == "nvfp4" else None,
    )
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, outer)
    scale = torch.full_like(scale, 2.0**-8) if kind == "fp8_static" else scale
    expected = fake_quantize(x, scale, zero, arguments, global_scale=outer)
    assert_near(F.linear(x, weight), expected @ affine.dequantize().T)


def test_a_layout_that_has_not_declared_types_never_sees_one():
    with pytest.raises(ValueError, match=r"takes only plain integers.*CpuBlockedLayout"):
        rounding("iq4_nl", layout=MarlinLayout())
