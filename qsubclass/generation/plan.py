"""Gives each kind of block a package, and keeps those that compute what their blocks do."""

import inspect
import threading
from collections import Counter
from collections.abc import Hashable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qsubclass.diagnostics import first_line, listed, progress, warn_once
from qsubclass.generation import packages, probe, upstream
from qsubclass.generation.calls import BATCH, Call
from qsubclass.generation.fingerprint import state_of
from qsubclass.generation.probe import LARGE, LONG, LONG_STEP, PROMPT, SMALL, STEP, UNPADDED, Seen
from qsubclass.generation.running import Compiled, Planned, Shared
from qsubclass.kernels.cpu.pages import use_huge_pages
from qsubclass.tensor import AffineQuantizedTensor

_planning = threading.RLock()  # torch's compiler takes one graph at a time
_MAX_PLANS = 16
_MOST_KINDS = 8  # each takes half a minute to compile
_TOLERANCE = 0.05  # of a block's change to its input; rounding inputs to int8 can differ by a step


@dataclass
class Plan:
    blocks: dict[str, Planned] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    """Why each other block of a step runs its own code"""


def warn_of_left(model: Any, left: dict[str, str], part: str) -> None:
    """`left` is as in `Plan`."""
    if left:
        warn_once(
            f"compile_ does not cover {listed(left, 1)} of {type(model).__name__}, because "
            f"{next(iter(left.values()))}. {part} runs uncompiled."
        )


def plan_for(
    model: Any,
    blocks: dict[str, nn.Module],
    encoded: Any,
    cache_dtype: torch.dtype | None,
    known: dict[Hashable, Plan],
) -> Plan:
    """The one in `known` for a model in this state, or else a new one. It never raises."""
    modules = state_of([*blocks.values(), model.config])
    state: Any = type(model), tuple(blocks), modules, encoded is None, cache_dtype
    if (plan := known.get(state)) is None:
        with _planning, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            try:
                plan = make_plan(model, list(blocks), encoded, cache_dtype)
            except Exception as error:  # any model's code runs here, and may fail in any way
                plan = Plan(left=dict.fromkeys(blocks, f"a trial failed ({first_line(error)})"))
            if len(known) >= _MAX_PLANS:
                del known[next(iter(known))]
            use_huge_pages(part for weight in model.parameters() for part in _packed(weight))
            known[state] = plan
    return plan


def _packed(weight: Tensor) -> list[Tensor]:
    parts = weight.parts if isinstance(weight, AffineQuantizedTensor) else ()
    return [part for part in parts if part is not None and part.is_cpu]


def make_plan(model: Any, paths: list[str], encoded: Any, cache_dtype: torch.dtype | None) -> Plan:
    scripts = (SMALL, LARGE, UNPADDED)
    calls = [probe.observe(model, paths, encoded, script) for script in scripts]
    plan = Plan()
    waiting = [path for path in paths if (path, STEP) in calls[0]]
    # A block that keeps nothing but keys gets a package for any number of tokens, if it can.
    for forward in (LONG_STEP, STEP):
        kinds: dict[str, tuple[Call, dict[str, Seen]]] = {}
        for path in waiting:
            seen = [
                one.get((path, step), [])
                for one, step in zip(calls, (forward, forward, STEP), strict=True)
            ]
            try:
                if any(len(some) != 1 for some in seen):
                    raise NotImplementedError("it is not called once in each step")
                (small,), (large,), (unpadded,) = seen
                call = probe.call_of(small, large, unpadded, cache_dtype)
            except (NotImplementedError, ValueError) as error:
                plan.left[path] = first_line(error)
                continue
            if forward == STEP or not _is_recurrent(call):
                kinds.setdefault(_describe(call, small), (call, {}))[1][path] = small
        _compile(kinds, plan)
        waiting = [path for path in waiting if path not in plan.blocks]
    plan.left = {path: why for path, why in plan.left.items() if path not in plan.blocks}
    for planned in plan.blocks.values():
        planned.causal = model.can_generate()
    if plan.blocks and _check(model, encoded, plan, {SMALL: calls[0], UNPADDED: calls[2]}):
        longer = {LARGE: calls[1], LONG: probe.observe(model, paths, encoded, LONG)}
        for path in _check(model, encoded, plan, longer):
            del plan.blocks[path]
            plan.left[path] = "its code branches on sizes in a way that no trial could check"
    return plan


def _is_recurrent(call: Call) -> bool:
    """Such a block has other code for one token than for several."""
    changes = any(getattr(leaf, "is_written", False) for leaf in (*call.leaves, *call.state))
    return changes or (bool(call.writes) and not call.keys)


def _describe(call: Call, seen: Seen) -> str:
    """All that shapes a package's code."""
    source = Path(inspect.getfile(type(seen.block)))
    code = source.read_bytes() if source.is_file() else None
    return repr((transformers.__version__, code, call, seen.recorder.lines))


def _compile(kinds: dict[str, tuple[Call, dict[str, Seen]]], plan: Plan) -> None:
    commonest = sorted(kinds.items(), key=lambda kind: -len(kind[1][1]))
    room = _MOST_KINDS - len({one.call for one in plan.blocks.values()})

    def build(call: Call, seen: Seen, file: Path) -> None:
        from qsubclass.generation import ahead  # which imports Inductor

        with closing(progress(f"Compiling {type(seen.block).__name__}, once", 1, at_once=True)):
            ahead.build(call, seen, file)

    def load(description: str, call: Call, seen: Seen) -> packages.Package:
        if packages.can_build():
            return packages.load_package(description, partial(build, call, seen))
        from qsubclass.generation import ahead

        return ahead.interpreted(call, seen)

    for number, (description, (call, blocks)) in enumerate(commonest):
        try:
            if number >= room:
                raise NotImplementedError("too few other blocks are like it")
            package = load(description, call, next(iter(blocks.values())))
        except Exception as error:  # any model's code runs here, and a compiler
            plan.left |= dict.fromkeys(blocks, first_line(error))
        else:
            by_result = {id(seen.result): path for path, seen in blocks.items()}
            for path, seen in blocks.items():
                earlier = by_result.get(id(seen.leaves[0]))
                alike = earlier and all(map(is_, seen.leaves[1:], blocks[earlier].leaves[1:]))
                plan.blocks[path] = Planned(call, package, seen.places, earlier if alike else None)


def _check(model: Any, encoded: Any, plan: Plan, expected: dict[Any, Any]) -> list[str]:
    """Run the probes again on the packages. Each block goes on from what its own code gave.

    Returns the blocks whose packages have not yet taken any call.
    """
    misses: Counter[str] = Counter()

    def compare(script: Any, path: str, forward: int, block: nn.Module, *call: Any) -> Any:
        args, kwargs = call
        hidden = (*args, *kwargs.values())[0].clone()
        result = Compiled(block, plan.blocks[path], Shared())(args, kwargs)
        if result is NotImplemented:
            return upstream.call_plainly(block, *args, **kwargs)
        (seen,), plan.blocks[path].is_tried = expected[script][path, forward], True
        axis = plan.blocks[path].call.leaves[0].axes.index(BATCH)
        rows = (*[slice(None)] * axis, slice(script.padded, None))  # padding's are arbitrary
        if not _is_near(probe.copies_in(result), seen.outputs, hidden, rows):
            if script is UNPADDED and forward == PROMPT:
                plan.blocks[path].takes_prompts = False
            else:
                misses[path] += 1
        first = result[0] if isinstance(result, tuple | list) else result
        first.copy_(seen.outputs[0])
        return result

    for script in expected:
        probe.run(model, list(plan.blocks), encoded, script, partial(compare, script))
    for path, count in misses.items():
        if count > 1:  # once may be a token that rounding has sent to another expert
            del plan.blocks[path]
            plan.left[path] = "its compiled code gives other results"
    return [path for path, planned in plan.blocks.items() if not planned.is_tried]


def _is_near(ours: list[Tensor], theirs: list[Tensor], hidden: Tensor, rows: Any) -> bool:
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a.shape != b.shape:
            return False
        if not b.is_floating_point():
            continue
        is_hidden = not number and b.shape == hidden.shape
        a, b = (t[rows if is_hidden else slice(None)].double().nan_to_num() for t in (a, b))
        change = b - hidden[rows] if is_hidden else b
        noise = 4 * torch.finfo(theirs[number].dtype).eps * b.norm()
        if (a - b).norm() > _TOLERANCE * change.norm() + noise:
            return False
    return True
