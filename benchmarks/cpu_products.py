"""Times the CPU kernels beside float32 `mm` and onnxruntime's MatMulNBits, in one run.

    python benchmarks/cpu_products.py [--shapes 4096x4096] [--rows 1 16] [--dtype bfloat16]

Every engine cycles through more weights than the cache holds, as a model does. Engines take turns
in short rounds, so drift hits all alike, and each figure is the median round. Our times include
the Python call; onnxruntime's do not, since it runs all its weights as one graph.

GB/s is for the fewest rows. Bandwidth is torch's fastest sum in the same rounds, which a kernel
that prefetches can exceed. Error is relative, against float64 on the dequantized weight. With int8
inputs, ours is on the rounded inputs; onnxruntime's (level 4) includes that rounding. The peers
stay in float32, but for the mm that `--dtype bfloat16` adds. They keep their own kernels whatever
QSUBCLASS_CPU_PATH is. A small layer at one row waits several microseconds on Python and on
starting the threads.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx
import onnxruntime
import torch
from torch import Tensor

from qsubclass.affine import Affine, round_activations, round_to_nearest
from qsubclass.kernels import cpu
from qsubclass.layouts.base import Layout
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.int8 import Int8PerChannelLayout
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.layouts.plain import PlainLayout
from qsubclass.layouts.tiled import TensorCoreTiledLayout

GROUP = 64
# N x K: a square layer, Llama-3.2-1B's down_proj, and SmolLM2-360M's up_proj and down_proj.
SHAPES = ["4096x4096", "2048x8192", "2560x960", "960x2560"]
MM, ORT_EXACT, ORT_INT8 = "float32 mm", "onnxruntime level 1", "onnxruntime level 4"
CAST = "bfloat16 mm"

KERNELS = {  # layout, bits, group size, int8 inputs
    "int4": (CpuBlockedLayout(), 4, GROUP, False),
    "int4, int8 inputs": (CpuBlockedLayout(), 4, GROUP, True),
    "int3": (CpuBlockedLayout(), 3, GROUP, False),
    "int2": (CpuBlockedLayout(), 2, GROUP, False),
    "int4 plain": (PlainLayout(), 4, GROUP, False),
    "int4 tiled": (TensorCoreTiledLayout(), 4, GROUP, False),
    "int4 Marlin": (MarlinLayout(), 4, GROUP, False),
    "int8": (Int8PerChannelLayout(), 8, -1, False),
    "W8A8": (Int8PerChannelLayout(), 8, -1, True),
}
PAIRS = [  # ours, and a peer to compare it with
    ("int4", MM),
    ("int4", CAST),
    ("int4", ORT_EXACT),
    ("int4, int8 inputs", ORT_INT8),
    ("int4 tiled", MM),
    ("int4 Marlin", MM),
    ("int8", MM),
    ("W8A8", MM),
]


@dataclass
class Engine:
    """`run(x)` makes `calls` products, each with the next weight, and returns the last."""

    run: Callable[[Tensor], Tensor]
    calls: int
    weight_bytes: int
    reference: Callable[[Tensor], Tensor]


@dataclass
class Timing:
    seconds: dict[str, float]
    bandwidth: float


def reference(affine: Affine, int8_inputs: bool = False) -> Callable[[Tensor], Tensor]:
    def product(x: Tensor) -> Tensor:
        inputs = round_activations(x, affine.group_size) if int8_inputs else x
        return inputs.double() @ affine.dequantize(torch.float64).T

    return product


def float_engine(affine: Affine, cycle_bytes: int, dtype: torch.dtype = torch.float32) -> Engine:
    weight = affine.dequantize(dtype)
    copies = itertools.cycle([weight.clone().T for _ in range(cycle_bytes // weight.nbytes + 1)])
    return Engine(
        lambda x: torch.mm(x.to(dtype), next(copies)), 1, weight.nbytes, reference(affine)
    )


def our_engine(layout: Layout, affine: Affine, int8_inputs: bool, cycle_bytes: int) -> Engine:
    codes, scales, _ = layout.pack(affine)
    size = codes.nbytes + scales.nbytes
    rest = (None, None, None, len(affine.codes), affine.bits, affine.group_size, int8_inputs)
    copies = itertools.cycle(
        [(codes.clone(), scales.clone(), *rest) for _ in range(cycle_bytes // size + 1)]
    )
    op = layout.op
    return Engine(lambda x: op(x, *next(copies)), 1, size, reference(affine, int8_inputs))


def onnx_engine(affine: Affine, level: int, cycle_bytes: int) -> Engine:
    n, k = affine.codes.shape
    codes = (affine.codes[:, ::2] | affine.codes[:, 1::2] << 4).reshape(n, k // GROUP, GROUP // 2)
    scales = affine.scales.float().flatten()
    size = codes.nbytes + scales.nbytes
    count = cycle_bytes // size + 1
    options = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": level}
    nodes, weights = [], []
    for i in range(count):
        names = ["x", f"codes{i}", f"scales{i}"]
        nodes.append(
            onnx.helper.make_node(
                "MatMulNBits", names, [f"y{i}"], domain="com.microsoft", **options
            )
        )
        # It would keep a single copy of equal weights, and that would stay in the cache.
        distinct = codes.flatten().roll(i).view_as(codes), scales.roll(i)
        for tensor, name in zip(distinct, names[1:], strict=True):
            weights.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    x_info = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["m", k])
    y_info = onnx.helper.make_tensor_value_info("y0", onnx.TensorProto.FLOAT, ["m", n])
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(nodes, "cycle", [x_info], [y_info], weights)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Unoptimized, it runs every node, though only one is an output. Weights are still prepacked.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Its threads spin between nodes, but not into the next engine's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)

    def run(x: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": x.float().numpy()})[0])

    return Engine(run, count, size, reference(affine))


def seconds_per_run(run: Callable[[], object], duration: float) -> float:
    """The median run, which leaves out the first ones, while threads wake and find their cores."""
    time.sleep(0.02)  # lets the previous engine's threads stop spinning
    times, end = [], time.perf_counter() + duration
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds), runs.items()):
        times[name].append(seconds_per_run(run, 0.06))
    return {name: statistics.median(values) for name, values in times.items()}


def time_engines(engines: dict[str, Engine], x: Tensor, rounds: int, data: Tensor) -> Timing:
    """Plain reads of `data` take their turns too, since a shared host's bandwidth varies."""
    reads = {"sum": data.sum, "column sums": lambda: data.view(8, -1, 4096).sum((0, 1))}
    runs = {name: functools.partial(engine.run, x) for name, engine in engines.items()}
    times = measure(reads | runs, rounds)
    seconds = {name: times[name] / engine.calls for name, engine in engines.items()}
    return Timing(seconds, data.nbytes / min(times[name] for name in reads))


def build_engines(n: int, k: int, kernels: list[str], cycle_bytes: int) -> dict[str, Engine]:
    weight = torch.randn(n, k) / k**0.5
    int4 = round_to_nearest(weight, 4, GROUP)
    engines = {
        MM: float_engine(int4, cycle_bytes),
        ORT_EXACT: onnx_engine(int4, 1, cycle_bytes),
        ORT_INT8: onnx_engine(int4, 4, cycle_bytes),
    }
    for name in kernels:
        layout, bits, group_size, int8_inputs = KERNELS[name]
        affine = round_to_nearest(weight, bits, group_size)
        engines[name] = our_engine(layout, affine, int8_inputs, cycle_bytes)
    return engines


def error(engine: Engine, x: Tensor, row_counts: Iterable[int]) -> float:
    """The worst relative error against float64."""
    expected = engine.reference(x)
    return max(
        float((engine.run(x[:m]) - expected[:m]).norm() / expected[:m].norm()) for m in row_counts
    )


def report(shape: str, engines: dict[str, Engine], timings: dict[int, Timing], x: Tensor) -> None:
    fewest = timings[min(timings)]
    print(f"\n### {shape}\n\nA plain read ran at {fewest.bandwidth / 1e9:.1f} GB/s.\n")
    print("| Kernel |", *(f"{m}-row ms |" for m in timings), "GB/s | Of bandwidth | Error |")
    print("|---" * (len(timings) + 4) + "|")
    for name, engine in engines.items():
        speed = engine.weight_bytes / fewest.seconds[name]
        cells = [f"{timing.seconds[name] * 1e3:.3g}" for timing in timings.values()]
        cells += [f"{speed / 1e9:.1f}", f"{speed / fewest.bandwidth:.0%}"]
        print(f"| {name} | {' | '.join(cells)} | {error(engine, x, timings):.0e} |")

    print("\n| Speed-up | Over |", *(f"{m}-row |" for m in timings))
    print("|---" * (len(timings) + 2) + "|")
    for name, peer in PAIRS:
        if name in engines and peer in engines:
            cells = [f"{t.seconds[peer] / t.seconds[name]:.2f}" for t in timings.values()]
            print(f"| {name} | {peer} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="NxK, K a multiple of 64")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cycle-mib", type=int, default=128, help="several times the last cache")
    args = parser.parse_args()

    if not cpu.load():
        raise SystemExit("there are no CPU kernels to time")
    torch.manual_seed(0)
    data = torch.ones(args.cycle_mib << 18)
    print(
        f"{cpu.loaded_path()} path, {torch.get_num_threads()} threads, {args.dtype} input, torch "
        f"{torch.__version__}, onnxruntime {onnxruntime.__version__}"
    )
    for shape in args.shapes:
        n, k = map(int, shape.split("x"))
        engines = build_engines(n, k, args.kernels, args.cycle_mib << 20)
        if args.dtype == "bfloat16":
            cast = round_to_nearest(torch.randn(n, k) / k**0.5, 4, GROUP)
            engines[CAST] = float_engine(cast, args.cycle_mib << 20, torch.bfloat16)
        x = torch.randn(max(args.rows), k, dtype=getattr(torch, args.dtype))
        timings = {m: time_engines(engines, x[:m], args.rounds, data) for m in args.rows}
        report(shape, engines, timings, x)


if __name__ == "__main__":
    main()
