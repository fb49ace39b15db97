"""Compiles a function ahead of time with AOTInductor, for any value of some named sizes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qsubclass.compiler import upstream
from qsubclass.compiler.backend import Passes
from qsubclass.generation import weights
from qsubclass.kernels.cpu.attention import decode_attention
from qsubclass.kernels.cpu.merged import merged_blocked_linear

_SETTINGS = {
    # The kernels between the products are too short to share among threads.
    "cpp.threads": 1,
    # One package is built, for the host: a header is not reused, and probes of the compiler's
    # instruction sets would take as long as the build.
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": True,
    "size_asserts": False,
    "alignment_asserts": False,
    "aot_inductor.custom_ops_to_c_shims": {
        op: upstream.direct_call(op) for op in (merged_blocked_linear, decode_attention)
    },
    "post_grad_custom_pre_pass": Passes(),
}


class Input(NamedTuple):
    """A contiguous CPU tensor. Each axis is (factor, name): so many times that size, if any."""

    axes: Sequence[tuple[int, str | None]]
    dtype: torch.dtype


def build_package(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Input],
    examples: Sequence[Mapping[str, int]],
    file: Path,
) -> None:
    """Trace with the first of `examples`' sizes, and raise unless the trace holds for the rest."""
    graph, fakes, holds = upstream.trace_symbolically(function, inputs, examples[0])
    if not all(map(holds, examples)):
        raise NotImplementedError("its code branches on the number of tokens")
    upstream.compile_ahead(graph, fakes, _SETTINGS, file)


class FusedCalls(TorchFunctionMode):
    """While tracing, sends attention and blocked linears to the ops that suit a package."""

    def __init__(self, schemes: dict[int, Tensor]) -> None:
        super().__init__()
        self._schemes = schemes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (call := weights.blocked_call(func, args, kwargs)) and id(call[1]) in self._schemes:
            return weights.linear(*call, self._schemes[id(call[1])])
        if func is F.scaled_dot_product_attention and len(args) == 3:
            q, mask = args[0], kwargs.get("attn_mask")
            masked = mask is not None and mask.dim() == 4 and mask.dtype in (q.dtype, torch.bool)
            if masked and not kwargs.get("dropout_p") and not kwargs.get("is_causal"):
                mask = mask.expand(-1, -1, q.shape[2], args[1].shape[2])
                return decode_attention(*args, mask, kwargs.get("scale") or q.shape[-1] ** -0.5)
        return func(*args, **kwargs)
