"""The private part of PyTorch's ONNX exporter that our translations rely on."""

import pytest
import torch

from qsubclass.export import upstream

ir = pytest.importorskip("onnx_ir")
pytest.importorskip("onnxscript")


def test_a_recorded_node_joins_the_exported_graph():
    def translate(x):
        node = ir.node("Gelu", [x], domain="com.microsoft", version=1)
        upstream.record_onnx_node(node)
        return node.outputs[0]

    table = {torch.ops.aten.relu.default: translate}
    model, x = torch.nn.ReLU().eval(), torch.ones(2)
    graph = torch.onnx.export(model, (x,), custom_translation_table=table).model.graph
    assert [(node.domain, node.op_type) for node in graph] == [("com.microsoft", "Gelu")]
