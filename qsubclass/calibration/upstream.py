"""Every private name of other libraries that calibration uses. test_upstream.py pins each."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree  # noqa: F401

MODULE_REGISTRIES = vars(nn.Module()).keys() - {"_buffers"}  # parameters, children, hooks, flags
# Those that a first forward may add to, as transformers does to capture hidden states.
LAZY_REGISTRIES = {"_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks"}

_C: Any = torch._C
_FLAGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "nnpack_enabled"),
    *("mkldnn_enabled", "mkldnn_deterministic", "sdp_priority_order"),
    *("math_sdp_allow_fp16_bf16_reduction", "cublas_allow_fp16_accumulation"),
)
_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_PRECISIONS = (  # each sets those after it
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    while (now := _autocast_depth()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()


def _or_none(read: Callable[[], Any]) -> Any:
    """The older settings of precision refuse to answer where the newer ones contradict them."""
    try:
        return read()
    except RuntimeError:
        return None


SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    *((getattr(_C, f"_get_{flag}"), getattr(_C, f"_set_{flag}")) for flag in _FLAGS),
    *(
        (getattr(_C, f"_get_{kind}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kind}"))
        for kind in _ATTENTIONS
    ),
    (
        partial(_or_none, torch.get_float32_matmul_precision),
        lambda value: value is None or _C._set_float32_matmul_precision(value),
    ),
    (
        partial(_or_none, _C._get_cudnn_allow_tf32),
        lambda value: value is None or _C._set_cudnn_allow_tf32(value),
    ),
    *(
        (partial(_C._get_fp32_precision_getter, *key), partial(_C._set_fp32_precision_setter, *key))
        for key in _PRECISIONS
    ),
    *(
        (partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device))
        for device in ("cpu", "cuda")
    ),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (_autocast_depth, _set_autocast_depth),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
    ),
]
"""How to read and write each setting that a forward may change, in the order to restore them."""


def version(tensor: Tensor) -> int | None:
    """How often a tensor has been written in place, if it keeps count."""
    return None if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def wrapper_like(cls: type, tensor: Tensor) -> Any:
    """An instance of a Tensor subclass with this tensor's shape, dtype and device, but no data."""
    return Tensor._make_wrapper_subclass(
        cls, tensor.shape, dtype=tensor.dtype, device=tensor.device
    )


@cache
def writes_first_argument(name: str) -> bool:
    """Whether the schema of the torch function of this name marks its first tensor as written."""
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name.partition('.')[0]}"):
        for first in schema.arguments[:1]:
            is_written = first.alias_info is not None and first.alias_info.is_write
            if is_written and isinstance(first.type, torch.TensorType) and not first.kwarg_only:
                return True
    return name == "__setitem__"


@contextmanager
def function_modes_kept() -> Iterator[None]:
    """Put the thread's stack of TorchFunctionModes back on exit."""
    modes = torch.overrides._get_current_function_mode_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


def attention_body() -> Callable:
    """F.multi_head_attention_forward as plain Python, so that a mode sees the ops inside it."""
    whole = F.multi_head_attention_forward
    scope = whole.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(whole.__code__, scope, argdefs=whole.__defaults__)


def is_compiled(module: nn.Module) -> bool:
    return (
        module._compiled_call_impl is not None  # module.compile()
        or hasattr(module.forward, "_torchdynamo_orig_callable")  # torch.compile(module.forward)
        or "_orig_mod" in module._modules  # torch.compile(module)
    )


def is_offloading(module: nn.Module) -> bool:
    """Whether accelerate keeps the module's weights elsewhere, and brings them in for each call."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(one, "offload", False) for one in getattr(hook, "hooks", [hook]))


def calibration_config(config: Any) -> Any:
    """A copy of a transformers config: nothing kept layer by layer, each expert on its own rows."""
    config = copy.copy(config)
    settings = vars(config)
    for key in ("use_cache", "output_hidden_states", "_output_attentions"):
        if settings.get(key):
            settings[key] = False
    if settings.get("_experts_implementation_internal") not in (None, "eager"):
        settings["_experts_implementation_internal"] = "grouped_mm"
    return config
