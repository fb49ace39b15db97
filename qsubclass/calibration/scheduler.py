"""The calibration pass: runs every batch's forward, and settles each weight as they reach it.

When all forwards wait, those at the earliest weight hand their inputs to an observer, which settles
on a replacement for it. They then go on with that, so each weight sees the error of those before.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qsubclass.calibration.batches import Batch
from qsubclass.calibration.forward import Forward
from qsubclass.calibration.multitensor import tensors_in
from qsubclass.calibration.offload import OffloadBudget, trim_heap
from qsubclass.calibration.samples import Calls, Sample, not_finite, samples
from qsubclass.calibration.state import Sandbox, eagerly
from qsubclass.calibration.upstream import version
from qsubclass.calibration.weights import MatrixId, Product, Weight, WeightTracker

# A running forward holds every temporary once a lane, so large ones cost memory and cache.
_MAX_LANES = 16
_MAX_INPUT_ELEMENTS = 1024


class Observer(Protocol):
    """What receives the inputs of each matrix, and quantizes it."""

    def observe(self, matrix: MatrixId, samples: Iterable[Sample], as_before: bool) -> None:
        """Take in a matrix's inputs. `as_before`: they are those of the last call."""

    def settle(self, matrix: MatrixId) -> None:
        """Decide on the matrix from what was observed since it was last settled."""

    def replacement(self, matrix: MatrixId) -> Tensor:
        """The [N, K] values of a settled matrix."""


@dataclass
class _Epoch:
    """The state of one run of every batch."""

    given: set[MatrixId] = field(default_factory=set)  # settled before it began
    collect: set[MatrixId] = field(default_factory=set)  # if any: observe these, and never wait
    settled: set[MatrixId] = field(default_factory=set)
    incomplete: set[MatrixId] = field(
        default_factory=set
    )  # cannot see all their inputs in one wait
    observed: Counter[tuple[MatrixId, int]] = field(default_factory=Counter)  # uses, by batch
    replacements: dict[MatrixId, Tensor] = field(default_factory=dict)  # of one weight at a time
    last_inputs: list[tuple[weakref.ref, int | None]] | None = None  # and their versions


@dataclass(eq=False)
class Pass:
    """Calibrates `weights`, and leaves the model as it was.

    Several processes, each with batches of its own, can run one pass in step. `gather(value)`
    then returns the value of each, and their observers get the same calls in the same order.
    """

    model: nn.Module
    batches: list[Batch]
    weights: list[Weight]
    observer: Observer
    _: KW_ONLY
    settled: Sequence[Weight] = ()  # weights that the observer has replaced already
    heads: Iterable[Tensor] = ()  # a forward ends at the first, once every weight is reached
    references: bool = False  # whether each batch also runs through the float model
    device: torch.device | None = None
    budget: OffloadBudget = field(default_factory=OffloadBudget)
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    def __post_init__(self) -> None:
        self.sandbox = Sandbox(self.model)
        self.tracker = WeightTracker([*self.weights, *self.settled])
        self.reached: set[Weight] = set()
        self.residual_writers: set[Weight] = set()  # whose output is added to a residual
        self._matrices = _matrices_of(self.weights)
        self._head_ids = {id(head) for head in self.heads}
        self._widest = max((weight.matrix(0).shape[1] for weight in self.weights), default=0)
        owners = {id(p): i for i, m in enumerate(self.sandbox.modules) for p in m.parameters(False)}
        self._places = {w: (owners[id(w.tensor)], i) for i, w in enumerate(self.weights)}
        self._epoch = _Epoch()
        self._forwards: list[Forward] = []
        self._cleanup = ExitStack()

    def run(self) -> None:
        """Settle every matrix that the batches reach."""
        with torch.no_grad(), eagerly(self.model), self.sandbox.interleaving(self.budget):
            # A matrix that comes up again after it was settled has missed some of its inputs.
            # All such matrices are settled first, on the float model, and the others redone.
            given = _matrices_of(self.settled)
            repeated: set[MatrixId] = set()
            while incomplete := self._run_epoch(given | repeated, collect=set()):
                repeated |= incomplete
                self._run_epoch(set(), collect=repeated)
                for matrix in sorted(repeated, key=self._order):
                    self._observe(matrix, {}, {}, False)  # in case only other processes used it
                    self.observer.settle(matrix)
        tracked, other_uses = [*self.weights, *self.settled], self.tracker.other_uses
        writes = self.tracker.writes
        mine = [(w in self.reached, other_uses.get(w), writes.get(w)) for w in tracked]
        for findings in self.gather(mine):
            for weight, (reached, op, write) in zip(tracked, findings, strict=True):
                if reached:
                    self.reached.add(weight)
                if op:
                    other_uses[weight] = op
                if write:
                    writes[weight] = write

    def must_wait(self, forward: Forward, product: Product) -> bool:
        """Note a product that a forward has reached, and say whether it has to suspend there."""
        epoch = self._epoch
        self.reached.add(product.weight)
        for matrix in product.matrices:
            if matrix in epoch.collect:
                lanes = [product.lane(lane) for lane in range(len(forward.batches))]
                self._observe(matrix, self._new_calls(matrix, forward, lanes), {}, False)
            elif not epoch.collect and not forward.reference and matrix not in epoch.given:
                missed = any(not epoch.observed[matrix, batch.index] for batch in forward.batches)
                if forward.uses[matrix] > 1 or (matrix in epoch.settled and missed):
                    epoch.incomplete.add(matrix)
        return not (epoch.collect or epoch.incomplete or epoch.settled.issuperset(product.matrices))

    def cannot_wait(self, forward: Forward, product: Product) -> None:
        """Like a matrix that is used again, such a one is settled on the float model."""
        if not forward.reference:
            self._epoch.incomplete.update(set(product.matrices) - self._epoch.given)

    def operand(self, forward: Forward, matrix: MatrixId) -> Tensor:
        """The [N, K] values that this forward multiplies by."""
        (weight, part), cache = matrix, self._epoch.replacements
        if forward.reference or matrix not in self._epoch.settled:
            return weight.values(part).to(self.device or weight.device)
        if matrix not in cache:
            if any(other is not weight for other, _ in cache):
                cache.clear()
            cache[matrix] = self.observer.replacement(matrix).to(weight.tensor.dtype)
        return cache[matrix].to(self.device or weight.device)

    def can_end_at(self, tensor: Tensor) -> bool:
        return id(tensor) in self._head_ids and self.reached.issuperset(self.weights)

    def _order(self, matrix: MatrixId) -> tuple[int, int, int]:
        # Where forwards wait at different weights, the order of the modules is the best guess at
        # the order of use. Within a module, an expert's weights come before the next expert's.
        module, index = self._places[matrix[0]]
        return module, matrix[1], index

    def _run_epoch(self, given: set[MatrixId], collect: set[MatrixId]) -> set[MatrixId]:
        """Run every batch once. Returns the matrices that missed some of their inputs."""
        self._epoch, self._forwards = _Epoch(given, collect, settled=set(given)), []
        if self._matrices <= given:
            return set()
        with self._cleanup:
            for batches in _batches_by_forward(self.batches):
                if self.references and not collect:
                    self._start(batches, reference=True)
                self._start(batches, reference=False)
            while requests := self._exchange_requests():
                self._serve_earliest(requests)
        return self._epoch.incomplete

    def _start(self, batches: list[Batch], reference: bool) -> None:
        forward = Forward(self, batches, reference)
        self._cleanup.callback(forward.close)
        self._forwards.append(forward)
        self._advance(forward)

    def _advance(self, forward: Forward) -> None:
        forward.advance()
        if forward.diverged:
            forward.close()
            for batch in forward.batches:  # a replay does not wait at the settled weights
                self._start([batch], forward.reference)
        elif not forward.waiting and forward.overflow:
            raise not_finite(f"the output of {forward.overflow[0].name!r}", forward.overflow[1])
        if not forward.waiting:
            self._forwards.remove(forward)

    def _exchange_requests(self) -> set[tuple[int, range]]:
        """What the forwards of all processes wait for, as (index in `weights`, parts).

        The processes also tell one another which matrices are incomplete, or stored as [K, N].
        """
        mine = set()
        if any(not forward.reference for forward in self._forwards):  # references alone need none
            products = [forward.waiting[0] for forward in self._forwards]
            mine = {(self._places[product.weight][1], product.parts) for product in products}
        incomplete = [(self._places[weight][1], part) for weight, part in self._epoch.incomplete]
        transposed = [index for index, weight in enumerate(self.weights) if weight.transposed]
        requests: set[tuple[int, range]] = set()
        for theirs, matrices, indices in self.gather((mine, incomplete, transposed)):
            requests |= theirs
            self._epoch.incomplete.update((self.weights[index], part) for index, part in matrices)
            for index in indices:
                self.weights[index].transposed = True
        return requests

    def _serve_earliest(self, requests: set[tuple[int, range]]) -> None:
        """Settle the earliest parts that are requested, and resume the forwards that wait there."""

        def priority(request: tuple[int, range]) -> tuple:
            index, parts = request
            return self._order((self.weights[index], parts.start)), len(parts)

        earliest, first_parts = min(requests, key=priority)
        weight = self.weights[earliest]
        weight.transposed = bool(weight.transposed)  # another process may be the one that used it
        parts: set[int] = set()
        for index, wanted in requests:
            if index == earliest and not set(wanted).isdisjoint(first_parts):
                parts.update(wanted)
        at_weight = [forward for forward in self._forwards if forward.waiting[0].weight is weight]
        ready = [forward for forward in at_weight if parts.issuperset(forward.waiting[0].parts)]

        # Memory peaks at the widest inputs. Trimming at every weight would cost a tenth more time.
        if self.budget.free_bytes is not None or weight.matrix(0).shape[1] >= self._widest:
            trim_heap()
        for part in sorted(parts):
            if not self._epoch.incomplete and (weight, part) not in self._epoch.settled:
                self._settle((weight, part), ready)
        for forward in sorted(ready, key=lambda forward: not forward.reference):
            nothing_left = self._epoch.incomplete or self._matrices <= self._epoch.settled
            at_head = self._matrices <= self._epoch.settled and id(weight.tensor) in self._head_ids
            if (forward.reference and nothing_left) or at_head:
                forward.close()
                self._forwards.remove(forward)
            else:
                self._advance(forward)

    def _settle(self, matrix: MatrixId, forwards: list[Forward]) -> None:
        calls: Calls = {}
        references: Calls = {}
        for forward in forwards:
            if matrix[1] in forward.waiting[0].parts:
                kind = references if forward.reference else calls
                kind.update(self._new_calls(matrix, forward, forward.waiting))
        same = self._same_inputs([one for _, one in [*calls.values(), *references.values()]])
        has_calls, has_same = zip(*self.gather((bool(calls), same)), strict=True)
        if not any(has_calls):  # only reference forwards came this way
            self._epoch.last_inputs = None
            return
        self._observe(matrix, calls, references, all(has_same))
        self.observer.settle(matrix)
        self._epoch.settled.add(matrix)

    def _new_calls(self, matrix: MatrixId, forward: Forward, lanes: list[Product]) -> Calls:
        """A forward's lanes, without those that were observed before it was replayed."""
        calls, observed = {}, self._epoch.observed
        for batch, product in zip(forward.batches, lanes, strict=True):
            if forward.reference:
                calls[batch.index] = (forward, product)
            elif forward.uses[matrix] > observed[matrix, batch.index]:
                calls[batch.index] = (forward, product)
                observed[matrix, batch.index] += 1
        return calls

    def _same_inputs(self, products: list[Product]) -> bool:
        """Whether these are the very tensors, unchanged, that the last weight was given."""
        before, self._epoch.last_inputs = self._epoch.last_inputs, None
        if any(one.residual is not None or one.per_expert for one in products):
            return False
        self._epoch.last_inputs = [(weakref.ref(one.x), version(one.x)) for one in products]
        if before is None or len(before) != len(products):
            return False
        return all(
            earlier() is one.x and count is not None and count == version(one.x)
            for (earlier, count), one in zip(before, products, strict=True)
        )

    def _observe(self, matrix: MatrixId, calls: Calls, references: Calls, same: bool) -> None:
        device = self.device or matrix[0].device
        no_autocast = torch.autocast(device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), no_autocast:
            self.observer.observe(matrix, samples(matrix, calls, references, device), same)


def _matrices_of(weights: Iterable[Weight]) -> set[MatrixId]:
    return {(weight, part) for weight in weights for part in range(weight.parts)}


def _batches_by_forward(batches: list[Batch]) -> Iterator[list[Batch]]:
    """The batches in lists that can share one forward."""
    alike: dict[Hashable, list[Batch]] = defaultdict(list)
    for batch in batches:
        alike[batch.signature()].append(batch)
    for same in alike.values():
        elements = max(t.numel() for t in tensors_in((same[0].args, same[0].kwargs)))
        size = min(_MAX_LANES, max(2, _MAX_INPUT_ELEMENTS // max(1, elements)))
        yield from (same[i : i + size] for i in range(0, len(same), size))
