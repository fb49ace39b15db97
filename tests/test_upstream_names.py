"""Each room keeps other libraries' private names in `upstream.py`, and a test must use each."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
MODULES = sorted((TESTS.parent / "qsubclass").rglob("upstream.py"))
CHECKED_IN = {
    "calibration": "calibration/test_upstream.py",
    "compiler": "compiler/test_torch_internals.py",
    "export": "export/test_onnx_internals.py",
    "generation": "containers/test_transformers_internals.py",
    "models": "containers/test_transformers_internals.py",
    "tensor": "tensor/test_tensor_internals.py",
}


def public_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = [target.id for target in getattr(node, "targets", None) or [node.target]]
        else:
            continue
        yield from (name for name in names if not name.startswith("_"))
        if isinstance(node, ast.ClassDef):
            yield from public_names(node.body)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.parent.name)
def test_each_name_is_checked(module):
    names = set(public_names(ast.parse(module.read_text("utf-8")).body))
    tests = ast.parse((TESTS / CHECKED_IN[module.parent.name]).read_text("utf-8"))
    used = {node.attr for node in ast.walk(tests) if isinstance(node, ast.Attribute)}
    assert names and not names - used
