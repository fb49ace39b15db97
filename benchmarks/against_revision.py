"""Times this checkout beside another revision of it, in one run.

    python benchmarks/against_revision.py REVISION [--work row calibration]

The two take turns, each in a process of its own, and each figure is the fastest turn.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def one_row() -> dict[str, float]:
    """Exact int4 on one float32 row, cycling through 128 MiB of weights."""
    import torch

    from qsubclass import AffineQuantizedTensor, int4_weight_only

    seconds = {}
    for n, k in [(576, 576), (960, 2560), (2048, 2048)]:
        weight = AffineQuantizedTensor.from_float(torch.randn(n, k), int4_weight_only(64))
        copies, x, times = [weight.clone() for _ in range(2**28 // (n * k))], torch.randn(1, k), []
        for _ in range(100):
            start = time.perf_counter()
            for copy in copies:
                torch.nn.functional.linear(x, copy)
            times.append((time.perf_counter() - start) / len(copies))
        seconds[f"one row, {n} x {k}"] = statistics.median(times)
    return seconds


def calibration() -> dict[str, float]:
    """`gptq_int4()` on the first 6 blocks of SmolLM2-135M, with 8 sequences of 512 tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    from qsubclass import gptq_int4, quantize_

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=6)
    batches = torch.randint(40_000, (8, 1, 512), generator=torch.Generator().manual_seed(0))
    return {"calibration": quantize_(model, gptq_int4(), calibration=list(batches)).seconds}


WORK = {"row": one_row, "calibration": calibration}


def turn(source: Path, work: str) -> dict[str, float]:
    command = [sys.executable, __file__, "", "--here", work]
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision")
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--here", choices=WORK, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(json.dumps(WORK[args.here]()))
        return
    times: dict[str, dict[Path, list[float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.revision, "qsubclass"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for work, _, source in itertools.product(
            args.work, range(args.turns), (Path(folder), ROOT)
        ):
            for name, seconds in turn(source, work).items():
                times.setdefault(name, {}).setdefault(source, []).append(seconds)
    print(f"| Work | {args.revision}, ms | This checkout, ms | Ratio |\n|---|---|---|---|")
    for name, by_source in times.items():
        theirs, ours = map(min, by_source.values())
        print(f"| {name} | {theirs * 1e3:.5g} | {ours * 1e3:.5g} | {ours / theirs:.3f} |")


if __name__ == "__main__":
    main()
