"""Whether a model can still run unpadded, given what is attached to it now."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..stock import per_class
from .structure import own_modules

# Where the hooks and the modules come from that work token by token inside these models. PEFT's hooks pick an adapter
# for each row, and its other kinds of adapter may look along the sequence.
_TRUSTED_HOOKS = ("accelerate.", "deepspeed.", "hf_nested.", "liger_kernel.", "torch.", "transformers.")
_TUNERS = ("adalora", "fourierft", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "oft", "trainable_tokens", "vera")
_TRUSTED_MODULES = (*_TRUSTED_HOOKS, "bitsandbytes.", "peft.utils.", "torchao.")
_TRUSTED_MODULES += tuple(f"peft.tuners.{name}." for name in _TUNERS)  # type: ignore[assignment]
_ALONG_SEQUENCE = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention, nn.modules.batchnorm._NormBase)


def base_of(model: nn.Module) -> Any:
    """The model without its head. Not `base_model`, which some heads name wrongly."""
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def has_stock_forward(model: nn.Module) -> bool:
    return type(model).forward.__module__.startswith(("transformers.", "liger_kernel."))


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
            for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
                hooks += state[kind].values()
        override = state.get("_hf_nested")
        if "forward" in state:
            hooks.append(state["forward"])
            if override is not None and override.previous is not None:
                hooks.append(override.previous)
        if hasattr(override, "native"):  # a patched model of its own
            if reason := foreign_code(module):
                return reason
        elif (category := _category(type(module))) == "model":  # a vision tower, say, which never sees nested tensors
            pass
        elif category == "unknown" and type(module) not in native:
            return f"{type(module).__name__} is not a known layer"
        elif category == "layer" and is_packed and override is None:
            return f"a {type(module).__name__} was added after patch_model"
        else:
            pending += state["_modules"].values()
    for hook in hooks:
        function = getattr(hook, "func", hook)  # of a partial
        if not str(getattr(function, "__module__", None)).startswith(_TRUSTED_HOOKS):
            return f"{getattr(function, '__qualname__', function)} hooks into the model"
    return None


def has_adapters_by_row(model: nn.Module) -> bool:
    """Whether PEFT's hooks have an entry for each row of this batch."""
    hooks = (getattr(hook, "func", hook) for each in model.modules() for hook in each._forward_pre_hooks.values())
    return any(str(getattr(hook, "__module__", None)).startswith("peft.") for hook in hooks)


@per_class
def _category(module_class: type[nn.Module]) -> str:
    if issubclass(module_class, PreTrainedModel):
        return "model"
    if issubclass(module_class, _ALONG_SEQUENCE) or not module_class.forward.__module__.startswith(_TRUSTED_MODULES):
        return "unknown"
    return "layer" if issubclass(module_class, GradientCheckpointingLayer) else "trusted"
