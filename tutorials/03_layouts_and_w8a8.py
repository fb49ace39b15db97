"""Layouts, which change a weight's bytes but never its values; and int8 activations."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import qsubclass as qs

torch.manual_seed(0)
torch.set_grad_enabled(False)

# With no layout named, a weight gets the fastest for its device, and is repacked when it moves.
weight = qs.AffineQuantizedTensor.from_float(torch.randn(200, 320), qs.int4_weight_only(64))
x = torch.randn(4, 320)
print(weight)

# A layout that you name stays. Each has a fused CPU kernel, so a GPU's layout can be tried here.
for layout in (
    qs.PlainLayout(),
    qs.CpuBlockedLayout(),
    qs.TensorCoreTiledLayout(),
    qs.MarlinLayout(),
):
    moved = weight.to_layout(layout)
    assert torch.equal(moved.dequantize(), weight.dequantize())
    torch.testing.assert_close(F.linear(x, moved), x @ weight.dequantize().T, atol=1e-3, rtol=1e-4)
    print(f"  {layout!r:42} {moved.nbytes * 8 / moved.numel():.2f} bits a weight, with padding")

try:
    qs.gptq_intx(3, layout=qs.MarlinLayout())
except ValueError as error:
    print(f"\nAn impossible pairing is refused at once: {error}\n")

# W8A8 rounds the activations too, and multiplies integers. Dynamic scales are found for each token
# as the model runs; static ones are fixed by calibration.
model = nn.Sequential(nn.Linear(320, 512), nn.GELU(), nn.Linear(512, 64))
batches = [torch.randn(64, 320) for _ in range(4)]
for label, config, calibration in [
    ("int8 weights", qs.int8_weight_only(), None),
    ("W8A8, dynamic", qs.int8_dynamic(), None),
    ("W8A8, static", qs.int8_static(symmetric=False), batches),
    ("int4 weights", qs.gptq_int4(), batches),
    ("int4 weights, int8 activations", qs.gptq_int4(activations="int8"), batches),
]:
    quantized = copy.deepcopy(model)
    qs.quantize_(quantized, config, calibration=calibration)
    print(f"{label:32} error {(quantized(x) - model(x)).norm() / model(x).norm():.4f}")
