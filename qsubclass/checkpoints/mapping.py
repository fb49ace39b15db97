"""transformers leaves a model's tensors in a memory map of its checkpoint.

Each page that was read stays resident for as long as any one tensor points into the map.
"""

import ctypes
import mmap
import sys

import torch
from torch import Tensor, nn

from qsubclass.calibration.offload import trim_heap
from qsubclass.tensor import modules

_MADV_PAGEOUT = 21


def is_mapped(tensor: Tensor) -> bool:
    """Whether this is a plain CPU tensor in memory that PyTorch neither allocated nor shares."""
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_sparse:
        return False
    return not (tensor.untyped_storage().resizable() or tensor.is_shared())


def unmap_(model: nn.Module) -> None:
    """Give the tensors that stayed float memory of their own, which closes the map."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for names in modules.tied_names({name: t for name, t in tensors.items() if is_mapped(t)}):
        mapped = tensors[names[0]].detach()
        with torch.inference_mode(mapped.is_inference()):
            owned = mapped.clone()
            for name in names:
                tensors[name].data = owned
        page_out(mapped)
    trim_heap()


def page_out(tensor: Tensor) -> None:
    """Tell Linux that a mapped tensor need not stay resident. This never changes its values."""
    if sys.platform == "linux" and is_mapped(tensor) and tensor.is_contiguous():
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
