"""Quantize a language model, compile it, generate with it and export it. This is `make demo`.

python tutorials/01_quantize_compile_export.py [MODEL]
"""

import copy
import functools
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qsubclass import gptq_int4, int8_weight_only, quantize_

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
model = copy.deepcopy(original)
torch.set_grad_enabled(False)

# 1. Quantize. With no calibration=, the model writes its own calibration text. An output head stays
# float unless it is named; this one is tied to the embedding, so one int8 tensor will serve both.
print(quantize_(model, {"lm_head": int8_weight_only(), "*": gptq_int4(group_size=64)}))

# 2. Compile. A static cache keeps shapes fixed, so one graph serves every token after the prompt.
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
compiled_forward, eager_forward = torch.compile(model.forward, backend="qsubclass"), model.forward


@functools.wraps(eager_forward)  # generate reads the signature
def forward(input_ids: torch.Tensor, **options):
    """A prompt is long enough to hide Python's overhead, so compile only the one-token step."""
    step = compiled_forward if input_ids.shape[1] == 1 else eager_forward
    return step(input_ids, **options)


def generate(model, **options) -> tuple[torch.Tensor, float]:
    """96 new tokens, and how many came a second."""
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, max_new_tokens=96, min_new_tokens=96, do_sample=False, **options
    )
    return tokens, 96 / (time.perf_counter() - start)


print("\nCompiling...")
model.forward = forward
generate(model, cache_implementation="static")
answer, speed = generate(model, cache_implementation="static")
del model.forward
print(tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))

# 3. Compare with the float model, on its own answer: text that calibration has not seen.
text, float_speed = generate(original)
exact, rounded = (m(text).logits.log_softmax(-1) for m in (original, model))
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
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "model.pt2")
    torch.export.save(program, file)
    print(f"export: {file.stat().st_size / 2**20:.0f} MiB")
logits = program.module()(text[:, :9], use_cache=False).logits
torch.testing.assert_close(logits, model(text[:, :9]).logits, atol=1e-3, rtol=1e-3)
