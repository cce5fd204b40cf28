"""Which models can run unpadded, and whether one still can, given what has been attached to it since."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

MODEL_TYPES = frozenset(
    {
        *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2"),
        *("bert", "roberta", "distilbert", "modernbert"),
    }
)

# Where the hooks and the modules come from that work token by token inside these models. PEFT's hooks pick an adapter
# for each row, and its other kinds of adapter may look along the sequence.
_TRUSTED_HOOKS = ("accelerate.", "deepspeed.", "hf_nested.", "liger_kernel.", "torch.", "transformers.")
_TRUSTED_MODULES = (*_TRUSTED_HOOKS, "bitsandbytes.", "peft.tuners.lora.", "peft.utils.", "torchao.")


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def base_of(model: nn.Module) -> Any:
    """The model without its head. Not `base_model`, which some heads name wrongly."""
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def has_stock_forward(model: nn.Module) -> bool:
    return type(model).forward.__module__.startswith("transformers.")


def why_unsupported(model: Any) -> str | None:
    """Why a model can never run unpadded."""
    base, config = base_of(model), model.config
    if config.model_type not in MODEL_TYPES:
        return f"model type {config.model_type!r} is not supported"
    if base_of(base) is not base or base.config.model_type != config.model_type:
        return "it is made of other models"
    if not has_stock_forward(base):
        return f"{type(base).__name__} has its own forward"
    if getattr(config, "chunk_size_feed_forward", 0):
        return "chunk_size_feed_forward needs a padded length"
    if getattr(config, "reorder_and_upcast_attn", False) and config._attn_implementation == "eager":
        return "reorder_and_upcast_attn replaces the attention function"
    return None


def foreign_code(model: nn.Module) -> str | None:
    """A hook, module or `forward` inside `model` that may expect batch x length, and so must see it.

    This runs for every batch, because nothing tells a module that one of its descendants got a hook.
    """
    hooks = [*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()]
    pending: list[Any] = list(model._modules.values())
    for module in pending:
        if module is None:
            continue
        state = module.__dict__
        if not _is_trusted_class(type(module)):
            return f"{type(module).__name__} is not a known layer"
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
                hooks += state[kind].values()
        if "forward" in state:
            hooks.append(state["forward"])
            if (previous := getattr(state.get("_hf_nested"), "previous", None)) is not None:
                hooks.append(previous)
        elif isinstance(module, GradientCheckpointingLayer):
            return f"a {type(module).__name__} was added after patch_model"
        pending += state["_modules"].values()
    for hook in hooks:
        function = getattr(hook, "func", hook)  # of a partial
        if not str(getattr(function, "__module__", None)).startswith(_TRUSTED_HOOKS):
            return f"{getattr(function, '__qualname__', function)} hooks into the model"
    return None


@cache
def _is_trusted_class(module_class: type[nn.Module]) -> bool:
    if issubclass(
        module_class, nn.modules.conv._ConvNd | nn.RNNBase | nn.MultiheadAttention | nn.modules.batchnorm._NormBase
    ):
        return False
    return module_class.forward.__module__.startswith(_TRUSTED_MODULES)
