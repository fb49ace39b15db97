"""The commands that write text. They print it as it comes, unless the result is to be JSON."""

import socket
from argparse import Namespace
from dataclasses import asdict
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch

from qsubclass import api
from qsubclass.checkpoints import Source, open_source
from qsubclass.cli import terminal
from qsubclass.cli.commands import Result, language_model
from qsubclass.diagnostics import require
from qsubclass.generation.chat import Answer, Chat, Decoding, complete, encode_messages, warm_up
from qsubclass.jobs.windows import check_context

_STOPS = {
    "end": "",
    "length": "; stopped at --max-new-tokens",
    "context": "; stopped because the context is full",
    "interrupt": "; interrupted",
}


def generate(args: Namespace) -> Result:
    """Answer or continue a prompt, by default with the likeliest token each time."""
    source = open_source(args.model)
    tokenizer = source.tokenizer()
    if tokenizer.chat_template and not args.raw:
        prompt = encode_messages(tokenizer, _opening(args.system, args.prompt))
    elif args.system is not None:
        raise ValueError("--system needs a model with a chat template, and no --raw")
    else:
        prompt = tokenizer(args.prompt)["input_ids"]
    if not prompt:
        raise ValueError("the prompt is empty")
    check_context(source, len(prompt) + args.max_new_tokens, "the prompt and --max-new-tokens")
    if args.temperature is None and args.top_p is None and args.top_k is None:
        args.temperature = 0.0
    write = None if args.json else terminal.write
    model, decoding = _ready_model(source, args)
    answer = complete(model, tokenizer, prompt, decoding, write)
    if answer.stop == "interrupt":
        if write:
            write("\n")
        raise KeyboardInterrupt
    _finish(answer, args)
    return asdict(answer), ""


def chat(args: Namespace) -> Result:
    """Talk with a model: each line of standard input is a turn."""
    source = open_source(args.model)
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(
            f"{args.model} has no chat template: use an instruction-tuned model, or continue a "
            "text with `qsubclass generate`"
        )
    encode_messages(tokenizer, _opening(args.system, "Hello"))  # some refuse a system message
    model, decoding = _ready_model(source, args)
    conversation, turns = Chat(model, tokenizer, decoding, args.system), list[Any]()
    try:
        for line in terminal.read_turns():
            answer = conversation.ask(line, None if args.json else terminal.write)
            _finish(answer, args)
            turns.append({"prompt": line, **asdict(answer)})
    except (KeyboardInterrupt, Exception):
        if args.json and turns:  # which nobody has seen yet
            terminal.write_json({"turns": turns})
        raise
    return {"turns": turns}, ""


def serve(args: Namespace) -> Result:
    """Answer OpenAI's chat and completions requests, until Ctrl-C."""
    uvicorn, _ = require("uvicorn", "serve"), require("fastapi", "serve")
    from qsubclass.server.app import make_app

    source = open_source(args.model)
    tokenizer, name = source.tokenizer(), Path(args.model).name
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    with socket.create_server((args.host, args.port), family=family) as listener:  # before the wait
        model, decoding = _ready_model(source, args)
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if family == socket.AF_INET6 else address
        hosts = [host, args.host, "localhost"] if ip_address(address).is_loopback else None
        app = make_app(model, tokenizer, name, decoding, system=args.system, hosts=hosts)
        terminal.say(f"serving {name} at http://{host}:{port}/v1")
        config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])
    return {}, ""


def _opening(system: str | None, text: str) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    return [*messages, {"role": "user", "content": text}]


def _ready_model(source: Source, args: Namespace) -> tuple[Any, Decoding]:
    """Loaded, compiled and seeded."""
    if args.cache_dtype and args.no_compile:
        raise ValueError("--cache-dtype is for the compiled loop: leave out --no-compile")
    sources = [source] if args.draft is None else [source, open_source(args.draft)]
    if sources[1:] and sources[1].tokenizer().get_vocab() != source.tokenizer().get_vocab():
        raise ValueError(f"--draft must have the same tokens as {args.model}")
    model, draft, *_ = *(language_model(one, args.device) for one in sources), None
    if not args.no_compile:
        for one in filter(None, (model, draft)):
            api.compile_(one, cache_dtype=args.cache_dtype and getattr(torch, args.cache_dtype))
        warm_up(model, draft)
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    options = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k}
    return model, Decoding(max_new_tokens=args.max_new_tokens, draft=draft, **options)


def _finish(answer: Answer, args: Namespace) -> None:
    if args.json:
        return
    terminal.write("\n")
    rate = "" if answer.tokens_per_second is None else f", {answer.tokens_per_second:.1f} tokens/s"
    terminal.say(f"{answer.tokens} token{'s' * (answer.tokens != 1)}{rate}{_STOPS[answer.stop]}")
