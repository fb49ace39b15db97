"""The entry points."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qsubclass.affine import FLOAT_DTYPES, check_grid
from qsubclass.calibration.batches import Call
from qsubclass.checkpoints import open_sink, open_source
from qsubclass.checkpoints.conversions import warn_of_unused
from qsubclass.checkpoints.folders import HUB_OPTIONS
from qsubclass.checkpoints.mapping import unmap_
from qsubclass.checkpoints.streaming import open_stream
from qsubclass.diagnostics import listed, one_device, require
from qsubclass.generation.sampling import sampler_for
from qsubclass.integrations import peft
from qsubclass.layouts import Layout
from qsubclass.layouts.base import Activations
from qsubclass.layouts.tiled import TensorCoreTiledLayout
from qsubclass.methods.gptq import gptq_int4
from qsubclass.models.info import is_pretrained, processor_of, untie_config_
from qsubclass.pipeline.memory import machine_memory
from qsubclass.pipeline.merge import MergeReport
from qsubclass.pipeline.plan import Filter
from qsubclass.pipeline.ranks import Ranks
from qsubclass.pipeline.report import Report
from qsubclass.pipeline.run import Options, run
from qsubclass.storage.reading import PathLike
from qsubclass.tensor.modules import unwrapped


def quantize_(
    model: nn.Module,
    config: Any,
    filter_fn: Filter | None = None,
    device: torch.device | str | int | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    memory: int | str | None = None,
    work_dir: PathLike | None = None,
    process_group: Any = None,
) -> Report:
    """Quantize a model's weights in place. After any error or Ctrl-C the model is as it was.

    Args:
        model: Any module, compiled or not. It stays on its device.
        config: A config such as `gptq_int4()`, or one of torchao's; or a dict from module-name
            globs to configs or None, where the first match wins. Output heads, MoE routers and
            weights tied to an embedding stay float unless a glob spells out their name.
        filter_fn: `filter_fn(module, name)` says which layers to quantize. It may pick heads.
        device: Where the products, Hessians and solver run. By default, where each weight is.
        calibration: An iterable of tensors, tuples or dicts, each one call of the model; or a
            MultiTensor, or a tuple or dict of them; or a function that uses the model, such as
            `lambda: encoder.encode(texts)`, whose calls are recorded. Without it, a generative
            language model samples its own text, and any other gets GPTQ's data-free solution.
        tokenizer: With it, `calibration` is text: a file's path, strings or conversations.
        memory: The CPU memory that the process may use, in bytes or as in "12GiB". Activations
            that would exceed it wait on disk. A run that cannot fit is refused at the start.
        work_dir: A folder where each layer is saved as it is solved. The same call then takes up
            an interrupted run.
        process_group: The ranks of torch.distributed that make this call together. Each has the
            whole model and its own share of `calibration`, and all end with the same weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    model = unwrapped(model)
    _check_plain(model)
    options = Options(device, calibration, tokenizer, memory, work_dir, Ranks(process_group))
    report = run(model, config, filter_fn, options, sampler_for(model, options.memory))
    if is_pretrained(inner := peft.base_model(model)):
        _enable_saving(inner)
        unmap_(inner)
    return report


def _check_plain(model: nn.Module) -> None:
    """compressed-tensors' reader leaves hooks, scales and offloaded tensors in the layers."""
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        raise ValueError(
            "compressed-tensors has quantized this model, and its layers are no longer plain. To "
            "quantize such a checkpoint again, call qsubclass.quantize_pretrained(folder, config)."
        )


def _enable_saving(model: Any) -> None:
    from qsubclass.integrations.transformers_quantizer import enable_saving  # imports transformers

    enable_saving(model)


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.pop(key) for key in (*HUB_OPTIONS, "gguf_file") if key in options}


def merge_adapters_(model: nn.Module, *, bits: int = 8) -> MergeReport:
    """Fold peft's active adapters into the weights, in place, and remove every adapter layer.

    Returns how much of its update each weight kept. After any error the model is as it was.

    Args:
        model: A PeftModel, or any module with peft's layers in it.
        bits: The new width of each packed weight that an adapter changes. An update is usually
            far smaller than a 4-bit step, so less than 8 may lose it, which gives a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_grid(bits, -1)
    model = unwrapped(model)
    report = peft.merge_(model, bits)
    if is_pretrained(inner := peft.base_model(model)):
        untie_config_(inner, inner.config)
    return report


def quantize_pretrained(
    path_or_name: PathLike,
    config: Any,
    filter_fn: Filter | None = None,
    device: torch.device | str | int | None = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    memory: int | str | None = None,
    work_dir: PathLike | None = None,
    process_group: Any = None,
    dtype: torch.dtype | str | None = None,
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
    ranks = Ranks(process_group)
    how = Options(device, calibration, tokenizer, memory or machine_memory(), work_dir, ranks)
    with ranks.together(), torch.inference_mode(False):
        source = open_source(
            path_or_name, trust_remote_code=trust_remote_code, **_hub_options(options)
        )
        model = source.skeleton(dtype, model_class, **options).eval()
        source.check_quantizable()
        warn_of_unused(model, source.files, source.unused(model))
        stream = open_stream(model, source)
    report = run(model, config, filter_fn, how, stream=stream)
    _enable_saving(model)
    return model, report


def from_pretrained(
    path_or_name: PathLike,
    dtype: torch.dtype | str | None = None,
    *,
    device: torch.device | str | int | None = None,
    layout: Layout | None = None,
    model_class: type | None = None,
    trust_remote_code: bool = False,
    allow_ambiguous_zeros: bool = False,
    activations: Activations = None,
    gguf_file: str | None = None,
    **options: Any,
) -> Any:
    """Load a quantized checkpoint, such as GPTQ, AWQ, FP8, NVFP4, NF4 or GGUF.

    It becomes a transformers model whose quantized weights are packed; the float model is never
    built. A damaged or unsupported checkpoint raises `CheckpointError`.

    Args:
        path_or_name: A folder, a GGUF file, or the name of a model on the Hugging Face Hub.
        dtype: What the model computes in; by default, its config's. Scales keep their own dtype.
        device: Where the model goes; the CPU by default.
        layout: By default, the fastest for the device.
        model_class: A transformers model or Auto class, if not the config's `architectures`. A
            head that the checkpoint lacks is new and float, with a warning.
        trust_remote_code: Whether to run model code that comes with the checkpoint.
        allow_ambiguous_zeros: Warn, rather than raise, where a GPTQ v1 file has lost zero points.
        activations: "int8" rounds the inputs of weight-only layers, as llama.cpp does.
        gguf_file: The one file to read, of a folder or repository that holds several.
        options: The hub's `revision`, `token`, `cache_dir`, `local_files_only`, `force_download`;
            `attn_implementation`, `experts_implementation`, `ignore_mismatched_sizes`, a
            `device_map` that is one device; or fields of the model's config.
    """
    require("transformers", "transformers")
    if activations not in (None, "int8"):
        raise ValueError(f'activations must be None or "int8", not {activations!r}')
    where = one_device(options.pop("device_map", device))
    trust = {"trust_remote_code": trust_remote_code, "allow_ambiguous_zeros": allow_ambiguous_zeros}
    source = open_source(path_or_name, gguf_file, **trust, **_hub_options(options))
    source.check_quantized()
    model = source.load(dtype, where, layout, model_class, activations=activations, **options)
    _enable_saving(model)
    return model


def save_pretrained(
    model: Any,
    path: PathLike,
    format: str | None = None,
    *,
    max_shard_size: int = 5 * 10**9,
    tokenizer: Any = None,
) -> None:
    """Write a quantized transformers model's weights and config to the folder `path`.

    A format that cannot hold the model exactly is refused; a warning names any known reader that
    will refuse the result. A checkpoint already in the folder is replaced, only on success, and
    other files stay.

    Args:
        format: "compressed-tensors", "gptq", "gptq_v2", "awq" or "marlin"; "gguf", which is
            the one file `path/model.gguf`, for llama.cpp; or "qsubclass", which holds any model. By
            default, compressed-tensors where that holds the model, and otherwise our own.
        max_shard_size: In bytes. A GGUF file is never split.
        tokenizer: Is saved too. A GGUF file needs one, and by default takes the one that lies
            where the model was loaded from. The processor of a speech or vision model is saved too.
    """
    sink = open_sink(format, peft.without_wrapper(model), tokenizer)
    if not sink.needs_tokenizer:
        sink.processor = processor_of(sink.model)
    sink.save(path, max_shard_size)


def compile_(model: nn.Module, *, cache_dtype: torch.dtype | None = None, **options: Any) -> None:
    """Make a model fast, in place.

    For a generative transformers model, or a peft model around one, this changes only `generate`,
    which compiles on its first call; a CPU keeps the result on disk. A transformers text encoder on
    a CPU, or a model around one, gets its blocks compiled in the same way, for inference at any
    size. For any other module, or with options, it is `model.compile(backend="qsubclass", ...)`.

    Args:
        cache_dtype: What the key/value cache holds on a CPU; by default, the model's dtype. With
            `torch.float16`, a float32 model reads half as many bytes of a long context, and with
            `torch.int8` a quarter.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if cache_dtype is not None and cache_dtype not in (*FLOAT_DTYPES, torch.int8):
        raise TypeError(
            f"cache_dtype must be torch.int8, float16, bfloat16 or float32, not {cache_dtype!r}"
        )
    model = unwrapped(model)
    generative = [m for m in model.modules() if getattr(type(m), "can_generate", bool)()]
    if not (generative and hasattr(model, "generate")):
        if cache_dtype is not None:
            raise TypeError(f"cache_dtype is for generative models, not a {type(model).__name__}")
        from qsubclass.generation import encoders

        if encoder := not options and encoders.find(model):
            encoders.compile_encoder_(encoder)
        else:
            model.compile(backend="qsubclass", **options)
    elif options:
        raise TypeError(
            f"compile_ takes only cache_dtype for a generative model, not {listed(options)}"
        )
    else:
        from qsubclass.generation.generate import Generate

        for inner in generative:  # a multimodal model may pass the call on to its language model
            own = vars(inner).get("generate")
            own = own.own if isinstance(own, Generate) else own
            inner.generate = Generate(inner, cache_dtype, own)  # type: ignore[assignment]


@dataclass
class Int4WeightOnlyGPTQQuantizer:
    """torchao's former entry point to GPTQ, on top of `quantize_`.

    On CUDA the weights get `TensorCoreTiledLayout(inner_k_tiles)`, and elsewhere the fastest
    layout. Every layout pads as it needs, so `padding_allowed` changes nothing.
    """

    blocksize: int = 128
    percdamp: float = 0.01
    group_size: int = 64
    inner_k_tiles: int = 8
    padding_allowed: bool = True
    device: torch.device | str | None = None

    def quantize(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Quantize `model` in place and return it.

        The other arguments are the model's, as MultiTensors; or `inputs`, a list of those.
        """
        if kwargs.keys() == {"inputs"} and not args:
            args, kwargs = (kwargs["inputs"],), {}
        listed_inputs = len(args) == 1 and not kwargs and not isinstance(args[0], torch.Tensor)
        inputs = args[0] if listed_inputs else [Call(args, kwargs)]
        tiled = TensorCoreTiledLayout(inner_k_tiles=self.inner_k_tiles)
        config = gptq_int4(
            self.group_size,
            layout=tiled if any(p.is_cuda for p in model.parameters()) else None,
            damping=self.percdamp,
            block_size=self.blocksize,
        )
        quantize_(model, config, device=self.device, calibration=inputs)
        return model
