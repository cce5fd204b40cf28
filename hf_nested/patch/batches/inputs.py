"""A call's per-token arguments and outputs, between their padded and nested forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat import CACHE_NAMES
from ...data.fields import IGNORE
from ...tensor import Layout, NestedTensor
from ...tensor.dispatch import describe
from ...tensor.layout import CPU
from ...tensor.nested import Options, wrap
from ...tensor.padding import pad, unpad

TOKEN_INPUTS: tuple[str, ...] = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
TOKEN_INPUTS += ("hidden_states", "per_layer_inputs", "visual_pos_masks")  # of audio and vision-language models
TOKEN_LABELS = ("labels", "shift_labels")
PER_TOKEN_OUTPUTS = ("last_hidden_state", "hidden_states")
STATE_OUTPUTS = (*CACHE_NAMES, "cache_params", "mems", "state", "past_buckets_states")

# What outputs hold at padding. Trainer pads predictions with -100, and no answer span may start on padding.
_NESTED_FILL = {"logits": IGNORE, "prediction_logits": IGNORE, "start_logits": -1e4, "end_logits": -1e4}
_PADDED_FILL = {"start_logits": -1e4, "end_logits": -1e4}

Inputs = dict[str, Any]


def tokens_of(inputs: Inputs) -> Any:
    for name in ("input_ids", "inputs_embeds", "hidden_states"):
        if (tokens := inputs.get(name)) is not None:
            return tokens
    return None


def nest(inputs: Inputs, layout: Layout, names: tuple[str, ...]) -> Inputs:
    """The per-token arguments `names`, all nested in `layout`."""
    tokens, nested = tokens_of(inputs), dict(inputs)
    grid = layout.batch_shape + layout.extent
    for name in names:
        value = inputs.get(name)
        if isinstance(value, NestedTensor):
            if value.nested_layout is layout:
                continue
            if value.axis or not value.nested_layout.same_members(layout):
                raise ValueError(f"{name} is {describe(value)}, but the tokens are {describe(tokens)}")
            nested[name] = wrap(value.values(), layout, 0, value.options)
        elif isinstance(value, Tensor):
            shape = value.shape[-len(grid) :] if name == "position_ids" else value.shape[: len(grid)]
            if shape not in (grid, (1, layout.width), (layout.width,)):
                raise ValueError(f"{name} is {describe(value)}, but the tokens are {describe(tokens)}")
            if name != "position_ids":  # some RoPE scalings depend on the largest position, padding's included
                nested[name] = wrap(unpad(value, layout), layout)
    return nested


def with_mask(inputs: Inputs, tokens: NestedTensor, name: str = "attention_mask") -> Inputs:
    """A nested mask is how the layout reaches the layers."""
    if inputs.get(name) is not None:
        return inputs
    layout = tokens.nested_layout
    return inputs | {name: wrap(torch.ones(layout.total, dtype=mask_dtype(inputs), device=tokens.device), layout)}


def mask_dtype(inputs: Inputs) -> torch.dtype:
    """A tokenizer's masks are integers, and those of audio frames are boolean."""
    return torch.bool if "hidden_states" in inputs else torch.long


def on_the_right(inputs: Inputs) -> Inputs:
    """Nested arguments that stand for a left-padded batch, laid out so that positions count from each first token."""
    moved: dict[Layout, Layout] = {}

    def convert(value: Any) -> Any:
        if not isinstance(value, NestedTensor) or (layout := value.nested_layout).starts is None:
            return value
        if layout not in moved:
            moved[layout] = layout.padded_to(layout.extent, "right")
        return wrap(value.values(), moved[layout], value.axis, value.options)

    return {name: convert(value) for name, value in inputs.items()}


def pad_token(config: Any) -> int:
    return max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0)


def restarts(positions: Any) -> bool:
    """Whether positions jump inside a sequence. Without a mask, transformers takes that for the end of a document."""
    if not isinstance(positions, NestedTensor):
        return positions is not None and bool((positions.diff() != 1).any())
    jumps = positions.host_values().diff() != 1
    return bool((jumps & (positions.nested_layout.positions(CPU)[1:] > 0)).any())


def ignore_missing_answers(inputs: Inputs, layout: Layout) -> Inputs:
    """The loss of a span ignores a position past the padded length. Alone, that is any past its own sequence."""
    for name in ("start_positions", "end_positions"):
        if (positions := inputs.get(name)) is not None:
            lengths = layout.on("lengths", positions.device).view_as(positions)
            inputs = inputs | {name: positions.masked_fill(positions >= lengths, layout.width)}
    return inputs


def map_outputs(outputs: Any, convert: Callable[[str, Tensor], Tensor]) -> Any:
    """Convert each tensor of a model's output, given the name of its field."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(visit(name, item) for item in value)
        return convert(name, value) if isinstance(value, Tensor) else value

    if not isinstance(outputs, dict):
        return visit("", outputs)
    for name, value in list(outputs.items()):
        if name not in STATE_OUTPUTS and (converted := visit(name, value)) is not value:
            outputs[name] = converted
    return outputs


def nest_rows(outputs: Any, layout: Layout, name: str) -> Any:
    """Nest the field `name`, where it was recorded inside the layers and so came out packed."""
    if not isinstance(outputs, dict) or outputs.get(name) is None:
        return outputs

    def convert(field: str, tensor: Tensor) -> Tensor:
        if field != name or isinstance(tensor, NestedTensor):
            return tensor
        rows = tensor.as_subclass(Tensor) if tensor.dim() == 2 else tensor.squeeze(0)
        return wrap(rows, layout) if len(rows) == layout.total else tensor

    return map_outputs(outputs, convert)


def repad(outputs: Any, layout: Layout) -> Any:
    done: dict[int, tuple[Tensor, Tensor]] = {}  # the last hidden state is there twice

    def convert(name: str, tensor: Tensor) -> Tensor:
        if name == "router_logits" and tensor.dim() == 2 and len(tensor) == layout.total:
            return pad(tensor, layout).flatten(0, -2)
        if not isinstance(tensor, NestedTensor):
            return tensor
        if id(tensor) not in done:
            done[id(tensor)] = tensor, tensor.to_padded_tensor(_PADDED_FILL.get(name, 0))
        return done[id(tensor)][1]

    return map_outputs(outputs, convert)


def set_fills(outputs: Any) -> Any:
    for name, fill in _NESTED_FILL.items():
        if isinstance(outputs, dict) and isinstance(tensor := outputs.get(name), NestedTensor):
            tensor.options = Options(padding_value=fill)
    return outputs


def wants_tuple(inputs: Inputs, config: Any) -> bool:
    wanted = inputs.get("return_dict")
    return not (config.return_dict if wanted is None else wanted)


def as_requested(outputs: Any, inputs: Inputs, config: Any) -> Any:
    """Models are called for named outputs. This gives the tuple, if that is what the caller asked for."""
    return outputs.to_tuple() if wants_tuple(inputs, config) and hasattr(outputs, "to_tuple") else outputs
