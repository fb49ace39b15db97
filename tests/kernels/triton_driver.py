"""Calls the Triton backend. Apart from the tests, so that the interpreter's process can load it."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
from packaging.version import Version


def interpreter():
    """A pool of one process, in which Triton's kernels run on the CPU."""
    old_triton = Version(pytest.importorskip("triton").__version__) < Version("3.7")
    if old_triton and Version(numpy.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter cannot run loops on this NumPy")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_interpreter)


def _use_interpreter():
    """Must run before Triton is imported, and so in a process of its own."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)


def every_candidate(device, layout, *arguments):
    """The op's results on `device`: one for each way that the autotuner could choose."""
    import qsubclass.kernels.triton as backend

    return _in_turn(backend.products, getattr(backend, f"{layout}_linear"), device, arguments)


def every_candidate_of(module, function, device, *arguments):
    """The same for a function in one of the backend's modules."""
    module = importlib.import_module(f"qsubclass.kernels.triton.{module}")
    return _in_turn(module, getattr(module, function), device, arguments)


def every_candidate_by_name(device, function, *arguments):
    """The same for any of the backend's own functions."""
    import qsubclass.kernels.triton as backend

    tuned = backend.experts if "grouped" in function else backend.products
    return _in_turn(tuned, getattr(backend, function), device, arguments)


def _in_turn(tuned_module, function, device, arguments):
    arguments = _moved(list(arguments), device)
    results, count = [], 1

    def next_in_turn(key, candidates, run, device):
        nonlocal count
        count = len(candidates())
        return candidates()[len(results)]

    def spoiled(self, *size, **options):
        """Or a result could be left over from the last candidate."""
        return new_empty(self, *size, **options).fill_(99)

    new_empty = torch.Tensor.new_empty
    with (
        mock.patch.object(tuned_module, "fastest", next_in_turn),
        mock.patch.object(torch.Tensor, "new_empty", spoiled),
    ):
        while len(results) < count:
            results.append(_moved(function(*arguments), "cpu"))
    return results


def _moved(value, device):
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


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
