"""Quantize a language model, compile it, generate with it and export it. This is `make demo`.

python tutorials/01_quantize_compile_export.py [MODEL]
"""

import copy
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qsubclass import compile_, drop_tied_copies_, gptq_int4, int8_weight_only, quantize_

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
model = copy.deepcopy(original)
torch.set_grad_enabled(False)

# 1. Quantize. Any text serves for calibration; without one, the model writes its own, which takes
# longer. An output head stays float unless it is named; this one is tied to the embedding, so one
# int8 tensor will serve both. int8 activations are the fastest on a CPU. fast=True saves time here,
# at some cost in accuracy.
docs = Path(__file__).parents[1] / "docs"
texts = [(docs / page).read_text("utf-8") for page in ("guide.md", "accuracy.md")]
config = gptq_int4(group_size=64, activations="int8", fast=True)
rules = {"lm_head": int8_weight_only(), "*": config}
print(quantize_(model, rules, calibration=texts, tokenizer=tokenizer))

# 2. Compile. The first call of generate does the work, and later runs find it on disk.
compile_(model)
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")


def generate(model, count: int = 96) -> tuple[torch.Tensor, float]:
    """The prompt with `count` new tokens, and how many came a second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    return tokens, count / (time.perf_counter() - start)


print("\nCompiling...")
generate(model, 4)
answer, speed = generate(model)
print(tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))

# 3. Compare with the float model, on its own answer: text that calibration has not seen.
text, float_speed = generate(original)
exact, rounded = (m(text).logits[:, -97:-1].log_softmax(-1) for m in (original, model))
kl = (exact.exp() * (exact - rounded)).sum(-1).mean()
before, after = (sum(p.nbytes for p in m.parameters()) / 2**20 for m in (original, model))
print(f"\nsize:  {before:.0f} MiB in float32, {after:.0f} MiB quantized")
print(f"error: KL divergence of {kl:.3f} a token from float32")
print(f"speed: {float_speed:.0f} tokens/s in eager float32, {speed:.0f} quantized and compiled")

# 4. Export, for any length. The weights stay packed in the file.
program = torch.export.export(
    model,
    (text,),
    {"use_cache": False},
    dynamic_shapes={"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None},
)
drop_tied_copies_(program)  # or torch would save the table once for each of its two names
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "model.pt2")
    torch.export.save(program, file)
    print(f"export: {file.stat().st_size / 2**20:.0f} MiB")
logits = program.module()(text[:, :9], use_cache=False).logits
torch.testing.assert_close(logits, model(text[:, :9]).logits, atol=1e-3, rtol=1e-3)
