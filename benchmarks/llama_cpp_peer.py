"""llama.cpp's side of `decode.py`. Runs in an environment with `llama-cpp-python` and `gguf`.

Speed does not depend on the values, so the model has random weights of the real one's shapes:
Q4_0, with a Q8_0 embedding that is also the head. Each line read from standard input starts one
round of timing, and is answered by one line of JSON.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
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
    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_model(path, job["config"])
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        mib = path.stat().st_size / 2**20
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = job["cache"]
    settings.n_threads = settings.n_threads_batch = job["threads"]
    contexts = []
    for flash_attention in (0, 1):  # which is faster depends on the CPU; the better one counts
        settings.flash_attn_type = flash_attention
        contexts.append(llama_cpp.llama_init_from_model(model, settings))

    def feed(context: object, count: int) -> None:
        tokens = (llama_cpp.llama_token * count)(*range(1, count + 1))
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
            raise RuntimeError("llama_decode failed")
        llama_cpp.llama_get_logits(context)

    def tokens_a_second(context: object, prompt: int, calls: int, count: int) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        if prompt:
            feed(context, prompt)
        start = time.perf_counter()
        for _ in range(calls):
            feed(context, count)
        return calls * count / (time.perf_counter() - start)

    for _ in sys.stdin:
        prefill = max(tokens_a_second(c, 0, 1, job["prefill"]) for c in contexts)
        decode = max(tokens_a_second(c, job["prompt"], job["tokens"], 1) for c in contexts)
        print(json.dumps({"prefill": prefill, "decode": decode, "mib": mib}), flush=True)


if __name__ == "__main__":
    main()
