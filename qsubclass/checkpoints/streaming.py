"""A transformers checkpoint whose float weights are read, or unpacked, only when needed."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.checkpoints import conversions
from qsubclass.checkpoints.loader import Loader
from qsubclass.checkpoints.source import Source
from qsubclass.pipeline.plan import Plan, Task, check_finite
from qsubclass.storage.reading import TensorFiles
from qsubclass.tensor import AffineQuantizedTensor


def open_stream(model: Any, source: Source) -> "Stream | Unpacking":
    """For `model`, which is the source's skeleton."""
    return Unpacking(model, source) if source.format else Stream(model, source.files)


def _is_streamable(task: Task) -> bool:
    return len(task.places) == 1 and not isinstance(task.places[0].module, nn.Embedding)


class Unpacking:
    """Gives the model's tensors from a quantized checkpoint, which stays packed in memory."""

    def __init__(self, model: Any, source: Source) -> None:
        self._model, self._source = model, source
        self._streamed: set[str] = set()
        self._packed: dict[str, Tensor] = {}

    def attach(self, plan: Plan) -> None:
        for task in filter(_is_streamable, plan.tasks):
            task.weight.read = partial(self._read, task.keys[0])
            self._streamed.add(task.keys[0])

    def load_the_rest(self) -> None:
        model = self._model
        self._packed = self._source.load(model.dtype, "cpu", None, type(model)).state_dict()
        loader = Loader(model, self._source.files, torch.device("cpu"), None)
        for name, blank in loader.expected.items():
            loader.loaded[name] = blank.detach() if name in self._streamed else self._read(name)
        loader.install()

    def _read(self, name: str) -> Tensor:
        tensor = self._packed[name]
        return (
            tensor.dequantize().contiguous()
            if isinstance(tensor, AffineQuantizedTensor)
            else tensor
        )


class Stream:
    """Gives the model's tensors from the checkpoint's, which may be named or split otherwise."""

    def __init__(self, model: Any, files: TensorFiles) -> None:
        self._files = files
        self._loader = Loader(model, files, torch.device("cpu"), None)
        self._converter = conversions.Converter(model, files)
        self._streamed: set[str] = set()
        self._latest: dict[str, Tensor] = {}

        def blank(key: str) -> Tensor:
            entry = files.entries[key]
            return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

        groups = defaultdict(list)
        for key in files.entries:
            groups[self._converter.rename(key)[0]].append(key)
        self._keys: dict[str, list[str]] = {}
        for name, tensor, key in self._converter.run(list(files.entries), blank):
            self._loader.check(name, tuple(tensor.shape), key)
            self._keys[name] = groups[self._converter.rename(key)[0]]

    def attach(self, plan: Plan) -> None:
        """Have the plan's weights read on demand, but for those that an embedding looks up."""
        for task in plan.tasks:
            name = task.keys[0]
            if _is_streamable(task) and name in self._keys:
                task.weight.read = partial(self._read, name)
                self._streamed.add(name)

    def load_the_rest(self) -> None:
        loader = self._loader
        for name in self._keys:
            if name in self._streamed:
                dtype = loader.placement(name).dtype
                loader.loaded[name] = torch.empty_like(loader.expected[name], dtype=dtype)
            else:
                self._load(name)
        loader.install()

    def _load(self, name: str) -> None:
        for found, tensor, key in self._converter.run(self._keys[name], self._files.read):
            if found == name:
                self._loader.add_float(name, tensor, key)

    def _read(self, name: str) -> Tensor:
        if name not in self._latest:
            # One batch may reach the next weight while another still needs this one.
            self._latest = dict(list(self._latest.items())[-1:])
            self._loader.loaded.pop(name, None)
            self._load(name)
            self._latest[name] = self._loader.loaded.pop(name).contiguous()
            check_finite(name, self._latest[name])
        return self._latest[name]
