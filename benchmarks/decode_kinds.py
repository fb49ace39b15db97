"""What `compile_` gains beyond a small dense Llama, beside a baseline in alternating rounds.

python benchmarks/decode_kinds.py [draft] [int8-cache] [states] [encoder-decoders] [serve]
"""

import argparse
import copy
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable

import decode
import torch
import transformers as hf
from decode import ids, plain_int4, spread

import qsubclass
from qsubclass import compile_, int4_weight_only, int8_dynamic, quantize_

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
PROMPTS = {
    "chat": "Explain to a child why the sky is blue, and why sunsets are red.",
    "code": "Write a Python function that merges two sorted lists, with a docstring and tests.",
}
ROUNDS = 3


def compare(title: str, ours: Callable[[], float], theirs: Callable[[], float], unit: str) -> None:
    _, *pairs = [(ours(), theirs()) for _ in range(ROUNDS + 1)]
    a, b = (sorted(speeds)[ROUNDS // 2] for speeds in zip(*pairs, strict=True))
    print(
        f"{title}: {a:.1f} against {b:.1f} {unit}, {spread([a / b for a, b in pairs])}", flush=True
    )


@functools.cache
def compiled(name: str):
    compile_(model := plain_int4(name, "int8"))
    return model


def draft() -> None:
    model, tokenizer = compiled(LARGE), hf.AutoTokenizer.from_pretrained(LARGE)
    small = hf.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    quantize_(
        small, {"lm_head": int8_dynamic(), "*": qsubclass.intx_weight_only(6, activations="int8")}
    )
    compile_(small)
    for kind, text in PROMPTS.items():
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        run = functools.partial(decode.decode, model, prompt["input_ids"])
        compare(
            f"1.7B with a draft, {kind}",
            lambda run=run: run(assistant_model=small),
            run,
            "tokens/s",
        )


def int8_cache() -> None:
    run = functools.partial(decode.decode_long, compiled(LARGE), hf.DynamicCache(), 4096)
    compare(
        "1.7B after 4,096 tokens, int8 cache and float16", lambda: run(torch.int8), run, "tokens/s"
    )


def quantized(model):
    head = next(n for n, m in model.named_modules() if m is model.get_output_embeddings())
    quantize_(model.eval(), {head: int8_dynamic(), "*": int4_weight_only(activations="int8")})
    compile_(model)
    return model


def states() -> None:
    """Random weights, in the shapes of LFM2-350M and Qwen3.5-0.8B."""
    sizes = {"hidden_size": 1024, "tie_word_embeddings": True}
    lfm2 = {"intermediate_size": 6656, "num_hidden_layers": 16, "num_attention_heads": 16}
    qwen = {"intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8}
    heads = {"num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
    configs = {
        "LFM2": hf.Lfm2Config(**sizes, **lfm2, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
        "Qwen3.5": hf.Qwen3_5TextConfig(**sizes, **qwen, **heads),
    }

    def rate(model) -> float:
        return decode.decode(model, ids(32)) * sum(p.nbytes for p in model.parameters()) / 1e9

    for name, config in configs.items():
        model = quantized(hf.AutoModelForCausalLM.from_config(config))
        pair = (functools.partial(rate, one) for one in (model, compiled(MEDIUM)))
        compare(f"{name} and the 360M", *pair, "GB/s of weights")


def encoder_decoders() -> None:
    """The time between the first token and the last, so without the encoder."""

    def rate(model, inputs) -> float:
        times = []
        note = [lambda ids, scores: times.append(time.perf_counter()) or scores]
        count = {"min_new_tokens": 64, "max_new_tokens": 64, "num_beams": 1}
        model.generate(**inputs, **count, logits_processor=hf.LogitsProcessorList(note))
        return (len(times) - 1) / (times[-1] - times[0])

    speech = {"input_features": torch.randn(1, 80, 3000), "language": "en"}
    for name, auto, inputs in [
        ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM, {"input_ids": ids(32)}),
        ("openai/whisper-small", hf.AutoModelForSpeechSeq2Seq, speech),
    ]:
        plain = auto.from_pretrained(name, dtype=torch.float32)
        pair = (
            functools.partial(rate, one, inputs) for one in (quantized(copy.deepcopy(plain)), plain)
        )
        compare(f"{name} and float32", *pair, "tokens/s")


def serve() -> None:
    model, tokenizer = compiled(MEDIUM), hf.AutoTokenizer.from_pretrained(MEDIUM)
    prompt = tokenizer(PROMPTS["chat"] + " The sky", return_tensors="pt")
    body = {"prompt": PROMPTS["chat"] + " The sky", "max_tokens": 128, "stream": True}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def served() -> float:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
        with direct.open(request) as reply:
            times = [time.perf_counter() for line in reply if line.strip()][1:-2]
        return (len(times) - 1) / (times[-1] - times[0])

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        command = [sys.executable, "-m", "qsubclass", "serve", folder, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = next(filter(None, (re.search(r"http://\S+", x) for x in process.stderr)))[0]
                own = functools.partial(decode.decode, model, prompt.input_ids)
                compare("360M served and in generate", served, own, "tokens/s")
            finally:
                process.terminate()


CASES = {
    f.__name__.replace("_", "-"): f for f in (draft, int8_cache, states, encoder_decoders, serve)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    for case in parser.parse_args().cases or CASES:
        CASES[case]()
