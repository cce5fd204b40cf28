"""Complex numbers as pairs in the last dimension, the form in which some models rotate their queries and keys."""

from __future__ import annotations

import torch
from torch import Tensor

from ..dispatch import Function, implements, unsupported
from ..nested import NestedTensor
from .common import is_regular, like


@implements("view_as_complex view_as_real")
def view_as(func: Function, input: NestedTensor) -> Tensor:
    if func is torch.view_as_complex and not is_regular(input, input.dim() - 1):
        raise unsupported(func, "of a ragged last dimension")
    return like(input, func(input.values()))
