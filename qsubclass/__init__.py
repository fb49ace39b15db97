"""GPTQ and int8 quantization for PyTorch: one tensor subclass, on fused kernels."""

from qsubclass.api import Int4WeightOnlyGPTQQuantizer, quantize_
from qsubclass.calibration.multitensor import MultiTensor
from qsubclass.compiler.export import decompositions
from qsubclass.config import (
    gptq_int4,
    gptq_intx,
    int4_weight_only,
    int8_dynamic,
    int8_static,
    int8_weight_only,
)
from qsubclass.dequantize import dequantize_
from qsubclass.diagnostics import FallbackWarning
from qsubclass.formats import (
    CheckpointError,
    from_pretrained,
    join_projections,
    load_,
    save,
    save_pretrained,
    split_projections,
)
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.int8 import Int8PerChannelLayout
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.layouts.plain import PlainLayout
from qsubclass.layouts.tiled import TensorCoreTiledLayout
from qsubclass.report import Report
from qsubclass.scale.streaming import quantize_pretrained
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.text import text_batches

__version__ = "0.1.0"

__all__ = [
    "AffineQuantizedTensor",
    "CheckpointError",
    "CpuBlockedLayout",
    "FallbackWarning",
    "Int4WeightOnlyGPTQQuantizer",
    "Int8PerChannelLayout",
    "MarlinLayout",
    "MultiTensor",
    "PlainLayout",
    "Report",
    "TensorCoreTiledLayout",
    "decompositions",
    "dequantize_",
    "from_pretrained",
    "gptq_int4",
    "gptq_intx",
    "int4_weight_only",
    "int8_dynamic",
    "int8_static",
    "int8_weight_only",
    "join_projections",
    "load_",
    "quantize_",
    "quantize_pretrained",
    "save",
    "save_pretrained",
    "split_projections",
    "text_batches",
]
