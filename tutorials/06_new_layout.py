"""A new layout in one file. To put it through the conformance suite:

PYTHONPATH=tutorials pytest -p 06_new_layout tests/layouts/test_conformance.py -k Halves
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from qsubclass import AffineQuantizedTensor, int4_weight_only
from qsubclass.affine import Affine
from qsubclass.layouts import Layout, Packed, Scheme, register_layout


@register_layout("halves")  # defines the op qsubclass::halves_linear; saved tensors carry the name
@dataclass(frozen=True)
class HalvesLayout(Layout):
    """uint8 [N, ceil(K / 2)]: a row's left half in the low nibbles, its right half in the high."""

    def refusal(self, scheme: Scheme) -> str | None:
        if scheme.bits != 4 or scheme.activations:
            return "takes 4 bits and exact activations"
        return None

    def pack(self, affine: Affine) -> Packed:
        left, right = F.pad(affine.codes, (0, affine.codes.shape[1] % 2)).chunk(2, dim=1)
        zeros = None if affine.symmetric else affine.zeros.clone()
        return Packed(left + 16 * right, affine.scales.clone(), zeros)

    def unpack(self, packed: Packed, n: int, k: int, scheme: Scheme) -> Affine:
        codes = torch.cat([packed.codes % 16, packed.codes // 16], dim=1)[:, :k]
        return Affine.of(codes, packed.scales, packed.zeros, 4, scheme.group_size)


# That is a whole layout: slicing, saving, act-order, compiling and export all come from those three
# methods. Until its op has a kernel, each product dequantizes the weight, and warns once. This one
# is plain PyTorch that decodes 64 rows at a time; C++ or Triton is registered in the same way.
@torch.library.impl("qsubclass::halves_linear", "cpu")
def halves_linear(x, codes, scales, zeros, bias, input_grid, n, bits, group_size, int8_inputs):
    out, scheme = x.new_empty((*x.shape[:-1], n)), Scheme(bits, group_size)
    for start in range(0, n, 64):
        rows = slice(start, start + 64)
        packed = Packed(codes[rows], scales[rows], None if zeros is None else zeros[rows])
        panel = HalvesLayout().unpack(packed, len(packed.codes), x.shape[-1], scheme).dequantize()
        out[..., rows] = F.linear(x.float(), panel, None if bias is None else bias[rows].float())
    return out


if __name__ == "__main__":
    config = int4_weight_only(group_size=32, layout=HalvesLayout())
    weight, x = AffineQuantizedTensor.from_float(torch.randn(100, 77), config), torch.randn(3, 77)
    torch.testing.assert_close(F.linear(x, weight), x @ weight.dequantize().T)
    print(weight)
