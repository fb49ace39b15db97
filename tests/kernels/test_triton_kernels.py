"""Every Triton kernel against float64 arithmetic: in the interpreter, and on a GPU if there is one."""

import pytest
import torch
import triton_driver as driver
from reference import assert_near, random_codes
from safetensors.torch import load_file

from qsubclass import Int8PerChannelLayout, MarlinLayout, PlainLayout, TensorCoreTiledLayout
from qsubclass.affine import Affine

triton = pytest.importorskip("triton")

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
MARLIN, PLAIN, INT8 = MarlinLayout(), PlainLayout(), Int8PerChannelLayout()
TILED = {tiles: TensorCoreTiledLayout(tiles) for tiles in (2, 4, 8)}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def run(request):
    """run(layout, *op_arguments) gives a list of results: see `triton_driver`."""
    if request.param == "cuda":
        yield lambda layout, *args, via=driver.every_candidate, before=(): via(
            *before, "cuda", layout.name, *args
        )
        return
    with driver.interpreter() as pool:
        yield lambda layout, *args, via=driver.every_candidate, before=(): pool.submit(
            via, *before, "cpu", layout.name, *args
        ).result()


def packed_weight(layout, n, k, bits, group_size, symmetric=True, scale_dtype=F16):
    """The layout's tensors, with scales that fill their dtype, and the weight in float64."""
    (codes, scales, zeros, g_idx), _ = random_codes(n, k, bits, group_size, symmetric)
    scales = (scales * (1 + torch.rand_like(scales) / 64)).to(scale_dtype)
    dense = (codes.double() - zeros[:, g_idx]) * scales.double()[:, g_idx]
    stored_zeros = None if symmetric else zeros.to(torch.uint8)
    return layout.pack(Affine.of(codes, scales, stored_zeros, bits, group_size)), dense


def named(value):
    return getattr(value, "name", str(value).removeprefix("torch."))


CASES = [  # layout, bits, group size, symmetric, x's dtype, the scales' dtype, n, k
    (MARLIN, 4, 128, True, F16, F16, 192, 512),
    (MARLIN, 4, 64, True, BF16, BF16, 130, 320),
    (MARLIN, 4, 32, False, BF16, F16, 70, 300),
    (MARLIN, 4, -1, False, F16, BF16, 100, 200),
    (MARLIN, 4, 128, False, F32, F32, 10, 100),
    (MARLIN, 4, 32, True, F16, F32, 1, 20),
    (MARLIN, 8, 128, True, BF16, BF16, 72, 384),
    (MARLIN, 8, -1, True, F16, F16, 64, 130),
    (MARLIN, 8, 32, True, F32, BF16, 65, 192),
    (TILED[8], 4, 128, True, BF16, BF16, 136, 384),
    (TILED[8], 4, 32, False, F16, F16, 10, 300),
    (TILED[4], 4, 256, False, BF16, F32, 70, 264),
    (TILED[2], 4, 64, False, F32, F16, 3, 100),
    (TILED[2], 4, 32, False, BF16, BF16, 21, 90),
    (PLAIN, 2, 64, False, F16, F16, 70, 256),
    (PLAIN, 3, 128, True, BF16, BF16, 66, 300),
    (PLAIN, 3, 7, False, F16, F32, 5, 101),
    (PLAIN, 4, 96, False, BF16, F16, 130, 300),
    (PLAIN, 4, 10, True, F32, F32, 9, 95),
    (PLAIN, 4, 512, True, F16, F16, 8, 520),
    (PLAIN, 5, 64, True, BF16, BF16, 64, 256),
    (PLAIN, 5, 7, False, F32, F16, 5, 101),
    (PLAIN, 6, 32, False, BF16, F16, 20, 300),
    (PLAIN, 6, -1, True, F16, F16, 9, 75),
    (PLAIN, 8, -1, False, BF16, BF16, 33, 257),
    (PLAIN, 2, 1, True, BF16, F16, 1, 1),
    (INT8, 8, -1, True, F16, F16, 130, 384),
    (INT8, 8, -1, False, BF16, F32, 70, 300),
    (INT8, 8, -1, False, F16, BF16, 10, 101),
    (INT8, 8, -1, True, F32, F32, 1, 64),
]
FIELDS = "layout, bits, group_size, symmetric, dtype, scale_dtype, n, k"


@pytest.mark.parametrize(FIELDS, CASES, ids=named)
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.slow
def test_product(run, rows, layout, bits, group_size, symmetric, dtype, scale_dtype, n, k):
    packed, dense = packed_weight(layout, n, k, bits, group_size, symmetric, scale_dtype)
    x, bias = torch.randn(rows, k).to(dtype), torch.randn(n).to(dtype)
    for y in run(layout, x, *packed, bias, None, n, bits, group_size, False):
        assert y.dtype == dtype
        assert_near(y, x.double() @ dense.T + bias)


@pytest.mark.parametrize("rows", [1, 17, 64, 260])
def test_every_row_bucket(run, rows):
    packed, dense = packed_weight(MARLIN, 136, 320, 4, 64)
    x = torch.randn(rows, 320).half()
    for y in run(MARLIN, x, *packed, None, None, 136, 4, 64, False):
        assert_near(y, x.double() @ dense.T)


@pytest.mark.parametrize("layout, bits", [(MARLIN, 4), (MARLIN, 8), (INT8, 8)], ids=named)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=named)
def test_weights_are_rounded_once(run, layout, bits, dtype):
    """An identity input reads the decoded weights back, so the bit tricks must be exact."""
    symmetric = layout is MARLIN and bits == 8
    packed, dense = packed_weight(layout, 64, 64, bits, -1, symmetric, dtype)
    for y in run(layout, torch.eye(64, dtype=dtype), *packed, None, None, 64, bits, -1, False):
        assert torch.equal(y, dense.T.to(dtype))


def test_inputs_are_not_narrowed(run):
    packed, dense = packed_weight(MARLIN, 64, 128, 4, 64)
    for dtype in (BF16, F32):
        x = (torch.randn(2, 128) * 1e6).to(dtype)
        for y in run(MARLIN, x, *packed, None, None, 64, 4, 64, False):
            assert_near(y, x.double() @ dense.T)


def test_split_sums_ignore_what_memory_held(run):
    packed, dense = packed_weight(MARLIN, 64, 768, 4, 128)
    x = torch.randn(5, 768).half()
    first, *rest = run(MARLIN, x, *packed, None, None, 64, 4, 128, False, via=driver.on_used_memory)
    assert_near(first, x.double() @ dense.T)
    assert all(torch.equal(first, y) for y in rest)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_weight_is_dequantized_in_slabs(run, has_bias):
    packed, dense = packed_weight(MARLIN, 150, 128, 4, 64)
    x, bias = torch.randn(4100, 128).half(), torch.randn(150).half() * has_bias
    arguments = (x, *packed, bias if has_bias else None, None, 150, 4, 64, False)
    (y,) = run(MARLIN, *arguments, via=driver.in_slabs, before=(1,))
    assert_near(y, x.double() @ dense.T + bias)


def rounded_inputs(x, grid):
    x = x.float()
    scale, zero = (x.abs().amax(1, keepdim=True) / 127.5, 0) if grid is None else grid
    return ((x / scale + zero).round().clamp(-128, 127).double() - zero) * scale.double()


@pytest.mark.parametrize("grid", [None, torch.tensor([0.02, -37.0])], ids=["dynamic", "static"])
@pytest.mark.parametrize(
    "symmetric, dtype, rows, n, k",
    [(True, F32, 3, 70, 2100), (False, F32, 17, 33, 101), (True, BF16, 65, 140, 256)],
    ids=named,
)
def test_integer_product(run, grid, symmetric, dtype, rows, n, k):
    packed, dense = packed_weight(INT8, n, k, 8, -1, symmetric)
    x, bias = torch.randn(rows, k).to(dtype), torch.randn(n).to(dtype)
    for y in run(INT8, x, *packed, bias, grid, n, 8, -1, True):
        assert_near(y, rounded_inputs(x, grid) @ dense.T + bias)


@pytest.mark.parametrize(
    "int8_inputs, grid", [(False, None), (True, None), (True, torch.tensor([0.02, 5.0]))]
)
def test_special_rows_stay_apart(run, int8_inputs, grid):
    packed, _ = packed_weight(INT8, 20, 100, 8, -1)
    x = torch.randn(4, 100).half()
    x[0, 3], x[1, 99], x[2] = torch.nan, torch.inf, 0
    for y in run(INT8, x, *packed, None, grid, 20, 8, -1, int8_inputs):
        assert not y[:2].isfinite().any()
        assert not y[2].any()
        assert y[3].isfinite().all()


@pytest.mark.parametrize("layout, bits, group_size", [(MARLIN, 4, 32), (INT8, 8, -1)], ids=named)
def test_any_shape_and_strides(run, layout, bits, group_size):
    packed, dense = packed_weight(layout, 24, 64, bits, group_size)
    bias = torch.randn(48).half()[::2]
    inputs = torch.randn(64, 3, 2).half().permute(2, 1, 0), torch.randn(65).half()[1:]
    for x in inputs:
        for y in run(layout, x, *packed, bias, None, 24, bits, group_size, False):
            assert y.is_contiguous()
            assert_near(y, x.double() @ dense.T + bias)
    (y,) = run(
        layout, torch.empty(2, 0, 64).half(), *packed, bias, None, 24, bits, group_size, False
    )
    assert y.shape == (2, 0, 24)


@pytest.mark.parametrize(
    "name, bits, group_size",
    [("4bit_sym_g64", 4, 64), ("4bit_zp_g128", 4, 128), ("8bit_sym_channel", 8, -1)],
)
def test_bytes_packed_by_vllm(run, shared, name, bits, group_size):
    golden = load_file(shared / "golden" / f"vllm_marlin_{name}.safetensors")
    tensors = golden["qweight"], golden["scales"], golden.get("qzeros"), None, None
    for y in run(
        MARLIN, golden["ref_x"], *tensors, len(golden["ref_codes"]), bits, group_size, False
    ):
        assert_near(y, golden["ref_y"])


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": torch.ones(1, 256).half()}, ValueError, "codes has shape .* 256 wide"),
        ({"x": torch.ones(1, 128).double()}, TypeError, "not torch.float64"),
        ({"n": 65}, ValueError, "codes has shape"),
        ({"bits": 3}, ValueError, r"bits must be one of \(4, 8\)"),
        ({"group_size": 32}, ValueError, "scales has shape"),
        ({"scales": torch.ones(64, 2).half().t()}, ValueError, "scales must be contiguous"),
        ({"zeros": torch.ones(2, 8)}, TypeError, "zeros must have a dtype"),
        ({"bias": torch.ones(63).half()}, ValueError, "bias has shape"),
        ({"int8_inputs": True}, ValueError, "only Int8PerChannelLayout"),
    ],
)
def test_bad_arguments_are_refused(run, change, error, message):
    packed, _ = packed_weight(MARLIN, 64, 128, 4, 64)
    arguments = {"x": torch.ones(1, 128).half(), **packed._asdict(), "bias": None, "grid": None}
    arguments |= {"n": 64, "bits": 4, "group_size": 64, "int8_inputs": False} | change
    with pytest.raises(error, match=message):
        run(MARLIN, *arguments.values())
