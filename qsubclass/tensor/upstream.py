"""The private parts of PyTorch that we use."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
can_assign_data = torch._has_compatible_shallow_copy_type

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


any_autocast = torch._C._is_any_autocast_enabled  # the public query needs a device
in_func_transform = torch._C._are_functorch_transforms_active


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A composite op, by the ops that it is made of; NotImplemented for any other.

    An export that keeps a composite op whole hides its decomposition, which we still need.
    """
    result = op.decompose(*args, **kwargs)
    if result is NotImplemented and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    ):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    return result


def written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that `op` may write to."""
    if op.namespace == "c10d":  # their schemas do not say
        return [args, kwargs]
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def has_values(tensor: torch.Tensor) -> bool:
    """False on the meta device, and in a trace."""
    return not (tensor.is_meta or is_fake(tensor))


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def can_swap(tensor: torch.Tensor) -> bool:
    """Whether `torch.utils.swap_tensors` takes it. Traces, views and autograd graphs pin it."""
    return not weakref.getweakrefs(tensor) and tensor._use_count() == 1  # type: ignore[attr-defined]


def ask_subclasses_about_sharing(answer: Callable[[Tensor, Tensor], bool]) -> torch.library.Library:
    """While the result lives, C++ asks `answer` before `.data =`, if a subclass takes part.

    The op is decomposed before `__torch_dispatch__` could see it. This key comes earlier, and plain
    tensors lack it.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", answer, "PythonTLSSnapshot")
    return library


def can_share_data_as_usual(old: Tensor, new: Tensor) -> bool:
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, old, new)
