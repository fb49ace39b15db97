"""Every CPU kernel against float64, on the path that this process has loaded.

test_cpu_paths.py runs this file again on each other path that the host has.
"""

import functools
import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qsubclass.affine import Affine, group_count, round_activations
from qsubclass.kernels import cpu
from qsubclass.kernels.cpu import merged
from qsubclass.kernels.cpu.merged import Part, merged_arguments, merged_blocked_linear
from qsubclass.layouts.base import Scheme
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.int8 import Int8PerChannelLayout
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.layouts.plain import PlainLayout
from qsubclass.layouts.tiled import TensorCoreTiledLayout

BLOCKED, INT8 = CpuBlockedLayout(), Int8PerChannelLayout()
LAYOUTS = [BLOCKED, INT8, PlainLayout(), MarlinLayout(), *map(TensorCoreTiledLayout, (2, 4, 8))]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GROUP_SIZES = [-1, 1, 7, 16, 32, 48, 64, 96, 128, 256]
STATIC_GRID = torch.tensor([0.02, -17.0])


def schemes(layout):
    choices = (2, 3, 4, 5, 6, 8), GROUP_SIZES, (True, False), (None, "int8", "int8_static")
    every = itertools.starmap(Scheme, itertools.product(*choices))
    return [scheme for scheme in every if layout.refusal(scheme) is None]


def usual_schemes():
    """One scheme for each layout and kind of activations."""
    for layout in LAYOUTS[:5]:
        for activations in (None, "int8", "int8_static"):
            scheme = Scheme(*((8, -1) if layout is INT8 else (4, 64)), False, activations)
            if layout.refusal(scheme) is None:
                yield pytest.param(layout, scheme, id=f"{layout.name}-{activations}")


@pytest.fixture(autouse=True, scope="module")
def kernels():
    """In float32 on any processor, unless a test asks otherwise."""
    assert cpu.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QSUBCLASS_CPU_BFLOAT16", "0")
        yield


def random_weight(n, k, scheme, scale_dtype=torch.float16):
    grid = n, group_count(k, scheme.group_size)
    codes = torch.randint(1 << scheme.bits, (n, k), dtype=torch.uint8)
    zeros = None if scheme.symmetric else torch.randint(1 << scheme.bits, grid, dtype=torch.uint8)
    scales = (torch.randn(grid) / (1 << scheme.bits)).to(scale_dtype)
    return Affine.of(codes, scales, zeros, scheme.bits, scheme.group_size)


def product(layout, scheme, weight, x, bias=None, grid=STATIC_GRID):
    grid = grid if scheme.activations == "int8_static" else None
    sizes = len(weight.codes), scheme.bits, scheme.group_size
    return layout.op(x, *layout.pack(weight), bias, grid, *sizes, bool(scheme.activations))


def check(layout, scheme, weight, x, bias=None, grid=STATIC_GRID):
    """Each output must lie within float32 rounding of the float64 one, then be rounded once."""
    y = product(layout, scheme, weight, x, bias, grid)
    inputs, static = x, scheme.activations == "int8_static"
    if scheme.activations:
        inputs = round_activations(x, scheme.group_size, grid if static else None)
    inputs, matrix = inputs.double(), weight.dequantize(torch.float64)
    expected = inputs @ matrix.T + (0 if bias is None else bias.double())
    assert (y.dtype, y.shape, y.is_contiguous()) == (x.dtype, expected.shape, True)
    terms = inputs.abs() + (grid.prod().abs() if static else 0)  # a zero point is summed apart
    scale = terms.norm(dim=-1, keepdim=True) * matrix.norm(dim=-1)
    info = torch.finfo(x.dtype)
    allowed = 2e-6 * scale + info.eps * (0.51 * expected.abs() + info.tiny)
    assert ((y - expected).abs() <= allowed).all(), (scheme, x.shape, y.shape)
    return y, expected


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_every_scheme(layout):
    for scheme in schemes(layout):
        weight = random_weight(83, 300, scheme)
        for rows in (1, 13, 35):
            y, expected = check(layout, scheme, weight, torch.randn(rows, 300), torch.randn(83))
            assert (y - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
@settings(max_examples=60)
@given(data=st.data())
def test_any_shape_and_dtype(layout, data):
    torch.manual_seed(0)
    scheme = data.draw(st.sampled_from(schemes(layout)))
    m, n, k = (data.draw(st.integers(1, most)) for most in (40, 200, 600))
    dtype, scale_dtype = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(DTYPES))
    bias = torch.randn(n, dtype=dtype) if data.draw(st.booleans()) else None
    weight = random_weight(n, k, scheme, scale_dtype)
    check(layout, scheme, weight, torch.randn(m, k, dtype=dtype), bias)


@pytest.mark.parametrize(("layout", "scheme"), list(usual_schemes()))
class TestEachKernel:
    def test_every_tile_height_and_several_slabs(self, layout, scheme):
        weight = random_weight(70, 160, scheme)
        for rows in (*range(1, 40), 1100):
            check(layout, scheme, weight, torch.randn(rows, 160))

    def test_long_rows(self, layout, scheme):
        weight = random_weight(64, 14336, scheme)
        for rows in (1, 40):
            y, expected = check(layout, scheme, weight, torch.randn(rows, 14336) + 0.5)
            assert (y - expected).norm() < 2e-6 * expected.norm()

    @pytest.mark.parametrize("rows", [1, 3, 50])
    def test_threads_do_not_change_the_bits(self, layout, scheme, rows):
        weight, x = random_weight(1000, 512, scheme), torch.randn(rows, 512)
        before = torch.get_num_threads()
        try:
            results = []
            for threads in (1, 2, 7):
                torch.set_num_threads(threads)
                results.append(product(layout, scheme, weight, x))
        finally:
            torch.set_num_threads(before)
        assert all(torch.equal(y, results[0]) for y in results)

    def test_empty_and_strided_inputs(self, layout, scheme):
        weight = random_weight(20, 96, scheme)
        inputs = [
            torch.randn(96),
            torch.randn(0, 96),
            torch.randn(2, 0, 96),
            torch.randn(96, 5).T,
            torch.randn(2, 3, 200)[..., 1:193:2],
            torch.randn(96).expand(4, 96),
            torch.randn(97)[1:],
        ]
        for x in inputs:
            check(layout, scheme, weight, x, torch.randn(40)[::2])

    @pytest.mark.parametrize("rows", [2, 40])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_non_finite_row_stays_so_and_spoils_no_other(self, layout, scheme, rows, dtype):
        weight = random_weight(20, 100, scheme)
        for value in (torch.nan, torch.inf, -torch.inf):
            x = torch.randn(rows, 100, dtype=dtype)
            x[0, 99] = value
            y = product(layout, scheme, weight, x)
            assert not y[0].isfinite().any()
            assert y[1:].isfinite().all()

    @pytest.mark.parametrize("rows", [1, 40])
    def test_extreme_magnitudes(self, layout, scheme, rows):
        weight = random_weight(20, 128, scheme)
        for size in (0.0, 1e-25, 1e5, 1e30):
            check(layout, scheme, weight, torch.randn(rows, 128) * size)
        outlier = torch.randn(rows, 128)
        outlier[:, 5] = 1e4
        check(layout, scheme, weight, outlier)


@pytest.mark.parametrize(
    ("layout", "bits"), [(INT8, 8), *((BLOCKED, b) for b in (2, 3, 4, 5, 6, 8))]
)
@pytest.mark.parametrize("rows", [1, 9])
def test_extreme_codes_do_not_saturate(layout, bits, rows):
    """The largest products of both signs, -128 * -128 among them, all along a row."""
    codes = torch.tensor([0, (1 << bits) - 1], dtype=torch.uint8)[:, None].repeat(1, 4096)
    weight = Affine.of(codes, torch.ones(2, 1), None, bits, -1)
    for value, quantized in ((-127.5, -128), (127.5, 127)):
        y = product(layout, Scheme(bits, -1, True, "int8"), weight, torch.full((rows, 4096), value))
        assert torch.equal(y, (weight.dequantize().sum(1) * quantized).expand(rows, 2))


@pytest.mark.parametrize("grid", [(0.05, 0.0), (0.01, -128.0), (0.004, 127.0)])
@pytest.mark.parametrize("rows", [1, 9])
def test_static_inputs_clamp_to_their_grid(grid, rows):
    scheme = Scheme(8, -1, True, "int8_static")
    x = torch.randn(rows, 77) * 3
    check(INT8, scheme, random_weight(33, 77, scheme), x, grid=torch.tensor(grid))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)[:, None]
    factors = torch.tensor([[1.0], [1.5], [0.3], [1.0009765625]])
    weight = Affine.of(torch.full((4, 1), 9, dtype=torch.uint8), factors, None, 4, -1)
    y = product(BLOCKED, Scheme(4, -1), weight, values)
    expected = (values.float() * factors.T).to(dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("sizes", [(960, 320, 320), (50, 7), (1, 100, 17)])
def test_a_merged_call_equals_its_parts(activations, rows, sizes):
    x = torch.randn(1, rows, 200)
    parts, expected = [], []
    for i, n in enumerate(sizes):
        scheme = Scheme(4, 64, i != 1, activations)
        weight, bias = random_weight(n, 200, scheme, DTYPES[i]), torch.randn(n) if i else None
        parts.append(Part(*BLOCKED.pack(weight), bias, n))
        expected.append(product(BLOCKED, scheme, weight, x, bias))
    args = merged_arguments(x, parts, 4, 64, bool(activations))
    assert torch.equal(merged_blocked_linear(*args), torch.cat(expected, -1))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("widths", [(8,), (3, 4), (4, 2, 2), (8, 8, 4), (2, 4, 2), (5, 6, 6)])
def test_each_merged_weight_may_bring_its_scheme(widths, rows):
    x, parts, expected = torch.randn(rows, 200), [], []
    for i, bits in enumerate(widths):
        scheme, n = (
            Scheme(bits, 64 if bits == 4 else 32, True, "int8" if bits > 3 else None),
            30 + i,
        )
        weight, bias = random_weight(n, 200, scheme), torch.randn(n)
        given = None if bits == 4 else torch.tensor([bits, 32, bits > 3])
        parts.append(Part(*BLOCKED.pack(weight), bias, n, given))
        expected.append(product(BLOCKED, scheme, weight, x, bias))
    for function in (
        merged_blocked_linear,
        functools.partial(merged.one_by_one, merged_blocked_linear),
    ):
        result = function(*merged_arguments(x, parts, 4, 64, True))
        assert torch.equal(result, torch.cat(expected, -1))


def test_the_longest_rows_do_not_overflow():
    """On either side of the length at which a 32-bit sum could."""
    for k, activations in ((2**17 - 1, "int8"), (2**17, "int8"), (2**17 + 1, None)):
        weight = Affine.of(torch.zeros(1, k, dtype=torch.uint8), torch.ones(1, 1), None, 8, -1)
        x = torch.full((1, k), -127.5 if activations else -128.0)
        assert product(INT8, Scheme(8, -1, True, activations), weight, x).item() == k * 128 * 128


@pytest.mark.parametrize(
    ("layout", "kind"), [(INT8, "int8"), (INT8, "int8_static"), (BLOCKED, "int8")]
)
def test_int8_inputs_of_any_length(layout, kind):
    scheme = Scheme(8, -1, False, kind)
    check(layout, scheme, random_weight(8, 2**17 + 5, scheme), torch.randn(3, 2**17 + 5))


@pytest.mark.parametrize("layout", LAYOUTS[:5], ids=repr)
@pytest.mark.parametrize("size", [1e3, 1e4, 1e6, 1.7e9, 1e30])
@pytest.mark.parametrize("columns", [[0], [5, 70], range(0, 128, 3), range(96)], ids=len)
def test_large_inputs_whose_weights_are_zero(layout, size, columns):
    scheme = Scheme(8, -1) if layout is INT8 else Scheme(4, 64)
    weight, columns = random_weight(32, 128, scheme), list(columns)
    weight.codes[:, columns] = 1 << scheme.bits - 1
    for rows in (1, 2, 9, 32, 33):
        x = torch.randn(rows, 128)
        x[torch.arange(rows)[:, None][torch.arange(rows) % 3 != 1], columns] = size
        expected = x.double() @ weight.dequantize(torch.float64).T
        errors = (product(layout, scheme, weight, x) - expected).norm(dim=1)
        assert (errors < 5e-5 * expected.norm(dim=1)).all(), rows


def test_one_large_input_beside_one_other():
    scheme, x = Scheme(4, 64), torch.zeros(1, 64)
    weight = random_weight(32, 64, scheme)
    weight.codes[:, 0], x[0, :2] = 8, torch.tensor([1e4, 1 / 3])
    expected = x @ weight.dequantize().T
    torch.testing.assert_close(product(BLOCKED, scheme, weight, x), expected, rtol=1e-6, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="they are for Linux")
@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_products_in_bfloat16(layout, monkeypatch):
    """They take the weight as bfloat16 holds it, and so differ from those in float32."""
    exact = [scheme for scheme in schemes(layout) if not scheme.activations]
    for scheme, n, k in [*((s, 83, 300) for s in exact), (exact[-1], 300, 4100)]:
        weight, x = random_weight(n, k, scheme), torch.randn(2, 25, k).bfloat16()
        bias = torch.randn(n).bfloat16() if scheme.symmetric else None
        monkeypatch.setenv("QSUBCLASS_CPU_BFLOAT16", "1")
        y = product(layout, scheme, weight, x, bias)
        check(layout, scheme, weight, x.float())  # which keeps float32's accuracy
        matrix = weight.dequantize(torch.bfloat16).float()
        expected = x.float() @ matrix.T + (0 if bias is None else bias.float())
        torch.testing.assert_close(y.float(), expected, rtol=2**-7, atol=1e-3)
        monkeypatch.setenv("QSUBCLASS_CPU_BFLOAT16", "0")
        assert not torch.equal(y, check(layout, scheme, weight, x, bias)[0])


def test_bfloat16_products_need_onednn(monkeypatch):
    monkeypatch.setenv("QSUBCLASS_CPU_BFLOAT16", "1")
    scheme = Scheme(4, 64)
    with torch.backends.mkldnn.flags(enabled=False):
        check(BLOCKED, scheme, random_weight(83, 300, scheme), torch.randn(64, 300).bfloat16())


def test_merged_products_in_bfloat16(monkeypatch):
    monkeypatch.setenv("QSUBCLASS_CPU_BFLOAT16", "1")
    x, scheme = torch.randn(64, 200).bfloat16(), Scheme(4, 64)
    weights = [random_weight(n, 200, scheme) for n in (100, 7, 64)]
    parts = [Part(*BLOCKED.pack(weight), None, len(weight.codes)) for weight in weights]
    expected = torch.cat([product(BLOCKED, scheme, weight, x) for weight in weights], 1)
    assert torch.equal(merged_blocked_linear(*merged_arguments(x, parts, 4, 64, False)), expected)


def test_python_threads_may_call_at_once():
    scheme = Scheme(4, 64, True, "int8")
    weight = random_weight(256, 512, scheme)
    inputs = [torch.randn(rows, 512) for rows in (1, 2, 7, 40) * 5]
    multiply = functools.partial(product, BLOCKED, scheme, weight)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(multiply, inputs), map(multiply, inputs)))


@pytest.mark.parametrize("sign", [1, -1])
def test_exact_inputs_just_under_a_power_of_two(sign):
    """Where a carry could push the top digit of a fixed-point input out of int8."""
    k = 4096
    x = sign * torch.linspace(1.96, 2.0, k)[None]
    scheme = Scheme(4, 1)
    check(PlainLayout(), scheme, random_weight(16, k, scheme), x)


@pytest.mark.parametrize(("layout", "scheme"), list(usual_schemes()))
def test_no_call_makes_a_copy_of_the_weight(layout, scheme):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    n = k = 4096
    with torch.device("meta"):
        shapes = layout.pack(random_weight(n, k, scheme))
    packed = [torch.ones_like(tensor, device="cpu") for tensor in shapes]
    rest = None, None, n, scheme.bits, scheme.group_size, bool(scheme.activations)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        pytest.skip("needs Linux's peak memory counter")
    before = peak_bytes()
    for rows in (1, 40):
        layout.op(torch.ones(rows, k), *packed, *rest)
    assert peak_bytes() - before < n * k  # a quarter of a float32 copy, half of a 16-bit one
