"""Large host buffers. Touching one for the first time, 4 KiB at a time, takes several times as long as filling it."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
# malloc keeps smaller blocks for reuse.
_LARGE = 2**25


def large_output(like: Tensor, shape: Sequence[int]) -> Tensor | None:
    """A large `out=` for an operation on `like`, on huge pages as numpy's arrays are. None if it gets none."""
    if type(like) is not Tensor or torch.compiler.is_compiling() or math.prod(shape) * like.itemsize < _LARGE:
        return None
    is_plain = like.is_cpu and not like.requires_grad and not torch._C._are_functorch_transforms_active()
    if not (is_plain and hasattr(mmap, "MADV_HUGEPAGE")):
        return None
    output = like.new_empty(shape)
    skipped = -output.data_ptr() % _HUGE_PAGE
    start, size = ctypes.c_void_p(output.data_ptr() + skipped), ctypes.c_size_t(output.nbytes - skipped)
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return output
