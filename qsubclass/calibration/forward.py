"""One forward of the model on a few batches, suspended whenever it needs an unsettled weight."""

import copy
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from greenlet import GreenletExit, getcurrent, greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qsubclass.calibration import tokens
from qsubclass.calibration.batches import Batch, copied
from qsubclass.calibration.multitensor import (
    LanesDiverge,
    MultiTensor,
    lane_count,
    lane_of,
    map_lanes,
    name_of,
    tensors_in,
)
from qsubclass.calibration.offload import OffloadBudget, Offloader
from qsubclass.calibration.sequences import advice
from qsubclass.calibration.settings import settings_kept
from qsubclass.calibration.state import Sandbox
from qsubclass.calibration.upstream import attention_body, pytree, view_base
from qsubclass.calibration.weights import MatrixId, Product, Weight, WeightTracker, result_dtype
from qsubclass.kernels import dense
from qsubclass.kernels.attention import attention

# Ops worth a trip to the work device, besides the products with tracked weights.
_HEAVY = {"scaled_dot_product_attention", "linear", "conv1d", "conv2d", "conv3d"}
_READS_NO_VALUES = {"__get__", "size", "dim", "view", "unsqueeze", "squeeze"}
_KEEPS_EVERY_LAYER = ("use_cache", "output_hidden_states", "output_attentions")


class Scheduler(Protocol):
    """What a forward needs from the pass that runs it."""

    model: nn.Module
    sandbox: Sandbox
    budget: OffloadBudget
    tracker: WeightTracker
    device: torch.device | None
    residual_writers: set[Weight]

    def must_wait(self, forward: "Forward", product: Product) -> bool: ...
    def cannot_wait(self, forward: "Forward", product: Product) -> None: ...
    def operand(self, forward: "Forward", matrix: MatrixId) -> Tensor: ...
    def can_end_at(self, tensor: Tensor) -> bool: ...


class Forward(TorchFunctionMode):
    """Batches of equal shapes that go through the model together, as MultiTensors.

    A reference forward runs the float model; any other runs it as quantized so far. A single batch
    runs on plain tensors, which no model can tell from an ordinary call.
    """

    def __init__(self, scheduler: Scheduler, batches: list[Batch], reference: bool) -> None:
        super().__init__()
        self.scheduler, self.batches, self.reference = scheduler, batches, reference
        self.waiting: list[Product] = []  # the product that it is suspended at, one a lane
        self.uses: Counter[MatrixId] = Counter()
        self.offloader = Offloader(scheduler.budget)
        self.overflow: tuple[Weight, int] | None = None  # the first output not finite; its batch
        self.diverged = False
        self._state = scheduler.sandbox.fork()
        self._greenlet = greenlet(self._call_model)
        self._deferred: tuple[Product, Tensor] | None = None  # a product, and its result
        self._factors: dict[Weight, float] = {}  # by which the model has rescaled these weights
        self._in_attention = False
        self._ended = False

    def advance(self) -> None:
        """Run until the next suspension. `waiting` is then empty if the forward has ended."""
        self.waiting = []
        self.offloader.restore()
        with self.scheduler.sandbox.entered(self._state), settings_kept():
            self._greenlet.switch()
        if self.waiting:
            self.offloader.offload()

    def close(self) -> None:
        """Unwind a suspended forward."""
        self._ended, self.waiting = True, []
        if self._greenlet:
            with self.scheduler.sandbox.entered(self._state), settings_kept():
                self._greenlet.throw()
        self._deferred = None
        self.offloader.restore()  # whatever outlived the forward, such as a tensor that a hook kept

    def _call_model(self) -> None:
        args, kwargs = self._inputs()
        torch.default_generator.manual_seed(self.batches[0].index)  # a reference draws the same
        try:
            with self:
                self.scheduler.model.get_submodule(self.batches[0].entry)(*args, **kwargs)
            if self._deferred is not None:
                self._finish_deferred(None, can_wait=True)
        except Exception as error:
            if len(self.batches) > 1:
                self.diverged = True  # each batch then runs alone, where a real fault recurs
            if self.diverged or self._ended:
                return
            note = f"In calibration batch {self.batches[0].index}"
            if hint := advice(self.scheduler.model, self.batches[0]):
                note += hint
            elif isinstance(error, TypeError):
                note += ", which is passed whole: drop any labels that the model does not take"
            if hasattr(error, "add_note"):  # from Python 3.11
                error.add_note(note)
            raise

    def _inputs(self) -> tuple[tuple, dict]:
        model, modules = self.scheduler.model, self.scheduler.sandbox.modules
        device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
        attentions = [module for module in modules if isinstance(module, nn.MultiheadAttention)]
        time_first = any(not attention.batch_first for attention in attentions)
        calls = []
        for batch in self.batches:
            args, kwargs = pytree.tree_map(_own_copy, copied((batch.args, batch.kwargs), device))
            if hasattr(model, "config"):
                kwargs |= {key: False for key in _KEEPS_EVERY_LAYER if kwargs.get(key)}
            tokens.tag_inputs(replace(batch, args=args, kwargs=kwargs).named(model), time_first)
            for tensor in tensors_in((args, kwargs)):
                self.offloader.track(tensor, [])
            calls.append((args, kwargs))
        if len(calls) == 1:
            return calls[0]
        joined: dict[int, MultiTensor] = {}  # a tensor that is passed twice stays one tensor

        def join(first: Any, *others: Any) -> Any:
            if not isinstance(first, Tensor):
                return first
            return joined.setdefault(id(first), MultiTensor([first, *others]))

        return pytree.tree_map(join, *calls)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if self.diverged or self._ended:
            raise GreenletExit
        self.scheduler.sandbox.before_reading((args, kwargs))
        try:
            return self._intercept(func, args, kwargs or {})
        except LanesDiverge:
            self.diverged = True  # remembered, since the model might catch any exception
            raise GreenletExit from None

    def _intercept(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        if self._deferred is not None and not _reads_no_values(func, args, kwargs):
            residual = _added_to(self._deferred[1], func, args, kwargs)
            self._finish_deferred(residual, _can_switch_in(func))
            self.scheduler.sandbox.before_reading((args, kwargs))  # others have run meanwhile
        if func is F.multi_head_attention_forward:
            return self._attention(args, kwargs)
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach  # the same, but writes to it are counted
        tracker = self.scheduler.tracker
        if func == Tensor.device.__get__:  # type: ignore[attr-defined]
            found = tracker.find(args[0])
            if found and found[0].read:  # a streamed weight must not say that it is on meta
                return found[0].device
        if product := tracker.product(func, args, kwargs):
            return self._multiply(product, _can_switch_in(func))
        if tracker.is_left_product(func, args, kwargs):
            with self:
                return F.linear(args[1].mT, args[0]).mT.contiguous()
        if func is F.linear and len(args) > 1 and self.scheduler.can_end_at(args[1]):
            self._ended = True
            raise GreenletExit
        if rescaling := tracker.rescaling(func, args, kwargs):
            # The weight is solved as it is stored, since the model will rescale the packed one too.
            weight, factor = rescaling
            self._factors[weight] = self._factors.get(weight, 1) * factor
            return args[0]
        self.scheduler.sandbox.before_op(func, args)
        result = map_lanes(func, args, kwargs, partial(self._call, func))
        tracker.record(func, args, kwargs, result)
        return result

    def _call(self, func: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """One op on one lane."""
        inputs = list(tensors_in((args, kwargs)))
        device = self.scheduler.device
        is_heavy = device is not None and name_of(func) in _HEAVY
        is_attention = func is F.scaled_dot_product_attention and not torch.is_grad_enabled()
        run = attention if is_attention else func
        if is_heavy and all(type(tensor) in (Tensor, nn.Parameter) for tensor in inputs):
            moved = pytree.tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
            result = run(*moved[0], **moved[1]).to(inputs[0].device)
        else:
            result = run(*args, **kwargs)
        tokens.propagate(func, args, kwargs, result, tag_swaps=not self._in_attention)
        for output in tensors_in(result):
            if tokens.origin_of(output) is not None:
                self.offloader.track(output, inputs)
        return result

    def _attention(self, args: tuple, kwargs: dict) -> Any:
        """Step into nn.MultiheadAttention's function, which would hide its projections."""
        self._in_attention = True
        try:
            with self:
                return attention_body()(*args, **kwargs)
        finally:
            self._in_attention = False

    def _multiply(self, product: Product, can_wait: bool) -> Tensor:
        self.uses.update(product.matrices)
        if not self.scheduler.must_wait(self, product):
            return self._each_lane(product, self._multiplier(product))
        if not self._defers(product):
            self._wait(product, can_wait)
            return self._each_lane(product, self._multiplier(product))
        # Wait at the next op instead. It shows whether the result is added to a residual, whose
        # error the weight can then repair. Reference forwards go first and find out; the others
        # defer only where those did, and fill in their result after the wait.
        if self.reference:
            result = self._each_lane(product, self._multiplier(product))
        else:
            n = product.weight.matrix(0).shape[0]
            result = self._each_lane(product, lambda p, _: p.x.new_empty(*p.x.shape[:-1], n))
        self._deferred = (product, result)
        return result

    def _defers(self, product: Product) -> bool:
        n, k = product.weight.matrix(0).shape
        return (
            (self.reference or product.weight in self.scheduler.residual_writers)
            and product.weight.parts == 1
            and not product.per_expert
            and self._factors.get(product.weight, 1) == 1
            and n <= k  # what widens is not added to a residual, and would hold much memory
            and not torch.is_inference_mode_enabled()
            and result_dtype(lane_of(product.x, 0)) == product.x.dtype
        )

    def _finish_deferred(self, residual: Tensor | None, can_wait: bool) -> None:
        assert self._deferred is not None
        (product, result), self._deferred = self._deferred, None
        if self.reference and residual is not None:
            self.scheduler.residual_writers.add(product.weight)
        self._wait(product._replace(residual=residual), can_wait)
        if not self.reference:
            multiply = self._multiplier(product)
            for lane in range(max(1, lane_count([result]))):
                lane_of(result, lane).copy_(multiply(product.lane(lane), lane))

    def _wait(self, product: Product, can_wait: bool) -> None:
        if not can_wait:
            self.scheduler.cannot_wait(self, product)
            return
        self.waiting = [product.lane(lane) for lane in range(len(self.batches))]
        with settings_kept():
            getcurrent().parent.switch()
        self.scheduler.sandbox.before_reading((product.x, product.bias))

    def _each_lane(self, product: Product, compute: Callable[..., Tensor]) -> Tensor:
        count = lane_count(tensors_in((product.x, product.bias, product.ends)))
        results = []
        for lane in range(max(1, count)):
            one = product.lane(lane)
            results.append(compute(one, lane))
            tokens.inherit(results[-1], one.x)
            self.offloader.track(results[-1], [])
        return MultiTensor(results) if count else results[0]

    def _multiplier(self, product: Product) -> Callable[[Product, int], Tensor]:
        """A function that computes one lane's product, with the weight as this forward sees it."""
        whole = None
        if not product.per_expert:
            operands = [self._operand(matrix) for matrix in product.matrices]
            whole = operands[0] if len(operands) == 1 else torch.cat(operands)

        @torch.no_grad()
        def multiply(one: Product, lane: int) -> Tensor:
            if whole is not None:
                result = _linear(one.x, whole, one.bias)
            else:
                x, n = one.x.flatten(0, -2), one.weight.matrix(0).shape[0]
                result = x.new_zeros(*one.x.shape[:-1], n, dtype=result_dtype(x))
                for matrix in one.matrices:
                    span = one.rows(matrix[1])
                    if len(x[span]):
                        result.view(-1, n)[span] = _linear(x[span], self._operand(matrix), None)
            if self.overflow is None and not _is_finite(result, one.x):
                self.overflow = (one.weight, self.batches[lane].index)
            return result

        return multiply

    def _operand(self, matrix: MatrixId) -> Tensor:
        values, factor = self.scheduler.operand(self, matrix), self._factors.get(matrix[0], 1)
        return values if factor == 1 else values * factor


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply where the weight is, and bring the result back."""
    if x.shape[-1] != weight.shape[-1]:
        return F.linear(x, weight.to(x.device))  # raises what the model itself would
    dtype = result_dtype(x)
    result = dense.linear(x.to(weight.device, dtype), weight.to(dtype), rough=True)
    result = result.to(x.device, dtype)
    return result if bias is None else result.add_(bias)


def _is_finite(result: Tensor, x: Tensor) -> bool:
    """Whether a product's result is finite, padding aside."""
    if result.sum(dtype=torch.float32).isfinite():
        return True
    finite = result.isfinite().all(-1).flatten().cpu()
    return bool(finite[tokens.token_numbers(x) != tokens.PADDING].all())


def _own_copy(value: Any) -> Any:
    """An argument such as a cache object, which the forward may change, is copied for it."""
    if isinstance(value, Tensor | nn.Module) or not hasattr(value, "__dict__"):
        return value
    return copy.deepcopy(value)


def _can_switch_in(func: Callable) -> bool:
    """Whether a greenlet may be suspended inside this op.

    Not if pybind11 made the call, as it does for `torch.ops` and TorchScript: it keeps a stack of
    its calls for each thread, and aborts the process if they end out of order.
    """
    if isinstance(func, types.BuiltinFunctionType):
        return func.__self__ is None or isinstance(func.__self__, type | types.ModuleType)
    c_methods = types.MethodDescriptorType | types.MethodWrapperType | types.WrapperDescriptorType
    return isinstance(func, types.FunctionType | c_methods)


def _reads_no_values(func: Callable, args: tuple, kwargs: dict) -> bool:
    name = name_of(func)
    if func is F.dropout:
        return not kwargs.get("training", True)
    if name in ("reshape", "contiguous"):
        return bool(args) and not kwargs and lane_of(args[0], 0).is_contiguous()
    return name in _READS_NO_VALUES


def _added_to(result: Tensor, func: Callable, args: tuple, kwargs: dict) -> Tensor | None:
    """The other term, if this op adds a tensor of the same shape to `result` or a view of it."""
    if name_of(func) not in ("add", "add_") or kwargs or len(args) != 2:
        return None
    if not all(isinstance(arg, Tensor) and arg.is_floating_point() for arg in args):
        return None
    base, (a, b) = lane_of(result, 0), lane_of(args, 0)
    is_a, is_b = (term is base or view_base(term) is base for term in (a, b))
    if is_a == is_b or a.shape != b.shape or a.shape[-1:] != base.shape[-1:]:
        return None
    ours, other = (a, args[1]) if is_a else (b, args[0])
    return other if ours.numel() == base.numel() and ours.is_contiguous() else None
