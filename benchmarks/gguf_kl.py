"""KL from float, bytes and decoding speed of our GGUF file and of llama-quantize's, in llama.cpp.

    python benchmarks/gguf_kl.py --llama-bin DIR --llama-python ENV/bin/python

DIR holds llama-quantize. ENV has llama-cpp-python, built for this CPU. The text is accuracy.py's:
32 windows give our calibration and their importance matrix, and 16 others are scored, against the
float32 file run by llama.cpp too. Ours is gptq_auto(target="gguf") at the bytes of the smallest of
their files. Speed is that of single tokens after a short prompt; the files take turns, and each
round gives a ratio to Q4_0.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
import wikitext
from accuracy import SCORED_WINDOWS
from llama_quantize import (
    importance_matrix,
    quantize_file,
    tensor_bytes,
    write_float,
    write_imatrix,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import qsubclass
from qsubclass.formats.gguf.reading import GgufFile

THEIRS = ("Q4_0", "IQ4_NL")


def make_files(args):
    """By name. Theirs are kept from an earlier run in the same --work."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = wikitext.windows(args.text, args.model, "valid", args.windows)
    stem = args.model.replace("/", "--")
    files = {"float": args.work / f"{stem}.gguf"}
    files |= {kind: args.work / f"{stem}-{args.windows}-{kind}.gguf" for kind in THEIRS}
    if not all(file.exists() for file in files.values()):
        imatrix = args.work / "imatrix.gguf"
        write_float(files["float"], model, tokenizer)
        write_imatrix(imatrix, importance_matrix(model, batches), model.config)
        for kind in THEIRS:
            quantize_file(args.llama_bin, files["float"], imatrix, files[kind], kind)
    if args.checkpoint:
        model = qsubclass.from_pretrained(args.checkpoint, torch.float32)
    else:
        # Our header has the same keys, and llama-quantize adds a few.
        size = min(tensor_bytes(files[kind]) for kind in THEIRS)
        config = qsubclass.gptq_auto(size=size, target="gguf")
        qsubclass.quantize_(model, config, calibration=batches)
    qsubclass.save_pretrained(model, args.work / "ours", "gguf", tokenizer=tokenizer)
    return files | {"qsubclass": args.work / "ours/model.gguf"}


def in_llama_cpp(python, files, windows, **job):
    """Each file's speeds; and its KL, if one of the files is named "float"."""
    job |= {"files": {name: str(file) for name, file in files.items()}}
    job |= {"windows": [ids[0].tolist() for ids in windows]}
    command = [python, Path(__file__).with_name("gguf_kl_peer.py")]
    done = subprocess.run(
        command, input=json.dumps(job), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise SystemExit(f"llama.cpp failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout)


def report(files, results):
    print(f"{'file':<11}{'bytes':>12}{'of tensors':>12}{'KL':>9}{'tokens/s':>10}  against Q4_0")
    for name, result in results.items():
        speeds = zip(result["speeds"], results["Q4_0"]["speeds"], strict=True)
        ratios = [speed / base for speed, base in speeds]
        print(
            f"{name:<11}{files[name].stat().st_size:>12,}{tensor_bytes(files[name]):>12,}"
            f"{result['kl']:>9.4f}{statistics.median(result['speeds']):>10.1f}  "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f})"
        )
    for kind in THEIRS:
        larger = files["qsubclass"].stat().st_size > files[kind].stat().st_size
        ratio = results["qsubclass"]["kl"] / results[kind]["kl"]
        print(f"Our KL is {ratio:.2f}× that of {kind}{', but our file is LARGER' * larger}.")
    ours = GgufFile(files["qsubclass"])
    sizes = dict.fromkeys(sorted(ours.types.values()), 0)
    for key, kind in ours.types.items():
        sizes[kind] += ours.entries[key].nbytes
    print("Our types:", ", ".join(f"{kind} {size / 2**20:.1f} MiB" for kind, size in sizes.items()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    wikitext.add_argument(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--llama-bin", required=True, help="a folder that holds llama-quantize")
    parser.add_argument("--llama-python", required=True, help="a Python with llama-cpp-python")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="our model, already quantized")
    parser.add_argument("--work", type=Path, help="a folder that keeps the files")
    parser.add_argument("--windows", type=int, default=32, help="calibration windows")
    parser.add_argument("--scored", type=int, default=SCORED_WINDOWS, help="scored windows")
    parser.add_argument("--rounds", type=int, default=9, help="of timing")
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each round")
    parser.add_argument("--threads", type=int, default=2, help="llama.cpp's")
    args = parser.parse_args()
    wikitext.require(args.text)
    with tempfile.TemporaryDirectory() as scratch:
        args.work = args.work or Path(scratch)
        args.work.mkdir(parents=True, exist_ok=True)
        files = make_files(args)
        scored = wikitext.windows(args.text, args.model, "test", args.scored)
        job = {key: getattr(args, key) for key in ("rounds", "tokens", "threads")}
        results = in_llama_cpp(args.llama_python, files, scored, **job)
        print(f"{args.model}, {args.scored} windows, {args.threads} threads")
        report(files, results)


if __name__ == "__main__":
    main()
