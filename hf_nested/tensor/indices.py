"""Index arithmetic on the host, where numpy takes a fifth of torch's time for a small batch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def spans(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` consecutive integers from `firsts[i]`, for each i, end to end."""
    return np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)


def on(device: torch.device, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
