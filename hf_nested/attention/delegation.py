"""An attention mask that names who computes the attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class DelegatingMask(Tensor):
    """All ones, for tokens whose keys lie elsewhere: in a cache, or in a prefix that is computed once.

    `attends.attend` takes the place of `varlen_attention`. The casts and views that models make keep it.
    """

    attends: Any

    @classmethod
    def of(cls, attends: Any, shape: tuple[int, ...], device: torch.device) -> DelegatingMask:
        mask = torch.ones(shape, dtype=torch.bool, device=device).as_subclass(cls)
        mask.attends = attends
        return mask

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if func in _KEEPING and type(args[0]) is cls and type(result) is Tensor and result.shape == args[0].shape:
                result = result.as_subclass(cls)
                result.attends = args[0].attends
            return result


_KEEPING = {Tensor.view, Tensor.reshape, Tensor.to, Tensor.bool, Tensor.long, Tensor.contiguous, Tensor.clone}
