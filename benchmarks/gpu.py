"""Tests and times the GPU code, in parts that each have a process and a time limit of their own.

    python benchmarks/gpu.py --all --out results      # at most 8 minutes; no network
    python benchmarks/gpu.py --parts decode quantize  # without time limits
    python benchmarks/gpu.py                          # every kernel
    python benchmarks/gpu.py --shapes 4096x11008 --rows 1 8 --cases marlin-g64 int8

Each line goes to the screen, and to `<out>/<part>.md`, as soon as it is there. A part that fails,
runs out of time or lacks a package says so, and the next one starts.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))  # the checkout need not be installed


class Part(NamedTuple):
    seconds: int
    """Its share of the 8 minutes. It also gets what earlier parts have left of theirs."""
    needs: tuple[str, ...] = ()


PARTS = {
    "groups": Part(65),
    "widths": Part(30),
    "types": Part(35),
    "experts": Part(35),
    "quantize": Part(35),
    "decode": Part(110, ("transformers",)),
    "generate-tests": Part(60, ("pytest", "hypothesis", "transformers")),
    "kernel-tests": Part(70, ("pytest", "hypothesis")),
    "humming": Part(30, ("humming",)),
}
TESTS = {  # the least tried code first
    "generate-tests": ["generation/test_graph_generate.py"],
    "kernel-tests": [
        "kernels/test_triton_wide.py",
        "kernels/test_rounding.py",
        "kernels/test_triton_many_weights.py",
        "compiler/test_cuda_graphs.py",
        "kernels/test_cuda.py",
        "kernels/test_triton_kernels.py",
    ],
}
DECODING_ROWS = [1, 8, 16, 32, 64, 128]


def run_part(name: str, toy: bool) -> None:
    """In this process. `toy` checks the script itself: tiny sizes, on the CPU."""
    if name in TESTS:
        import pytest

        paths = [str(ROOT / "tests" / path) for path in TESTS[name]]
        options = ["-v", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider"]
        sys.exit(pytest.main([*options, *paths]))

    import gpu_llama
    import gpu_products as products
    import torch

    device, shape = ("cpu", "128x256") if toy else ("cuda", "8192x8192")
    print(describe(device))
    torch.manual_seed(0)
    if name in ("decode", "quantize"):
        getattr(gpu_llama, name)(gpu_llama.TOY if toy else gpu_llama.Shapes(), device)
        return
    with torch.no_grad(), torch.device(device):
        if name == "groups":
            peers = [] if toy else ["pytorch-int4-g64-bf16"]
            products.table(shape, DECODING_ROWS, ["marlin-g64", *peers])
            products.table(shape, [1, 16], ["marlin"])
        elif name == "humming":
            products.table(shape, DECODING_ROWS, ["marlin-g64", "humming-g64"])
        elif name == "widths":
            products.table(shape, [1, 16], [f"auto-{bits}bit-g64" for bits in (4, 3, 2, 5, 6)])
        elif name == "types":
            products.table(shape, [1, 16], ["bell4-rotated", "nvfp4", "q4_k", "fp8"])
            products.table(shape, [512], ["fp8-inputs"])
        else:
            products.experts(64 if toy else 2048)


def describe(device: str) -> str:
    import torch

    if device == "cpu":
        return f"Toy sizes on the CPU, torch {torch.__version__}: the times mean nothing"
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def supervise(name: str, limit: float | None, toy: bool, out: Path | None) -> str:
    """Run a part in a new process, copy its lines, and say how it ended."""
    if missing := [package for package in PARTS[name].needs if find_spec(package) is None]:
        return f"skipped: needs {', '.join(missing)}"
    command = [sys.executable, "-u", __file__, "--in-process", name, *["--toy"] * toy]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        open(out / f"{name}.md" if out else os.devnull, "w", buffering=1) as file,
        subprocess.Popen(command, **pipes, errors="replace", start_new_session=True) as child,
    ):

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the compilers that it started

        start, timer = time.monotonic(), threading.Timer(limit or 1e6, stop)
        timer.start()
        try:
            for line in child.stdout:
                print(line, end="", flush=True)
                file.write(line)
            child.wait()
        finally:
            timer.cancel()
            stop()
    took = time.monotonic() - start
    if limit is not None and took >= limit:
        return f"stopped at its limit of {limit:.0f} s"
    return f"{'failed' if child.returncode else 'done'} in {took:.0f} s"


def run_parts(names: list[str], limited: bool, toy: bool, out: Path | None) -> None:
    if out:
        out.mkdir(parents=True, exist_ok=True)
    deadline, summary = time.monotonic(), ""
    for name in names:
        print(f"\n## {name}\n", flush=True)
        deadline += PARTS[name].seconds
        limit = max(1.0, deadline - time.monotonic()) if limited else None
        summary += f"- {name}: {supervise(name, limit, toy, out)}\n"
        if out:
            (out / "summary.md").write_text(summary)
    print(f"\n{summary}", end="")
    sys.exit(": failed" in summary)


def every_kernel(shapes: list[str] | None, rows: list[int], cases: list[str] | None) -> None:
    import gpu_products as products
    import torch

    if unknown := set(cases or ()) - products.CASES.keys():
        sys.exit(f"Unknown cases: {', '.join(unknown)}. Choose from {', '.join(products.CASES)}.")
    installed = [name for name in products.CASES if "humming" not in name or find_spec("humming")]
    print(describe("cuda"))
    if not shapes:
        products.host_costs()
    with torch.no_grad(), torch.device("cuda"):
        for shape in shapes or ["8192x8192"]:
            products.table(shape, rows, cases or installed)
        for shape in [] if shapes else products.MODEL_SHAPES:
            products.table(shape, rows, products.MODEL_CASES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--all", action="store_true", help="every part, within 8 minutes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="these parts")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where each part's lines go")
    parser.add_argument("--toy", action="store_true", help="the parts at tiny sizes, on the CPU")
    parser.add_argument("--shapes", nargs="+", metavar="NxK", help="outputs x inputs")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 32, 128, 512, 1024, 4096])
    parser.add_argument("--cases", nargs="+", help="names from CASES in gpu_products.py")
    parser.add_argument("--in-process", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_process:
        run_part(args.in_process, args.toy)
    elif args.all or args.parts:
        run_parts(args.parts or list(PARTS), args.all, args.toy, args.out)
    elif args.out or args.toy:
        parser.error("--out and --toy go with --all or --parts")
    else:
        every_kernel(args.shapes, args.rows, args.cases)


if __name__ == "__main__":
    main()
