"""The commands. Each returns its result twice: for `--json`, and as text."""

import json
import shlex
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from qsubclass.checkpoints import Source, open_source
from qsubclass.checkpoints.folders import GGUF
from qsubclass.cli import recipe
from qsubclass.jobs import job
from qsubclass.jobs.evaluate import evaluate
from qsubclass.jobs.windows import check_context, read_windows

Result = tuple[dict[str, Any], str]

_JOB_OPTIONS = (
    "format calibration samples length field encoding device memory work_dir plot overwrite"
)


def quantize(args: Namespace) -> Result:
    """Quantize a model, by default with GPTQ, and save it as a checkpoint."""
    options = {name: getattr(args, name) for name in _JOB_OPTIONS.split()}
    planned = job.Job(args.model, args.out, recipe.make_rules(args), **options)
    if args.dry_run:
        forecast = planned.forecast()
        return {"dry_run": True, **asdict(forecast)}, str(forecast)
    report = planned.run()
    result, text = _saved(planned.path, str(planned.format))
    return result | json.loads(report.to_json()), f"{report.to_text('--head-bits 8')}\n{text}"


def evaluate_model(args: Namespace) -> Result:
    """Measure perplexity on a text, and KL divergence from a reference model."""
    source, reference = open_source(args.model), None
    windows = read_windows(source, args.text, args.samples, args.length, args.field, args.encoding)
    if args.reference is not None:
        check_context(
            other := open_source(args.reference), args.length, "--length, for --reference"
        )
        reference = language_model(other, args.device)
    result = evaluate(language_model(source, args.device), windows, reference)
    lines = (f"{key.replace('_', ' '):<21}{value:.6g}" for key, value in result.items())
    return result, "\n".join(lines)


def convert(args: Namespace) -> Result:
    """Rewrite a quantized checkpoint in another format, changing no weight."""
    options = {"allow_ambiguous_zeros": args.allow_ambiguous_zeros}
    path = job.convert(args.model, args.out, args.format, args.overwrite, **options)
    return _saved(path, str(open_source(path).format))


def _saved(path: Path, format: str) -> Result:
    """Says how to load it, since transformers' own way may inflate the weights."""
    text = (
        f"Saved to {path} as {format}.\n"
        f"To load it and keep it packed: qsubclass.from_pretrained({str(path)!r})"
    )
    if path.is_file():
        text += f"\nTo run it in llama.cpp: llama-cli -m {shlex.quote(str(path))}"
    return {"path": str(path.parent if path.name == GGUF else path), "format": format}, text


def inspect_checkpoint(args: Namespace) -> Result:
    """Sum up a quantized checkpoint, and list its layers."""
    summary = open_source(args.model).summary()
    layers = [
        {"name": name, "shape": shape, **scheme.stated(), "bytes": nbytes}
        for name, shape, scheme, nbytes in summary.layers
    ]
    sizes = {"bytes": summary.quantized_bytes, "float_bytes": summary.float_bytes}
    sizes["disk_bytes"] = summary.disk_bytes
    return {"format": summary.format, **sizes, "layers": layers}, str(summary)


def language_model(source: Source, device_name: str | None) -> Any:
    device = job.best_device(device_name)
    # Most CPUs are fastest in float32, and packed weights are the same size in any dtype.
    model = source.load(torch.float32 if device.type == "cpu" else None, device)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{source.name} is a {type(model).__name__}, not a causal language model")
    return model
