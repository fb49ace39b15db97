"""Checkpoints: one file a format, and what reads and writes them. Imports no transformers."""

from qsubclass.formats.checkpoint import FORMATS, inspect, is_quantized
from qsubclass.formats.files import CheckpointError
from qsubclass.formats.fused import join_projections, split_projections
from qsubclass.formats.loading import from_pretrained
from qsubclass.formats.native import load_, save
from qsubclass.formats.saving import check_format, save_pretrained

__all__ = [
    "FORMATS",
    "CheckpointError",
    "check_format",
    "from_pretrained",
    "inspect",
    "is_quantized",
    "join_projections",
    "load_",
    "save",
    "save_pretrained",
    "split_projections",
]
