"""Products without our kernels. The reference is the dequantized weight."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_near, random_codes
from torch import nn

from qsubclass import AffineQuantizedTensor, CpuBlockedLayout, quantize_, rounding
from qsubclass.affine import round_to_nearest
from qsubclass.layouts import plain_products, wide
from qsubclass.number_types import TYPES


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("bits, size, symmetric", [(4, 64, True), (3, 40, False), (8, -1, False)])
def test_integers(bits, size, symmetric, rows, monkeypatch):
    monkeypatch.setattr(plain_products, "_SLAB", 1)
    affine = round_to_nearest(torch.randn(150, 300), bits, size, symmetric=symmetric)
    x, bias = torch.randn(rows, 300), torch.randn(150)
    parts = affine.codes, affine.scales, None
    found = plain_products.fastest(x, parts, lambda: affine, bias)
    assert_near(found, F.linear(x, affine.dequantize(), bias), 1e-5)
    assert torch.equal(plain_products.fastest(x, parts, None, bias), found)  # from its table
    affine.scales.mul_(2)
    assert_near(plain_products.fastest(x, parts, lambda: affine, None), 2 * (found - bias), 1e-5)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("name", TYPES)
def test_types(name, rows):
    layer, x = nn.Linear(512, 48), torch.randn(2, rows, 512)
    quantize_(layer, rounding(name, rotate=True, layout=CpuBlockedLayout()))
    weight = layer.weight
    arguments = *weight.parts.wide_arguments(weight.spec), False, None
    found = wide.reference_linear(x, *arguments, product=plain_products.fastest)
    assert_near(found, F.linear(x, weight.dequantize()), 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_of_one_code_is_seen(mode):
    with mode():
        (codes, scales, *_), dense = random_codes(256, 256)
        grid = {"bits": 4, "group_size": 64, "dtype": torch.float32, "layout": CpuBlockedLayout()}
        weight, x = AffineQuantizedTensor.from_codes(codes, scales, **grid), torch.eye(256)[77:78]

        def product():
            return plain_products.fastest(x, weight.parts.packed, weight.unpack, None)

        assert_near(product(), x.double() @ dense.T)
        codes[3, 77] ^= 7
        weight.copy_(AffineQuantizedTensor.from_codes(codes, scales, **grid))
        assert_near(product(), x @ weight.dequantize().T)
