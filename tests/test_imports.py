"""The order of the rooms, which pyproject.toml lists. Imports inside functions count."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp


def test_imports_point_down():
    command = [sys.executable, "-c", "import importlinter.cli as c; c.lint_imports_command()"]
    root = Path(__file__).parents[1]
    done = subprocess.run([*command, "--no-cache"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0 and "1 kept" in done.stdout, done.stdout + done.stderr


def test_no_import_circle():
    graph = grimp.build_graph("qsubclass", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_making_a_config_imports_neither_torchao_nor_transformers():
    code = """
import pickle, sys, qsubclass as q
configs = [
    q.gptq_int4(), q.gptq_intx(3), q.gptq_auto(4.5), q.gptq_auto(size="9MB", target="vllm"),
    q.int4_weight_only(), q.intx_weight_only(5), q.int8_weight_only(), q.int8_dynamic(),
    q.int8_static(), q.Int4WeightOnlyGPTQQuantizer(),
]
assert pickle.loads(pickle.dumps(configs)) == configs
print(sorted({"torchao", "transformers"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
