"""FP8 and FP4 weights in safetensors. Every writer has the same bytes, under names of its own.

FP4: codes uint8 [N, K/2], the even column in the low half, and a scale byte for each group.
FP8: codes E4M3 [N, K], and a float scale for the tensor, for each row or for each block.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qsubclass import scale_bytes
from qsubclass.affine import Affine
from qsubclass.formats.base import Header, Stored
from qsubclass.layouts.base import Activations, Scheme
from qsubclass.number_types import TYPES
from qsubclass.storage.reading import FLOATS

E4M3, BYTES = (torch.float8_e4m3fn,), (torch.uint8,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def scheme_of(type: str, activations: Activations = None, group_size: int | None = None) -> Scheme:
    return Scheme(TYPES[type].bits, group_size or TYPES[type].group_size, True, activations, type)


def fp4_header(stored: Stored, scheme: Scheme, codes: str, scales: str) -> Header:
    n, half = stored.size(codes, BYTES)
    header = Header(n, 2 * half, scheme)
    stored.expect(
        header, scales, E4M3 + BYTES if scheme.type == "nvfp4" else _E8M0, n, header.groups
    )
    return header


def read_fp4(stored: Stored, header: Header, codes: str, scales: str, outer: float = 1.0) -> Affine:
    """`outer` multiplies NVFP4's scales."""
    type, packed = TYPES[str(header.scheme.type)], stored.read(codes)
    floats = packed.new_full((header.n, type.blocks(header.k)), outer, dtype=torch.float32)
    unpacked = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    grids = scale_bytes.StoredScales(floats, stored.read(scales))
    return checked(stored, scales, scale_bytes.decode(type, unpacked, grids, type.group_size))


def pack_fp4(affine: Affine) -> Tensor:
    return affine.codes[:, 0::2] | affine.codes[:, 1::2] << 4


def fp8_header(
    stored: Stored, scales: str, block: Sequence[int] | None, activations: Activations
) -> Header:
    """`block` is the rows and columns that share a scale; None for a row's or the tensor's."""
    n, k = stored.size("weight", E4M3)
    scheme = (
        scheme_of("fp8_block", activations, block[1]) if block else scheme_of("fp8", activations)
    )
    header, found = Header(n, k, scheme), stored.entry(scales).shape
    shape = (-(-n // block[0]), header.groups) if block else (n, 1)
    flat = not block and math.prod(found) in (1, n) and found[:1] in ((), (1,), (n,))
    stored.expect(header, scales, FLOATS + _E8M0, *(found if flat else shape))
    return header


def read_fp8(stored: Stored, header: Header, scales: str, block: Sequence[int] | None) -> Affine:
    values = stored.read(scales)
    if values.dtype == torch.uint8:
        values = values.view(torch.float8_e8m0fnu)
    values = values.float().reshape(-1, header.groups)
    values = values.repeat_interleave(block[0] if block else header.n // len(values), 0)[: header.n]
    type, size = TYPES[str(header.scheme.type)], header.scheme.group_size
    return checked(stored, "weight", Affine.of_type(type, stored.read("weight"), values, size))


def checked(stored: Stored, part: str, affine: Affine) -> Affine:
    try:
        return scale_bytes.check(affine)
    except ValueError as error:
        raise stored.error(part, str(error)) from None


def read_number(stored: Stored, part: str, reciprocal: bool = False) -> float:
    """A tensor's one positive float; or 1 over that, in float32."""
    entry = stored.files.entry(stored.key(part), FLOATS)
    if (
        math.prod(entry.shape) != 1
        or not 1e-37 < (value := stored.read(part).float()).item() < 1e37
    ):
        raise stored.error(part, "must be one positive number")
    return (1 / value if reciprocal else value).item()


def input_grid(stored: Stored, part: str, reciprocal: bool = False) -> Tensor:
    scale = read_number(stored, part, reciprocal)
    return torch.tensor([scale, 0], dtype=torch.float32, device=stored.device)


def divisor(multiplier: Tensor) -> Tensor:
    """float32 [1]: the number of which this one is the reciprocal, to the last bit if one is."""
    guess = 1 / multiplier.reshape(1).float()
    near = (guess, guess.nextafter(guess * 2), guess.nextafter(guess / 2))
    return next((one for one in near if 1 / one == multiplier), guess)


def under_one_outer(affine: Affine, outer: Tensor | None = None) -> Affine:
    """An NVFP4 weight's same values under one outer float: by default, its largest."""
    assert affine.outer is not None
    outer = affine.outer.max() if outer is None else outer
    shared = replace(affine, outer=outer.expand_as(affine.outer))
    if not ((affine.outer == outer).all() or scale_bytes.is_exact(shared)):
        raise ValueError(
            "needs one global scale for NVFP4 layers that are joined, and these cannot share one: "
            "quantize the float model with gptq('nvfp4')"
        )
    return shared
