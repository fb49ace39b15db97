"""`model.generate` after `compile_` on the CPU, beside llama.cpp, in alternating rounds of one run.

    python -m venv llama
    CMAKE_ARGS=-DGGML_NATIVE=ON llama/bin/pip install --no-binary llama-cpp-python \
        llama-cpp-python gguf
    python benchmarks/decode.py --llama-python llama/bin/python
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from llama_cpp_peer import write_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import qsubclass
from qsubclass import compile_, int4_weight_only, int8_dynamic, int8_weight_only, quantize_
from qsubclass.generation.upstream import cache_argument

JOB = {"prompt": 32, "tokens": 128, "prefill": 256, "long": 2048, "top_k": 50, "top_p": 0.9}
PASSAGE = (
    "The lighthouse stood on a shelf of granite at the mouth of the harbour. Every evening the "
    "keeper climbed its ninety steps, trimmed the wick, and wound the clockwork that turned the "
    "lens. Fishing boats coming home from the banks steered by it, and in fog they heard its "
    "bell. When the light was automated, the keeper moved to a cottage in the village, where he "
    "grew potatoes and wrote down the names of all the ships that he had seen. His notebooks are "
    "now kept in the library, beside a model of the tower that the school children built."
)
FIRST_TOKEN = """
import sys, time, torch, qsubclass
model = qsubclass.from_pretrained(sys.argv[1])
start = time.perf_counter()
qsubclass.compile_(model)
model.generate(torch.arange(1, 33)[None], max_new_tokens=1)
print(time.perf_counter() - start)
"""


class Case(NamedTuple):
    run: Callable[[], float]
    """Gives tokens a second"""
    peer: str | None
    bytes_a_token: float | None = None


class Clock:
    """A streamer that notes when tokens come. Decoding is timed from the first new one on."""

    def __init__(self) -> None:
        self.times, self.counts = [], []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        self.speed = sum(self.counts[2:]) / max(self.times[-1] - self.times[1], 1e-9)


def ids(count: int, batch: int = 1) -> torch.Tensor:
    return torch.arange(1, count * batch + 1).view(batch, count)


def decode(model, prompt: torch.Tensor, **options) -> float:
    clock, count = Clock(), JOB["tokens"] + 1
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None} | options
    model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
    return clock.speed


def decode_long(model, cache: DynamicCache, length=JOB["long"], dtype=torch.float16) -> float:
    """The prompt is read in the first round, and kept."""
    compile_(model, cache_dtype=dtype)
    speed = decode(model, ids(length), **{cache_argument(model): cache})
    compile_(model)
    cache.crop(-JOB["tokens"] - 1)
    return speed


def prefill(model) -> float:
    model.generate(ids(1), max_new_tokens=2)  # `decode_long` may have reset the plan
    start = time.perf_counter()
    model.generate(ids(JOB["prefill"]), max_new_tokens=1)
    return JOB["prefill"] / (time.perf_counter() - start)


@functools.cache
def copying_prompt(name: str) -> torch.Tensor:
    """The answer is begun, since a small model may otherwise chat instead of copying."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    request = f'Copy this text exactly, but write "warden" for "keeper".\n\n{PASSAGE}'
    chat = [{"role": "user", "content": request}, {"role": "assistant", "content": PASSAGE[:20]}]
    return tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")[
        "input_ids"
    ]


def make_cases(name: str, model) -> dict[str, Case]:
    @functools.cache
    def readme():
        model = AutoModelForCausalLM.from_pretrained(name)
        quantize_(model, int4_weight_only(64))
        compile_(model)
        return model

    config, prompt = model.config, ids(JOB["prompt"])
    position = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def read(model, context: int, itemsize: int) -> float:
        weights = sum(weight.nbytes for weight in model.parameters())
        return weights + (context + JOB["tokens"] / 2) * position * itemsize

    short, on = read(model, JOB["prompt"], 4), functools.partial
    sampling = {"do_sample": True, "top_k": JOB["top_k"], "top_p": JOB["top_p"]}
    lookup = {"prompt_lookup_num_tokens": 7, "max_new_tokens": 110}
    return {
        "greedy": Case(on(decode, model, prompt), "greedy", short),
        "sampled": Case(on(decode, model, prompt, **sampling), "sampled", short),
        "lookup": Case(lambda: decode(model, copying_prompt(name), **lookup), "greedy"),
        "batch": Case(on(decode, model, ids(JOB["prompt"], 8)), None),
        "readme": Case(lambda: decode(readme(), prompt), "greedy"),
        "long": Case(on(decode_long, model, DynamicCache()), "long", read(model, JOB["long"], 2)),
        "prefill": Case(on(prefill, model), "prefill"),
    }


def plain_int4(name: str, activations: str | None):
    """GPTQ stores the same form as plain rounding, so it runs at the same speed."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    head = int8_dynamic() if activations else int8_weight_only()
    quantize_(model, {"lm_head": head, "*": int4_weight_only(activations=activations)})
    return model


def print_against_int4(model, name: str, rounds: int) -> None:
    """A checkpoint beside plain int4 with the same kind of activations."""
    packed = (p for p in model.parameters() if isinstance(p, qsubclass.AffineQuantizedTensor))
    pair = model, plain_int4(name, next(packed).spec.scheme.activations)
    for one in pair:
        compile_(one)
    ours, plain = (sum(p.nbytes for p in one.parameters()) / 2**20 for one in pair)
    print(f"The checkpoint ({ours:.1f} MiB) against plain int4 ({plain:.1f} MiB)")
    for title, run in (
        ("greedy", lambda one: decode(one, ids(JOB["prompt"]))),
        ("prefill", prefill),
    ):
        speeds = [[run(one) for one in pair] for _ in range(rounds + 1)]
        print(f"{title:9}{spread([ours / plain for ours, plain in speeds[1:]])}", flush=True)


def print_against_float(model, name: str, rounds: int) -> None:
    """Meant for a machine without a compiler, which CXX=none stands for."""
    original, prompt = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids(8)
    pairs = [
        [decode(m, prompt, max_new_tokens=25) for m in (model, original)] for _ in range(rounds + 1)
    ]
    print(f"Against uncompiled float32: {spread([a / b for a, b in pairs[1:]])}", flush=True)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}, {max(ratios):.2f})"


def start_peer(python: str, config, file: str | None) -> Callable[[str], float]:
    job = JOB | {"threads": torch.get_num_threads(), "config": config.to_dict(), "file": file}
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command, pipe = [python, script, json.dumps(job, default=str)], subprocess.PIPE
    peer = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)

    def ask(case: str) -> float:
        print(case, file=peer.stdin, flush=True)
        if not (answer := peer.stdout.readline()):
            raise SystemExit("llama.cpp's process failed: run llama_cpp_peer.py to see why")
        return float(answer)

    return ask


def bench_peer(program: str, config, folder: str) -> Callable[[str], float]:
    """A `llama-bench`, such as ik_llama.cpp's. The better of its two attentions counts."""
    write_model(file := Path(folder, "model.gguf"), config.to_dict())
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    command = [program, "-m", file, "-t", str(torch.get_num_threads()), "-r", "1", "-fa", "0,1"]
    command += ["-o", "json", *(["-rtr", "1"] if "-rtr" in usage else [])]

    def ask(case: str) -> float:
        prompt, tokens = (JOB["prefill"], 0) if case == "prefill" else (0, JOB["tokens"])
        work = ["-p", str(prompt), "-n", str(tokens)]
        results = subprocess.check_output([*command, *work], stderr=subprocess.DEVNULL)
        return max(result["avg_ts"] for result in json.loads(results))

    return ask


def bandwidth(data: torch.Tensor) -> float:
    """Bytes a second of a plain read, far beyond the caches."""
    start = time.perf_counter()
    data.amax()
    return data.nbytes / (time.perf_counter() - start)


def print_first_tokens(model) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/model")
        caches = {"QSUBCLASS_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        for title in ("with empty caches, the CPU kernels' too", "in a second process"):
            command = [sys.executable, "-c", FIRST_TOKEN, f"{folder}/model"]
            seconds = float(subprocess.check_output(command, env=os.environ | caches))
            print(f"The first token, {title}: {seconds:.1f} s", flush=True)


def print_cache_costs(name: str) -> None:
    """The KL that a narrow cache adds, on the same tokens. int8 inputs would blur it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    quantize_(model, int4_weight_only(64))
    prompt = AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt")
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}

    def run(dtype: torch.dtype, **more):
        compile_(model, cache_dtype=dtype)
        result = model.generate(**prompt, max_new_tokens=JOB["tokens"], **options, **more)
        return result.sequences[0], torch.cat(result.logits).double().log_softmax(-1)

    text, exact = run(torch.float32)
    for dtype in (torch.float16, torch.bfloat16, torch.int8):
        _, rounded = run(dtype, prefix_allowed_tokens_fn=lambda _, ids: [int(text[len(ids)])])
        print(f"KL of a {dtype} cache: {(exact.exp() * (exact - rounded)).sum(-1).mean():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "cases", nargs="*", help="such as greedy, float or first-token; by default all"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--checkpoint", help="time this folder, or GGUF file, in place of plain int4"
    )
    parser.add_argument("--llama-python", help="a Python with llama-cpp-python and gguf")
    parser.add_argument("--llama-bench", help="a llama-bench to time greedy and prefill beside too")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    file = args.checkpoint if str(args.checkpoint).endswith(".gguf") else None
    if args.checkpoint:
        model = qsubclass.from_pretrained(args.checkpoint, torch.float32, activations="int8")
        if "int4" in args.cases or not args.cases:
            print_against_int4(model, args.model, args.rounds)
    else:
        model = plain_int4(args.model, "int8")
    if "first-token" in args.cases or not args.cases:
        print_first_tokens(model)
    if "cache-kl" in args.cases or not args.cases:
        print_cache_costs(args.model)
    compile_(model)
    if "float" in args.cases:
        return print_against_float(model, args.model, args.rounds)
    peer = start_peer(args.llama_python, model.config, file) if args.llama_python else None
    data, scratch = torch.ones(2**27), tempfile.TemporaryDirectory()
    bench = args.llama_bench and bench_peer(args.llama_bench, model.config, scratch.name)
    print(f"{torch.get_num_threads()} threads; medians of {args.rounds} rounds (least, most)")
    for name, case in make_cases(args.model, model).items():
        if args.cases and name not in args.cases:
            continue
        rival = functools.partial(peer, case.peer) if peer and case.peer else None
        if name == "batch":
            rival = functools.partial(decode, model, ids(JOB["prompt"]))
        case.run()
        rounds = [(case.run(), rival and rival(), bandwidth(data)) for _ in range(args.rounds)]
        ours, theirs, limits = zip(*rounds, strict=True)
        line = f"{name:9}{statistics.median(ours):7.1f} tokens/s"
        if rival:
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            line += (
                f"; {'llama.cpp' if case.peer else 'batch of 1'} {statistics.median(theirs):.1f}"
            )
            line += f": {spread(ratios)}"
        if case.bytes_a_token:
            share = statistics.median(ours) * case.bytes_a_token / max(limits)
            line += f"; {share:.0%} of {max(limits) / 1e9:.1f} GB/s"
        if bench and name in ("greedy", "prefill"):
            line += (
                f"; llama-bench: {spread([case.run() / bench(name) for _ in range(args.rounds)])}"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
