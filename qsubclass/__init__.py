"""GPTQ and int8 quantization for PyTorch: one tensor subclass, on fused kernels."""

from qsubclass.api import (
    Int4WeightOnlyGPTQQuantizer,
    compile_,
    from_pretrained,
    merge_adapters_,
    quantize_,
    quantize_pretrained,
    save_pretrained,
)
from qsubclass.calibration.multitensor import MultiTensor
from qsubclass.calibration.text import text_batches
from qsubclass.checkpoints.native import load_, save
from qsubclass.diagnostics import FallbackWarning
from qsubclass.export.aten import decompositions
from qsubclass.export.executorch import for_executorch
from qsubclass.export.ties import drop_tied_copies_
from qsubclass.integrations import hooks as _hooks
from qsubclass.jobs.job import Job
from qsubclass.kernels.cpu.standalone import kernel_library
from qsubclass.layouts.cpu_blocked import CpuBlockedLayout
from qsubclass.layouts.fragment import FragmentLayout
from qsubclass.layouts.int8 import Int8PerChannelLayout
from qsubclass.layouts.marlin import MarlinLayout
from qsubclass.layouts.plain import PlainLayout
from qsubclass.layouts.tiled import TensorCoreTiledLayout
from qsubclass.methods.budget import gptq_auto
from qsubclass.methods.gptq import gptq, gptq_int4, gptq_intx
from qsubclass.methods.rounding import (
    int4_weight_only,
    int8_dynamic,
    int8_static,
    int8_weight_only,
    intx_weight_only,
    rounding,
)
from qsubclass.pipeline.report import Report
from qsubclass.storage.reading import CheckpointError
from qsubclass.tensor import AffineQuantizedTensor
from qsubclass.tensor.modules import dequantize_
from qsubclass.tensor.projections import join_projections, split_projections

_hooks.install()

__version__ = "0.1.0"

__all__ = [
    "AffineQuantizedTensor",
    "CheckpointError",
    "CpuBlockedLayout",
    "FallbackWarning",
    "FragmentLayout",
    "Int4WeightOnlyGPTQQuantizer",
    "Int8PerChannelLayout",
    "Job",
    "MarlinLayout",
    "MultiTensor",
    "PlainLayout",
    "Report",
    "TensorCoreTiledLayout",
    "compile_",
    "decompositions",
    "dequantize_",
    "drop_tied_copies_",
    "for_executorch",
    "from_pretrained",
    "gptq",
    "gptq_auto",
    "gptq_int4",
    "gptq_intx",
    "int4_weight_only",
    "int8_dynamic",
    "int8_static",
    "int8_weight_only",
    "intx_weight_only",
    "join_projections",
    "kernel_library",
    "load_",
    "merge_adapters_",
    "quantize_",
    "quantize_pretrained",
    "rounding",
    "save",
    "save_pretrained",
    "split_projections",
    "text_batches",
]
