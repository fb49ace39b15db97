"""The only place that reads the call stack.

Some libraries mean something particular by an ordinary call, and offer no hook in its place: FSDP's
`new_zeros` asks for room for a shard, and a model's asks for float zeros.
"""

import functools
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qsubclass.tensor import fallback
from qsubclass.tensor.subclass import TORCH_FUNCTIONS, Handler

_DISPATCH = (
    *("qsubclass.tensor.", "qsubclass.integrations.callers"),
    *("torch._", "torch.functional", "torch.overrides", "torch.utils._"),
)


@dataclass(frozen=True)
class Caller:
    library: str
    """A module that is loaded whenever this can be the caller"""
    place: str
    """A function or a class, as "module:name"; or a whole package"""
    direct: bool = True
    """Whether it must call the tensor itself, and not through other functions"""

    @functools.cached_property
    def _code(self) -> tuple[str, set[str] | None]:
        """Its module's name, and the names of its functions."""
        try:
            found = pkgutil.resolve_name(self.place)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"qsubclass must recognize calls from {self.place}, which this release of "
                f"{self.library} no longer has: upgrade qsubclass, or use an earlier release of it"
            ) from error
        if inspect.ismodule(found):
            return self.place, None
        return found.__module__, set(vars(found)) if inspect.isclass(found) else {found.__name__}

    def is_calling(self) -> bool:
        if self.library not in sys.modules:
            return False
        module, functions = self._code
        for frame, _ in traceback.walk_stack(sys._getframe()):
            name = frame.f_globals.get("__name__", "")
            if name.startswith(module) and (not functions or frame.f_code.co_name in functions):
                return True
            if self.direct and not name.startswith(_DISPATCH):
                break
        return False

    def implements(self, function: Any) -> Callable[[Handler], Handler]:
        """Decorator: the handler takes this caller's calls. The tensor's own keeps all others."""
        usual = TORCH_FUNCTIONS.get(function, lambda *args, **kwargs: NotImplemented)

        def register(handler: Handler) -> Handler:
            def choose(*args: Any, **kwargs: Any) -> Any:
                return (handler if self.is_calling() else usual)(*args, **kwargs)

            TORCH_FUNCTIONS[function] = choose
            return handler

        return register


MODULE_TO = Caller("torch.nn", "torch.nn.modules.module")
DISTRIBUTED = Caller("torch.distributed", "torch.distributed")
DDP = Caller("torch.distributed.utils", "torch.distributed.utils:_sync_module_states")
FSDP = Caller("torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam")
PEFT = Caller("peft", "peft.utils.other:_set_layer_requires_grad", direct=False)

fallback.Caller.keeps_packed = DISTRIBUTED.is_calling
