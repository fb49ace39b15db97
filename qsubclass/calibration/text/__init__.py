"""Text as users have it, turned into batches of tokens."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsubclass.calibration.text.files import read_records
from qsubclass.calibration.text.records import Record, Verbatim, records_in, render


def text_batches(
    source: str | os.PathLike[str] | Iterable[Any],
    tokenizer: Any,
    *,
    samples: int = 64,
    length: int = 512,
    field: str | None = None,
    encoding: str | None = None,
) -> list[Tensor]:
    """The first `samples` windows of `length` tokens, each [1, length], for `calibration=`.

    `source` is a text, JSON, CSV or Parquet file, which may be gzipped; a folder of those; an
    iterable of strings, conversations, or dicts that hold either; or a dict of such columns.
    Records are joined by newlines, and conversations go through the chat template. Reading stops
    when there is enough; with too little, the last window is short.
    """
    for name, value in (("samples", samples), ("length", length)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
    before, after = _special_tokens(tokenizer)
    room = length - len(before) - len(after)
    if room < 1:
        raise ValueError(f"length={length} leaves no room beside the tokenizer's special tokens")
    if isinstance(source, str | os.PathLike):
        origin, records = str(source), read_records(Path(source), field, encoding)
    else:
        origin, records = "the calibration data", records_in(source, field)
    tokens = _tokens(records, tokenizer)
    windows: list[Tensor] = []
    while len(windows) < samples and (window := list(islice(tokens, room))):
        if window[: len(before)] == before:  # a chat template has put them there already
            window = window[len(before) :] + list(islice(tokens, len(before)))
        windows.append(torch.tensor([before + window + after]))
    if not windows:
        raise ValueError(f"{origin} holds no text")
    return windows


def _encode(tokenizer: Any, text: str, special: bool = False) -> list[int]:
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    bare, wrapped = _encode(tokenizer, "a"), _encode(tokenizer, "a", special=True)
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), None)
    return ([], []) if start is None else (wrapped[:start], wrapped[start + len(bare) :])


def _tokens(records: Iterable[tuple[str, Record]], tokenizer: Any) -> Iterator[int]:
    for where, record in records:
        text = record if isinstance(record, str) else render(record, tokenizer, where)
        if not isinstance(text, Verbatim):
            text = text.removesuffix("\n") + "\n" if text.strip() else ""
        if text:
            # JSON can spell half of a surrogate pair, which tokenizers reject.
            yield from _encode(tokenizer, text.encode(errors="replace").decode())
