"""A model of real size, whose rows let llama.cpp use its best types, beside llama.cpp's IQ4_XS.

    python benchmarks/real_size.py matrices --work DIR --llama-bin DIR    # minutes
    python benchmarks/real_size.py peer ours gguf score --work DIR --llama-bin DIR    # hours

Both sides calibrate on the first 16 windows of 512 tokens of WikiText-2's validation text.

matrices: a few weights of the first blocks, by their squared output error on unseen text.
peer: llama-quantize's file, with an importance matrix.
ours, gguf: `qsubclass quantize --size`, in our own format and as GGUF, with its time and memory.
score: KL from the float32 model on the test text, with exact activations, of each file in DIR.
speed: decoding of our GGUF file against the peer's, both in llama.cpp. It needs --llama-python.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
import wikitext
from accuracy import score as kl_and_perplexity
from decode import spread
from gguf_kl import in_llama_cpp
from llama_quantize import importance_matrix, llama_quantize, quantize_file, write_imatrix
from transformers import AutoModelForCausalLM, AutoTokenizer

import qsubclass
from qsubclass.checkpoints import open_sink, open_source
from qsubclass.methods.hessian import Statistics

WINDOWS, PEER = 16, "IQ4_XS"


def load(args, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).eval()


def matrices(args):
    model = load(args, "auto")
    model.model.layers, model.config.num_hidden_layers = (
        model.model.layers[: args.blocks],
        args.blocks,
    )
    windows = wikitext.windows(args.text, args.model, "valid", WINDOWS)
    theirs, _ = llama_quantize(model.float(), windows, args.llama_bin, PEER)
    names = [f"model.layers.{args.blocks - 1}.{kind}_proj" for kind in ("self_attn.q", "mlp.down")]
    inputs = {name: [] for name in names}
    for name, seen in inputs.items():
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, x, to=seen: to.append(x[0][0])
        )
    for ids in (*windows, *wikitext.windows(args.text, args.model, "test", 4)):
        model.model(ids, use_cache=False)
    configs = [qsubclass.gptq("iq4_xs"), qsubclass.gptq("bell4", group_size=32, rotate=True)]
    print(f"Squared error over {PEER}'s, at 4.25 bits: GPTQ into iq4_xs; into rotated bell4")
    for name, seen in inputs.items():
        weight, unseen = model.get_submodule(name).weight, torch.cat(seen[WINDOWS:])
        statistics = Statistics(weight.shape[1])
        for rows in seen[:WINDOWS]:
            statistics.add(rows)
        results = [theirs.get_submodule(name).weight]
        results += [config.solve(weight, statistics).affine.dequantize() for config in configs]
        first, *errors = ((unseen @ (one - weight).T).square().sum() for one in results)
        print(f"{name:<36}", *(f"{error / first:6.2f}" for error in errors))


def peer(args):
    model = load(args, "auto")
    open_sink("gguf", model, AutoTokenizer.from_pretrained(args.model)).write(args.work)
    windows = wikitext.windows(args.text, args.model, "valid", WINDOWS)
    source, imatrix = args.work / "model.gguf", args.work / "imatrix.gguf"
    write_imatrix(imatrix, importance_matrix(model.float(), windows), model.config)
    del model
    quantize_file(args.llama_bin, source, imatrix, args.work / "peer.gguf", PEER)
    source.unlink()


def quantize(args, name, *flags):
    text = wikitext.path(args.text, "valid")
    command = [sys.executable, "-m", "qsubclass", "quantize", args.model, args.work / name, *flags]
    command += [
        "--size",
        args.size,
        "--calibration",
        text,
        "--samples",
        str(WINDOWS),
        "--overwrite",
    ]
    _, status, used = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit(f"{name} failed")
    peak = used.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{name}: {(used.ru_utime + used.ru_stime) / 60:.1f} CPU-minutes, {peak:.1f} GiB at most")


def score(args):
    scored = wikitext.windows(args.text, args.model, "test", args.scored)
    kept = args.work / f"float-{args.scored}.pt"
    if not kept.exists():
        model = load(args)
        states = [model.model(ids, use_cache=False)[0][0] for ids in scored]
        torch.save((states, model.lm_head.weight.data), kept)
        del model
    states, table = torch.load(kept, weights_only=True)
    for name in args.files:
        if (path := args.work / name).exists():
            model = qsubclass.from_pretrained(path, torch.float32)
            kl = kl_and_perplexity(model, scored, states, lambda hidden: hidden @ table.T)["kl"]
            print(f"{name:<10}{open_source(path).files.disk_bytes / 2**20:8.1f} MiB   KL {kl:.4f}")


def speed(args):
    files = {"ours": args.work / "gguf/model.gguf", "peer": args.work / "peer.gguf"}
    windows, threads = wikitext.windows(args.text, args.model, "test", 1), torch.get_num_threads()
    found = in_llama_cpp(args.llama_python, files, windows, rounds=5, tokens=32, threads=threads)
    pairs = zip(found["ours"]["speeds"], found["peer"]["speeds"], strict=True)
    print(f"Decoding in llama.cpp, against {PEER}: {spread([a / b for a, b in pairs])}")


STEPS = {
    "matrices": matrices,
    "peer": peer,
    "ours": lambda args: quantize(args, "ours"),
    "gguf": lambda args: quantize(args, "gguf", "--format", "gguf"),
    "score": score,
    "speed": speed,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="+", choices=STEPS)
    wikitext.add_argument(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps the files")
    parser.add_argument("--llama-bin", help="a folder that holds llama-quantize")
    parser.add_argument("--llama-python", help="a Python with llama-cpp-python")
    parser.add_argument("--size", default="895MiB", help="of our files; that is the peer's")
    parser.add_argument(
        "--blocks", type=int, default=2, help="for `matrices`, which takes the last"
    )
    parser.add_argument("--scored", type=int, default=8, help="windows")
    parser.add_argument(
        "--files", nargs="+", default=["peer.gguf", "ours", "gguf"], help="to score"
    )
    args = parser.parse_args()
    wikitext.require(args.text)
    args.work.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for step in args.steps:
            STEPS[step](args)


if __name__ == "__main__":
    main()
