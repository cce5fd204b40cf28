"""Whether a model can still run unpadded, given what is attached to it now."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .override import Override
from .structure import own_modules

# Where the hooks and the modules come from that work token by token inside these models. PEFT's hooks pick an adapter
# for each row, and its other kinds of adapter may look along the sequence.
_TRUSTED_HOOKS: tuple[str, ...] = ("accelerate.", "deepspeed.", "hf_nested.", "liger_kernel.")
_TRUSTED_HOOKS += ("contextlib", "kernels.", "torch.", "transformers.")
_TUNERS = ("adalora", "fourierft", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "oft", "trainable_tokens", "vera")
_TRUSTED_MODULES = (*_TRUSTED_HOOKS, "bitsandbytes.", "peft.utils.", "torchao.")
_TRUSTED_MODULES += tuple(f"peft.tuners.{name}." for name in _TUNERS)
_ALONG_SEQUENCE = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention, nn.modules.batchnorm._NormBase)


def base_of(model: nn.Module) -> Any:
    """The model without its head. Not `base_model`, which some heads name wrongly."""
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def has_stock_forward(model: nn.Module) -> bool:
    return _is_stock(type(model).forward)


@cache
def _is_stock(forward: Any) -> bool:
    return forward.__module__.startswith(("transformers.", "liger_kernel.")) and _is_trusted(forward, _TRUSTED_HOOKS)


def _authors(function: Any) -> Iterator[str]:
    """The module that wrote `function`, then those of what it wraps. `functools.wraps` falsifies `__module__`."""
    while function is not None and not isinstance(function, Override):  # an override hides what it wraps
        inner = function.func if isinstance(function, partial) else function
        yield inner.__globals__.get("__name__", "") if hasattr(inner, "__globals__") else type(inner).__module__
        function = getattr(function, "__wrapped__", None)


def comes_from(function: Any, *packages: str) -> bool:
    """Whether one of `packages` wrote `function`, or one that it wraps."""
    return any(author.startswith(packages) for author in _authors(function))


def _is_trusted(function: Any, packages: tuple[str, ...]) -> bool:
    return all(author.startswith(packages) for author in _authors(function))


def native_classes(model: nn.Module) -> frozenset[type]:
    """The classes that are part of the architecture, and so for the probe to judge, although not trusted in general."""
    classes = {type(module) for module in own_modules(model)}
    return frozenset(cls for cls in classes if not has_stock_forward(model) or issubclass(cls, _ALONG_SEQUENCE))


def foreign_code(model: nn.Module) -> str | None:
    """A hook, module or `forward` inside `model` that may expect batch x length, and so must see it.

    This runs for every batch, because nothing tells a module that one of its descendants got a hook.
    """
    hooks = [*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()]
    own = model.__dict__.get("_hf_nested")
    native, is_packed = getattr(own, "native", ()), getattr(own, "is_packed", False)
    pending: list[Any] = list(model._modules.values())
    for module in pending:
        if module is None:
            continue
        state = module.__dict__
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
                hooks += state[name].values()
        kind: Any = type(module)
        override, category = state.get("_hf_nested"), _category(kind, kind.forward)
        if "forward" in state and (override is None or not override.is_entered_by(state["forward"])):
            hooks.append(state["forward"])
        if override is not None and override.previous is not None:
            hooks.append(override.previous)
        if hasattr(override, "native"):  # a patched model of its own
            if reason := foreign_code(module):
                return reason
        elif category == "model":  # a vision tower, say, which never sees nested tensors
            pass
        elif category == "unknown" and kind not in native:
            return f"{type(module).__name__} is not a known layer"
        elif category == "layer" and is_packed and override is None:
            return f"a {type(module).__name__} was added after patch_model"
        else:
            pending += state["_modules"].values()
    for hook in hooks:
        if not _is_trusted(hook, _TRUSTED_HOOKS):
            function = getattr(hook, "func", hook)  # of a partial
            return f"{getattr(function, '__qualname__', function)} hooks into the model"
    return None


def adapters_by_row(model: nn.Module) -> set[str]:
    """The arguments of PEFT's hooks, which have an entry for each row of this batch."""
    hooks = (hook for each in model.modules() for hook in each._forward_pre_hooks.values())
    return {name for hook in hooks if comes_from(hook, "peft.") for name in getattr(hook, "keywords", ())}


@cache
def _category(module_class: Any, forward: Any) -> str:
    if issubclass(module_class, PreTrainedModel):
        return "model"
    if issubclass(module_class, _ALONG_SEQUENCE) or not _is_trusted(forward, _TRUSTED_MODULES):
        return "unknown"
    return "layer" if issubclass(module_class, GradientCheckpointingLayer) else "trusted"
