"""The commands that write text. They print it as it comes, unless the result is to be JSON."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch

from qsubclass import api
from qsubclass.checkpoints import Source, open_source
from qsubclass.cli import terminal
from qsubclass.cli.commands import Result, language_model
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
    answer = complete(_ready_model(source, args), tokenizer, prompt, _decoding(args), write)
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
    conversation = Chat(_ready_model(source, args), tokenizer, _decoding(args), args.system)
    turns = []
    for line in terminal.read_turns():
        answer = conversation.ask(line, None if args.json else terminal.write)
        _finish(answer, args)
        turns.append({"prompt": line, **asdict(answer)})
    return {"turns": turns}, ""


def _opening(system: str | None, text: str) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    return [*messages, {"role": "user", "content": text}]


def _decoding(args: Namespace) -> Decoding:
    options = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k}
    return Decoding(max_new_tokens=args.max_new_tokens, **options)


def _ready_model(source: Source, args: Namespace) -> Any:
    """Loaded, compiled and seeded."""
    if args.cache_dtype and args.no_compile:
        raise ValueError("--cache-dtype is for the compiled loop: leave out --no-compile")
    model = language_model(source, args.device)
    if not args.no_compile:
        api.compile_(model, cache_dtype=args.cache_dtype and getattr(torch, args.cache_dtype))
        warm_up(model)
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    return model


def _finish(answer: Answer, args: Namespace) -> None:
    if args.json:
        return
    terminal.write("\n")
    rate = "" if answer.tokens_per_second is None else f", {answer.tokens_per_second:.1f} tokens/s"
    terminal.say(f"{answer.tokens} token{'s' * (answer.tokens != 1)}{rate}{_STOPS[answer.stop]}")
