"""`AffineQuantizedTensor` and its table of aten ops."""

from qsubclass.tensor import (  # noqa: F401
    collectives,
    copies,
    memory,
    pickling,
    products,
    scaling,
    views,
)
from qsubclass.tensor.subclass import AffineQuantizedTensor

__all__ = ["AffineQuantizedTensor"]
