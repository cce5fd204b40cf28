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


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on huge pages where Linux grants them on request, as numpy's arrays are."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def large_output(like: Tensor, shape: Sequence[int]) -> Tensor | None:
    """The `out=` of an operation on `like`, if that is large and may have one."""
    if type(like) is not Tensor or torch.compiler.is_compiling() or math.prod(shape) * like.itemsize < _LARGE:
        return None
    is_plain = like.is_cpu and not like.requires_grad and not torch._C._are_functorch_transforms_active()
    return large_empty(shape, like.dtype, like.device) if is_plain else None
