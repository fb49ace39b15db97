"""Puts weights on huge pages, where they lie.

A decode step reads every weight once. On small pages, that also evicts every address that the
processor has translated, so the code between two products starts cold.
"""

import ctypes
import sys
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

_PAGE = 2 << 20
_LEAST_SHARE = 0.5  # the rest of a page may be unused, and would then take memory
_MADV_COLLAPSE = 25


def use_huge_pages(tensors: Iterable[Tensor]) -> None:
    """No address or value changes. It takes Linux 6.1, and elsewhere does nothing."""
    if sys.platform == "linux":
        madvise = ctypes.CDLL(None).madvise
        for start in filled_pages({(t.data_ptr(), t.nbytes) for t in tensors}):
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(_PAGE), _MADV_COLLAPSE)


def filled_pages(spans: Iterable[tuple[int, int]]) -> list[int]:
    """The address of each huge page that these (address, length) pairs mostly fill."""
    used: Counter[int] = Counter()
    for start, length in spans:
        for page in range(start - start % _PAGE, start + length, _PAGE):
            used[page] += min(start + length, page + _PAGE) - max(start, page)
    return [page for page, count in used.items() if count >= _LEAST_SHARE * _PAGE]
