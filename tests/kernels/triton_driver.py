"""Calls the Triton backend. Apart from the tests, so that the interpreter's process can load it."""

import os
from unittest import mock

import torch


def use_interpreter():
    """Must run before Triton is imported, and so in a process of its own."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)


def every_candidate(device, layout, *arguments):
    """The op's results on `device`: one for each way that the autotuner could choose."""
    import qsubclass.kernels.triton as backend

    arguments = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
    results, count = [], 1

    def next_in_turn(key, candidates, run, device):
        nonlocal count
        count = len(candidates())
        return candidates()[len(results)]

    with mock.patch.object(backend.products, "fastest", next_in_turn):
        while len(results) < count:
            results.append(getattr(backend, f"{layout}_linear")(*arguments).cpu())
    return results


def in_slabs(slab_bytes, *arguments):
    """`every_candidate`, dequantizing at most `slab_bytes` at a time."""
    with mock.patch("qsubclass.kernels.triton.products._SLAB_BYTES", slab_bytes):
        return every_candidate(*arguments)


def on_used_memory(device, layout, *arguments):
    """The default candidate's results when new int64 memory holds different kinds of garbage.

    The last is what the call before it left there.
    """
    import qsubclass.kernels.triton as backend

    arguments = [a.to(device) if isinstance(a, torch.Tensor) else a for a in arguments]
    memory = torch.empty(1 << 20, dtype=torch.int64, device=device)
    new_empty, results, uses = torch.Tensor.new_empty, [], []

    def recycled(self, size, **options):
        if options.get("dtype") != torch.int64:
            return new_empty(self, size, **options).fill_(99)
        uses.append(size)
        return memory[:size]

    for spoil in (memory.zero_, lambda: memory.fill_(-1), memory.random_, lambda: None):
        spoil()
        with (
            mock.patch.object(torch.Tensor, "new_empty", recycled),
            mock.patch.object(backend.products, "fastest", lambda _, options, *__: options()[0]),
        ):
            results.append(getattr(backend, f"{layout}_linear")(*arguments).cpu())
    assert uses, "this shape did not split k"
    return results
