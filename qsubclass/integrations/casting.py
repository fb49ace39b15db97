"""What `Module.to` needs in order to convert a whole model, and never half of one.

It converts each parameter, asks whether the result could be assigned to `.data`, and then either
swaps the two (traceable subclasses), assigns it, or makes a new parameter.
"""

from typing import Any

import torch
from torch import Tensor

from qsubclass.integrations.callers import MODULE_TO
from qsubclass.tensor import upstream
from qsubclass.tensor.subclass import AffineQuantizedTensor


class _ToAssign(AffineQuantizedTensor):
    """A converted weight on its way into a module. It is not traceable, so it is not swapped."""

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError("__tensor_flatten__")

    def detach(self) -> Tensor:
        """`nn.Parameter` calls this, and wants a result of the same class."""
        self.__class__ = AffineQuantizedTensor  # type: ignore[assignment]
        return self.detach()


@MODULE_TO.implements(upstream.can_assign_data)
def can_assign_data(old: Tensor, new: Tensor) -> bool:
    """A weight that cannot be swapped, as while an export or an output lives, is not."""
    assignable = type(old) is type(new) and upstream.can_assign_data(old, new)
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    if type(old) is type(new) and not (swaps or upstream.can_swap(old)):
        new.__class__ = _ToAssign
    return assignable
