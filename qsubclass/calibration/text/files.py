"""Reads records from text, JSON, CSV and Parquet files, and from folders of them, lazily."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from qsubclass.calibration.text.records import (
    Record,
    Verbatim,
    matches,
    pick_fields,
    record_of,
    records_in,
)
from qsubclass.diagnostics import require

MAX_RECORD = 4 * 2**20
"""Characters in a line of JSON or CSV. A .txt file has no records, and so no limit."""
MAX_JSON = 2**28
"""Characters in a .json file that is one value, and so is read whole"""

_PIECE = 2**16  # characters that the tokenizer gets at once
_HEADER_WITHIN = 10  # lines: spreadsheets often have a title above their header
_HEAD_BYTES = 2**20
_ENCODINGS = ["utf_8", "cp1252", *(f"utf_{n}{end}" for n in (16, 32) for end in ("", "_le", "_be"))]
_SEPARATORS = ",;\t|"
_TEXT, _JSON = ("", ".txt", ".md", ".raw", ".text", ".tokens"), (".jsonl", ".ndjson", ".json")
_KINDS = (*_TEXT, *_JSON, ".csv", ".tsv", ".parquet")
_ASIDE = re.compile(r"(^|/)(\.|readme|licen[cs]e|dataset_info|state\.json)", re.IGNORECASE)
_QUOTING = 'put text that holds quotes in quotes and double its own (""), or use .jsonl'


def read_records(
    path: Path, field: str | None, encoding: str | None
) -> Iterator[tuple[str, Record]]:
    """Each text or conversation in the file, after a description of where it is."""
    path, kind = path.expanduser(), _kind(path)
    if path.is_dir():
        yield from _folder_records(path, field, encoding)
        return
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {str(path)[:200]!r}")
    if kind not in _KINDS:
        raise ValueError(f"{path}: cannot read {kind} files; use .txt, .jsonl, .csv or .parquet")
    try:
        yield from (
            _parquet_records(path, field)
            if kind == ".parquet"
            else _text_records(path, field, encoding)
        )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not a gzip file: {error}") from None


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _folder_records(
    folder: Path, field: str | None, encoding: str | None
) -> Iterator[tuple[str, Record]]:
    """Those of each file of data, by name. A data set's card and licence are none."""
    found = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    names = [
        name for name in found if _kind(name) in _KINDS[1:] and not _ASIDE.search(name.as_posix())
    ]
    if not names:
        raise ValueError(f"{folder} holds no .txt, .jsonl, .csv or .parquet file")
    for name in names:
        yield from read_records(folder / name, field, encoding)


def _parquet_records(path: Path, field: str | None) -> Iterator[tuple[str, Record]]:
    arrow = require("pyarrow", "data")
    try:
        file = require("pyarrow.parquet", "data").ParquetFile(path)
        names = file.schema_arrow.names
        columns = [names[index] for index in pick_fields(names, field, str(path))]
        rows = (
            row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", record_of(row, field, f"{path}, row {number}")
    except arrow.ArrowException as error:
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from None


def _text_records(
    path: Path, field: str | None, encoding: str | None
) -> Iterator[tuple[str, Record]]:
    kind, opener = _kind(path), gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as raw:
        head, rest = raw.read(_HEAD_BYTES), raw.readline(MAX_RECORD)  # whole characters only
    guess = from_bytes(head + rest + bytes(-len(rest) % 4), cp_isolation=_ENCODINGS).best()
    encoding = encoding or (guess.encoding if guess else "utf_8")
    try:
        with opener(path, "rt", encoding=encoding) as file:
            if kind == ".json" and not _is_json_lines(file):
                yield from _whole_json(file, field, path)
            elif kind in _JSON:
                yield from _json_records(_lines(file, path), field, path)
            elif kind in (".csv", ".tsv"):
                yield from _csv_records(_lines(file, path), field, path)
            else:
                yield from ((str(path), piece) for piece in _pieces(file))
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}): save it as UTF-8, "
            "or name its encoding, such as cp1252"
        ) from None
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None


def _pieces(file: TextIO) -> Iterator[Verbatim]:
    """The lines that are not blank, each with its newline. A long one comes in several pieces."""
    midway = False
    for piece in iter(lambda: file.readline(_PIECE), ""):
        if len(piece) < _PIECE:  # the last line may lack its newline
            piece = piece.removesuffix("\n") + "\n"
        piece = piece if midway else piece.removeprefix("\ufeff")
        if midway or piece.strip():
            yield Verbatim(piece)
            midway = not piece.endswith("\n")
    if midway:
        yield Verbatim("\n")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 2), ""), 1):
        if len(line.removesuffix("\n")) > MAX_RECORD:
            raise ValueError(
                f"{path}, line {number} is over the limit of {MAX_RECORD:,} characters"
            )
        yield line.removeprefix("\ufeff")  # files joined with `cat` keep each part's mark


def _is_json_lines(file: TextIO) -> bool:
    """Whether the first line is a value, with more after it."""
    first = (line for line in iter(lambda: file.readline(MAX_RECORD), "") if line.strip())
    line, more = next(first, ""), next(first, "")
    file.seek(0)
    try:
        json.loads(line.removeprefix("\ufeff"), strict=False)
    except (ValueError, RecursionError):
        return False
    return bool(more)


def _whole_json(file: TextIO, field: str | None, path: Path) -> Iterator[tuple[str, Record]]:
    if len(text := file.read(MAX_JSON + 1)) > MAX_JSON:
        raise ValueError(f"{path} is over the limit of {MAX_JSON:,} characters: use JSON lines")
    try:
        value = json.loads(text.removeprefix("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, list | dict):
        value = [value]
    try:
        yield from ((f"{path}, {where}", record) for where, record in records_in(value, field))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _json_records(
    lines: Iterable[str], field: str | None, path: Path
) -> Iterator[tuple[str, Record]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                item = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deeply nested")
                raise ValueError(f"{where} is not one whole JSON value: {cause}") from None
            yield where, record_of(item, field, where)


def _csv_records(
    lines: Iterator[str], field: str | None, path: Path
) -> Iterator[tuple[str, Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    head = list(islice(lines, _HEADER_WITHIN))
    if not "".join(head).strip():
        return
    skipped, separator, names = _find_header(head, field)
    columns = pick_fields(names, field, f"{path}, line {skipped + 1}")
    body, raw = tee(chain(head[skipped + 1 :], lines))
    # Unless the header has spaces after its separators, those that open a cell are indentation.
    padded = f"{separator} " in head[skipped]
    rows = csv.reader(body, delimiter=separator, skipinitialspace=padded, strict=True)
    done = 0
    try:
        for row in rows:
            where = f"{path}, line {skipped + 1 + rows.line_num}"
            spanned, done = list(islice(raw, rows.line_num - done)), rows.line_num
            if separator == "\t" and len(spanned) > 1 and all(_is_row(x, names) for x in spanned):
                raise ValueError(
                    f"{where} closes a quote that opened {len(spanned) - 1} lines above, but each "
                    f"of those lines looks like a row: {_QUOTING}"
                )
            if not "".join(row).strip() or row == names:
                continue
            if "".join(row[len(names) :]).strip() or len(row) <= max(columns):
                raise ValueError(
                    f"{where} has {len(row)} fields, but the header has {len(names)}: text that "
                    f"holds {separator!r} or a line break must be in double quotes"
                )
            yield where, record_of({names[i]: row[i] for i in columns}, field, where)
    except csv.Error as error:
        where = f"{path}, line {skipped + 1 + rows.line_num}"
        raise ValueError(f"{where}: {error}; {_QUOTING}") from None


def _is_row(line: str, names: list[str]) -> bool:
    """Whether a line is a whole row to the many writers of .tsv files that never quote."""
    return line.count("\t") == len(names) - 1 and not line.startswith("\t")


def _read_line(line: str) -> tuple[str, list[str]]:
    """Its separator and cells. One column has none, and its writer left the others unquoted."""
    try:
        separator = csv.Sniffer().sniff(line, _SEPARATORS).delimiter
    except csv.Error:
        separator = "\x1f"
    return separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(head: list[str], field: str | None) -> tuple[int, str, list[str]]:
    """(lines above it, separator, names). Prose defeats `csv.Sniffer`, so it sees single lines."""
    lines = {i: _read_line(line[:_PIECE]) for i, line in enumerate(head) if line.strip()}
    named = (i for i, (_, cells) in lines.items() if matches(cells, field))
    index = next((i for i in named if field or not _is_in_a_table(head, i)), min(lines))
    return index, *lines[index]


def _is_in_a_table(head: list[str], index: int) -> bool:
    """Whether the lines right above this one are rows like it, rather than a title."""
    filled = [bool(line.strip(f"{_SEPARATORS} \n")) for line in head]
    if index == 0 or (not filled[index - 1] and all(filled[index + 1 : index + 2])):
        return False
    above = [line for line, is_filled in zip(head[:index], filled, strict=False) if is_filled]
    if (width := len(_read_line(head[index])[1])) == 1:
        return len(above) > 1 and len(above[0].split()) == 1  # a name, and its cells
    rows = (_read_line(line[:_PIECE])[1] for line in above)
    return any(len(row) == width and row[-1].strip() for row in rows)
