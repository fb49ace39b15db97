"""The library that defines our ops without Python. test_tutorials.py runs it from C++."""

import platform
import shutil
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from reference import random_weight

import qsubclass
from qsubclass.kernels.cpu import paths
from qsubclass.kernels.schemas import SCHEMAS

pytestmark = pytest.mark.compiles

CALLS = """
import sys, torch
torch.ops.load_library(sys.argv[1])
for name, arguments, expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(getattr(torch.ops.qsubclass, name)(*arguments), expected)
assert "qsubclass" not in sys.modules
import qsubclass
"""


def test_released_ops_keep_their_schemas():
    shown = [
        s
        for name, s in SCHEMAS.items()
        if name.startswith(("blocked", "merged", "d", "gro", "wide"))
    ]
    assert_expected_inline(
        "\n".join(sorted(shown)),
        """\
blocked_embedding(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, int n, int k, int bits, int group_size, ScalarType dtype) -> Tensor
blocked_linear(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, Tensor? input_grid, int n, int bits, int group_size, bool int8_inputs) -> Tensor
decode_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor
dense_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor
grouped_linear(Tensor x, Tensor ends, str layout, Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, Tensor? input_grid, int n, int bits, int group_size, bool int8_inputs) -> Tensor
merged_blocked_linear(Tensor x, Tensor codes0, Tensor scales0, Tensor? zeros0, Tensor? bias0, int n0, Tensor? codes1, Tensor? scales1, Tensor? zeros1, Tensor? bias1, int n1, Tensor? codes2, Tensor? scales2, Tensor? zeros2, Tensor? bias2, int n2, int bits, int group_size, bool int8_inputs, Tensor? scheme0=None, Tensor? scheme1=None, Tensor? scheme2=None) -> Tensor
merged_linear(Tensor x, str layout, Tensor[] codes, Tensor[] scales, Tensor?[] zeros, Tensor?[] biases, int[] sizes, int bits, int group_size) -> Tensor[]
merged_wide_linear(Tensor x, Tensor codes0, Tensor scales0, Tensor? zeros0, Tensor? bias0, int n0, Tensor? codes1, Tensor? scales1, Tensor? zeros1, Tensor? bias1, int n1, Tensor? codes2, Tensor? scales2, Tensor? zeros2, Tensor? bias2, int n2, int bits, int group_size, bool int8_inputs, int type, int rotation, Tensor? scheme0=None, Tensor? scheme1=None, Tensor? scheme2=None, Tensor? signs0=None, Tensor? signs1=None, Tensor? signs2=None) -> Tensor
wide_embedding(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, Tensor? signs, int n, int bits, int group_size, str type, int rotation, int k, ScalarType dtype) -> Tensor
wide_grouped_linear(Tensor x, Tensor ends, Tensor codes, Tensor scales, Tensor? zeros, Tensor? signs, int n, int bits, int group_size, str type, int rotation, bool int8_inputs) -> Tensor
wide_linear(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? signs, int n, int bits, int group_size, str type, int rotation, bool int8_inputs, Tensor? bias) -> Tensor
widen_rows(Tensor rows, ScalarType dtype) -> Tensor""",
    )


def test_unknown_instructions_are_named():
    with pytest.raises(ValueError, match=r"one of .*portable, not 'mmx'"):
        qsubclass.kernel_library("mmx")


@pytest.mark.slow
def test_it_serves_a_process_that_has_not_imported_us(tmp_path):
    (w, values), x = random_weight(40, 64), torch.randn(5, 64)
    experts = [None if t is None else torch.stack([t, t]) for t in w.parts.packed]
    ends, rows = torch.tensor([2, 5], dtype=torch.int32), torch.tensor([3, 0])
    product, scheme = x @ values.float().T, (40, 4, 64, False)
    calls = [
        ("blocked_linear", (x, *w.parts.packed, None, None, *scheme), product),
        ("grouped_linear", (x, ends, "blocked", *experts, None, None, *scheme), product),
        (
            "blocked_embedding",
            (rows, *w.parts.packed, 40, 64, 4, 64, x.dtype),
            values[rows].float(),
        ),
    ]
    torch.save(calls, tmp_path / "calls.pt")
    library = shutil.copy(qsubclass.kernel_library(), tmp_path)
    subprocess.run([sys.executable, "-c", CALLS, library, tmp_path / "calls.pt"], check=True)
    if sys.platform == "linux":
        assert "python" not in "".join(
            line.split()[0] for line in subprocess.getoutput(f"ldd {library}").splitlines()
        )


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a path that this CPU lacks")
def test_a_processor_without_its_instructions_gets_an_error(tmp_path):
    lacking = [path.name for path in paths.PATHS[:4] if path not in paths.available()]
    if not lacking:
        pytest.skip("this CPU runs every path")
    x = torch.ones(1, 8)
    torch.save([("dense_linear", (x, x, None), x)], tmp_path / "calls.pt")
    library = qsubclass.kernel_library(lacking[-1])
    command = [sys.executable, "-c", CALLS, library, tmp_path / "calls.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "instructions that this processor lacks (avx" in done.stderr
