"""Quantizes a tiny random model of each architecture that transformers' auto classes offer.

    python benchmarks/architectures.py results.jsonl              # those that the file lacks
    python benchmarks/architectures.py results.jsonl --every 2    # every second one of each kind
    python benchmarks/architectures.py results.jsonl --only llama t5
    python benchmarks/architectures.py results.jsonl --redo failed unbuilt

docs/calibration.md describes the steps. Each architecture runs in a fork of one warm process.
"""

import argparse
import contextlib
import copy
import gc
import json
import multiprocessing
import resource
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from tiny_configs import tiny_config
from tiny_inputs import find_inputs, logits
from transformers.models.auto import modeling_auto

import qsubclass
from qsubclass import diagnostics
from qsubclass.generation import ahead, packages, plan, session
from qsubclass.generation.calls import is_cache

# An architecture of several kinds counts as the first.
KINDS = {
    "image-text": ["IMAGE_TEXT_TO_TEXT"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "sequence-to-sequence": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "causal": ["CAUSAL_LM"],
    "vision": ["IMAGE_CLASSIFICATION"],
}
OUTCOMES = ("passed", "refused", "failed", "unbuilt")
MOST_PARAMETERS, MOST_SECONDS, MOST_BYTES = 10**7, 60, 6 << 30
BATCHES, GROUP, SAME, WORSE = 4, 32, 1e-3, 1.2


def architectures():
    """{model type: (kind, class name)}, by kind and then by name."""
    found = {}
    for kind, tasks in KINDS.items():
        for task in tasks:
            names = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
            for model_type, name in sorted(names.items()):
                found.setdefault(model_type, (kind, name if isinstance(name, str) else name[0]))
    return found


def build(model_type):
    """A tiny float model that has never run."""
    model_class, config = getattr(hf, architectures()[model_type][1]), tiny_config(model_type)
    with torch.device("meta"):
        count = model_class(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # it would hide the layers before it
            torch.nn.init.normal_(weight, std=0.02)
    return model


def distance(actual, expected, dim=None):
    """The relative error of the whole, or of the median row along `dim`."""
    errors = (actual - expected).norm(dim=dim) / expected.norm(dim=dim).clamp(min=1e-30)
    return errors.median().item()


def assert_same(actual, expected):
    error = distance(actual, expected)
    assert error <= SAME, f"the outputs differ by {error:.2g}"


@contextlib.contextmanager
def without_inductor():
    """Each block runs its traced graph, since compiling them all would take hours."""
    runs, graphs = [], []

    def load(description, build):
        build(None)
        graph, _, condition = graphs.pop()
        return packages.Package(lambda inputs: runs.append(None) or graph(*inputs), condition)

    def trace(call, seen, file):
        graphs.append(ahead.trace(call, seen))

    with (
        patch.object(packages, "load_package", load),
        patch.object(ahead, "build", trace),
        patch.object(plan, "progress"),
    ):
        yield runs


class Refused(Exception):
    """`quantize_` said why it would not, and left the model as it was."""


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return logits(self.model, batch)


class Trial:
    """The steps, in order. Each raises if it fails, and may return a figure."""

    STEPS = ("rounding", "gptq", "accuracy", "checkpoint", "own_checkpoint", "export", "generate")

    def __init__(self, model_type):
        self.fresh = build(model_type)
        self.float = copy.deepcopy(self.fresh)
        draw = find_inputs(self.float)
        self.calibration = [draw() for _ in range(BATCHES)]
        self.unseen = draw()
        self.expected = self.output(self.float)

    def output(self, model):
        torch.manual_seed(0)  # some models draw random numbers even in eval mode
        return logits(model, self.unseen)

    def quantized(self, config, **options):
        model = copy.deepcopy(self.fresh)
        try:
            report = qsubclass.quantize_(model, config, **options)
        except ValueError as error:
            if not str(error).startswith("nothing to quantize"):
                raise
            torch.testing.assert_close(model.state_dict(), self.fresh.state_dict(), rtol=0, atol=0)
            raise Refused(error) from None
        twin = copy.deepcopy(model)
        qsubclass.dequantize_(twin)
        assert_same(self.output(model), self.output(twin))
        return model, report

    def rounding(self):
        """Returns the share of the parameters that is quantized."""
        self.rounded, report = self.quantized(qsubclass.int4_weight_only(GROUP))
        return sum(layer.float_bytes for layer in report) / 4 / self.fresh.num_parameters()

    def gptq(self):
        """Returns the share of the layers that the data reached."""
        config = qsubclass.gptq_int4(GROUP)
        self.solved, report = self.quantized(config, calibration=self.calibration)
        return sum(layer.method == "gptq" for layer in report) / len(report.layers)

    def accuracy(self):
        """Returns GPTQ's error over plain rounding's, in the median row or else in the whole.

        The whole is mostly noise where a few tokens change experts. The median misleads where GPTQ
        trades a little error in most rows for much in a few.
        """
        outputs = self.output(self.solved), self.output(self.rounded)
        for dim in (-1, None):
            ours, plain = (distance(output, self.expected, dim) for output in outputs)
            if ours <= WORSE * plain + 1e-6:
                return ours / max(plain, 1e-30)
        raise AssertionError(f"GPTQ's error is {ours:.3g}, rounding's {plain:.3g}")

    def checkpoint(self):
        self.unless_float_fails(
            lambda: self.round_trip(
                self.solved, qsubclass.save_pretrained, qsubclass.from_pretrained
            ),
            lambda: self.round_trip(self.float),
        )

    def own_checkpoint(self):
        self.unless_float_fails(
            lambda: self.round_trip(self.rounded), lambda: self.round_trip(self.float)
        )

    def export(self):
        self.unless_float_fails(lambda: self.exports(self.solved), lambda: self.exports(self.float))

    def generate(self):
        """Two turns with a kept cache, compiled against uncompiled. Returns the engine that ran."""
        model = self.rounded
        if not model.can_generate():
            return None
        try:
            expected = self.turns(model, type(model).generate.__get__(model))
        except Exception:
            raise FloatFailsToo from None
        qsubclass.compile_(model)
        with without_inductor() as runs, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.turns(model, model.generate)
            runs.clear()
            with patch.object(session._Engine, "_note_miss") as misses:
                actual = self.turns(model, model.generate)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
        said = [w for w in caught if "uncompiled" in str(w.message)]
        for one in said:
            warnings.warn(one.message, stacklevel=1)
        steps = [call for call in misses.call_args_list if 1 in call.args[1].shape[:-1]]
        return "uncompiled" if not runs else "some blocks" if said or steps else "blocks"

    def turns(self, model, generate):
        """The logits of every step, and the tokens. A model that cannot go on gives one turn."""
        inputs = {k: v for k, v in self.unseen.items() if not k.startswith(("decoder_", "use_c"))}
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
        options |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        options["use_cache"] = True
        if model.config.is_encoder_decoder:
            options["decoder_start_token_id"] = 1
        torch.manual_seed(0)
        outputs = [first := generate(**inputs, **options)]
        ids = torch.cat([first.sequences, torch.full((len(first.sequences), 3), 5)], 1)
        again = {key: value for key, value in first.items() if is_cache(value)}
        if model.config.is_encoder_decoder:
            again |= inputs | {"decoder_input_ids": ids}
        else:
            mask = inputs.get("attention_mask", torch.ones_like(ids))
            mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            again |= {"input_ids": ids, "attention_mask": mask}
        with contextlib.suppress(Exception):
            outputs.append(generate(**again, **options))
        finite = [torch.stack(one.logits).nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for one in outputs]
        return finite + [one.sequences.float() for one in outputs]

    def round_trip(self, model, save=None, load=None):
        with tempfile.TemporaryDirectory() as folder:
            (save or type(model).save_pretrained)(model, folder)
            loaded = (load or type(model).from_pretrained)(folder)
            assert_same(self.output(loaded), self.output(model))

    def exports(self, model):
        program = torch.export.export(Logits(model), (self.unseen,)).module()
        torch.manual_seed(0)
        assert_same(program(self.unseen), self.output(model))

    def unless_float_fails(self, ours, theirs):
        try:
            ours()
        except Exception as error:
            try:
                theirs()
            except Exception:
                raise FloatFailsToo from None
            raise error from None


class FloatFailsToo(Exception):
    """The float model fails this step too."""


@torch.no_grad()
def check(model_type, steps=Trial.STEPS):
    """One architecture's line of the results."""
    result = {"outcome": "passed", "figures": {}, "errors": {}, "float_fails": []}
    try:
        trial = Trial(model_type)
    except Exception as error:
        return {"outcome": "unbuilt", "errors": {"float": described(error)}}
    result["inputs"] = list(trial.unseen)
    diagnostics._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in steps:
            try:
                if (figure := getattr(trial, step)()) is not None:
                    result["figures"][step] = figure if step == "generate" else round(figure, 3)
            except FloatFailsToo:
                result["float_fails"].append(step)
            except Exception as error:
                result["outcome"] = "refused" if isinstance(error, Refused) else "failed"
                result["errors"][step] = described(error)
                if step in ("rounding", "gptq"):  # the others need their models
                    break
    ours = (w for w in caught if issubclass(w.category, qsubclass.FallbackWarning))
    return result | {"warnings": [str(warning.message) for warning in ours]}


def described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def check_in_fork(model_type, steps):
    """`check`, within limits of time and memory. A crash counts as a failure."""

    def child():
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        sender.send(check(model_type, steps) | {"seconds": round(time.process_time(), 1)})

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return {"outcome": "failed", "errors": {"process": f"exit code {process.exitcode}"}}
    finally:
        process.join()


def summarize(results):
    for name, result in results.items():
        for step, error in result["errors"].items():
            print(f"{result['outcome']:8} {name}, {step}: {error}")
    counts = Counter((result["kind"], result["outcome"]) for result in results.values())
    rows = [[kind, *(counts[kind, outcome] for outcome in OUTCOMES)] for kind in KINDS]
    rows.append(["all", *map(sum, list(zip(*rows, strict=True))[1:])])
    cells = [list(map(str, row)) for row in [["", *OUTCOMES], *rows]]
    print(*diagnostics.table(cells, left=[0]), sep="\n")
    engines = Counter(result.get("figures", {}).get("generate") for result in results.values())
    print("generate:", {engine: count for engine, count in engines.items() if engine})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path, help="gets a line of JSON for each architecture")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth")
    parser.add_argument("--only", nargs="+", default=[], metavar="MODEL_TYPE")
    parser.add_argument("--redo", nargs="+", default=[], choices=OUTCOMES)
    parser.add_argument("--generate", action="store_true", help="only round, and generate")
    options = parser.parse_args()
    steps = ("rounding", "generate") if options.generate else Trial.STEPS
    known = architectures()
    if options.generate:
        known = {name: one for name, one in known.items() if one[0] != "vision"}
    if unknown := set(options.only) - known.keys():
        parser.error(f"no auto class offers {diagnostics.listed(sorted(unknown))}")
    options.results.touch()
    lines = map(json.loads, options.results.read_text().splitlines())
    results = {line["name"]: line for line in lines}  # a later line replaces an earlier one
    names = options.only + [name for name in results if results[name]["outcome"] in options.redo]
    if not options.only and not options.redo:
        names = [name for name in list(known)[:: options.every] if name not in results]

    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    hf.logging.disable_progress_bar()
    if names:
        check("llama", steps)  # pays once for the imports and the kernels
        gc.freeze()
    for name in names:
        results[name] = result = {"name": name, "kind": known[name][0]} | check_in_fork(name, steps)
        with options.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(name, result["outcome"], result.get("seconds", ""), flush=True)
    gc.unfreeze()
    summarize(results)


if __name__ == "__main__":
    main()
