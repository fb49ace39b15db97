"""The command line's grammar and help."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

from qsubclass import __version__
from qsubclass.affine import BITS
from qsubclass.cli import commands, generation
from qsubclass.diagnostics import parse_size, printable
from qsubclass.formats import DEFAULT, FORMATS
from qsubclass.number_types import TYPES

_MODEL = "a folder, a GGUF file, or a name on the Hugging Face Hub"
_CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
_TEXT = "a text, JSON, CSV or Parquet file, or a folder of them"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qsubclass: error: {printable(message)} (see `{self.prog} --help`)\n")


def _number(
    kind: Callable[[str], Any], allowed: Callable[[Any], bool], what: str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if allowed(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


_positive = _number(int, lambda n: n > 0, "a positive integer")
_natural = _number(int, lambda n: 0 <= n < 2**63, "an integer from 0 to 2^63 - 1")
_temperature = _number(float, lambda t: t == 0 or 1e-6 <= t < math.inf, "0, or from 1e-6 up")
_size = _number(parse_size, lambda n: n > 0, "a size such as 70MB or 4GiB")
_mean_bits = _number(float, lambda b: 0 < b < math.inf, "a number above 0")
_port = _number(int, lambda n: 0 <= n < 65536, "a port from 0 to 65535")
_share = _number(float, lambda p: 0 < p <= 1, "above 0 and at most 1")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="qsubclass",
        description="Quantize, check, run and convert transformers models.",
        epilog="example: qsubclass quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-int4",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"qsubclass {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
        sub = subparsers.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        sub.add_argument("model", metavar="MODEL", help=_MODEL)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument("--debug", action="store_true", help="show tracebacks and library logs")

        def add(*names: str, help: str, **options: Any) -> None:
            default = " (default: %(default)s)" if options.get("default") else ""
            sub.add_argument(*names, help=help + default, **options)

        return add

    add = command("quantize", commands.quantize)
    _output_options(add)
    add("--calibration", metavar="FILE", help=f"{_TEXT}; without one, the model writes its own")
    add("--bits", type=int, choices=BITS, help="bits per weight (default: 4)")
    add("--type", type=str.lower, choices=list(TYPES), metavar="TYPE", help=", ".join(TYPES))
    add("--rotate", action="store_true", help="send inputs through a Hadamard matrix: more exact")
    add("--group-size", type=int, metavar="N", help="weights per scale (default: 64); -1 for a row")
    add("--asymmetric", action="store_true", help="store zero points, which fewer servers read")
    add("--fast", action="store_true", help="take under half the time, at some cost in accuracy")
    add("--size", type=_size, help="such as 70MB: choose widths so that the weights file fits")
    add("--mean-bits", type=_mean_bits, metavar="B", help="choose widths that average B bits")
    add("--target", type=str.lower, help="a format or runtime that must take the chosen widths")
    add("--round", action="store_true", help="round to the nearest code, without data or GPTQ")
    add("--w8a8", action="store_true", help="int8 weights and activations, without data")
    add("--int8-activations", action="store_true", help="round each layer's inputs as it runs")
    add("--head-bits", type=int, choices=BITS, help="bits for the head and the token embedding")
    add("--dry-run", action="store_true", help="print the size, memory and readers, and stop")
    add("--skip", action="append", metavar="GLOB", help="leave these layers float; repeatable")
    add("--plot", metavar="FILE", help="draw each layer's error and width, as .png, .svg or .pdf")
    add("--memory", metavar="SIZE", help="such as 12GiB; a model over half of it is streamed")
    add("--work-dir", metavar="DIR", help="save layers here, so that the same command can resume")
    _text_options(add, samples=32)
    _device_option(add)

    add = command("eval", commands.evaluate_model)
    add("--text", metavar="FILE", required=True, help=_TEXT)
    add("--reference", metavar="MODEL", help="measure KL against this model, usually the float one")
    _text_options(add, samples=16)
    _device_option(add)

    add = command("generate", generation.generate)
    add("prompt", metavar="PROMPT", help="the text to answer or continue")
    add("--raw", action="store_true", help="do not apply the tokenizer's chat template")
    _decoding_options(add, max_new_tokens=128)

    _decoding_options(command("chat", generation.chat), max_new_tokens=1024)

    add = command("serve", generation.serve)
    add("--host", default="127.0.0.1", help="the address to listen on; there is no password")
    add("--port", type=_port, default=8000, help="0 takes any free one")
    _decoding_options(add, max_new_tokens=1024)

    add = command("convert", commands.convert)
    _output_options(add)
    add("--allow-ambiguous-zeros", action="store_true", help="read a GPTQ v1 file that lost some")

    command("inspect", commands.inspect_checkpoint)
    return parser


def _output_options(add: Callable[..., Any]) -> None:
    add("out", metavar="OUT", help="the folder to write")
    add("--format", type=str.lower, choices=list(FORMATS), help=f"to write (usually {DEFAULT})")
    add("--overwrite", action="store_true", help="replace a checkpoint that is already in OUT")


def _text_options(add: Callable[..., Any], samples: int) -> None:
    add("--samples", type=_positive, default=samples, metavar="N", help="windows of text to read")
    add("--length", type=_positive, default=512, metavar="N", help="tokens a window")
    add("--field", metavar="NAME", help="the JSON field or CSV column, if not a usual one")
    add("--encoding", metavar="NAME", help="the file's encoding, if it is misread")


def _decoding_options(add: Callable[..., Any], max_new_tokens: int) -> None:
    add(
        "--max-new-tokens", type=_positive, default=max_new_tokens, metavar="N", help="when to stop"
    )
    add("--system", metavar="TEXT", help="a system message to open with")
    add("--temperature", type=_temperature, metavar="T", help="sample; 0 takes the likeliest token")
    add("--top-p", type=_share, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--top-k", type=_natural, metavar="K", help="sample from the K likeliest tokens; 0 for all")
    add("--seed", type=_natural, metavar="N", help="sample the same text each time")
    add("--draft", metavar="MODEL", help="a smaller model with the same tokens, to guess ahead")
    add("--no-compile", action="store_true", help="start at once, and decode more slowly")
    add("--cache-dtype", choices=_CACHE_DTYPES, help="fewer bits are faster on long contexts")
    _device_option(add)


def _device_option(add: Callable[..., Any]) -> None:
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
