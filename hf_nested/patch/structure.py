"""The parts of a model: its stacks of layers, and how each module in a stack takes a batch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..stock import parameter_names, per_class

# packed  it gets (1, tokens, hidden)
# mixer   it mixes a sequence's tokens other than by attention, and gets batch x length
# open    it holds a mixer or reads positions off its input's shape, so nested tensors go through its stock code
# single  attention that cannot be packed, and gets one sequence at a time
Role = Literal["packed", "mixer", "open", "single"]

_MIXERS = re.compile("(Mixer|LightningAttention|ShortConvolution)$")
_CROSS_ATTENTION = re.compile("cross_?att|encoder_attn|EncDecAttention|MergedAttention")


def outermost_models(module: Any) -> list[Any]:
    """The transformers models that `module` is or wraps."""

    def visit(module: nn.Module) -> list[Any]:
        return [module] if isinstance(module, PreTrainedModel) else [x for c in module.children() for x in visit(c)]

    if not isinstance(module, nn.Module) or not (models := visit(module)):
        raise TypeError(f"this takes a transformers model, or a module that holds one, not {type(module).__name__}")
    return models


def is_audio(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", None) == "input_values"


def _takes_text(module: nn.Module) -> bool:
    names = parameter_names(type(module))
    return isinstance(module, PreTrainedModel) and ("input_ids" in names or "inputs_embeds" in names)


def _has_head(module: nn.Module) -> bool:
    return not {"labels", "decoder_input_ids"}.isdisjoint(parameter_names(type(module)))


def stacks_of(model: nn.Module) -> dict[str, Any]:
    """The innermost models that take tokens and have no head, and the encoders of audio frames, by their paths."""
    stacks: dict[str, Any] = {}
    for path, module in model.named_modules():
        if is_audio(module) and hasattr(module, "feature_extractor") and hasattr(module, "encoder"):
            stacks[f"{path}.encoder".lstrip(".")] = module.encoder
        elif _takes_text(module) and sum(map(_takes_text, module.modules())) == 1 and not _has_head(module):
            stacks[path] = module
    return stacks


def own_modules(module: nn.Module) -> Iterator[Any]:
    """`module` and what it holds, without the models in it, such as a vision tower."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from own_modules(child)


def has_cross_attention(stack: nn.Module) -> bool:
    takes_source = "encoder_hidden_states" in parameter_names(type(stack))
    return takes_source and any(_CROSS_ATTENTION.search(path + type(x).__name__) for path, x in stack.named_modules())


@per_class
def _names_in_forward(module_class: type[nn.Module]) -> frozenset[str]:
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return frozenset(code.co_names if code else ())


def is_attention(module: nn.Module) -> bool:
    """Whether it asks transformers' `AttentionInterface` for its attention function."""
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(type(module))


def is_mixer(module: nn.Module) -> bool:
    """Convolutions, recurrences, and routers that fill each expert's capacity in the order of the tokens."""
    if is_attention(module) or isinstance(module, GradientCheckpointingLayer | PreTrainedModel | nn.ModuleList):
        return False
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves or hasattr(module, "expert_capacity") or bool(_MIXERS.search(type(module).__name__))


def reads_positions(module: nn.Module) -> bool:
    """T5's relative bias and Llama 4's temperature count along their input, which would be the whole packed row."""
    return is_attention(module) and not _names_in_forward(type(module)).isdisjoint({"arange", "compute_bias"})


def slides_by_cache(stack: Any) -> bool:
    """Moshi's window is not in its mask: it applies only while decoding, as the stock cache forgets keys."""
    has_window = not getattr(stack.config, "layer_types", None) and getattr(stack.config, "sliding_window", None)
    return bool(has_window) and not any("sliding" in name for name in _names_in_forward(type(stack)))


def roles(module: nn.Module, by_sequence: bool, in_layer: bool = False) -> Iterator[tuple[Any, Role]]:
    """The outermost modules of a stack that are packed, its mixers, and the open layers around those."""
    for child in module.children():
        is_layer = not in_layer and _is_layer(child, module)
        if isinstance(child, PreTrainedModel):
            continue
        if is_mixer(child):
            yield child, "mixer"
        elif by_sequence and is_attention(child):
            yield child, "single"
        elif any(
            is_mixer(inner) or (is_attention if by_sequence else reads_positions)(inner) for inner in child.modules()
        ):
            if is_layer or isinstance(child, GradientCheckpointingLayer):
                yield child, "open"
            yield from roles(child, by_sequence, in_layer or is_layer)
        elif (in_layer or is_layer) and type(child).forward is not nn.Module.forward:
            yield child, "packed"
        else:
            yield from roles(child, by_sequence, in_layer)


def _is_layer(module: nn.Module, parent: nn.Module) -> bool:
    if isinstance(module, GradientCheckpointingLayer):
        return True
    if not isinstance(parent, nn.ModuleList) or any(_is_layer(child, each) for each, child in _pairs(module)):
        return False
    return any(map(is_attention, module.modules()))


def _pairs(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    return ((parent, child) for parent in module.modules() for child in parent.children())
