"""Block types against the `gguf` package's own decoders."""

import pytest
import torch

from qsubclass import gptq
from qsubclass.affine import BITS, round_to_nearest
from qsubclass.formats.base import Header, Layer
from qsubclass.formats.gguf import blocks
from qsubclass.layouts import Scheme

gguf = pytest.importorskip("gguf")
TYPES = {
    (32, True): "Q4_0 Q4_0 Q4_0 Q5_0 Q8_0 Q8_0",
    (32, False): "Q4_0 Q4_0 Q5_0 Q8_0 Q8_0",
    (256, True): "Q2_K Q3_K Q4_0 Q5_0 Q6_K Q8_0",
    (256, False): "Q2_K Q4_0 Q4_K Q5_K Q8_0",
}


def their_values(rows, name):
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size, k", [(32, 96), (64, 160), (-1, 96), (256, 512), (-1, 768)])
def test_every_grid_is_exact_in_the_smallest_type(group_size, k, symmetric):
    names = TYPES[32 if k % 256 else 256, symmetric].split()
    for bits, name in zip(BITS, names, strict=False):
        weight = torch.randn(9, k) + torch.linspace(-4, 4, 9)[:, None]  # every zero point
        affine = round_to_nearest(weight, bits, group_size, symmetric=symmetric)
        kind = blocks.type_for(Header(9, k, Scheme(bits, group_size, symmetric)))
        rows = blocks.encode(affine, kind)
        assert (kind.name, rows.shape) == (name, (9, kind.row_bytes(k)))
        assert torch.equal(their_values(rows, name), affine.dequantize())
        assert torch.equal(blocks.decode(rows, kind).dequantize(), affine.dequantize())


@pytest.mark.parametrize("name", blocks.TYPES)
def test_any_bytes_decode_as_the_package_does(name):
    kind = blocks.TYPES[name]
    fields = {key: torch.randint(256, (5, 3, size)).byte() for key, size in kind.fields.items()}
    for key in fields.keys() & {"d", "dmin", "m"}:
        fields[key] = torch.randn(5, 3, 1).half().view(torch.uint8)
    if name == "MXFP4":
        fields["factors"] %= 250
    rows = torch.cat(list(fields.values()), -1).flatten(1)
    affine = blocks.decode(rows, kind)
    torch.testing.assert_close(affine.dequantize(), their_values(rows, name), rtol=0, atol=0)
    assert name == "NVFP4" or torch.equal(blocks.encode(affine, kind), rows)


@pytest.mark.parametrize("name", blocks.Gguf.types)
def test_a_solved_type_is_written_exactly(name):
    affine = gptq(name).without_data(torch.randn(7, 512) * 0.05)
    outer = affine.outer[0, 0, 0] if name == "nvfp4" else 1
    values = their_values(blocks.encode(affine, blocks.TYPES[name.upper()]), name.upper())
    assert torch.equal(values * outer, affine.dequantize())


@pytest.mark.parametrize(
    "header, way_out",
    [
        (Header(8, 64, Scheme(8, 32, False)), "symmetric=True"),
        (Header(8, 96, Scheme(4, 48)), "group_size that is a multiple of 32"),
        (Header(8, 40, Scheme(4, 32)), "leave this layer float"),
        (Header(8, 64, Scheme(4, 32, True, "int8")), "activations=None"),
        (Header(8, 64, Scheme(4, 32), act_order=True), "act-order"),
    ],
)
def test_refusals_name_the_setting_that_would_do(header, way_out):
    assert way_out in blocks.Gguf.refusal(Layer("w", "w", header), [])
