"""Accuracy, time and peak memory of quantizing a language model, beside llm-compressor.

    python benchmarks/accuracy.py default fast no-data peer-asymmetric --peer-python ENV/bin/python

Also auto-SIZE[-TARGET], such as auto-72MiB, for gptq_auto; and llama-TYPE[-HEAD], such as
llama-IQ4_NL, for llama-quantize with an importance matrix from the same text. Those quantize the
whole model. Otherwise:

The model is float32; every decoder linear is quantized in groups of 64 and the head stays float.
Calibration takes the first 32 windows of 512 tokens of WikiText-2's validation text. Scoring takes
the first 16 windows of its test text: perplexity, and the mean KL(float ‖ quantized) per token.
Each mode runs in its own process, so that peak RSS is its own. The two texts are read from
the folder that --text names. ENV is an environment that holds llmcompressor.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import wikitext
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from qsubclass.methods.rounding import RoundingConfig

SCORED_WINDOWS, GROUP_SIZE = 16, 64
OUR_MODES = {
    "default": {},
    "fast": {"fast": True},
    "asymmetric": {"symmetric": False},
    "no-data": {},
    "rounding": {},
    "weighted": {"weigh_tokens": True},
    "int8-head": {},
    "rotated": {"rotate": True},
}
PEER_MODES = ("peer-symmetric", "peer-asymmetric")


def peak_rss():
    """This process's, in MiB."""
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage would start from the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def ours(mode, args):
    import qsubclass

    if mode.startswith("auto-"):
        size, _, target = mode.removeprefix("auto-").partition("-")
        config = qsubclass.gptq_auto(size=size, target=target or None)
    elif mode == "rounding":
        config = RoundingConfig(bits=args.bits, group_size=GROUP_SIZE)
    else:
        config = qsubclass.gptq_intx(args.bits, group_size=GROUP_SIZE, **OUR_MODES[mode])
    if mode == "int8-head":
        config = {"lm_head": qsubclass.int8_weight_only(), "*": config}
    group = None
    if args.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = f"file://{args.work.absolute()}/store-{os.getppid()}-{mode}"
        torch.distributed.init_process_group("gloo", store, world_size=args.ranks, rank=args.rank)
        group = torch.distributed.group.WORLD

    def run(model, batches):
        calibration = None if mode == "no-data" else batches[args.rank :: args.ranks]
        report = qsubclass.quantize_(model, config, calibration=calibration, process_group=group)
        (args.work / f"{mode}-report.json").write_text(report.to_json())

    return run


def llama_cpp(mode, args):
    from llama_quantize import Importance, importance_matrix, llama_quantize

    kind, _, head = mode.removeprefix("llama-").partition("-")

    def run(model, batches):
        kept = args.work / f"{args.model.replace('/', '--')}-importance.pt"
        if not kept.exists():
            torch.save(vars(importance_matrix(model, batches)), kept)
        importance = Importance(**torch.load(kept, weights_only=True))
        rounded, stored = llama_quantize(model, importance, args.llama_bin, kind, head=head or None)
        model.load_state_dict(rounded.state_dict())
        return stored

    return run


def peer(mode, args):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {
        "num_bits": args.bits,
        "type": "int",
        "symmetric": mode == "peer-symmetric",
        "strategy": "group",
        "group_size": GROUP_SIZE,
    }
    recipe = GPTQModifier(
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )

    def run(model, batches):
        rows = [
            {"input_ids": ids[0].tolist(), "attention_mask": [1] * ids.numel()} for ids in batches
        ]
        oneshot(
            model=model,
            dataset=Dataset.from_list(rows),
            recipe=recipe,
            max_seq_length=wikitext.WINDOW,
            num_calibration_samples=len(rows),
        )
        return stored(model)

    def stored(model):
        """Bytes once saved: packed linears, and 16 bits for scales and for all that is float."""
        blocks = model.base_model.modules()
        linears = sum(m.weight.numel() for m in blocks if isinstance(m, torch.nn.Linear))
        rest = sum(p.numel() for n, p in model.named_parameters() if n.endswith(".weight"))
        grid = 16 + args.bits * (not weights["symmetric"])
        return (linears * (args.bits + grid / GROUP_SIZE) + (rest - linears) * 16) / 8

    return run


@torch.no_grad()
def score(model, scored, float_states, head):
    """Perplexity, and KL from the float model, whose final hidden states are [windows, T, D]."""
    loss = kl = 0.0
    for ids, states in zip(scored, float_states, strict=True):
        expected = head(states).log_softmax(-1)
        actual = model(ids, use_cache=False).logits[0].log_softmax(-1)
        loss += torch.nn.functional.nll_loss(actual[:-1], ids[0, 1:]).item()
        kl += (expected.exp() * (expected - actual)).sum(-1).mean().item()
    return {"perplexity": math.exp(loss / len(scored)), "kl": kl / len(scored)}


def round_activations_(model):
    """Give a quantized model what `activations="int8"` would have; the codes are the same."""
    from qsubclass import AffineQuantizedTensor

    for module in model.modules():
        if isinstance(weight := getattr(module, "weight", None), AffineQuantizedTensor):
            weight = weight.from_affine(weight.unpack(), dtype=weight.dtype, activations="int8")
            module.weight = torch.nn.Parameter(weight, requires_grad=False)


def measure(mode, args):
    """Quantize and score in this process."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    scored = wikitext.windows(args.text, args.model, "test", SCORED_WINDOWS)
    states_file = args.work / f"{args.model.replace('/', '--')}.safetensors"
    if mode == "float":
        with torch.no_grad():
            states = torch.cat([model.base_model(ids, use_cache=False)[0] for ids in scored])
            head = model.get_output_embeddings()
            losses = [
                torch.nn.functional.cross_entropy(head(hidden[:-1]), ids[0, 1:])
                for hidden, ids in zip(states, scored, strict=True)
            ]
        save_file({"states": states}, states_file)
        return {"perplexity": torch.stack(losses).mean().exp().item(), "kl": 0.0}

    batches = wikitext.windows(args.text, args.model, "valid", args.windows)
    run = (peer if mode in PEER_MODES else llama_cpp if mode.startswith("llama-") else ours)(
        mode, args
    )
    start = time.perf_counter()
    stored = run(model, batches)
    result = {"seconds": time.perf_counter() - start, "rss": peak_rss()}
    result["mib"] = (stored or sum(weight.nbytes for weight in model.parameters())) / 2**20
    if not args.no_score and args.rank == 0:
        states = load_file(states_file)["states"]
        original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        head = original.get_output_embeddings()
        result |= score(model, scored, states, head)
        if args.int8_activations and (mode in OUR_MODES or mode.startswith("auto-")):
            round_activations_(model)
            result["int8 kl"] = score(model, scored, states, head)["kl"]
    if args.save and mode in PEER_MODES:
        model.save_pretrained(args.save, save_compressed=True)
    elif args.save:
        model.save_pretrained(Path(args.save, mode))
    return result


def in_own_process(mode, args):
    python = args.peer_python if mode in PEER_MODES else sys.executable
    command = [python, __file__, *sys.argv[1:], "--work", str(args.work), "--child", mode]
    with tempfile.TemporaryFile("w+") as log:
        children = [
            subprocess.Popen([*command, "--rank", str(rank)], stdout=log, stderr=log)
            for rank in range(args.ranks if mode in OUR_MODES or mode.startswith("auto-") else 1)
        ]
        if any([child.wait() for child in children]):  # noqa: C419
            log.seek(0)
            sys.exit(f"{mode} failed:\n{log.read()[-4000:]}")
    return json.loads((args.work / f"{mode}.json").read_text())


def plot(results, args):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    curve = sorted(
        (one["mib"], one["kl"]) for mode, one in results.items() if mode.startswith("auto-")
    )
    axes.plot(*zip(*curve, strict=True), "o-", label="qsubclass gptq_auto")
    for prefix, style, label in (("llama-", "s", "llama.cpp"), ("peer-", "^", "llm-compressor")):
        points = {
            mode: (one["mib"], one["kl"])
            for mode, one in results.items()
            if mode.startswith(prefix)
        }
        if points:
            axes.plot(*zip(*points.values(), strict=True), style, label=label)
        for mode, point in points.items():
            text = mode.removeprefix(prefix).replace("-", ", head ")
            text = text if prefix == "llama-" else "int4, 16-bit head"
            axes.annotate(text, point, (6, -3), textcoords="offset points", fontsize=8)
    ticks = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2]
    axes.set(xlabel="MiB, whole model", ylabel="KL from float (lower is better)", yscale="log")
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_title(args.model.rpartition("/")[2])
    axes.margins(x=0.22)
    axes.legend(loc="lower left")
    figure.savefig(args.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("modes", nargs="*", help=", ".join(["float", *OUR_MODES, *PEER_MODES]))
    wikitext.add_argument(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--windows", type=int, default=32, help="calibration windows")
    parser.add_argument("--peer-python", help="a Python that can import llmcompressor")
    parser.add_argument("--llama-bin", help="a folder that holds llama-quantize")
    parser.add_argument("--plot", help="a picture of KL against size, for these modes")
    parser.add_argument("--save", help="a folder for the checkpoints")
    parser.add_argument("--no-score", action="store_true", help="time and memory only")
    parser.add_argument("--work", type=Path, help="a folder that keeps the float model's states")
    parser.add_argument("--int8-activations", action="store_true", help="also score with them")
    parser.add_argument("--reuse", action="store_true", help="take finished modes from --work")
    parser.add_argument("--ranks", type=int, default=1, help="processes that share the windows")
    parser.add_argument("--rank", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        result = measure(args.child, args)
        if args.rank == 0:
            (args.work / f"{args.child}.json").write_text(json.dumps(result))
        return

    modes = args.modes or ["float", "default", "fast"]
    named = {mode for mode in modes if not mode.startswith(("auto-", "llama-"))}
    if unknown := named - {"float", *OUR_MODES, *PEER_MODES}:
        parser.error(f"unknown modes: {', '.join(sorted(unknown))}")
    if set(modes) & set(PEER_MODES) and not args.peer_python:
        parser.error("the peer modes need --peer-python")
    wikitext.require(args.text)
    with tempfile.TemporaryDirectory() as scratch:
        args.work = args.work or Path(scratch)
        args.work.mkdir(parents=True, exist_ok=True)
        known = (args.work / f"{args.model.replace('/', '--')}.safetensors").exists()
        if not known and not args.no_score:
            modes = list(dict.fromkeys(["float", *modes]))
        print(f"{args.model}, {args.bits} bits, {args.ranks} × {torch.get_num_threads()} threads")
        print(
            f"{'mode':<18}{'perplexity':>11}{'KL':>9}{'seconds':>9}{'peak RSS, MiB':>15}{'MiB':>8}"
        )
        columns = {"perplexity": (11, 2), "kl": (9, 4), "seconds": (9, 0), "rss": (15, 0)}
        columns["mib"] = (8, 1)
        results = {}
        for mode in modes:
            kept = args.work / f"{mode}.json"
            reuse = args.reuse and kept.exists()
            result = results[mode] = (
                json.loads(kept.read_text()) if reuse else in_own_process(mode, args)
            )
            cells = [
                f"{result[key]:{width}.{digits}f}" if key in result else " " * width
                for key, (width, digits) in columns.items()
            ]
            if "int8 kl" in result:
                cells.append(f"   KL with int8 activations: {result['int8 kl']:.4f}")
            print(f"{mode:<18}{''.join(cells)}", flush=True)
        if args.plot:
            plot({mode: one for mode, one in results.items() if "mib" in one}, args)


if __name__ == "__main__":
    main()
