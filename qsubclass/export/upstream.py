"""The private part of PyTorch's ONNX exporter that we use. It needs onnxscript."""

from typing import Any


def record_onnx_node(node: Any) -> None:
    """Add an `onnx_ir.Node` to the translation in progress. onnxscript needs an op's schema."""
    from torch.onnx._internal.exporter import _core

    assert _core.current_tracer is not None
    _core.current_tracer.nodes.append(node)
