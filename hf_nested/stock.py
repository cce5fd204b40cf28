"""What generation and the patch both need to know of a stock model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

T = TypeVar("T")


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """`cache`, with a signature by which classes count as hashable."""
    return cache(function)


@per_class
def parameter_names(module_class: type[nn.Module]) -> tuple[str, ...]:
    parameters = list(inspect.signature(module_class.forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def takes(module: nn.Module, name: str) -> bool:
    return name in parameter_names(type(module))


def place_of(module: nn.Module) -> tuple[torch.device, torch.dtype] | None:
    return next(((parameter.device, parameter.dtype) for parameter in module.parameters()), None)


def is_sharded(model: Any) -> bool:
    """Then all processes must run it equally often."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def scales_rope_by_length(model: Any) -> int | None:
    """The length past which the model's RoPE depends on the longest sequence of a call, if there is one."""
    config = model.config.get_text_config(decoder=True)
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *settings.values()):
        if isinstance(rope, dict) and rope.get("rope_type") in ("dynamic", "longrope"):
            return min(config.max_position_embeddings, rope.get("original_max_position_embeddings") or 2**62)
    return None


def shallow_copy(module: nn.Module) -> Any:
    """`copy.copy` would have FSDP's classes build a new module."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin
