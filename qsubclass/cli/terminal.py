"""Reading and writing text. Nothing from a model or a file may drive the terminal."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from qsubclass.diagnostics import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(*words: object) -> None:
    """One line on standard error."""
    line = " ".join(" ".join(map(str, words)).split())
    print("qsubclass:", printable(line), file=sys.stderr)


def write(text: str) -> None:
    """To standard output, at once. Of the control characters, only tabs and newlines pass."""
    print(_CONTROLS.sub("?", text.replace("\r", "")), end="", flush=True)


def write_json(result: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(result), parse_constant=lambda _: None)
    write(f"{json.dumps(plain, indent=1)}\n")


def read_turns() -> Iterator[str]:
    """The lines of standard input that are not blank. A terminal gets a prompt."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    typed = sys.stdin.isatty()
    editable = typed and sys.stdout.isatty()
    if typed:
        say("Ctrl-C stops an answer, and Ctrl-D leaves.")
    if editable:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    while True:
        if typed and not editable:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if editable else "").strip()
        except EOFError:
            if typed:
                print(file=sys.stderr)
            return
        if line:
            yield line
