"""A work folder: each matrix is saved as it is solved, so that a run can be taken up again."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qsubclass.affine import Affine
from qsubclass.calibration.batches import Batch
from qsubclass.calibration.samples import Sample
from qsubclass.methods.base import Config, Solution
from qsubclass.methods.budget import Budget
from qsubclass.number_types import TYPES
from qsubclass.pipeline.measure import Findings
from qsubclass.pipeline.plan import Plan, Task
from qsubclass.pipeline.ranks import Ranks
from qsubclass.pipeline.solver import Solved, Solver
from qsubclass.rotation import Rotation
from qsubclass.storage import writing
from qsubclass.storage.reading import PathLike, TensorFiles, read_json

_VERSION = 2
"""Since version 1, `gptq_auto` has more to choose from, and a matrix may have more tensors"""
_KEY = "qsubclass.solved"
_TENSORS = ("codes", "scales", "zeros", "offsets", "outer", "signs")
_ROUNDING = "bits group_size symmetric signed_scales per_tensor layout activations symmetric_inputs"
_CONFIG_FIELDS = (*_ROUNDING.split(), "fast", "damping", "block_size")


def resuming(
    solver: Solver,
    model: nn.Module,
    plan: Plan,
    batches: list[Batch],
    folder: PathLike | None,
    ranks: Ranks,
) -> "Solver | ResumingSolver":
    """`solver`, saving to `folder` if there is one. Raises if the ranks are not on the same run."""
    if folder is None and ranks.count == 1:
        return solver
    identity = identify(model, plan)
    for rank, theirs in enumerate(ranks.gather(identity)):
        if differing := [key for key in identity if theirs[key] != identity[key]]:
            raise ValueError(f"rank {rank} has a different {' and '.join(differing)}")
    if folder is None:
        return solver
    identity["calibration"] = "".join(ranks.gather(identify_data(batches)))
    return ResumingSolver(solver, folder, identity, ranks)


class ResumingSolver:
    """Saves a solver's results, numbered in the order that it finds them, and replays them.

    A run is deterministic, so a second one with the same `identity` asks for the same matrices in
    the same order. It repeats the forwards, but neither the Hessians nor the solves.
    """

    def __init__(
        self, solver: Solver, folder: PathLike, identity: dict[str, str], ranks: Ranks
    ) -> None:
        self._solver, self._ranks, self.release = solver, ranks, solver.release
        self._folder = Path(folder).expanduser() / f"rank-{ranks.rank}"
        manifest = self._folder / "run.json"
        writing.remove_leftovers(self._folder)
        expected = {"version": _VERSION, "number of ranks": ranks.count, **identity}
        self.version = _VERSION
        if manifest.exists():
            found = read_json(manifest)
            if found.get("version") == 1:
                self.version = expected["version"] = 1
            if changed := [key for key in expected if found.get(key) != expected[key]]:
                raise ValueError(
                    f"work_dir {folder} holds a run with a different {' and '.join(changed)}: "
                    "name another folder, or delete this one to start again"
                )
        else:
            for stale in writing.matching(self._folder, ("solved-*.safetensors", "measured.json")):
                (self._folder / stale).unlink()
            with writing.replacing_file(manifest, follow_links=False) as partial:
                writing.write_json(partial, expected)
        saved = 0
        while self._file(saved).exists():
            saved += 1
        self._saved, self._next = min(ranks.gather(saved)), 0

    def remembered(self, measure: Callable[[], Findings]) -> Findings:
        """What `measure` gave in an earlier run, so that bits are shared out as they were then."""
        file = self._folder / "measured.json"
        if not all(self._ranks.gather(file.exists())):
            measured = measure()
            with writing.replacing_file(file, follow_links=False) as partial:
                writing.write_json(partial, {"version": _VERSION, **measured})
        return cast(Findings, read_json(file))

    def observe(self, task: Task, part: int, samples: Iterable[Sample], as_before: bool) -> None:
        if self._next < self._saved and self._open()[1].get("name") == task.label(part):
            self.release()
        else:
            self._solver.observe(task, part, samples, as_before)

    def solve(self, task: Task, part: int) -> Solved:
        if self._next < self._saved:
            self._solver.take(task, part)
            solved = self._read(task.label(part), task.config)
        else:
            solved = self._solver.solve(task, part)
            self._write(task.label(part), solved)
        self._next += 1
        return solved

    def _read(self, name: str, config: Config) -> Solved:
        files, header = self._open()
        tensors: Any = {key: files.read(key) for key in _TENSORS if key in files.entries}
        if header.get("name") != name or header.get("digest") != digest(tensors.values()):
            raise ValueError(
                f"{files.path} is damaged, or is not the solution of {name}: delete it, and the "
                "run will go on from there"
            )
        scheme, signs = config.scheme, tensors.pop("signs", None)
        affine = Affine(
            **tensors,
            g_idx=None,
            bits=scheme.bits,
            group_size=scheme.group_size,
            symmetric=scheme.symmetric,
            type=TYPES[scheme.type] if scheme.type else None,
            rotation=Rotation(scheme.rotation, signs) if scheme.rotation else None,
        )
        solution = Solution(affine, tuple(header["squares"]), header["damping"])
        return Solved(solution, header["tokens"], tuple(header["extremes"]))

    def _write(self, name: str, solved: Solved) -> None:
        (affine, squares, damping), tokens, extremes = solved
        tensors = affine.by_row()
        if affine.rotation:
            tensors["signs"] = affine.rotation.signs
        header = {"version": _VERSION, "name": name, "digest": digest(tensors.values())}
        header |= {"squares": squares, "damping": damping, "tokens": tokens, "extremes": extremes}
        try:
            with writing.replacing_file(self._file(self._next), follow_links=False) as partial:
                writing.write_tensors(partial, tensors, {_KEY: json.dumps(header)})
        except Exception as error:  # safetensors reports a full disk with a class of its own
            raise OSError(
                f"{name} could not be saved in {self._folder} ({error}). Make room, and the same "
                "call will go on from there."
            ) from error

    def _open(self) -> tuple[TensorFiles, dict[str, Any]]:
        files = TensorFiles(self._file(self._next))
        return files, files.manifest(_KEY, _VERSION) or {}

    def _file(self, number: int) -> Path:
        return self._folder / f"solved-{number:06}.safetensors"


def identify(model: nn.Module, plan: Plan) -> dict[str, str]:
    """Digests of the model and of what is to be done with it."""
    streamed = {id(task.weight.tensor): task.weight.read for task in plan.tasks}
    tensors = [*model.parameters(), *model.buffers()]
    values = (read() if (read := streamed.get(id(tensor))) else tensor for tensor in tensors)
    settings: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}
    kinds = [(name, type(module).__name__) for name, module in model.named_modules()]
    configs = "".join(
        f"({t.weight.name!r}, {_describe(t.config, *(plan.budgets if t.automatic else ()))})"
        for t in plan.tasks
    )
    return {
        "model": digest([kinds, json.dumps(settings, default=str), digest(values)]),
        "config": hashlib.sha256(configs.encode()).hexdigest(),
    }


def _describe(config: Config, budget: Budget | None = None) -> str:
    """The fields that every work folder names, and any other only where it is set.

    So a new option orphans no run.
    """
    values = vars(config) | (vars(budget) if budget else {})
    usual = {field.name: field.default for field in fields(config)}
    usual |= {"like": config, "weigh_tokens": True, "types": (), "rotate": None} if budget else {}
    named = [n for n, value in values.items() if n in _CONFIG_FIELDS or value != usual.get(n)]
    return f"{type(config).__name__}({', '.join(f'{n}={values[n]!r}' for n in named)})"


def identify_data(batches: list[Batch]) -> str:
    leaves = pytree.tree_leaves([(list(b.kwargs), b.args, b.kwargs) for b in batches])
    # Any other object's repr may hold its address.
    return digest(v if isinstance(v, Tensor | int | float | str) else type(v) for v in leaves)


def digest(values: Iterable[Any]) -> str:
    """SHA-256 of tensors' contents, and of anything else's repr."""
    state = hashlib.sha256()
    for value in values:
        if not isinstance(value, Tensor):
            state.update(repr(value).encode())
        elif hasattr(value, "__tensor_flatten__"):
            state.update(digest(getattr(value, n) for n in value.__tensor_flatten__()[0]).encode())
        else:
            state.update(f"{value.dtype}{list(value.shape)}".encode())
            if value.numel() and not value.is_meta:
                flat = value.detach().to_dense().cpu().contiguous()
                flat = flat.as_strided([flat.numel()], [1])  # a lone value may have any stride
                state.update(flat.view(torch.uint8).numpy().data)
    return state.hexdigest()
