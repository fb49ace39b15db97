"""Decoding on a GPU: each step after the prompt is one replay of a CUDA graph.

A graph holds addresses, and nothing checks them as it runs. So each call of `generate` compares the
model's settings, and where its weights lie, with those that the kept graph was captured for.
"""

import copy
import gc
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsubclass.diagnostics import first_line, warn_once
from qsubclass.generation import upstream
from qsubclass.generation.blocks import needs_python, twin_of
from qsubclass.generation.fingerprint import state_of
from qsubclass.generation.loop import Steps, cache_in, has_plain_steps
from qsubclass.generation.static import StaticStep, batch_of, with_own_state
from qsubclass.generation.weights import named_weights
from qsubclass.kernels import proof

_LEAST_ROOM, _LARGEST_GROWTH = 256, 4096
_MOST_WASTE = 4  # a far larger cache is not used again: it holds memory, and is cleared whole
_TOLERANCE = 0.05
_RECOMPILE_LIMIT = 1024  # Dynamo's 8 would be used up by blocks of different widths


class _Captured(NamedTuple):
    state: Hashable
    step: StaticStep
    replay: Callable[[], Tensor]


class Graphs:
    """Keeps a model's last graph, with its cache, between calls of `generate`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held through a call: a capture must not meet another thread's step."""
        self.idle: _Captured | None = None
        self.failed: Hashable = None
        """The state in which the model could not be compiled"""

    def steps(self, model: Any, inputs: dict[str, Any]) -> Steps:
        return _GraphSteps(model, inputs, self)


class _GraphSteps(Steps):
    """The caller's cache is copied in before the first step, and gets the new tokens at the end."""

    compiled_in_any_loop = False

    def __init__(self, model: Any, inputs: dict[str, Any], graphs: Graphs) -> None:
        super().__init__(model, inputs)
        self._graphs, self._eager = graphs, False
        self._state: Hashable = None
        self._captured: _Captured | None = None
        self._taken = self._room = 0

    def __call__(self, tokens: Tensor, last_only: bool = False) -> Tensor:
        if self._taken == self._room and not self._eager:
            self.close()
            self._start()
        if self._captured is None:
            return super().__call__(tokens)
        _, step, replay = self._captured
        step.tokens.copy_(tokens)
        logits = replay()
        step.advance()
        self._taken += 1
        return logits

    def close(self) -> None:
        if self._captured is not None:
            self._captured.step.unload(self.inputs, self._taken)
            if self._taken:
                self.advance(self._taken)
            self._graphs.idle, self._captured, self._taken = self._captured, None, 0

    def _start(self) -> None:
        self._state = _state(self.model)
        if self._state == self._graphs.failed:
            self._eager = True
            return
        length = int(cache_in(self.inputs)[1].get_seq_length())
        capacity = capacity_for(length)
        try:
            self._captured = self._reused(capacity) or self._new(capacity)
        except Exception as error:  # any model's code runs here, and may fail in any way
            warn_once(
                f"{type(self.model).__name__} cannot be compiled for a CUDA graph "
                f"({first_line(error)}), so generate runs uncompiled."
            )
            self._eager = True
            if not isinstance(error, torch.OutOfMemoryError):
                self._graphs.failed = self._state
        else:
            self._room = self._captured.step.capacity - length

    def _reused(self, capacity: int) -> _Captured | None:
        """The kept graph, if it fits. If not, its memory is free before a new one needs any."""
        kept, self._graphs.idle = self._graphs.idle, None
        if kept is None or kept.state != self._state:
            return None
        batch = batch_of(cache_in(self.inputs)[1])
        if kept.step.batch != batch or not capacity <= kept.step.capacity <= _MOST_WASTE * capacity:
            return None
        kept.step.load(self.inputs)
        return kept

    def _new(self, capacity: int) -> _Captured:
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            step = StaticStep(self.model, self.inputs, capacity)

            def run() -> Tensor:
                with torch.inference_mode(False), torch.no_grad(), _many_compilations():
                    return step()

            def first(how: Callable[[], Tensor]) -> Tensor:
                step.load(self.inputs)
                return how()

            first(run)  # uncompiled: it finds each block's layer, and tunes our kernels
            logits = first(run).clone()  # which compiles, and tunes Inductor's
            self._check(logits, step.tokens)
            replay = capture(run, step.tokens.device)
            proven = proof.passes("A CUDA graph", partial(first, replay), logits)
            step.load(self.inputs)
            return _Captured(self._state, step, replay if proven else run)

    def _check(self, logits: Tensor, tokens: Tensor) -> None:
        """Raise unless the model's own step gives these logits. It gets a cache of its own."""
        name, cache = cache_in(self.inputs)
        spare = copy.copy(cache)
        spare.layers = list(map(with_own_state, cache.layers))
        expected = Steps(twin_of(self.model), self.inputs | {name: spare})(tokens).float()
        if not (logits - expected).norm() <= _TOLERANCE * expected.norm():
            raise NotImplementedError("its compiled step gives other results")


def capacity_for(length: int) -> int:
    """Room for more than `length` tokens: a power of two at first, and then equal steps."""
    if length >= _LARGEST_GROWTH:
        return (length // _LARGEST_GROWTH + 1) * _LARGEST_GROWTH
    return max(_LEAST_ROOM, 1 << length.bit_length())


def capture(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A function that repeats `run`'s kernels, into the same result; or else `run` itself."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            waits = _waits_for_gpu(run)
        torch.cuda.synchronize()
        if waits:
            warn_once(
                "This model's step reads from the GPU, or copies to it, which a CUDA graph cannot "
                "hold, so its compiled blocks are launched from Python. The results are right, "
                "but slower."
            )
            return run
        gc.collect()  # a dropped model's graph must not be destroyed in the middle of this one
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _waits_for_gpu(run: Callable[[], Tensor]) -> bool:
    """Found by a trial, since a capture that fails leaves CUDA's random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False


def graph_obstacle(model: Any) -> str | None:
    """What about this model keeps its steps out of a graph."""
    positioned = "position_ids" in inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder or not positioned or not has_plain_steps(model):
        return f"{type(model).__name__}, whose steps take more than a token"
    if not upstream.takes_static_cache(model):
        return f"{type(model).__name__} with its attention, which takes no static cache"
    weights = list(model.parameters())
    if any(w.device != weights[0].device or hasattr(w, "device_mesh") for w in weights):
        return "a model on several devices"
    return f"a model with {why}" if (why := needs_python(model)) else None


def _state(model: Any) -> Hashable:
    """Equal as long as a graph of the model's step stays right. Values may change in place."""
    loose = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    tensors = (*named_weights(model).values(), *loose)
    return state_of([*model.children(), model.config]), tuple(map(_place, tensors))


def _place(tensor: Tensor) -> Hashable:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized weight, ours or another library's
        return tuple(_place(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.data_ptr(), tensor.stride()


def _many_compilations() -> Any:
    return torch._dynamo.config.patch(
        recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT
    )
