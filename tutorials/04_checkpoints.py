"""Write checkpoints that servers open, read them back, and save a model of your own.

python tutorials/04_checkpoints.py [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import qsubclass as qs

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
qs.quantize_(model, qs.int4_weight_only(group_size=64))  # gptq_int4() saves in just the same way
tokens = torch.arange(16)[None]
torch.set_grad_enabled(False)

with tempfile.TemporaryDirectory() as scratch:
    # from_pretrained also takes the hub name of any GPTQ, AWQ, Marlin or compressed-tensors model.
    # Each format here is written from the one before it, and no weight changes on the way.
    loaded = model
    for format in ("compressed-tensors", "gptq", "gptq_v2", "awq"):
        folder = Path(scratch, format)
        qs.save_pretrained(loaded, folder, format=format)
        loaded = qs.from_pretrained(folder)
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
        print(f"{format:20} {(folder / 'model.safetensors').stat().st_size / 2**20:.1f} MiB")

    # A format that cannot hold the model is refused before anything is written.
    try:
        qs.save_pretrained(model, Path(scratch, "marlin"), format="marlin")
    except ValueError as error:
        print(f"\n{error}")

    # Any other module goes to one safetensors file. It loads into a model built on the meta device,
    # so the float weights never exist.
    def build() -> nn.Module:
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    mine, file = build(), Path(scratch, "mine.safetensors")
    qs.quantize_(mine, qs.int8_weight_only())
    qs.save(mine, file)
    with torch.device("meta"):
        restored = build()
    qs.load_(restored, file)
    assert torch.equal(restored(x := torch.randn(2, 64)), mine(x))
    print(f"\n{restored[0].weight}")
