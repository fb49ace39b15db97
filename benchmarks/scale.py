"""How calibration's time and memory grow, on Llamas with random weights.

    python benchmarks/scale.py tokens     # time at 1 and 10 times the tokens
    python benchmarks/scale.py depth      # activation memory at 4 and 32 layers
    python benchmarks/scale.py spill      # peak RSS with and without a memory budget
    python benchmarks/scale.py stream     # peak RSS of streaming 4 GiB of float32 weights
    python benchmarks/scale.py predict    # the estimate for 8B and 70B models; runs nothing

Each measurement runs in a process of its own. For several ranks, see accuracy.py --ranks.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from accuracy import peak_rss
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from qsubclass import gptq_int4, quantize_, quantize_pretrained
from qsubclass.pipeline.memory import estimate
from qsubclass.pipeline.plan import make_plan

MIB, WINDOW = 2**20, 512


def llama_config(layers, width, inner, vocabulary=1024, heads=8, kv_heads=8):
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        vocab_size=vocabulary,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        architectures=["LlamaForCausalLM"],
    )


def batches(count):
    return list(torch.randint(1024, (count, 1, WINDOW), generator=torch.Generator().manual_seed(0)))


def in_own_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def in_memory(layers, windows, memory=None):
    """CPU seconds; and in MiB, peak RSS, its rise during the call, and the estimate."""
    torch.manual_seed(0)
    model, config = LlamaForCausalLM(llama_config(layers, 256, 768)), gptq_int4()
    expected = estimate(model, make_plan(model, config, None).tasks, windows * WINDOW, True)
    before, start = peak_rss(), time.process_time()
    quantize_(model, config, calibration=batches(windows), memory=memory)
    return time.process_time() - start, peak_rss(), peak_rss() - before, expected.total / MIB


def streamed_estimate(config, dtype, tokens, solves_on_cpu=True, fast=False):
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    targets = make_plan(model, gptq_int4(fast=fast), None).tasks
    for target in targets:
        target.weight.read = torch.empty
    return model, estimate(model, targets, tokens, solves_on_cpu)


def write_checkpoint(model, folder):
    """A shard a tensor, so that writing needs no memory either."""
    shards = {}
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        values = torch.randn(tensor.shape) * 0.02 if tensor.dim() == 2 else torch.ones(tensor.shape)
        shards[name] = f"{number}.safetensors"
        save_file({name: values}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model.config.save_pretrained(folder)


def streamed(folder, windows):
    config = gptq_int4(fast=True)
    _, report = quantize_pretrained(folder, config, calibration=batches(windows))
    return sum(layer.float_bytes for layer in report) / MIB, report.bytes / MIB, peak_rss()


def tokens():
    for windows in (8, 80):
        print(f"{windows * WINDOW:,} tokens: {in_own_process(in_memory, 2, windows)[0]:.1f} CPU s")


def depth():
    for layers in (4, 32):
        print(f"{layers} layers: RSS rose by {in_own_process(in_memory, layers, 8)[2]:.0f} MiB")


def spill():
    for memory in (None, "800MiB"):
        _, peak, _, expected = in_own_process(in_memory, 1, 128, memory)
        print(f"memory={memory}: peak RSS {peak:.0f} MiB; {expected:.0f} MiB estimated unspilled")


def stream():
    model, expected = streamed_estimate(
        llama_config(160, 768, 1920), torch.float32, WINDOW, fast=True
    )
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(write_checkpoint, model, Path(folder))
        before, after, peak = in_own_process(streamed, folder, 1)
    print(f"{before:.0f} MiB of weights became {after:.0f} MiB")
    print(f"peak RSS {peak:.0f} MiB; {expected.total / MIB:.0f} MiB estimated")


def predict():
    shapes = {"8B": (32, 4096, 14336, 128256, 32), "70B": (80, 8192, 28672, 128256, 64)}
    for name, shape in shapes.items():
        _, sizes = streamed_estimate(llama_config(*shape), torch.bfloat16, 128 * 2048)
        terms = vars(sizes) | {"least": sizes.least, "total": sizes.total}
        print(name, ", ".join(f"{term} {size / 2**30:.1f} GiB" for term, size in terms.items()))


if __name__ == "__main__":
    checks = {check.__name__: check for check in (tokens, depth, spill, stream, predict)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=checks)
    for name in parser.parse_args().checks:
        checks[name]()
