"""`Format.tensors`, of which every size is a sum, against the tensors that are really written."""

import itertools

import pytest
import torch
from checkpoints import FOLDER_FORMATS

from qsubclass import AffineQuantizedTensor
from qsubclass.affine import BITS, Affine
from qsubclass.formats import FORMATS, native
from qsubclass.formats.base import Header, Layer, Matrix
from qsubclass.formats.gguf import blocks
from qsubclass.layouts import Scheme

HEADERS = [
    Header(n, k, Scheme(bits, group_size, symmetric, activations), act_order)
    for (n, k), bits, group_size, symmetric, (activations, act_order) in itertools.product(
        [(256, 256), (32, 96), (10, 50)],
        BITS,
        [32, 128, -1],
        [True, False],
        [(None, False), (None, True), ("int8", False), ("int8_static", False)],
    )
    if not act_order or 0 < group_size < k
]


def random_matrix(header):
    n, k, (bits, group_size, symmetric, activations, *_), act_order = header
    g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
    shape = n, int(g_idx[-1]) + 1
    codes, scales = torch.randint(2**bits, (n, k)), torch.full(shape, 0.25).half()
    zeros = None if symmetric else torch.ones(shape, dtype=torch.uint8)
    order = g_idx.flip(0) if act_order else None
    grid = torch.tensor([0.1, 3.0]) if activations == "int8_static" else None
    return Matrix(Affine.checked(codes, scales, zeros, order, bits, group_size), activations, grid)


def held_by(format):
    layers = [Layer("w", "w", header) for header in HEADERS]
    headers = [layer.header for layer in layers if not format.refusal(layer, [layer])]
    assert headers
    return headers


def slots(tensors):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def test_every_format_is_checked_here():
    assert FORMATS.keys() == {*FOLDER_FORMATS, "gguf", "qsubclass"}


@pytest.mark.parametrize("name", FOLDER_FORMATS)
def test_a_folder_format(name):
    format = FORMATS[name]
    for header in held_by(format):
        written = format.encode(random_matrix(header), torch.float16)
        assert slots(written) == format.tensors(header), header


def test_gguf():
    for header in held_by(blocks.Gguf):
        written = blocks.encode(random_matrix(header).affine, blocks.type_for(header))
        assert slots({"": written}) == blocks.Gguf.tensors(header), header


def test_the_native_format():
    for header in held_by(native.Native):
        if header.scheme.activations and header.scheme[:2] != (8, -1):
            continue  # not every such scheme has a layout
        affine, activations, grid = random_matrix(header)
        weight = AffineQuantizedTensor.from_affine(
            affine, dtype=torch.float16, activations=activations, input_grid=grid
        )
        written, _ = native.encode({"w": weight})
        parts = {key.partition(":")[2]: tensor for key, tensor in written.items()}
        assert slots(parts) == native.Native.tensors(header), header
