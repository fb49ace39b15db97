"""bitsandbytes' NF4. Read only.

`weight` is the flattened matrix, two codes a byte with the first in the high half. Each block of it
has an `absmax`. With double quantization those are bytes, which stand for a table's values times a
`nested_absmax`, plus an offset. The shape and the block sizes are JSON in a tensor of bytes.
"""

import math

import torch

from qsubclass.affine import Affine
from qsubclass.formats import small_floats as floats
from qsubclass.formats.base import FolderReader, Header, Matrix, Stored
from qsubclass.formats.settings import Settings
from qsubclass.number_types import TYPES
from qsubclass.storage.reading import FLOATS, TensorFiles, is_count, parse_object

_STATE = "weight.quant_state.bitsandbytes__nf4"
_MOST_STATE_BYTES = 1 << 12


class Bitsandbytes(FolderReader):
    name = "bitsandbytes"
    methods = ("bitsandbytes",)
    markers = (_STATE,)
    parts = (
        *("weight", _STATE, "weight.absmax", "weight.quant_map"),
        *("weight.nested_absmax", "weight.nested_quant_map"),
    )

    def configure(self, settings: Settings) -> None:
        if not settings.flag("load_in_4bit", False):
            raise settings.error("of bitsandbytes' formats, this library reads only 4-bit NF4")
        settings.choice("bnb_4bit_quant_type", ("nf4",), "fp4")

    def modules(self, files: TensorFiles) -> list[str]:
        return sorted(
            key.removesuffix(f".{_STATE}") for key in files.entries if key.endswith(_STATE)
        )

    def _state(self, stored: Stored) -> Settings:
        if stored.files.entry(stored.key(_STATE), floats.BYTES).nbytes > _MOST_STATE_BYTES:
            raise stored.error(_STATE, f"is longer than {_MOST_STATE_BYTES} bytes")
        where = f"{stored.files.path}: {stored.key(_STATE)}"
        return Settings(parse_object(stored.read(_STATE).cpu().numpy().tobytes(), where), where)

    def describe(self, stored: Stored) -> Header:
        state = self._state(stored)
        shape, block = state.get("shape"), state.get("blocksize")
        if not (isinstance(shape, list) and len(shape) == 2):
            raise state.error(f"the shape must be a matrix's, not {shape!r}")
        if not all(is_count(size) and size for size in (*shape, block)):
            raise state.error("the shape and blocksize must be positive integers")
        (n, k), group = shape, math.gcd(shape[1], block)
        if group % 32:
            raise state.error(f"blocks of {block} in rows of {k} make no groups of 32")
        if stored.entry("weight").nbytes != n * k // 2:
            raise stored.error("weight", f"does not have the {n * k // 2:,} bytes of [{n}, {k}]")
        header, blocks = Header(n, k, floats.scheme_of("nf4", None, group)), -(-n * k // block)
        nested = "weight.nested_absmax" in stored
        stored.expect(header, "weight.absmax", floats.BYTES if nested else FLOATS, blocks)
        stored.expect(header, "weight.quant_map", FLOATS, 16)
        if nested:
            run, offset = state.get("nested_blocksize"), state.get("nested_offset")
            if not (is_count(run) and run and isinstance(offset, int | float)):
                raise state.error("nested_blocksize and nested_offset must be numbers")
            stored.expect(header, "weight.nested_absmax", FLOATS, -(-blocks // run))
            stored.expect(header, "weight.nested_quant_map", FLOATS, 256)
        return header

    def decode(self, stored: Stored, header: Header) -> Matrix:
        type, state, group = TYPES["nf4"], self._state(stored), header.scheme.group_size
        levels = stored.read("weight.quant_map").float()
        if not (levels - levels.new_tensor(type.levels)).abs().max() <= 4e-3:  # even in bfloat16
            raise stored.error("weight.quant_map", "does not hold NF4's levels")
        scales = stored.read("weight.absmax")
        if "weight.nested_absmax" in stored:
            runs = torch.arange(len(scales), device=scales.device) // state.get("nested_blocksize")
            scales = stored.read("weight.nested_quant_map").float()[scales.long()]
            scales = scales * stored.read("weight.nested_absmax")[runs] + state.get("nested_offset")
        starts = torch.arange(0, header.n * header.k, group, device=scales.device)
        scales = scales[starts // state.get("blocksize")].view(header.n, -1)
        # For FSDP, the bytes may be stored as floats, which are then no numbers.
        packed = stored.files.read(stored.key("weight")).to(stored.device).view(torch.uint8)
        codes = torch.stack([packed >> 4, packed & 15], -1).view(header.n, header.k)
        return Matrix(
            floats.checked(stored, "weight.absmax", Affine.of_type(type, codes, scales, group))
        )
