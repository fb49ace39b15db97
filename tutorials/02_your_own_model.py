"""GPTQ on a model of your own, and the MultiTensor that makes it work on any model."""

import copy

import torch
from torch import nn

from qsubclass import MultiTensor, gptq_int4, int4_weight_only, quantize_

torch.manual_seed(0)
torch.set_grad_enabled(False)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(100, 128)
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(128, 5)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.project(features)))


model = Tagger().eval()
# Real features are correlated. That is what lets GPTQ make up for one weight's error with another.
mixing = torch.randn(100, 100) * torch.logspace(0, -2, 100)[:, None]


def batch(size: int, length: int) -> torch.Tensor:
    return torch.randn(size, length, 100) @ mixing


# A MultiTensor holds one tensor a batch. Every torch function on it runs once for each.
a, b = batch(4, 16), batch(4, 16)
both = model.project(MultiTensor([a, b])).relu()
torch.testing.assert_close(both.values[1], model.project(b).relu())

# quantize_ runs your forward on MultiTensors. When that reaches a weight, every batch's input to it
# is at hand: it solves the weight, and goes on with the result. Nothing is traced. Batches may be
# tensors, tuples or dicts, and may differ in shape.
calibrated, rounded = copy.deepcopy(model), copy.deepcopy(model)
batches = [batch(8, length) for length in (32, 32, 48, 17)]
report = quantize_(calibrated, gptq_int4(group_size=64), calibration=batches)
quantize_(rounded, int4_weight_only(group_size=64))
print(report)

unseen = batch(8, 32)
gptq, plain = (
    (m(unseen) - model(unseen)).norm() / model(unseen).norm() for m in (calibrated, rounded)
)
print(f"\nError on new data: {gptq:.3f} with GPTQ, {plain:.3f} with plain rounding")
assert gptq < plain

# report.plot() draws this for every layer. To keep one at 8 bits, name it first in a dict:
# quantize_(model, {worst.name: int8_weight_only(), "*": gptq_int4()}, calibration=batches)
worst = max(report.layers, key=lambda layer: layer.error)
print(f"Worst layer: {worst.name}, at {worst.error:.3f}")
