"""A text file as windows of tokens that fit a source's model."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from qsubclass.calibration.text import text_batches
from qsubclass.checkpoints import Source
from qsubclass.models.info import context_length
from qsubclass.storage.reading import PathLike


def read_windows(
    source: Source,
    file: PathLike,
    samples: int,
    length: int,
    field: str | None,
    encoding: str | None,
) -> list[Tensor]:
    if not Path(file).expanduser().exists():
        raise FileNotFoundError(f"no such file: {file}")
    check_context(source, length, "--length")
    windows = text_batches(
        file, source.tokenizer(), samples=samples, length=length, field=field, encoding=encoding
    )
    if (tokens := sum(map(torch.numel, windows))) < samples * length:
        warnings.warn(
            f"{file} holds {tokens:,} tokens, of {samples * length:,} wanted", stacklevel=1
        )
    return windows


def check_context(source: Source, tokens: int, what: str) -> None:
    limit = context_length(source.config())
    if limit is not None and limit < tokens:
        raise ValueError(f"{what}: {tokens} tokens, but the model takes at most {limit}")
