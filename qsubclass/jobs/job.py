"""A whole job: planned and checked on a model without weights, then described or made."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qsubclass import runtimes
from qsubclass.checkpoints import Sink, Source, open_sink, open_source, sink_class
from qsubclass.checkpoints.streaming import open_stream
from qsubclass.diagnostics import format_size, listed, parse_size, usable_device, warn_once
from qsubclass.formats import DEFAULT, FORMATS
from qsubclass.formats.native import Native
from qsubclass.generation.sampling import MOST_TOKENS, sampler_for
from qsubclass.jobs.forecast import Forecast, planned_state
from qsubclass.jobs.output import Output, format_for
from qsubclass.jobs.windows import read_windows
from qsubclass.methods.budget import Budget
from qsubclass.pipeline import allocate
from qsubclass.pipeline.memory import Estimate, estimate, machine_memory
from qsubclass.pipeline.plan import Plan, make_plan
from qsubclass.pipeline.report import Report, describe_widths, float_heads
from qsubclass.pipeline.run import Options, run
from qsubclass.storage.reading import PathLike
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.modules import dequantize_

_MOST_TO_LOAD = 1 << 31


@dataclass(eq=False)
class Job:
    """Quantizes a float checkpoint, and saves it with its tokenizer: `qsubclass quantize`.

    Making one checks everything, and reads no weight. It computes in float32, since most CPUs are
    slow in 16 bits, streams a model that is large so, and saves in the model's own dtype.
    """

    model: PathLike
    """A folder, or a name on the Hugging Face Hub"""
    out: PathLike
    config: Any
    """As for `quantize_`. The `size` of a `gptq_auto` is that of the whole file of weights."""
    _: KW_ONLY
    format: str | None = None
    """By default the usual one of `gptq_auto`'s target, or else as `save_pretrained` chooses"""
    calibration: PathLike | None = None
    """A text file, which the next four describe. Without one, the model writes its own text."""
    samples: int = 32
    length: int = 512
    field: str | None = None
    encoding: str | None = None
    device: Any = None
    """By default, a GPU if there is one"""
    memory: int | str | None = None
    work_dir: PathLike | None = None
    plot: PathLike | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._source = source = open_source(self.model)
        config = source.config()
        source.check_quantizable()
        self._rules = dict(self.config) if isinstance(self.config, Mapping) else {"*": self.config}
        self._budget = budget = next((c for c in self._rules.values() if type(c) is Budget), None)
        named, self._size = (budget.target, budget.size) if budget else (None, None)
        self._format = format_for(self.out, self.format)
        if budget:
            self._format = runtimes.Target(named, self._format).format.name
        sink = sink_class(self._format or DEFAULT)
        files = {"plot": self.plot, "work_dir": self.work_dir}
        self._output = Output(
            source, sink, self.out, self.overwrite, text=self.calibration, **files
        )
        self._device = best_device(self.device)
        self._batches: list[Any] | None = None
        self._blank = source.skeleton(torch.float32)
        if self.calibration is not None:
            if self._blank.main_input_name != "input_ids":
                raise ValueError(
                    f"{self.model} takes {self._blank.main_input_name}, not text: leave out "
                    "--calibration, or call quantize_ with calibration=lambda: pipe(inputs)"
                )
            how = self.samples, self.length, self.field, self.encoding
            self._batches = windows = read_windows(source, self.calibration, *how)
            if config.is_encoder_decoder:
                self._batches = [{"input_ids": ids, "decoder_input_ids": ids} for ids in windows]

        self._limit = parse_size(self.memory) if self.memory else machine_memory()
        self._dtype = source.skeleton().dtype
        self._float32_bytes = sum(weight.nbytes for weight in self._blank.parameters())
        self._streamed = self._limit is not None and self._float32_bytes > self._limit / 2
        # Reading a weight again costs little beside using it. But writing text needs them all.
        is_large = self._float32_bytes > _MOST_TO_LOAD and self._device.type == "cpu"
        self._streamed |= is_large and self._batches is not None
        self._tokenizer = (
            source.tokenizer() if sink.needs_tokenizer or source.holds_tokenizer else None
        )
        self._plan, self._sink = self._planned(self._size)
        self.format = self._sink.format.name
        if self._size:
            self._leave_room(self._size)
        self._needs = self._check_memory()

    def _planned(self, size: int | None) -> tuple[Plan, Sink]:
        """With `size` for the budget's. The widths that a budget will choose are guessed."""
        for name, budget in self._rules.items():
            if isinstance(budget, Budget):
                target = budget.target or (None if self._format == Native.name else self._format)
                format = (
                    None if runtimes.Target(target).format.name == self._format else self._format
                )
                changes = {"target": target, "format": format, "float_dtype": self._dtype}
                self._rules[name] = replace(budget, size=size, **changes)
        plan = allocate.preview(self._blank, make_plan(self._blank, self._rules, None))
        tensors = planned_state(self._blank, plan, self._dtype, self._source.files)
        return plan, self._open_sink(self._blank, tensors)

    def _open_sink(self, model: Any, tensors: Any = None) -> Sink:
        """On `tensors` from the meta device, it reads nothing."""
        sink = open_sink(self._format, model, self._tokenizer, tensors)
        _carry_unused(self._source, sink, values=tensors is None)
        if self._budget and self._budget.target not in (None, *FORMATS):
            sink.readers = [one.title for one in runtimes.Target(self._budget.target).runtimes]
        return sink

    def _leave_room(self, size: int) -> None:
        """Plan again, for what `size` leaves beside the file's header and the format's extras."""
        budget = self._sink.budget(size, self._dtype)
        try:
            self._plan, self._sink = self._planned(max(budget, 1))
        except ValueError as error:
            raise ValueError(
                f"of the size, the file's header and the format's extras take {size - budget:,} "
                f"bytes, and the rest is too little: {error}"
            ) from None

    def _check_memory(self) -> Estimate:
        tokens = 0
        if any(task.needs_data for task in self._plan.tasks):
            if self._streamed and self._batches is None:
                raise ValueError(
                    f"{self.model} takes {format_size(self._float32_bytes)} in float32, so it "
                    "must be streamed, and then cannot write its own text: pass --calibration "
                    "FILE, or raise --memory"
                )
            windows = [b["input_ids"] if isinstance(b, dict) else b for b in self._batches or ()]
            tokens = sum(map(torch.numel, windows)) or MOST_TOKENS
        if self._streamed:
            open_stream(self._blank, self._source).attach(self._plan)
        needs = estimate(self._blank, self._plan.tasks, tokens, self._device.type != "cuda")
        if self._limit is not None and not self._fits_gpu():
            needs.room_for_lanes(self._limit, self.work_dir)
        return needs

    def _fits_gpu(self) -> bool:
        on_gpu = self._device.type == "cuda" and not self._streamed
        return on_gpu and self._float32_bytes < torch.cuda.mem_get_info(self._device)[0] / 2

    @property
    def path(self) -> Path:
        """What `from_pretrained` opens after the run."""
        return self._output.path

    def forecast(self) -> Forecast:
        """The dry run."""
        files, found, needs = self._source.files, list(self._sink.objections), self._needs
        format = self._sink.format.name
        if self._budget and not self._budget.target:
            found += runtimes.to_any_widths(format)
        widths = ((task.config.bits, task.weight.tensor.numel()) for task in self._plan.tasks)
        return Forecast(
            format=format,
            weights=len(self._plan.tasks),
            widths=describe_widths(widths) + " (a guess)" * bool(self._budget),
            disk_bytes=self._sink.nbytes(),
            source_bytes=sum(entry.nbytes for entry in files.entries.values()),
            memory_bytes=min(needs.total, self._limit or needs.total),
            least_memory_bytes=needs.least,
            streamed=self._streamed,
            readers=runtimes.readers(format, found),
            cautions=runtimes.cautions(found, 2),
        )

    def run(self) -> Report:
        """Quantize and save. The report counts float tensors as they are on disk."""
        source, rules = self._source, self._rules
        if not self._budget:  # otherwise they are guesses, and saving gives the real ones
            self._sink.warn()
        options = Options(self._device, self._batches, None, self._limit, self.work_dir)
        if self._streamed:
            model = source.skeleton(torch.float32).eval()
            report = run(model, rules, None, options, stream=open_stream(model, source))
        else:
            model = source.load(torch.float32, self._device if self._fits_gpu() else "cpu")
            dequantize_(model)
            report = run(model, rules, None, options, sampler_for(model, self._limit))
        for weight in model.parameters():  # each that loses nothing by it
            narrow = weight.detach().to(self._dtype)
            if isinstance(weight, AffineQuantizedTensor) or torch.equal(narrow.float(), weight):
                weight.data = narrow
        with self._output.replacing() as scratch:
            sink = self._open_sink(model)
            sink.readers = sink.readers if self._budget else ()  # those have had their warning
            sink.save(scratch)
        written = open_source(self.path).files.disk_bytes
        if self._size and written > self._size:
            raise ValueError(
                f"{self.path} was saved, but its weights take {written:,} bytes: over the size"
            )
        itemsize = self._dtype.itemsize
        heads = [model.get_submodule(name).weight for name in report.float_heads]
        report = replace(
            report,
            layers=tuple(replace(x, float_bytes=x.float_bytes * itemsize // 4) for x in report),
            float_bytes=sum(p.nbytes for p in model.parameters() if type(p) is torch.nn.Parameter),
            float_heads=float_heads(model, Plan(skipped=report.skipped, heads=heads)),
            disk_bytes=written,
            skipped=report.skipped | dict.fromkeys(sink.extras, "not in the model, so copied"),
        )
        self._output.draw(report)
        return report


def convert(
    model: PathLike, out: PathLike, format: str | None, overwrite: bool, **options: Any
) -> Path:
    """Rewrite a quantized checkpoint in another format. Returns what `from_pretrained` opens."""
    format = format_for(out, format)
    source, sink = open_source(model, **options), sink_class(format or DEFAULT)
    output, tokenizer = Output(source, sink, out, overwrite), None
    source.check_quantized()
    if sink.needs_tokenizer or source.holds_tokenizer:
        try:
            tokenizer = source.tokenizer()
        except ValueError as error:
            if sink.needs_tokenizer:
                raise
            warnings.warn(f"no tokenizer is saved: {error}", stacklevel=1)
    loaded = source.load(as_stored=True)
    with output.replacing() as scratch:
        opened = open_sink(format, loaded, tokenizer)
        _carry_unused(source, opened, values=True)
        opened.save(scratch)
    return output.path


def _carry_unused(source: Source, sink: Sink, values: bool) -> None:
    """What the source holds arrives in the output, even if the model has no use for it."""
    files, keys = source.files, source.unused(sink.model)
    if sink.file and keys:
        warn_once(f"{files.path}: llama.cpp has no place for {listed(keys)}, so they are left out.")
    elif values:
        sink.extras = {key: files.read(key) for key in keys}
    else:
        entries = ((key, files.entries[key]) for key in keys)
        sink.extras = {k: torch.empty(e.shape, dtype=e.dtype, device="meta") for k, e in entries}


def best_device(name: Any) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return usable_device(default if name is None else name, "cannot use the device {}")
