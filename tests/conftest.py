import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from qsubclass import diagnostics

# Optimizing the glue between compiled kernels takes most of a compile, and changes no result.
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")
# Inductor would otherwise probe each instruction set in a new process that imports torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
gc.set_threshold(100_000)  # tracing makes millions of objects, and few of them are garbage

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# ExecuTorch is built for one torch, so `make test` installs it only beside that.
collect_ignore = [] if find_spec("executorch") else ["export/test_executorch.py"]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("compiles") is None)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts from the same seed, and sees its own one-time warnings."""
    torch.manual_seed(0)
    diagnostics._warned.clear()
    _undo_the_loader_import()


def _undo_the_loader_import():
    """Many tests need transformers' own reader, which importing that module takes over."""
    if sys.modules.pop("qsubclass.integrations.transformers", None):
        base = sys.modules["transformers"].PreTrainedModel
        base.from_pretrained = vars(base)["from_pretrained"].__wrapped__


@pytest.fixture(scope="session")
def shared():
    """The folder of golden vectors and reference text."""
    default = Path(__file__).resolve().parents[2] / "shared"
    folder = Path(os.environ.get("QSUBCLASS_SHARED", default))
    if not (folder / "golden").is_dir():
        reason = f"no golden vectors in {folder}; set QSUBCLASS_SHARED"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return folder
