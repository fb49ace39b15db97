"""Calibration text that a generative language model writes for itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qsubclass.affine import FLOAT_DTYPES
from qsubclass.calibration.state import Sandbox, eagerly
from qsubclass.diagnostics import progress
from qsubclass.generation.cache import grow
from qsubclass.generation.calls import is_cache
from qsubclass.kernels import cpu, dense
from qsubclass.kernels.attention import attention
from qsubclass.methods.rounding import RoundingConfig
from qsubclass.models.info import fitting_length
from qsubclass.pipeline.memory import machine_memory
from qsubclass.pipeline.ranks import Ranks
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.products import fused_linear

_SEQUENCES, _LENGTH, _AT_ONCE = 64, 256, 64
MOST_TOKENS = _SEQUENCES * _LENGTH
_SEED = 0
_BLOCK = 256
_MIN_INT8_WEIGHTS = 1 << 16  # a smaller product costs less than its call


def sampler_for(model: nn.Module, memory: int | None = None) -> Callable[..., list[Tensor]] | None:
    """`sample_text`, if this is a decoder-only transformers model that makes text from text."""
    config = getattr(model, "config", None)
    able = (
        hasattr(model, "generate")
        and getattr(model, "can_generate", bool)()
        and getattr(model, "main_input_name", None) == "input_ids"
        and not getattr(config, "is_encoder_decoder", False)
        and not any(parameter.is_meta for parameter in model.parameters())
    )
    return partial(sample_text, model, memory=memory) if able else None


def sample_text(model: Any, ranks: Ranks, memory: int | None = None) -> list[Tensor]:
    """This rank's share of the token ids that the model draws, the same on every call.

    `memory` is the bytes that the process may use; by default, most of the machine's.
    """
    from transformers import GenerationConfig

    config = model.config.get_text_config()
    embedding = model.get_input_embeddings().weight
    vocabulary, width = embedding.shape
    # A narrow model's Hessians are small, and are known well from fewer tokens.
    length = fitting_length(model, min(_LENGTH, max(16, width // 2)))
    generator = torch.Generator().manual_seed(_SEED)
    # Text that users bring may open with the start token or with any other.
    starts = torch.randint(vocabulary, (_SEQUENCES, 1), generator=generator, device="cpu")
    first = getattr(config, "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < vocabulary:
        starts[::2] = first
    mine = ranks.share(_SEQUENCES)
    starts = starts[mine]
    generator.manual_seed(_SEED + 1 + mine.start)
    if not len(starts):
        return []

    sandbox, sequences = Sandbox(model), []
    kernels = _FastKernels(sandbox, _worth_rounding(model, memory or machine_memory(), ranks.count))
    steps = (length - 1) * -(-len(starts) // _AT_ONCE)
    with progress("Sampling text", steps, hide=ranks.rank > 0) as bar, eagerly(model):

        def draw(ids: Tensor, scores: Tensor) -> Tensor:
            """Leaves greedy decoding one choice, so that the global generator is not used."""
            bar.update()
            levels = torch.rand(len(ids), 1, generator=generator, device="cpu")
            return scores.scatter_(1, _quantiles(scores, levels.to(scores.device)), torch.inf)

        for ids in starts.to(embedding.device).split(_AT_ONCE):
            with sandbox.entered(sandbox.fork()), kernels, _cache_in_place(model):
                # The model's own settings would stop at an end token, or penalize repeats.
                for module in model.modules():
                    if "generation_config" in vars(module):
                        module.generation_config = GenerationConfig(max_length=length)
                mask = torch.ones_like(ids)
                sequences.append(model.generate(ids, attention_mask=mask, logits_processor=[draw]))
    return list(torch.cat(sequences).split(max(1, 512 // length)))


def _quantiles(logits: Tensor, levels: Tensor) -> Tensor:
    """The token [B, 1] at which each row's cumulative probability passes its level [B, 1].

    A running sum cannot be vectorized, so it is taken over blocks, and then within one block.
    """
    rows, vocabulary = logits.shape
    blocks = logits.float().softmax(-1)
    if vocabulary % _BLOCK:
        blocks = F.pad(blocks, (0, -vocabulary % _BLOCK))
    blocks = blocks.view(rows, -1, _BLOCK)
    totals = F.pad(blocks.sum(-1).cumsum(-1), (1, 0))
    if not totals[:, -1].isfinite().all():
        raise ValueError(
            "the model's logits are not finite, so it cannot sample calibration text: "
            "load it in bfloat16 or float32"
        )
    levels = levels * totals[:, -1:]
    block = (torch.searchsorted(totals, levels) - 1).clamp_(0, blocks.shape[1] - 1)
    within = blocks.take_along_dim(block[..., None], 1)[:, 0].cumsum(-1)
    rest = torch.minimum(levels - totals.gather(1, block), within[:, -1:])
    return block * _BLOCK + torch.searchsorted(within, rest)


@contextmanager
def _cache_in_place(model: nn.Module) -> Iterator[None]:
    """Make the cache that `generate` picks write in place, and not copy itself at every token."""

    def swap(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
        for cache in filter(is_cache, options.values()):
            for layer in getattr(cache, "layers", ()):
                grow(layer, None)

    with ExitStack() as hooks:
        for module in model.modules():
            if "generation_config" in vars(module):
                hooks.enter_context(module.register_forward_pre_hook(swap, with_kwargs=True))
        yield


def _worth_rounding(model: nn.Module, memory: int | None, copies: int) -> set[int]:
    """The ids of the matrices to sample from in int8: the large ones, if there is room to spare."""
    large = [
        weight
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.is_cpu and weight.dtype in FLOAT_DTYPES
        if weight.dim() == 2 and weight.numel() >= _MIN_INT8_WEIGHTS
    ]
    needed = sum(p.nbytes for p in model.parameters()) + sum(p.numel() for p in large)
    fits = memory is not None and copies * needed <= memory / 2
    return set(map(id, large)) if large and fits and cpu.load() else set()


class _FastKernels(TorchFunctionMode):
    """Runs a step on our kernels. Rounding to 8 bits barely moves what the model would write."""

    def __init__(self, sandbox: Sandbox, rounded: set[int]) -> None:
        super().__init__()
        self._sandbox, self._rounded = sandbox, rounded
        self._copies: dict[tuple[int, bool], AffineQuantizedTensor] = {}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.linear and not kwargs and not types:
            if self._has_copy(*args[:2]):
                return fused_linear(args[0], self._copy(args[1], False), *args[2:])
            func = dense.linear
        elif func is torch.addmm and not kwargs and not types and self._has_copy(*args[1:3]):
            return fused_linear(args[1], self._copy(args[2], True), args[0])
        elif func is F.scaled_dot_product_attention and self._rounded and not types:
            func = attention
        self._sandbox.before_op(func, args)
        return func(*args, **(kwargs or {}))

    def _has_copy(self, x: Tensor, weight: Tensor) -> bool:
        return id(weight) in self._rounded and x.dtype == weight.dtype

    def _copy(self, weight: Tensor, transposed: bool) -> AffineQuantizedTensor:
        key = id(weight), transposed
        if key not in self._copies:
            # Inputs get a scale for each group, so that an outlier spoils only its own.
            config = RoundingConfig(bits=8, group_size=64, activations="int8")
            matrix = weight.detach().T if transposed else weight.detach()
            self._copies[key] = AffineQuantizedTensor.from_float(matrix, config)
        return self._copies[key]
