"""The number types as C++ initializers of `NumberType`, so that they are written down only once."""

import math

from qsubclass.number_types import TYPES, NumberType

FILE = "number_types.inc"


def source() -> str:
    return "".join(f"{{{', '.join(_fields(one))}}},\n" for one in TYPES.values())


def _fields(type: NumberType) -> list[str]:
    levels = [0.0 if math.isnan(level) else float(level) for level in type.levels]
    width, center, unit, data = 0, 0, 1.0, []
    for step in (0.5, 1.0):  # the coarser wins
        whole = [level / step for level in levels]
        if all(one.is_integer() for one in whole) and max(whole) - min(whole) < 256:
            center, unit = int(-min(whole)), step
            data = [int(one) + center for one in whole]
            width = max(data).bit_length()
    even = data == list(range(len(levels)))
    return [
        f'"{type.name}"',
        str(type.bits),
        str(0 if type.any_group else type.group_size),
        f"ScaleCode::{type.code}",
        f"Dtype::{str(type.floats).removeprefix('torch.')}",
        *(str(int(number)) for number in (type.block, type.has_offsets, width, center)),
        str(unit),
        str(int(even)),
        f"{{{', '.join(map(str, [] if even else data))}}}",
        f"{{{', '.join(f'{level!r}f' for level in levels)}}}",
    ]
