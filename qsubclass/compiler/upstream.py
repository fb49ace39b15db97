"""What the backend needs of Dynamo's and Inductor's private parts, each behind one name.

`tests/compiler/test_torch_internals.py` checks each, so that a change upstream fails there first.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ConstantSource, SubclassAttrListSource
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

_TENSOR_GUARDS = ("TENSOR_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH", "EQUALS_MATCH")
_C_TYPES = {
    "Tensor": "AtenTensorHandle",
    "Optional[Tensor]": "AtenTensorHandle*",
    "int": "int64_t",
    "bool": "int32_t",
    "float": "double",
}


def inductor(mode: str | None, options: Any, defaults: dict[str, Any]) -> Callable[..., Any]:
    """Inductor as a backend. `mode` and `options`, which it checks, override `defaults`."""
    backend = torch._TorchCompileInductorWrapper(mode, options, None)
    backend.config = defaults | backend.config
    return backend


def call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node at the insertion point, with the fake result that Inductor expects on it."""
    node = graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
    with detect_fake_mode(fake_args):  # type: ignore[union-attr]
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node


def set_args(node: fx.Node, *args: Any) -> None:
    node.args = args
    node.meta.pop("eager_input_vals", None)  # or Inductor copies them into the old ones' strides


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in ops


def guard_only(attribute: str, inputs: Iterable[tuple[fx.Node, list[str]]]) -> None:
    """Guard each subclass input by one attribute, and not as a tensor with these inner tensors."""
    if (context := TracingContext.try_get()) is None:
        return
    covered = set()
    for node, inner in inputs:
        if source := getattr(node.meta.get("grapharg"), "source", None):
            covered |= {source, SubclassAttrListSource(source)}
            covered |= {AttrSource(source, name) for name in inner}
            install_guard(AttrSource(source, attribute).make_guard(GuardBuilder.EQUALS_MATCH))
    guards = context.guards_context.dynamo_guards
    for guard in list(guards):
        if guard.originating_source in covered and guard.create_fn_name() in _TENSOR_GUARDS:
            guards.inner.remove(guard)


class _OnThisThread:
    """Makes a model take its traceable paths, while other threads' models go on as usual."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread


def trace_symbolically(
    function: Callable[..., Any], inputs: Sequence[Any], sizes: Mapping[str, int]
) -> tuple[fx.GraphModule, list[Any], list[str]]:
    """The ATen graph, its fake inputs, and what it assumes of the sizes, as Python expressions."""
    shapes, sizes_of = ShapeEnv(), dict[Any, Any]({None: 1})
    symbols = {}
    for name, hint in sizes.items():
        symbols[name] = shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        sizes_of[name] = shapes.create_symintnode(symbols[name], hint=hint)
    with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True):
        fakes = [
            torch.empty([factor * sizes_of[name] for factor, name in axes], dtype=dtype)
            for axes, dtype in inputs
        ]
        with patch.object(torch.compiler, "_is_compiling_flag", _OnThisThread()):
            graph = make_fx(function, tracing_mode="symbolic")(*fakes)
    names = {symbol: sympy.Symbol(name, integer=True) for name, symbol in symbols.items()}
    # A size that depends on values has a symbol of its own, which the compiled code checks.
    guards = (guard.expr for guard in shapes.guards if guard.expr.free_symbols <= names.keys())
    return graph, fakes, [PythonPrinter().doprint(guard.xreplace(names)) for guard in guards]


def compile_ahead(graph: fx.GraphModule, fakes: list[Any], settings: dict, file: Path) -> None:
    from torch._inductor.compile_fx import compile_fx_aot
    from torch._inductor.package import package_aoti

    settings = settings | {"aot_inductor.package": True}
    with _wrapper_built_beside_kernels():
        files = compile_fx_aot(graph, fakes, config_patches=settings)
    package_aoti(str(file), files)  # type: ignore[arg-type]


@contextmanager
def _wrapper_built_beside_kernels() -> Iterator[None]:
    """Inductor compiles a package's two files in turn. Only the link needs the first."""
    from torch._inductor.cpp_builder import CppBuilder

    usual, is_ours, waiting = CppBuilder.build, _OnThisThread(), list[Future[None]]()

    def build(builder: CppBuilder) -> None:
        target = builder.get_target_file_path()
        if is_ours and target.endswith(".wrapper.o"):
            return waiting.append(pool.submit(usual, builder))
        while is_ours and waiting and not target.endswith(".o"):
            waiting.pop().result()
        return usual(builder)

    with ThreadPoolExecutor(1) as pool, patch.object(CppBuilder, "build", build):
        yield


def direct_call(op: Any) -> list[str]:
    """Declares the pointer that `QS_DIRECT` defines for an op, for `custom_ops_to_c_shims`."""
    types = [_C_TYPES[str(argument.type)] for argument in op._schema.arguments]
    name = op._schema.name.partition("::")[2]
    return [f"AOTITorchError (*const aoti_torch_cpu_{name})({', '.join(types)}, AtenTensorHandle*)"]
