"""Our own fp32 kernels for a CPU, written for Numba, and whether a call can use them."""

from __future__ import annotations

import functools
import sys
import warnings
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_transformed() -> bool:
    """Whether torch must see this call as operations that it knows, to trace, batch or differentiate them."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a dispatch mode counts or records torch's operations, of which a kernel of ours is none."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch())


def kernels_for(*tensors: Tensor | None) -> Any:
    """The modules `attention` and `linear`, if there are any and they can read these tensors' memory."""
    if torch.compiler.is_compiling() or is_transformed() or (is_observed() and get_proxy_mode()):
        return None
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.is_cpu
            and tensor.dtype is torch.float32
            and torch._C._has_storage(tensor)
            and tensor.data_ptr()  # which the zeros in some gradients do not have
            and not tensor.is_neg()
        ):
            return None
    return compiled_kernels()


@functools.cache
def compiled_kernels() -> Any:
    has_vectors = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not has_vectors or find_spec("numba") is None:
        return None
    try:
        from . import attention, linear
    except Exception as error:  # Numba may have come with another package, and not fit this numpy
        warnings.warn(f"Numba is installed but does not work, so torch's kernels are used: {error}", stacklevel=1)
        return None
    return SimpleNamespace(attention=attention, linear=linear)
