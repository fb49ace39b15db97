"""Times a step of the tutorial's hand-written decoder under each way to compile it.

python benchmarks/compile_step.py [--width 256] [--layers 8]
"""

import argparse
import functools
import runpy
import time
from pathlib import Path

import torch
from cpu_products import measure

import qsubclass

TUTORIAL = Path(__file__).parents[1] / "tutorials" / "08_hand_written_decoder.py"
WAYS = {"torch.compile": {}, 'backend="qsubclass"': {"backend": "qsubclass"}}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    model = runpy.run_path(str(TUTORIAL))["Decoder"](4000, args.width, args.layers)
    qsubclass.quantize_(model.setup_caches(1024).eval(), qsubclass.int4_weight_only())
    inputs = torch.tensor([[3]]), torch.tensor([100])
    steps, waits = {"eager": model}, {}
    steps |= {name: torch.compile(model, fullgraph=True, **how) for name, how in WAYS.items()}
    for name, step in steps.items():
        start = time.perf_counter()
        torch.testing.assert_close(step(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
        waits[name] = time.perf_counter() - start
    times = measure({name: functools.partial(step, *inputs) for name, step in steps.items()}, 15)
    print("| Way | Step, ms | First call, s |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1e3:.2f} | {waits[name]:.0f} |")


if __name__ == "__main__":
    main()
