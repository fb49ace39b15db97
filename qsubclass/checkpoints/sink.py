"""What a sink is: one model on its way into one format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qsubclass import runtimes
from qsubclass.formats.base import Format
from qsubclass.models.info import is_pretrained
from qsubclass.runtimes import Objection
from qsubclass.runtimes.transformers import Transformers
from qsubclass.storage.reading import PathLike
from qsubclass.tensor import AffineQuantizedTensor, modules


class Sink(ABC):
    """Making one raises unless the format holds the model exactly.

    `tensors` stand in for the model's state dict. They may be on the meta device, so a dry run
    asks the very object that would write.
    """

    file: ClassVar[str] = ""
    """The one file that it writes into a folder, if it is one"""
    needs_tokenizer: ClassVar[bool] = False
    objections: list[Objection]
    readers: Collection[str] | None = None
    """The titles of the runtimes that the user has in mind; None for all that read the format"""
    processor: Any = None
    extras: Mapping[str, Tensor] = MappingProxyType({})
    """A source's tensors that the model does not use, to be stored as they are. Not in GGUF."""

    def __init__(
        self, format: type[Format], model: Any, tokenizer: Any, tensors: Mapping[str, Tensor] | None
    ) -> None:
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise TypeError(f"tokenizer must be transformers', not a {type(tokenizer).__name__}")
        self.format, self.model, self.tokenizer = format, model, tokenizer
        self.tensors = modules.saveable(model) if tensors is None else tensors
        self.prepare()

    @classmethod
    def checked(cls, model: Any) -> Any:
        """The transformers model inside `model`."""
        model = modules.unwrapped(model) if isinstance(model, nn.Module) else model
        if not is_pretrained(model):
            raise TypeError(
                f"save_pretrained takes a transformers model, not a {type(model).__name__}. For "
                "any other module, call qsubclass.save(model, file)."
            )
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise ValueError("the model has PEFT adapters: merge them, or save and unload them")
        return model

    @abstractmethod
    def prepare(self) -> None:
        """Work out what will be written, from shapes alone, and set `objections`."""

    @abstractmethod
    def nbytes(self) -> int:
        """What the file of weights will take, at most."""

    @abstractmethod
    def budget(self, size: int, float_dtype: torch.dtype) -> int:
        """The bytes that `gptq_auto` may share out, if that file is not to exceed `size`."""

    @abstractmethod
    def write(self, folder: Path, max_shard_size: int) -> None:
        """What is there is replaced only on success."""

    def warn(self) -> None:
        wanted = (x for x in self.objections if self.readers is None or x.runtime in self.readers)
        runtimes.warn_of(self.format.name, wanted)

    @property
    def stops_transformers(self) -> bool:
        """Whether its own reader would crash on the folder, or misread it."""
        return any(
            x.fatal and not x.cure and x.runtime == Transformers.title for x in self.objections
        )

    def save(self, path: PathLike, max_shard_size: int = 5 * 10**9) -> None:
        if type(max_shard_size) is not int or max_shard_size < 1:
            raise ValueError(f"max_shard_size must be a number of bytes, not {max_shard_size!r}")
        if (folder := Path(path).expanduser()).exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file, but a checkpoint is a folder")
        if not any(isinstance(tensor, AffineQuantizedTensor) for tensor in self.tensors.values()):
            raise ValueError("the model has no quantized weight: call qsubclass.quantize_ first")
        self.warn()
        self.write(folder, max_shard_size)
