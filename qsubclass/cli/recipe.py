"""From the flags of `quantize` to its configs, refusing flags that contradict each other."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch

from qsubclass.checkpoints import open_source
from qsubclass.jobs.output import format_for
from qsubclass.methods.budget import gptq_auto
from qsubclass.methods.gptq import gptq, gptq_intx
from qsubclass.methods.rounding import int8_dynamic, int8_weight_only, intx_weight_only, rounding

_GRID = ("--bits", "--group-size", "--asymmetric")
_WIDE = ("--type", "--rotate")
_DATA = ("--calibration", "--fast")
_AUTO = ("--size", "--mean-bits")
# Each flag, why it leaves no room for some others, and those.
_CONFLICTS = (
    ("--size", "sets the budget", ("--mean-bits",)),
    *((flag, "chooses each layer's grid", (*_GRID, "--round", "--w8a8")) for flag in _AUTO),
    ("--w8a8", "rounds to int8, with one scale a row and no data", (*_GRID, *_DATA, *_WIDE)),
    ("--type", "has its own grid", ("--bits", "--asymmetric")),
    ("--round", "uses neither data nor GPTQ", _DATA),
)


def make_rules(args: Namespace) -> dict[str, Any]:
    """The dict for `quantize_`."""
    given = {
        f"--{name.replace('_', '-')}" for name, v in vars(args).items() if v not in (None, False)
    }
    for flag, why, others in _CONFLICTS:
        if flag in given and (other := next((o for o in others if o in given), None)):
            raise ValueError(f"{flag} {why}, so it cannot go with {other}")
    activations: Any = "int8" if args.int8_activations else None
    if given.intersection(_AUTO):
        options = {"target": args.target, "activations": activations, "fast": args.fast}
        options |= {"types": args.type, "rotate": args.rotate or None}
        rest: Any = gptq_auto(args.mean_bits, size=args.size, **options)
    elif args.target is not None:
        raise ValueError("--target limits the widths that --size or --mean-bits choose: add one")
    elif args.type:
        options = {"activations": activations, "rotate": args.rotate}
        options |= {} if args.group_size is None else {"group_size": args.group_size}
        rest = (
            rounding(args.type, **options)
            if args.round
            else gptq(args.type, fast=args.fast, **options)
        )
    elif args.w8a8:
        rest = int8_dynamic()
    else:
        rest = replace(_uniform(args, args.bits or 4, args.round, activations), rotate=args.rotate)
    skipped, heads = dict.fromkeys(args.skip or ()), _head_rules(args)
    if both := skipped.keys() & heads.keys():
        raise ValueError(f"--head-bits cannot go with --skip {min(both)}")
    return {**skipped, **heads, "*": rest}


def _uniform(args: Namespace, bits: int, rounds: bool, activations: Any = None) -> Any:
    options: Any = {"symmetric": not args.asymmetric, "activations": activations}
    if bits == 8 and activations:  # other W8A8 kernels assume positive scales
        options["signed_scales"] = False
    # A GGUF file has a scale for each 32 weights anyway.
    usual = 32 if format_for(args.out, args.format) == "gguf" else 64
    group_size = usual if args.group_size is None else args.group_size
    if rounds:
        return intx_weight_only(bits, group_size, **options)
    return gptq_intx(bits, group_size, fast=args.fast, **options)


def _head_rules(args: Namespace) -> dict[str, Any]:
    if args.head_bits is None:
        return {}
    model = open_source(args.model).skeleton()
    head = model.get_output_embeddings()
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        table = None
    ends = [m for m in (head, table) if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
    if not ends:
        raise ValueError(f"--head-bits: a {type(model).__name__} has no head or token embedding")
    rules = {}
    for name, module in model.named_modules():
        if module in ends:
            # A table that is only looked up has no inputs for GPTQ to fit.
            rounds = args.round or args.w8a8 or module.weight is not getattr(head, "weight", None)
            narrow = _uniform(args, args.head_bits, rounds)
            rules[name] = int8_weight_only() if args.head_bits == 8 else narrow
    return rules
