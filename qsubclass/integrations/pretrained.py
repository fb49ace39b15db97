"""The methods of Hugging Face's libraries that would fail on packed weights."""

import copy
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from qsubclass.checkpoints import folders
from qsubclass.diagnostics import warn_once
from qsubclass.models import upstream
from qsubclass.storage import writing
from qsubclass.storage.reading import read_json
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.modules import dequantize_, is_quantized

_DIFFUSERS_FILES = (folders.CONFIG, "diffusion_pytorch_model[.-]*safetensors*")


def packed_footprint(usual: Any, *args: Any, **kwargs: Any) -> int:
    """transformers counts numel · element_size."""
    packed = [w for w in usual.__self__.parameters() if isinstance(w, AffineQuantizedTensor)]
    return usual(*args, **kwargs) + sum(w.nbytes - w.numel() * w.element_size() for w in packed)


def save_transformers(usual: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    model = usual.__self__
    if not is_quantized(model) or upstream.saves_only_adapters(model):
        return usual(save_directory, *args, **options)
    importlib.import_module("qsubclass.integrations.transformers_quantizer").enable_saving(model)

    def save(folder: Path) -> None:
        usual(folder, *args, **options)
        if (config := folder / folders.CONFIG).is_file():
            writing.write_json(config, read_json(config) | folders.GUARD)

    return _save_whole(save, save_directory, folders.CHECKPOINT_FILES, args, options)


def save_diffusers(usual: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    model = usual.__self__
    importlib.import_module("qsubclass.integrations.diffusers").describe_for_saving_(model)
    if not is_quantized(model):
        return usual(save_directory, *args, **options)
    if not options.get("safe_serialization", True):
        raise ValueError(
            "quantized weights are saved only as safetensors: leave safe_serialization on"
        )

    def save(folder: Path) -> None:
        usual(folder, *args, **options)

    return _save_whole(save, save_directory, _DIFFUSERS_FILES, args, options)


def save_as_floats(usual: Any, *args: Any, **options: Any) -> Any:
    """A sentence encoder's small `Dense` module has a file of its own, read without a quantizer."""
    if not is_quantized(usual.__self__):
        return usual(*args, **options)
    dequantize_(plain := copy.deepcopy(usual.__self__))
    return getattr(plain, usual.__name__)(*args, **options)


def _save_whole(
    save: Callable[[Path], None],
    directory: Any,
    replaced: tuple[str, ...],
    args: tuple,
    options: dict[str, Any],
) -> None:
    """Those libraries write in place, so an interrupted save would mix two checkpoints."""
    folder = Path(directory).expanduser()
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
    if folder.is_file() or not (args[0] if args else options.get("is_main_process", True)):
        return save(folder)  # which then writes nothing
    with writing.replacing_files(folder, () if options.get("variant") else replaced) as scratch:
        save(scratch)


def resize_as_floats(usual: Any, *args: Any, **options: Any) -> Any:
    """New rows of a table are there to be trained, so it becomes float."""
    model = usual.__self__
    sizes = (*args[:2], options.get("new_num_tokens"), options.get("pad_to_multiple_of"))
    if any(sizes) and is_quantized(model):
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        if is_quantized(ends := nn.ModuleList([table, head])):
            warn_once(
                "resizing makes the quantized embedding and head float. Quantize them again after."
            )
            dequantize_(ends)
    return usual(*args, **options)


def refuse_offloading(usual: Any, weight: Any, *args: Any, **options: Any) -> Any:
    if isinstance(weight, AffineQuantizedTensor):
        raise NotImplementedError(
            "accelerate cannot offload a quantized weight to disk, since it is several packed "
            "tensors. Keep the model in memory, or offload it to the CPU."
        )
    return usual(weight, *args, **options)


def keep_experts_grouped(moe: Any) -> None:
    """For few tokens on a GPU, transformers would copy each chosen expert, at every step.

    This is a plain function, since Dynamo traces it.
    """
    if usual := getattr(moe, "get_best_experts_implementation", None):

        @functools.wraps(usual)
        def best(experts: Any, *args: Any, **options: Any) -> str:
            packed = isinstance(experts.down_proj, AffineQuantizedTensor)
            return "grouped_mm" if packed else usual(experts, *args, **options)

        moe.get_best_experts_implementation = best
