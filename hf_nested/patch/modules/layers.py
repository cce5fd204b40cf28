"""Inside a layer, the batch is one plain row of tokens. `structure.roles` says which module gets which override."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from ...stock import parameter_names
from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ...tensor.ops.tokens import as_tokens
from ...tensor.padding import unpad
from ..interop.compiling import compiler_of, outside_graph, varying
from ..masking.masks import Carrier, Delegate
from ..masking.traced import traced
from ..override import Override
from ..structure import is_attention
from .filling import Filling, Recording

# Dense arguments with an entry for each position, by where their length is. Any nested argument is packed as well.
LENGTH_AXIS = {"position_ids": -1, "position_embeddings": -2, "attention_scaling": -2}


class Converting(Override):
    """Converts the arguments of a call whose hidden states are nested, and leaves any other call alone."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get(next(iter(parameter_names(type(self.module))), "hidden_states"))
        if not isinstance(hidden, NestedTensor):
            return self.stock(*args, **kwargs) if torch.compiler.is_compiling() else self.plain(args, kwargs)
        if torch.compiler.is_compiling():
            return outside_graph(None, self.forward, *args, **kwargs)
        return self.nested(hidden, dict(zip(parameter_names(type(self.module)), args), **kwargs), len(args))

    def plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.stock(*args, **kwargs)

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        raise NotImplementedError

    def call(self, inputs: dict[str, Any], positional: int, run: Callable[..., Any] | None = None) -> Any:
        """Positional arguments stay positional: reentrant checkpointing only follows gradients through those."""
        items = list(inputs.items())
        return (run or self.stock)(*(value for _, value in items[:positional]), **dict(items[positional:]))


class OpenForward(Converting):
    """A layer through whose stock code nested tensors go."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        return self.call(_with_sources(inputs, hidden.nested_layout), positional)


class PackedForward(Converting):
    """Takes and returns nested hidden states, and runs the stock module on (1, tokens, hidden)."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        if hidden.axis:  # between heads and length
            return self.call(inputs, positional)
        layout = hidden.nested_layout
        packed = {name: as_packed(name, value, layout) for name, value in _with_sources(inputs, layout).items()}
        outputs = self.call(packed, positional, self.runner(layout))
        if isinstance(outputs, tuple):
            return tuple(as_unpacked(output, hidden) for output in outputs)
        return as_unpacked(outputs, hidden)

    def plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Rows of documents are plain from the start, and come with a carrier."""
        mask = kwargs.get("attention_mask") if len(args) < 2 else next((x for x in args if type(x) is Carrier), None)
        return (self.runner(mask.keys) if type(mask) is Carrier else self.stock)(*args, **kwargs)

    def runner(self, layout: Layout) -> Callable[..., Any]:
        """What runs the stock module on this batch."""
        if (compiler := compiler_of(layout)) is None:
            return self.stock
        return partial(self.compiled, partial(compiler.stock, self), self.stock)

    def compiled(self, run: Callable[..., Any], eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `run` with arguments that a graph can take, or `eager` if there are none such."""
        values, recording = (*args, *kwargs.values()), Recording()
        caches = [value for value in values if isinstance(value, Cache | Filling)]
        attentions = list(filter(is_attention, self.module.modules())) if caches else []
        if any(isinstance(x, Delegate) or (isinstance(x, Carrier) and x.pattern is not None) for x in values) or (
            caches and not (type(caches[0]) is Filling and len(attentions) == 1)
        ):
            return eager(*args, **kwargs)

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                return varying(value, values[0].shape[:2])
            if type(value) is tuple:
                return tuple(map(convert, value))
            return traced(value) if isinstance(value, Carrier) else recording if type(value) is Filling else value

        outputs = run(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})
        if recording.states is not None:
            caches[0].update(*recording.states, attentions[0].layer_idx)
        return outputs


def _with_sources(inputs: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Tell cross-attention whose queries it has, and a stock cache how to pad its keys."""
    source = inputs.get("encoder_hidden_states")
    keys = source.nested_layout if isinstance(source, NestedTensor) else None
    if keys is not None:
        mask = inputs.get("encoder_attention_mask")
        inputs["encoder_attention_mask"] = replace(mask if isinstance(mask, Carrier) else Carrier(keys), queries=layout)
    for name, value in inputs.items():
        if isinstance(value, EncoderDecoderCache):
            inputs[name] = both = copy.copy(value)
            both.self_attention_cache = Filling(value.self_attention_cache, layout)
            both.cross_attention_cache = Filling(value.cross_attention_cache, keys or layout)
        elif isinstance(value, Cache):
            inputs[name] = Filling(value, layout)
    return inputs


def as_packed(name: str, value: Any, layout: Layout) -> Any:
    if isinstance(value, NestedTensor):
        if name == "attention_mask" and value.dim() == 4:  # made by hand, it only says what the layout says
            return Carrier(layout)
        return value.values().unsqueeze(0)
    if value is None or name not in LENGTH_AXIS:
        return value
    if isinstance(value, tuple):
        return tuple(as_packed(name, part, layout) for part in value)
    if isinstance(value, dict):
        return {key: as_packed(name, part, layout) for key, part in value.items()}
    return _row(value, value.dim() + LENGTH_AXIS[name], layout)


def _row(tensor: Tensor, axis: int, layout: Layout) -> Tensor:
    """(..., batch or 1, length, ...) as (..., 1, tokens, ...), where `axis` is the length. The batch may be missing."""
    # Every layer gets the same tensor, so the packed one is kept on it, and lives no longer than it does.
    known = tensor.__dict__.get("_hf_nested_row")
    if known is None or known[0] is not layout:
        if axis == 0:
            known = layout, unpad(tensor.unsqueeze(0), layout)
        else:
            rows = unpad(tensor.movedim((axis - 1, axis), (0, 1)), layout).unsqueeze(0)
            known = layout, rows.movedim((0, 1), (axis - 1, axis))
        if tensor.is_floating_point():  # made for this call, unlike position ids, which may be the caller's
            tensor.__dict__["_hf_nested_row"] = known
    return known[1]


def as_unpacked(output: Any, hidden: NestedTensor) -> Any:
    layout = hidden.nested_layout
    if not isinstance(output, Tensor):
        return output
    if output.dim() > 2 and output.shape[:2] == (1, layout.total):
        return wrap(output.squeeze(0), layout, 0, hidden.options)
    if output.dim() == 2 and len(output) == layout.total:  # a mixture of experts may leave its tokens flat
        return as_tokens(output, (layout, hidden.options))
    return output
