"""The weights that llama.cpp's `llama-quantize` chooses, put back into a dense transformers model.

Needs the `gguf` package. Activations stay exact, so only the weights are compared.
"""

import copy
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from qsubclass.checkpoints import open_sink
from qsubclass.checkpoints.gguf.tensors import Route, keys_of
from qsubclass.formats.gguf import writing
from qsubclass.formats.gguf.reading import GgufFile


@dataclass
class Importance:
    """For each linear layer of the blocks, its squared inputs [K], summed over all tokens."""

    sums: dict[str, Tensor]
    windows: int
    tokens: int


@torch.no_grad()
def importance_matrix(model: nn.Module, windows: Iterable[Tensor]) -> Importance:
    """What `llama-imatrix` collects, which by default leaves out the head."""
    found = Importance({}, 0, 0)

    def add(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        squares = inputs[0].flatten(0, -2).float().square().sum(0).cpu()
        found.sums[name] = found.sums.get(name, 0) + squares

    hooks = [
        module.register_forward_pre_hook(partial(add, f"{name}.weight"))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings()
    ]
    try:
        for window in windows:
            ids = torch.atleast_2d(window).to(model.device)
            model.base_model(ids, use_cache=False)
            found.windows += len(ids)
            found.tokens += ids.numel()
    finally:
        for hook in hooks:
            hook.remove()
    return found


@torch.no_grad()
def llama_quantize(
    model: nn.Module,
    calibration: Iterable[Tensor] | Importance,
    tools: str | Path,
    kind: str,
    head: str | None = None,
) -> tuple[nn.Module, int]:
    """A float copy of `model` with the weights of a type such as "Q4_K_M", and their bytes.

    `calibration` is windows of token ids or, to share among types, their `importance_matrix`.
    `tools` is the folder that holds `llama-quantize`. `head` is a tensor type such as "Q8_0" for
    the head and embedding, in place of llama.cpp's own choice.
    """
    if not isinstance(calibration, Importance):
        calibration = importance_matrix(model, calibration)
    with tempfile.TemporaryDirectory() as folder:
        source, imatrix, result = (Path(folder, f"{n}.gguf") for n in ("float", "imatrix", "out"))
        write_float(source, model, AutoTokenizer.from_pretrained(model.name_or_path))
        write_imatrix(imatrix, calibration, model.config)
        quantize_file(tools, source, imatrix, result, kind, head)
        stored, quantized = GgufFile(result), copy.deepcopy(model)
        for name, weight in quantized.named_parameters():
            (key,) = keys_of(name, model.config)
            weight.copy_(Route(name, model.config).from_file(stored.read_float(key), weight.shape))
        return quantized, tensor_bytes(result)


def tensor_bytes(file: Path) -> int:
    return sum(entry.nbytes for entry in GgufFile(file).entries.values())


def write_float(path: Path, model: nn.Module, tokenizer: object) -> None:
    """In float32 throughout: with 16-bit weights, llama.cpp would round their inputs too."""
    contents = open_sink("gguf", model, tokenizer)
    infos = {key: info._replace(type="F32") for key, info in contents.infos.items()}
    metadata = contents.metadata | {"general.file_type": int(gguf.LlamaFileType.ALL_F32)}
    writing.write(path, metadata, infos, contents.data())


def write_imatrix(path: Path, importance: Importance, config: object) -> None:
    tensors = {}
    for name, sums in importance.sums.items():
        (key,) = keys_of(name, config)
        tensors[f"{key}.in_sum2"] = sums[None]
        tensors[f"{key}.counts"] = torch.full((1, 1), float(importance.tokens))
    metadata = {
        writing.ARCHITECTURE: "llama",
        "general.type": "imatrix",
        "imatrix.datasets": ["calibration"],
        "imatrix.chunk_count": importance.windows,
        "imatrix.chunk_size": importance.tokens // importance.windows,
    }
    infos = {key: writing.Info("F32", tuple(tensor.shape)) for key, tensor in tensors.items()}
    writing.write(path, metadata, infos, tensors.values())


def quantize_file(
    tools: str | Path, source: Path, imatrix: Path, result: Path, kind: str, head: str | None = None
) -> None:
    command = [Path(tools, "llama-quantize"), "--imatrix", imatrix]
    if head:
        command += ["--token-embedding-type", head, "--output-tensor-type", head]
    command += [source, result, kind, str(torch.get_num_threads())]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        result.unlink(missing_ok=True)
        raise RuntimeError(f"llama-quantize failed:\n{done.stderr[-2000:]}")
