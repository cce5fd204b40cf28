"""Kernels from outside torch's operators are only for calls that torch does not record or transform."""

import torch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
