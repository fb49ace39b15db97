"""Quantizing a transformers checkpoint without ever holding the float model."""

import os
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qsubclass.diagnostics import require
from qsubclass.formats import conversions, is_quantized, skeleton
from qsubclass.formats.checkpoint import Checkpoint
from qsubclass.formats.files import TensorFiles
from qsubclass.formats.folders import HUB_OPTIONS, find_folder, find_weights
from qsubclass.formats.loading import Loader
from qsubclass.formats.settings import Settings
from qsubclass.job import Job
from qsubclass.report import Report
from qsubclass.scale.memory import machine_memory
from qsubclass.targets import Filter, Plan, check_finite, make_plan
from qsubclass.tensor.subclass import check_dtype


def quantize_pretrained(
    path_or_name: str | os.PathLike[str],
    config: Any,
    filter_fn: Filter | None = None,
    device: torch.device | str | int | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    memory: int | str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    process_group: Any = None,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> tuple[Any, Report]:
    """Load and quantize a float safetensors checkpoint, reading each weight only when it is needed.

    Returns the model, on the CPU, and the report. The codes are those that `quantize_` gives the
    loaded model. The arguments are those of `quantize_`, then those of `from_pretrained`. `memory`
    is by default four fifths of the machine's. GPTQ needs `calibration`: sampling text would read
    the whole checkpoint once a token.
    """
    require("transformers", "transformers")
    job = Job(device, calibration, tokenizer, memory or machine_memory(), work_dir, process_group)
    with job.running():
        if dtype is not None:
            check_dtype(dtype)
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        if is_quantized(path_or_name, **hub_options):
            raise ValueError(f"{path_or_name} is already quantized: load it with from_pretrained")
        folder = find_folder(path_or_name, weights=True, **hub_options)
        files = TensorFiles(find_weights(folder))
        checkpoint = Checkpoint(folder, Settings({}, str(folder)), files, None)
        model = skeleton.build_skeleton(checkpoint, dtype, model_class, trust_remote_code, options)
        model.name_or_path = model.config.name_or_path = str(path_or_name)

        reader = _Reader(model.eval(), files)
        streamed = reader.choose(make_plan(model, config, filter_fn))
        if calibration is None and any(target.needs_data for target in streamed.targets):
            raise ValueError(
                "a streamed model cannot sample its own text: pass calibration=, or load the "
                "model and call quantize_"
            )
        batches = job.prepare(model, streamed)
        reader.load_the_rest()
        plan = reader.choose(make_plan(model, config, filter_fn))  # the parameters are new
        results = job.solve(model, plan, batches)
    return model, job.install(model, plan, results)


class _Reader:
    """Gives the model's tensors from the checkpoint's, which may be named or split otherwise."""

    def __init__(self, model: Any, files: TensorFiles) -> None:
        self._files = files
        self._loader = Loader(model, files, torch.device("cpu"), None)
        self._converter = conversions.Converter(model, files)
        self._streamed: set[str] = set()
        self._latest: dict[str, Tensor] = {}

        def blank(key: str) -> Tensor:
            entry = files.entries[key]
            return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

        groups = defaultdict(list)
        for key in files.entries:
            groups[self._converter.rename(key)[0]].append(key)
        self._keys: dict[str, list[str]] = {}
        for name, tensor, key in self._converter.run(list(files.entries), blank):
            self._loader.check(name, tuple(tensor.shape), key)
            self._keys[name] = groups[self._converter.rename(key)[0]]

    def choose(self, plan: Plan) -> Plan:
        """Have the plan's weights read on demand, but for those that an embedding looks up."""
        for target in plan.targets:
            name = f"{target.places[0].path}.{target.places[0].attribute}"
            alone = len(target.places) == 1 and name in self._keys
            if alone and not isinstance(target.places[0].module, nn.Embedding):
                target.weight.read = partial(self._read, name)
                self._streamed.add(name)
        return plan

    def load_the_rest(self) -> None:
        loader = self._loader
        for name in self._keys:
            if name in self._streamed:
                dtype = loader.placement(name).dtype
                loader.loaded[name] = torch.empty_like(loader.expected[name], dtype=dtype)
            else:
                self._load(name)
        loader.install()

    def _load(self, name: str) -> None:
        for found, tensor, key in self._converter.run(self._keys[name], self._files.read):
            if found == name:
                self._loader.add_float(name, tensor, key)

    def _read(self, name: str) -> Tensor:
        if name not in self._latest:
            # One cohort may reach the next weight while another still needs this one.
            self._latest = dict(list(self._latest.items())[-1:])
            self._loader.loaded.pop(name, None)
            self._load(name)
            self._latest[name] = self._loader.loaded.pop(name).contiguous()
            check_finite(name, self._latest[name])
        return self._latest[name]
