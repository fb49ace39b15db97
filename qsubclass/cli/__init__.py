"""The `qsubclass` command: results on standard output, everything else on standard error."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from wrapt import register_post_import_hook

from qsubclass.cli.arguments import make_parser
from qsubclass.cli.terminal import say, write, write_json


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="replace")
    try:
        with contextlib.nullcontext() if args.debug else _quiet_libraries():
            result, text = args.run(args)
        if args.json:
            write_json(result)
        elif text:
            write(f"{text}\n")
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except BrokenPipeError:  # `| head`; without this, Python complains again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.debug:
            raise
        expected = isinstance(
            error, ValueError | OSError | ImportError | MemoryError | FloatingPointError
        )
        say("error:", error if expected else f"{type(error).__name__}: {error} (try --debug)")
        return 1
    return 0


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Hide other libraries' logs and deprecations, and show each warning as one line."""

    def show(message: Any, *where: Any, **stream: Any) -> None:
        say("warning:", message)

    register_post_import_hook(lambda log: log.disable_progress_bar(), "transformers.utils.logging")
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.showwarning = show
            yield
    finally:
        logging.disable(level)
