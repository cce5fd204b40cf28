"""Our own kernel for inference on a CPU, and the limits of what it computes exactly."""

from __future__ import annotations

import functools
import sys
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..kernels.eager import is_transformed
from .call import Call, needs_gradient

# With fewer queries in a sequence, on average, most lanes of the kernel's vectors are idle.
FEWEST_QUERIES = 4


@functools.cache
def _kernel() -> Any:
    is_measured = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not is_measured or find_spec("numba") is None:
        return None
    try:
        from ..kernels import attention_numba
    except Exception as error:  # it may have come with another package, and not fit this numpy
        warnings.warn(f"Numba is installed but does not work, so attention uses torch's kernel: {error}", stacklevel=1)
        return None
    return attention_numba


def can_read(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel can take these states. It reads their memory, unseen by torch and without checks."""
    return (
        all(type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 for x in (query, key, value))
        and not (needs_gradient(query, key, value) or torch.compiler.is_compiling())
        and not (is_transformed() or torch._C._len_torch_dispatch_stack())
        and (query.shape[-1], key.shape[1]) == (key.shape[-1], value.shape[1])
        and (kernel := _kernel()) is not None
        and max(key.shape[-1], value.shape[-1]) <= kernel.MAX_HEAD_SIZE
    )


class CpuFlash:
    """It needs Numba, and has no backward pass."""

    def accepts(self, call: Call) -> bool:
        is_plain = call.softcap is call.sinks is call.bias is None and not call.dropout
        fills_lanes = call.queries.total >= FEWEST_QUERIES * call.queries.count
        return is_plain and fills_lanes and can_read(call.query, call.key, call.value)

    def __call__(self, call: Call) -> Tensor:
        offsets = call.queries.offsets(call.query.device), call.keys.offsets(call.query.device)
        return _kernel().launch(call.query, call.key, call.value, offsets, call.band[:2], call.scale)
