"""The table of other libraries' callers, and what happens when a name in it is gone."""

import importlib
import inspect
import sys

import pytest
import torch
from reference import random_weight

from qsubclass.integrations import callers
from qsubclass.integrations.callers import Caller
from qsubclass.tensor.subclass import TORCH_FUNCTIONS

TABLE = {name: one for name, one in vars(callers).items() if isinstance(one, Caller)}


def test_the_table_is_found():
    assert TABLE.keys() >= {"MODULE_TO", "DISTRIBUTED", "DDP", "FSDP", "PEFT"}


@pytest.mark.parametrize("caller", TABLE.values(), ids=TABLE)
def test_each_entry_names_something_that_exists(caller):
    importlib.import_module(caller.library)
    module, _, name = caller.place.partition(":")
    found = importlib.import_module(module)
    if name:
        found = getattr(found, name)
        assert inspect.isclass(found) or inspect.isfunction(found)
        # A decorator's wrapper would run under another name, and in another module.
        assert not hasattr(found, "__wrapped__")
    assert caller.is_calling() is False


@pytest.mark.parametrize("place", ["torch.nn:nonesuch", "torch.nn.nonesuch:function"])
def test_a_missing_name_is_an_error_at_every_call(place, monkeypatch):
    monkeypatch.setitem(TORCH_FUNCTIONS, torch.clone, lambda weight: weight)
    Caller("torch.nn", place).implements(torch.clone)(lambda weight: None)
    weight, _ = random_weight(8, 64)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"calls from {place}, .* no longer has: upgrade"):
            torch.clone(weight)


def test_a_library_that_is_not_loaded_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("def function(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert not Caller("unloaded", "unloaded:function").is_calling()
    assert "unloaded" not in sys.modules


def relay(function):
    return function()


@pytest.mark.parametrize("direct", [True, False])
def test_only_an_indirect_caller_is_seen_through_other_functions(direct):
    caller = Caller(__name__, f"{__name__}:relay", direct)
    assert relay(caller.is_calling) and not caller.is_calling()
    assert relay(lambda: caller.is_calling()) == (not direct)
