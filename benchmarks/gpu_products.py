"""The products that `gpu.py` times: on the default device, beside half precision and the peers.

A time is the median replay of a CUDA graph, divided by its number of calls. The calls cycle
through enough copies of the weight that none is in the L2 cache. Every result is checked first.
"""

import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsubclass import (
    AffineQuantizedTensor,
    Int8PerChannelLayout,
    MarlinLayout,
    PlainLayout,
    TensorCoreTiledLayout,
    rounding,
)
from qsubclass.affine import Affine
from qsubclass.layouts import Layout


class Case(NamedTuple):
    layout: Layout | None
    bits: int = 4
    group_size: int = 128
    dtype: torch.dtype = torch.float16
    symmetric: bool = True
    activations: str | None = None
    type: str | None = None
    rotate: bool = False


CASES = {
    "marlin": Case(MarlinLayout()),
    "marlin-g64": Case(MarlinLayout(), group_size=64),
    "marlin-g64-bf16": Case(MarlinLayout(), group_size=64, dtype=torch.bfloat16),
    "marlin-zeros": Case(MarlinLayout(), symmetric=False),
    "marlin-8bit": Case(MarlinLayout(), bits=8),
    "marlin-float32": Case(MarlinLayout(), dtype=torch.float32),
    "tiled-bf16": Case(TensorCoreTiledLayout(), dtype=torch.bfloat16),
    "pytorch-int4-bf16": Case(TensorCoreTiledLayout(), dtype=torch.bfloat16),
    "pytorch-int4-g64-bf16": Case(TensorCoreTiledLayout(), group_size=64, dtype=torch.bfloat16),
    "humming-g64": Case(MarlinLayout(), group_size=64),
    **{f"auto-{bits}bit-g64": Case(None, bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
    "bell4-rotated": Case(None, type="bell4", rotate=True),
    **{name: Case(None, type=name) for name in ("nvfp4", "q4_k", "fp8")},
    "fp8-inputs": Case(None, activations="fp8", type="fp8"),
    "plain-2bit": Case(PlainLayout(), bits=2),
    "plain-3bit": Case(PlainLayout(), bits=3),
    "plain-4bit": Case(PlainLayout()),
    "int8": Case(Int8PerChannelLayout(), 8, -1),
    "w8a8": Case(Int8PerChannelLayout(), 8, -1, activations="int8"),
    "w8a8-static": Case(Int8PerChannelLayout(), 8, -1, activations="int8_static"),
}
MODEL_SHAPES = ["4096x4096", "14336x4096", "4096x14336", "576x1536"]
MODEL_CASES = ["marlin-g64", "pytorch-int4-bf16", "int8", "w8a8"]

Product = Callable[[Tensor, Any], Tensor]


def random_affine(case: Case, n: int, k: int) -> Affine:
    shape = (n, 1 if case.group_size == -1 else -(-k // case.group_size))
    codes = torch.randint(2**case.bits, (n, k), dtype=torch.uint8)
    scales = ((torch.rand(shape) + 0.5) / 2**case.bits / 8).bfloat16().float()
    zeros = None if case.symmetric else torch.randint(2**case.bits, shape, dtype=torch.uint8)
    return Affine.of(codes, scales, zeros, case.bits, case.group_size)


def random_weight(case: Case, n: int, k: int) -> AffineQuantizedTensor:
    if case.type:
        config = rounding(case.type, rotate=case.rotate, activations=case.activations)
        return AffineQuantizedTensor.from_float(torch.randn(n, k, dtype=case.dtype) / 50, config)
    return AffineQuantizedTensor.from_affine(
        random_affine(case, n, k),
        dtype=case.dtype,
        layout=case.layout,
        activations=case.activations,
        input_grid=torch.tensor([0.035, 3.0]) if case.activations == "int8_static" else None,
    )


def pytorch_int4(x: Tensor, w: AffineQuantizedTensor) -> Tensor:
    return torch._weight_int4pack_mm(x, w.parts.codes, w.spec.scheme.group_size, w.parts.scales)


def humming_layer(w: AffineQuantizedTensor) -> Any:
    """Humming's layer, which rounds the same values again on a grid of its own."""
    from humming.layer import HummingLayer

    (n, k), (bits, group_size, *_) = w.shape, w.spec.scheme
    config = {"dtype": f"int{bits}", "group_size": group_size}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=w.dtype).cuda()
    layer.load_from_unquantized(w.dequantize())
    layer.transform()
    return layer


def copies(weight: Tensor) -> list[Tensor]:
    cache = torch.cuda.get_device_properties().L2_cache_size if weight.is_cuda else 0
    return [weight.clone() for _ in range(min(400, max(4, 4 * cache // weight.nbytes + 1)))]


def microseconds(product: Product, x: Tensor, weights: Sequence[Any]) -> float:
    def cycle() -> None:
        for weight in weights:
            product(x, weight)

    if not x.is_cuda:
        return timeit.timeit(cycle, number=1) * 1e6 / len(weights)
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(cycle, return_mode="median") * 1e3 / len(weights)


def check(name: str, result: Tensor, expected: Tensor, tolerance: float = 0.02) -> None:
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    assert error < tolerance, f"{name} is wrong at {len(result)} rows: relative error {error:.3g}"


def table(shape: str, rows: Sequence[int], names: Sequence[str]) -> None:
    """Microseconds, and the speed-up over `F.linear` in the case's dtype, timed just before it."""
    n, k = map(int, shape.split("x"))
    print(f"\n| {n} × {k} | " + " | ".join(map(str, rows)) + f" | GB/s at {rows[0]} |")
    print("|---" * (len(rows) + 2) + "|")
    for name in names:
        case = CASES[name]
        product: Product = pytorch_int4 if name.startswith("pytorch") else F.linear
        weights = copies(random_weight(case, n, k))
        dense, size, tolerance = copies(weights[0].dequantize()), weights[0].nbytes, 0.02
        tolerance = 0.05 if case.activations == "fp8" else tolerance
        if name.startswith("humming"):
            weights, tolerance = list(map(humming_layer, weights)), 0.2
            product = lambda x, layer: layer(x)  # noqa: E731
        theirs, ours = [], []
        for m in rows:
            x = torch.randn(m, k, dtype=case.dtype)
            check(name, product(x, weights[0]), F.linear(x, dense[0]), tolerance)
            theirs.append(microseconds(F.linear, x, dense))
            ours.append(microseconds(product, x, weights))
        if name == names[0]:
            print_row(str(case.dtype), [f"{t:.1f}" for t in theirs], dense[0].nbytes / theirs[0])
        cells = [f"{t:.1f} ({base / t:.2f}×)" for base, t in zip(theirs, ours, strict=True)]
        print_row(name, cells, size / ours[0])


def print_row(name: str, cells: list[str], bytes_per_microsecond: float) -> None:
    print(f"| {name} | {' | '.join(cells)} | {bytes_per_microsecond / 1e3:.0f} |", flush=True)


def experts(width: int, count: int = 64, active: int = 8) -> None:
    """Square int4 experts in groups of 64, beside bf16 `_grouped_mm`, on 16 random routings."""
    affines = [random_affine(CASES["auto-4bit-g64"], width, width) for _ in range(count)]
    packed = AffineQuantizedTensor.from_affine(affines, dtype=torch.bfloat16)
    dense = torch.stack([affine.dequantize(torch.bfloat16) for affine in affines])
    stacks = [[w.clone().mT for _ in range(4)] for w in (packed, dense)]

    def product(x: Tensor, routed: tuple[Tensor, Tensor]) -> Tensor:
        return torch._grouped_mm(x, routed[0], offs=routed[1])

    print(f"\n| Tokens; {active} of {count} experts of {width} × {width} | int4, µs | bf16, µs |")
    print("|---|---|---|")
    for tokens in (1, 4, 16):
        x = torch.randn(tokens * active, width, dtype=torch.bfloat16)
        choices = torch.rand(16, tokens, count).topk(active).indices.flatten(1)
        ends = [chosen.bincount(minlength=count).cumsum(0).int() for chosen in choices]
        calls = [list(zip(4 * stack, ends, strict=True)) for stack in stacks]
        check("experts", product(x, calls[0][0]), product(x, calls[1][0]))
        ours, theirs = (microseconds(product, x, routed) for routed in calls)
        print(f"| {tokens} | {ours:.1f} ({theirs / ours:.2f}×) | {theirs:.1f} |")


@torch.no_grad()
def host_costs() -> None:
    """What the CPU spends on a call outside a CUDA graph, on a weight too small to matter."""
    with torch.device("cuda"):  # left before the timing, as it adds to every call
        x = torch.randn(1, 1024, dtype=torch.float16)
        weights = {name: random_weight(CASES[name], 384, 1024) for name in ("marlin", "w8a8")}
    print("\n| Eager, 1 row | First call, s | Later calls, µs |\n|---|---|---|")
    for name, weight in {"torch.float16": weights["marlin"].dequantize(), **weights}.items():
        seconds = []
        for calls in (1, 2000):
            start = time.perf_counter()
            for _ in range(calls):
                F.linear(x, weight)
            torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / calls)
        print(f"| {name} | {seconds[0]:.2f} | {seconds[1] * 1e6:.0f} |")
