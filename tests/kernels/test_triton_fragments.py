"""`FragmentLayout`'s decoder: against float64, and as it compiles."""

import re

import pytest
import torch
from reference import assert_near, random_weight
from test_triton_compile import compile_op, target  # noqa: F401
from test_triton_kernels import BF16, F16, F32, named, packed_weight, run  # noqa: F401

from qsubclass import FragmentLayout
from qsubclass.affine import BITS

# ruff: noqa: F811

FRAGMENT = FragmentLayout()


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=named)
@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_are_rounded_once(run, bits, dtype, symmetric):
    """An identity input reads the decoded weights back, so the bit tricks must be exact."""
    packed, dense = packed_weight(FRAGMENT, 64, 64, bits, 32, symmetric, dtype)
    for y in run(FRAGMENT, torch.eye(64, dtype=dtype), *packed, None, None, 64, bits, 32, False):
        assert torch.equal(y, dense.T.to(dtype))


@pytest.mark.parametrize(
    "bits, group_size, symmetric, dtype, scale_dtype, rows, n, k",
    [
        (3, 64, True, F16, F16, 1, 128, 512),
        (3, 128, False, BF16, F16, 70, 130, 144),
        (2, 32, False, F16, F32, 3, 70, 300),
        (2, -1, True, BF16, BF16, 17, 1, 20),
        (5, 96, False, F16, BF16, 3, 65, 304),
        (5, 64, True, F32, F32, 70, 10, 101),
        (6, 512, True, BF16, BF16, 3, 20, 528),
        (6, -1, False, F32, F16, 3, 9, 75),
        (8, 128, False, BF16, BF16, 3, 33, 100),
    ],
    ids=named,
)
def test_product(run, bits, group_size, symmetric, dtype, scale_dtype, rows, n, k):
    packed, dense = packed_weight(FRAGMENT, n, k, bits, group_size, symmetric, scale_dtype)
    x, bias = torch.randn(rows, k).to(dtype), torch.randn(n).to(dtype)
    for y in run(FRAGMENT, x, *packed, bias, None, n, bits, group_size, False):
        assert_near(y, x.double() @ dense.T + bias)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"bits": 5}, "codes has shape"),
        ({"bits": 7}, "bits must be one of"),
        ({"n": 65}, "codes has shape"),
        ({"group_size": 32}, "scales has shape"),
        ({"group_size": 48}, "-1 or a multiple of 32"),
        ({"group_size": 0}, "-1 or a multiple of 32"),
        ({"zeros": torch.ones(64, 2, dtype=torch.uint8)}, "zeros has shape"),
    ],
)
def test_bad_arguments_are_refused(run, change, message):
    packed, _ = packed_weight(FRAGMENT, 64, 128, 3, 64)
    arguments = {"x": torch.ones(1, 128).half(), **packed._asdict(), "bias": None, "grid": None}
    arguments |= {"n": 64, "bits": 3, "group_size": 64, "int8_inputs": False} | change
    with pytest.raises(ValueError, match=message):
        run(FRAGMENT, *arguments.values())


def test_compiled_loop(compile_op, target):
    weight, _ = random_weight(128, 1024, 3, 64, False, layout=FRAGMENT, dtype=F16)
    (kernel,) = compile_op(torch.ones(1, 1024).half(), weight)
    loop = re.search(r"cp\.async\.wait_group.*mma.*?bra", kernel.asm["ptx"], re.DOTALL)[0]
    # All come 16 bytes a thread: a step's codes in three copies, and its inputs in four.
    assert len(re.findall(r"cp\.async\.cg.*0x10", loop)) >= 3 + 4
    assert "ld.global" not in loop
    if target == 90:  # No weight moves between threads once it is decoded.
        assert not re.search(r"st\.shared|stmatrix|shfl", loop)
