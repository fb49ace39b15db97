"""compressed-tensors' FP8 and FP4 weights.

FP4: weight_packed and weight_scale. NVFP4 adds weight_global_scale and, for rounded inputs,
input_global_scale; these two divide. FP8: weight, weight_scale and, for static inputs, input_scale.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from qsubclass import scale_bytes
from qsubclass.formats import small_floats as floats
from qsubclass.formats.base import Header, Layer, Matrix, Slot, Stored, halves
from qsubclass.formats.config_groups import FLOAT_INPUTS, Group
from qsubclass.formats.joined import fused_name
from qsubclass.number_types import TYPES

_GLOBAL, _INPUT_GLOBAL = "weight_global_scale", "input_global_scale"
PARTS = (_GLOBAL, _INPUT_GLOBAL)
_BLOCK_ROWS = TYPES["fp8_block"].shared_rows


def describe(stored: Stored, group: Group) -> Header:
    if "weight_g_idx" in stored:
        raise stored.error("weight_g_idx", "is not supported for float types")
    if group.packed:
        return floats.fp4_header(stored, group.scheme, "weight_packed", "weight_scale")
    return floats.fp8_header(stored, "weight_scale", group.block, group.scheme.activations)


def decode(stored: Stored, header: Header, group: Group) -> Matrix:
    scheme, grid = header.scheme, None
    if group.packed:
        outer = floats.read_number(stored, _GLOBAL, True) if scheme.type == "nvfp4" else 1.0
        affine = floats.read_fp4(stored, header, "weight_packed", "weight_scale", outer)
    else:
        affine = floats.read_fp8(stored, header, "weight_scale", group.block)
    if scheme.activations == "nvfp4":
        grid = floats.input_grid(stored, _INPUT_GLOBAL, True)
    elif scheme.activations == "fp8_static":
        grid = floats.input_grid(stored, "input_scale")
    return Matrix(affine, scheme.activations, grid)


def refusal(header: Header) -> str | None:
    scheme = header.scheme
    if scheme.activations not in (None, *FLOAT_INPUTS.get(str(scheme.type), ())):
        return f"has no {scheme.activations} activations for these weights: use activations=None"
    if header.act_order:
        return "has no act-order for float types"
    if scheme.bits == 4 and header.k % scheme.group_size:
        return f"needs a multiple of {scheme.group_size} inputs: leave this layer float"
    return None


def tensors(header: Header) -> dict[str, Slot]:
    n, k, scheme, one = header.n, header.k, header.scheme, Slot(torch.float32, (1,))
    if scheme.bits == 8:
        rows = -(-n // _BLOCK_ROWS) if scheme.type == "fp8_block" else n
        slots = {
            "weight": Slot(floats.E4M3[0], (n, k)),
            "weight_scale": halves(rows, header.groups),
        }
        return slots | ({"input_scale": one} if scheme.activations == "fp8_static" else {})
    slots = {"weight_packed": Slot(torch.uint8, (n, k // 2))}
    slots["weight_scale"] = Slot(torch.uint8, (n, header.groups))
    return slots | dict.fromkeys(PARTS[: (scheme.type == "nvfp4") + bool(scheme.activations)], one)


def encode(matrix: Matrix) -> dict[str, Tensor]:
    affine, _, grid = matrix
    assert affine.type is not None
    if affine.bits == 8:
        rows = affine.type.shared_rows
        scales = affine.scales[::rows]
        if not torch.equal(scales.repeat_interleave(rows, 0)[: len(affine.scales)], affine.scales):
            raise ValueError(f"needs one scale for each {rows} rows: quantize with gptq('fp8')")
        parts = {"weight": affine.codes.contiguous().view(floats.E4M3[0]), "weight_scale": scales}
        return parts | ({} if grid is None else {"input_scale": grid[:1]})
    if affine.outer is None:
        return {
            "weight_packed": floats.pack_fp4(affine),
            "weight_scale": scale_bytes.encode(affine).bytes,
        }
    outer, data = scale_bytes.encode(floats.under_one_outer(affine))
    parts = {"weight_packed": floats.pack_fp4(affine), "weight_scale": data.view(floats.E4M3[0])}
    parts[_GLOBAL] = floats.divisor(outer[0, 0])
    return parts | ({} if grid is None else {_INPUT_GLOBAL: floats.divisor(grid[0])})


def share_global_scales_(encoded: Mapping[Layer, dict[str, Tensor]]) -> None:
    """vLLM gives layers that it fuses one global scale, and rescales nothing. So we do that."""
    fused: dict[str, list[tuple[str, dict[str, Tensor]]]] = {}
    for layer, parts in encoded.items():
        if _GLOBAL in parts:
            fused.setdefault(fused_name(layer.name), []).append((layer.name, parts))
    for siblings in fused.values():
        shared = min((parts[_GLOBAL] for _, parts in siblings), key=Tensor.item)
        for name, parts in siblings:
            exact = parts["weight_scale"].double() * (shared.double() / parts[_GLOBAL].double())
            parts["weight_scale"], parts[_GLOBAL] = exact.float().to(floats.E4M3[0]), shared.clone()
            if not torch.equal(parts["weight_scale"].double(), exact):
                raise ValueError(
                    f"cannot save {name!r}: vLLM needs one global scale for it and its siblings, "
                    "and theirs cannot be made one. Use format='qsubclass' or 'gguf'."
                )
