"""`AffineQuantizedTensor` and its table of aten ops."""

from qsubclass.tensor import copies, products, views  # noqa: F401  (they fill the table)
from qsubclass.tensor.subclass import AffineQuantizedTensor

__all__ = ["AffineQuantizedTensor"]
