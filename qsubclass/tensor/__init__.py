"""`AffineQuantizedTensor` and its table of aten ops."""

from qsubclass.tensor import collectives, copies, products, views  # noqa: F401  (they fill it)
from qsubclass.tensor.subclass import AffineQuantizedTensor

__all__ = ["AffineQuantizedTensor"]
