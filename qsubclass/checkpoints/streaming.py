"""A float transformers checkpoint whose weights are read only when they are needed."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.checkpoints import conversions
from qsubclass.checkpoints.loader import Loader
from qsubclass.pipeline.plan import Plan, check_finite
from qsubclass.storage.reading import TensorFiles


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
            alone = len(task.places) == 1 and name in self._keys
            if alone and not isinstance(task.places[0].module, nn.Embedding):
                task.weight.read = partial(self._read, name)
                self._streamed.add(name)

    def load_the_rest(self) -> None:
        loader = self._loader
        conversions.warn_of_unused(loader.model, self._files, self._converter.unplaced)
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
