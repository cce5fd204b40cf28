"""Inside a layer, the batch is one plain row of tokens. `structure.roles` says which module gets which override."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ...tensor.ops.tokens import as_tokens
from ...tensor.padding import pad, unpad
from ..batches.groups import Groups, by_length
from ..interop.compiling import compiler_of, outside_graph, varying
from ..masking.masks import Carrier, Delegate
from ..masking.traced import traced
from ..override import Override, parameter_names
from ..route import clips
from ..structure import is_attention
from .linears import skipping_padding

# Dense arguments with an entry for each position, by where their length is. Any nested argument is packed as well.
_LENGTH_AXIS = {"position_ids": -1, "position_embeddings": -2, "attention_scaling": -2}


class _Converting(Override):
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


class OpenForward(_Converting):
    """A layer through whose stock code nested tensors go."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        return self.call(_with_sources(inputs, hidden.nested_layout), positional)


class PackedForward(_Converting):
    """Takes and returns nested hidden states, and runs the stock module on (1, tokens, hidden)."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        if hidden.axis:  # between heads and length
            return self.call(inputs, positional)
        layout = hidden.nested_layout
        packed = {name: _packed(name, value, layout) for name, value in _with_sources(inputs, layout).items()}
        outputs = self.call(packed, positional, self.runner(layout))
        if isinstance(outputs, tuple):
            return tuple(_unpacked(output, hidden) for output in outputs)
        return _unpacked(outputs, hidden)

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
        values, recording = (*args, *kwargs.values()), _Recording()
        caches = [value for value in values if isinstance(value, Cache | _Filling)]
        attentions = list(filter(is_attention, self.module.modules())) if caches else []
        if any(isinstance(x, Delegate) or (isinstance(x, Carrier) and x.pattern is not None) for x in values) or (
            caches and not (type(caches[0]) is _Filling and len(attentions) == 1)
        ):
            return eager(*args, **kwargs)

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                return varying(value, values[0].shape[:2])
            if type(value) is tuple:
                return tuple(map(convert, value))
            return traced(value) if isinstance(value, Carrier) else recording if type(value) is _Filling else value

        outputs = run(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})
        if recording.states is not None:
            caches[0].update(*recording.states, attentions[0].layer_idx)
        return outputs


class MixerForward(_Converting):
    """Runs the stock module on padded groups of similar length, so that no state crosses into another sequence."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        layout, axis = hidden.nested_layout, hidden.axis
        # A stock cache gets the state that the padded batch would have left.
        caches = {name: value.cache for name, value in inputs.items() if isinstance(value, _Filling)}
        size = hidden.shape[-2 if axis else -1]
        is_whole = bool(caches or inputs.get("use_cache"))
        groups = Groups.whole(layout) if is_whole else by_length(layout, size, hidden.device, None)
        results = []
        for group in groups.each:
            block = inputs | caches
            for name, value in inputs.items():
                if name.endswith("mask"):
                    block[name] = group.layout.mask(hidden.device).long() if is_whole else None
                elif isinstance(value, NestedTensor):
                    block[name] = group.padded(value.values(), value.axis)
            run = partial(self.call, block, positional)
            results.append(run() if is_whole else skipping_padding(group.layout, run))

        def joined(parts: Any) -> Any:
            widths = [x.shape[axis + 1] if isinstance(x, Tensor) and x.dim() > 2 else None for x in parts]
            is_per_token = widths == [group.layout.width for group in groups.each]  # unlike its final state
            return wrap(groups.join(parts, axis), layout, axis, hidden.options) if is_per_token else None

        return tuple(map(joined, zip(*results))) if isinstance(results[0], tuple) else joined(results)


class SequenceForward(_Converting):
    """Runs a stock attention module on each sequence by itself, for one that reads its mask or picks its own keys."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        layout, lengths = hidden.nested_layout, hidden.nested_layout.length_list()
        calls = zip(*(_for_each_sequence(name, value, layout) for name, value in inputs.items()))
        results = [self.call(dict(zip(inputs, call)), positional) if n else () for call, n in zip(calls, lengths)]
        # The other outputs, such as the keys that it picked, are of use only to the next layer's attention.
        first, *others = zip_longest(*(each if isinstance(each, tuple) else (each,) for each in results))
        output = _unpacked(torch.cat([x for x in first if x is not None], 1), hidden)
        return (output, *map(_PerSequence, others)) if others else output


class _PerSequence(list[Any]):
    pass


def _for_each_sequence(name: str, value: Any, layout: Layout) -> Iterable[Any]:
    lengths = layout.length_list()
    if isinstance(value, _PerSequence):
        return value
    if isinstance(value, tuple | dict) and (name in _LENGTH_AXIS or name.endswith(("mask", "masks"))):
        items = zip(
            *(_for_each_sequence(name, x, layout) for x in (value.values() if isinstance(value, dict) else value))
        )
        return [dict(zip(value, each)) for each in items] if isinstance(value, dict) else items
    if isinstance(value, NestedTensor) or (isinstance(value, Tensor) and name in _LENGTH_AXIS):
        return _packed(name, value, layout).split(lengths, 1 if isinstance(value, NestedTensor) else _LENGTH_AXIS[name])
    if isinstance(value, Tensor) and name == "relative_distance":
        return [value[:length, :length] for length in lengths]
    if not (isinstance(value, Tensor) and name.endswith(("mask", "masks"))):
        return [value] * len(lengths)
    starts = [0] * len(lengths) if layout.starts is None else layout.starts.tolist()
    extra, rows = value.shape[-1] - layout.width, value.expand(len(lengths), *value.shape[1:]).split(1)
    columns = [row[..., start : start + n + extra] for row, start, n in zip(rows, starts, lengths)]
    return [x if x.dim() == 2 else x[..., start : start + n, :] for x, start, n in zip(columns, starts, lengths)]


class ClipsForward(Override):
    """The convolutions over raw audio, whose group norm must not see padding, take one clip at a time."""

    def forward(self, input_values: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (layout := clips.get()) is None:
            return self.stock(input_values)
        frames = [self.stock(clip[None, :length])[0].T for clip, length in zip(input_values, layout.length_list())]
        return torch.nn.utils.rnn.pad_sequence(frames, batch_first=True).transpose(1, 2)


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
            both.self_attention_cache = _Filling(value.self_attention_cache, layout)
            both.cross_attention_cache = _Filling(value.cross_attention_cache, keys or layout)
        elif isinstance(value, Cache):
            inputs[name] = _Filling(value, layout)
    return inputs


def _packed(name: str, value: Any, layout: Layout) -> Any:
    if isinstance(value, NestedTensor):
        if name == "attention_mask" and value.dim() == 4:  # made by hand, it only says what the layout says
            return Carrier(layout)
        return value.values().unsqueeze(0)
    if value is None or name not in _LENGTH_AXIS:
        return value
    if isinstance(value, tuple):
        return tuple(_packed(name, part, layout) for part in value)
    if isinstance(value, dict):
        return {key: _packed(name, part, layout) for key, part in value.items()}
    return _row(value, value.dim() + _LENGTH_AXIS[name], layout)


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


def _unpacked(output: Any, hidden: NestedTensor) -> Any:
    layout = hidden.nested_layout
    if not isinstance(output, Tensor):
        return output
    if output.dim() > 2 and output.shape[:2] == (1, layout.total):
        return wrap(output.squeeze(0), layout, 0, hidden.options)
    if output.dim() == 2 and len(output) == layout.total:  # a mixture of experts may leave its tokens flat
        return as_tokens(output, (layout, hidden.options))
    return output


class _Recording:
    """The cache of a compiled layer. It ignores the layer's number, so that all layers share a graph."""

    states: tuple[Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.states = keys, values
        return keys, values


class _Filling:
    """Fills an empty stock cache as the padded batch would, while attention goes on with the unpadded keys."""

    def __init__(self, cache: Any, layout: Layout) -> None:
        self.cache: Any = cache.cache if isinstance(cache, _Filling) else cache
        self.layout = layout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(self._padded(keys), self._padded(values), *args, **kwargs)
        return keys, values

    def _padded(self, states: Tensor) -> Tensor:
        rows = states.values() if isinstance(states, NestedTensor) else states.squeeze(0)
        return pad(rows.transpose(0, 1), self.layout).flatten(0, -4).transpose(1, 2)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)
