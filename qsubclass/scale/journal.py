"""A work folder: each matrix is saved as it is solved, so that a run can be taken up again."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qsubclass.calibration.batches import Batch
from qsubclass.formats import atomic
from qsubclass.formats.files import TensorFiles, read_json
from qsubclass.scale.ranks import Ranks
from qsubclass.targets import Target

_VERSION = 1
_KEY = "qsubclass.solved"


class Journal:
    """The solutions of one run, numbered in the order that it finds them.

    A run is deterministic, so a second one with the same `identity` asks for the same matrices in
    the same order. It repeats the forwards, but neither the Hessians nor the solves.
    """

    def __init__(self, folder: str | os.PathLike, identity: dict[str, str], ranks: Ranks) -> None:
        self._folder = Path(folder).expanduser() / f"rank-{ranks.rank}"
        manifest = self._folder / "run.json"
        expected = {"version": _VERSION, "number of ranks": ranks.count, **identity}
        if manifest.exists():
            found = read_json(manifest)
            if changed := [key for key in expected if found.get(key) != expected[key]]:
                raise ValueError(
                    f"work_dir {folder} holds a run with a different {' and '.join(changed)}: "
                    "name another folder, or delete this one to start again"
                )
        else:
            for stale in self._folder.glob("solved-*.safetensors"):
                stale.unlink()
            with atomic.replacing_file(manifest) as partial:
                atomic.write_json(partial, expected)
        saved = 0
        while self._file(saved).exists():
            saved += 1
        self._saved, self._next = min(ranks.gather(saved)), 0

    @property
    def replaying(self) -> bool:
        """Whether the next solution is one that an earlier run saved."""
        return self._next < self._saved

    def holds_next(self, name: str) -> bool:
        """Whether the next solution is saved, and is that of the matrix `name`."""
        return self.replaying and self._open()[1].get("name") == name

    def read(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The next solution, which must be that of the matrix `name`."""
        files, fields = self._open()
        tensors = {key: files.read(key) for key in sorted(files.entries)}
        if fields.get("name") != name or fields.get("digest") != digest(tensors.values()):
            raise ValueError(
                f"{files.path} is damaged, or is not the solution of {name}: delete it, and the "
                "run will go on from there"
            )
        self._next += 1
        return tensors, fields

    def write(self, name: str, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
        checksum = digest(tensors[key] for key in sorted(tensors))
        header = json.dumps({"version": _VERSION, "name": name, "digest": checksum, **fields})
        try:
            with atomic.replacing_file(self._file(self._next)) as partial:
                atomic.write_tensors(partial, tensors, {_KEY: header})
        except Exception as error:  # safetensors reports a full disk with a class of its own
            raise OSError(
                f"{name} could not be saved in {self._folder} ({error}). Make room, and the same "
                "call will go on from there."
            ) from error
        self._next += 1

    def _open(self) -> tuple[TensorFiles, dict[str, Any]]:
        files = TensorFiles(self._file(self._next))
        return files, files.manifest(_KEY, _VERSION) or {}

    def _file(self, number: int) -> Path:
        return self._folder / f"solved-{number:06}.safetensors"


def identify(model: nn.Module, targets: list[Target]) -> dict[str, str]:
    """Digests of the model and of what is to be done with it."""
    streamed = {id(target.weight.tensor): target.weight.read for target in targets}
    tensors = [*model.parameters(), *model.buffers()]
    values = (read() if (read := streamed.get(id(tensor))) else tensor for tensor in tensors)
    settings: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}
    kinds = [(name, type(module).__name__) for name, module in model.named_modules()]
    return {
        "model": digest([kinds, json.dumps(settings, default=str), digest(values)]),
        "config": digest((target.weight.name, target.config) for target in targets),
    }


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
                flat = value.detach().to_dense().cpu().contiguous().view(-1)
                state.update(flat.view(torch.uint8).numpy().data)
    return state.hexdigest()
