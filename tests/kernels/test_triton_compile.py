"""Compiles the launches that each op would make on each kind of card. Needs no GPU."""

import re

import pytest
import torch
from reference import random_weight

from qsubclass import (
    AffineQuantizedTensor,
    Int8PerChannelLayout,
    MarlinLayout,
    PlainLayout,
    TensorCoreTiledLayout,
    rounding,
)

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

import qsubclass.kernels.triton as backend  # noqa: E402
from qsubclass.kernels.triton.launch import Chip  # noqa: E402

CHIPS = {80: Chip(108, 163 << 10, 8), 90: Chip(132, 227 << 10, 9)}
CHIPS |= {86: Chip(82, 99 << 10, 8), 120: Chip(170, 99 << 10, 12)}
EVERY_CARD = pytest.mark.parametrize("target", CHIPS, indirect=True, ids="sm_{}".format)


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def target(request):
    return request.param


@pytest.fixture
def compile_op(target, monkeypatch):
    """compile_op(x, weight) gives the kernels that the product launches, compiled for `target`."""
    kernels = []

    def compile_only(kernel, grid, tensors, counts, settings, warps, **limits):
        values = (*tensors, *counts, *settings, CHIPS[target].arch)
        signature, constants, attributes = {}, {}, {}
        for i, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = mangle_type(value)
            round_size = isinstance(value, int) and value % 16 == 0
            if torch.is_tensor(value) or (round_size and not parameter.do_not_specialize):
                attributes[(i,)] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, attributes)
        options = {"num_warps": warps, "enable_fp_fusion": False, **limits}
        kernels.append(triton.compile(source, GPUTarget("cuda", target, 32), options))
        assert kernels[-1].metadata.shared <= CHIPS[target].shared_memory

    def compile_op(x, w, grid=None, int8_inputs=False):
        if w.spec.is_wide:
            backend.wide_linear(x, *w.parts.wide_arguments(w.spec), False, None)
            return kernels
        op = getattr(backend, f"{w.packing.name}_linear")
        op(x, *w.parts[:3], None, grid, len(w), *w.spec.scheme[:2], int8_inputs)
        return kernels

    for module in (backend.products, backend.wide, backend.attention):
        monkeypatch.setattr(module, "launch", compile_only)
        monkeypatch.setattr(module, "chip", lambda device: CHIPS[target], raising=False)
    compile_op.kernels = kernels
    return compile_op


@pytest.mark.parametrize(
    "layout, bits, group_size, symmetric, dtype",
    [
        (MarlinLayout(), 4, 64, False, torch.bfloat16),
        (MarlinLayout(), 8, -1, True, torch.float16),
        (TensorCoreTiledLayout(), 4, 128, False, torch.float16),
        (PlainLayout(), 3, 64, True, torch.float32),
        (PlainLayout(), 5, 64, True, torch.bfloat16),
        (PlainLayout(), 6, 32, False, torch.float16),
        (Int8PerChannelLayout(), 8, -1, False, torch.bfloat16),
    ],
)
@pytest.mark.slow
def test_fused_kernel(compile_op, target, layout, bits, group_size, symmetric, dtype):
    weight, _ = random_weight(128, 1024, bits, group_size, symmetric, layout=layout, dtype=dtype)
    (kernel,) = compile_op(torch.ones(1, 1024, dtype=dtype), weight)
    assert {80: "mma.sync", 90: "wgmma"}[target] in kernel.asm["ptx"]
    assert "cp.async" in kernel.asm["ptx"]
    assert "tf32" not in kernel.asm["ptx"]
    if target == 90 and dtype != torch.float32:
        # The decoders' speed rests on this: no weight moves between threads once it is decoded.
        loop = re.search(r"cp\.async\.wait_group.*wgmma\.mma_async", kernel.asm["ptx"], re.DOTALL)
        assert not re.search(r"st\.shared|stmatrix|shfl", loop[0])


@pytest.mark.slow
def test_fused_kernel_for_many_rows(compile_op, target):
    weight, _ = random_weight(128, 128, layout=MarlinLayout(), dtype=torch.float16)
    (kernel,) = compile_op(torch.ones(256, 128).half(), weight)
    assert ("cp.async.bulk.tensor" in kernel.asm["ptx"]) == (target == 90)
    # No product may be left in flight while its registers are refilled.
    assert not re.search(r"wgmma\.wait_group\S* [1-9]", kernel.asm["ptx"])


def test_dequantization_kernel(compile_op):
    weight, _ = random_weight(64, 128, layout=MarlinLayout())
    (kernel,) = compile_op(torch.ones(4100, 128), weight)
    assert kernel.name == "dequantize"
    assert "st.global.v4" in kernel.asm["ptx"]


@pytest.mark.parametrize("grid", [None, torch.tensor([0.1, 3.0])], ids=["dynamic", "static"])
@pytest.mark.slow
def test_integer_kernels(compile_op, grid):
    weight, _ = random_weight(128, 512, 8, -1, grid is None, layout=Int8PerChannelLayout())
    rounds, product = compile_op(torch.ones(64, 512), weight, grid, True)
    assert "div.rn.f32" in rounds.asm["ptx"]
    assert "s32.s8.s8" in product.asm["ptx"]


@EVERY_CARD
@pytest.mark.parametrize("name", ["bell5", "q4_k", "nvfp4"])
@pytest.mark.slow
def test_types_and_the_rotation(compile_op, name):
    weight = AffineQuantizedTensor.from_float(
        torch.randn(128, 512).half(), rounding(name, rotate=True)
    )
    rotation, product = compile_op(torch.ones(1, 512).half(), weight)
    assert rotation.name == "rotate" and "mma" in product.asm["ptx"]


@EVERY_CARD
@pytest.mark.slow
def test_attention(compile_op):
    q, k = torch.ones(1, 8, 1, 128).bfloat16(), torch.ones(1, 2, 256, 128).bfloat16()
    backend.decode_attention(q, k, k, torch.ones(1, 1, 1, 256).bool(), 0.1)
    assert [kernel.name for kernel in compile_op.kernels] == ["attend", "join_splits"]


@pytest.mark.parametrize("target", [86, 120], indirect=True)
@pytest.mark.slow
def test_wide_codes_fit_a_small_cards_shared_memory(compile_op):
    weight, _ = random_weight(4096, 256, 6, 64, layout=PlainLayout(), dtype=torch.bfloat16)
    (kernel,) = compile_op(torch.ones(64, 256).bfloat16(), weight)
    assert kernel.name == "fused_linear" and kernel.metadata.shared <= 101_376


@EVERY_CARD
@pytest.mark.slow
def test_the_last_rivals_do_what_they_are_for(compile_op, target, monkeypatch):
    monkeypatch.setattr(backend.products, "fastest", lambda _, options, *__: options()[-1])
    weight, _ = random_weight(4096, 256, 4, 64, layout=MarlinLayout(), dtype=torch.float16)
    (kernel,) = compile_op(torch.ones(1, 256).half(), weight)
    if target == 90:
        assert ".maxnreg 128" in kernel.asm["ptx"]
    else:
        loop = re.search(r"cp\.async\.wait_group.*mma\.sync", kernel.asm["ptx"], re.DOTALL)
        assert not re.search(r"st\.shared|stmatrix", loop[0])
