"""llama.cpp's side of `decode.py`. Runs in an environment with `llama-cpp-python` and `gguf`.

Speed does not depend on the values, so the model has random weights of the real one's shapes:
Q4_0, with a Q8_0 embedding that is also the head. Each line read from standard input names one
case to time, and is answered by its tokens a second.
"""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np


def write_model(path: Path, config: dict) -> None:
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    random, made = np.random.default_rng(0), {}

    def matrix(name: str, n: int, k: int, kind=gguf.GGMLQuantizationType.Q4_0) -> None:
        if (n, k) not in made:
            made[n, k] = gguf.quantize(random.standard_normal((n, k), np.float32) * 0.02, kind)
        writer.add_tensor(f"{name}.weight", made[n, k], raw_dtype=kind)

    matrix("token_embd", config["vocab_size"], width, gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    kv_width = width // heads * kv_heads
    for layer in range(config["num_hidden_layers"]):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, n, k in [
            ("attn_q", width, width),
            ("attn_k", kv_width, width),
            ("attn_v", kv_width, width),
            ("attn_output", width, width),
            ("ffn_gate", inner, width),
            ("ffn_up", inner, width),
            ("ffn_down", width, inner),
        ]:
            matrix(f"blk.{layer}.{name}", n, k)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    import llama_cpp

    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(job["file"] or Path(folder, "model.gguf"))
        if not job["file"]:
            write_model(path, job["config"])
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = job["long"] + 2 * job["tokens"]
    settings.n_threads = settings.n_threads_batch = job["threads"]
    sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for step in (
        llama_cpp.llama_sampler_init_top_k(job["top_k"]),
        llama_cpp.llama_sampler_init_top_p(job["top_p"], 1),
        llama_cpp.llama_sampler_init_dist(0),
    ):
        llama_cpp.llama_sampler_chain_add(sampler, step)

    def feed(context: object, count: int) -> None:
        tokens = (llama_cpp.llama_token * count)(*range(1, count + 1))
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_get_logits(context)

    @functools.cache
    def context_after(prompt: int, flash_attention: int) -> object:
        settings.flash_attn_type = flash_attention
        context = llama_cpp.llama_init_from_model(model, settings)
        if prompt:
            feed(context, prompt)
        return context

    def speed(flash_attention: int, prompt: int, calls: int, count: int, sample: bool) -> float:
        context = context_after(prompt, flash_attention)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), -1, prompt, -1)
        start = time.perf_counter()
        for _ in range(calls):
            feed(context, count)
            if sample:
                llama_cpp.llama_sampler_sample(sampler, context, -1)
        return calls * count / (time.perf_counter() - start)

    cases = {
        "greedy": (job["prompt"], job["tokens"], 1, False),
        "sampled": (job["prompt"], job["tokens"], 1, True),
        "long": (job["long"], job["tokens"], 1, False),
        "prefill": (0, 1, job["prefill"], False),
    }

    @functools.cache
    def faster_attention(name: str) -> int:
        """Which is faster depends on the CPU and the work; the better one counts."""
        return max((0, 1), key=lambda flash_attention: speed(flash_attention, *cases[name]))

    for name in map(str.strip, sys.stdin):
        print(speed(faster_attention(name), *cases[name]), flush=True)


if __name__ == "__main__":
    main()
