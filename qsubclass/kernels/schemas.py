"""Where every op is defined. `kernel_library` gives C++ the same schemas, from this table.

Exported programs name these ops, so a released schema never changes.
"""

import torch
from torch._ops import OpOverload

library = torch.library.Library("qsubclass", "FRAGMENT")
SCHEMAS: dict[str, str] = {}


def define(name: str, signature: str, *tags: torch.Tag) -> OpOverload:
    SCHEMAS[name] = name + signature
    if not hasattr(torch.ops.qsubclass, name):  # else this process has loaded a kernel library
        library.define(SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.qsubclass, name).default
