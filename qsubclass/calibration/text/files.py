"""Reads records from .txt, .jsonl and .csv files, lazily."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from qsubclass.calibration.text.records import Record, Verbatim, matches, pick_field, record_of

MAX_RECORD = 4 * 2**20
"""Characters in a line of JSON or CSV. A .txt file has no records, and so no limit."""

_PIECE = 2**16  # characters that the tokenizer gets at once
_HEADER_WITHIN = 10  # lines: spreadsheets often have a title above their header
_HEAD_BYTES = 2**20
_ENCODINGS = ["utf_8", "cp1252", *(f"utf_{n}{end}" for n in (16, 32) for end in ("", "_le", "_be"))]
_SEPARATORS = ",;\t|"
_QUOTING = 'put text that holds quotes in quotes and double its own (""), or use .jsonl'


def read_records(
    path: Path, field: str | None, encoding: str | None
) -> Iterator[tuple[str, Record]]:
    """Each text or conversation in the file, after a description of where it is."""
    kind = path.suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {str(path)[:200]!r}")
    if kind not in ("", ".txt", ".md", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise ValueError(f"{path}: cannot read {kind} files; use .txt, .jsonl, .csv or .tsv")
    with path.open("rb") as raw:
        head, rest = raw.read(_HEAD_BYTES), raw.readline(MAX_RECORD)  # whole characters only
    guess = from_bytes(head + rest + bytes(-len(rest) % 4), cp_isolation=_ENCODINGS).best()
    encoding = encoding or (guess.encoding if guess else "utf_8")
    try:
        with path.open(encoding=encoding) as file:
            if kind in (".jsonl", ".ndjson"):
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
    column = pick_field(names, field, f"{path}, line {skipped + 1}")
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
            if "".join(row[len(names) :]).strip() or len(row) <= column:
                raise ValueError(
                    f"{where} has {len(row)} fields, but the header has {len(names)}: text that "
                    f"holds {separator!r} or a line break must be in double quotes"
                )
            yield where, row[column]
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
