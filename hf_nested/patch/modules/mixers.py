"""The modules that cannot take a packed row: each gets its sequences apart."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ..batches.groups import Groups, by_length
from ..override import Override
from ..route import clips
from .filling import Filling
from .layers import LENGTH_AXIS, Converting, as_packed, as_unpacked
from .linears import skipping_padding


class MixerForward(Converting):
    """Runs the stock module on padded groups of similar length, so that no state crosses into another sequence."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        layout, axis = hidden.nested_layout, hidden.axis
        # A stock cache gets the state that the padded batch would have left.
        caches = {name: value.cache for name, value in inputs.items() if isinstance(value, Filling)}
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


class SequenceForward(Converting):
    """Runs a stock attention module on each sequence by itself, for one that reads its mask or picks its own keys."""

    def nested(self, hidden: NestedTensor, inputs: dict[str, Any], positional: int) -> Any:
        layout, lengths = hidden.nested_layout, hidden.nested_layout.length_list()
        calls = zip(*(_for_each_sequence(name, value, layout) for name, value in inputs.items()))
        results = [self.call(dict(zip(inputs, call)), positional) if n else () for call, n in zip(calls, lengths)]
        # The other outputs, such as the keys that it picked, are of use only to the next layer's attention.
        first, *others = zip_longest(*(each if isinstance(each, tuple) else (each,) for each in results))
        output = as_unpacked(torch.cat([x for x in first if x is not None], 1), hidden)
        return (output, *map(_PerSequence, others)) if others else output


class _PerSequence(list[Any]):
    pass


def _for_each_sequence(name: str, value: Any, layout: Layout) -> Iterable[Any]:
    lengths = layout.length_list()
    if isinstance(value, _PerSequence):
        return value
    if isinstance(value, tuple | dict) and (name in LENGTH_AXIS or name.endswith(("mask", "masks"))):
        items = zip(
            *(_for_each_sequence(name, x, layout) for x in (value.values() if isinstance(value, dict) else value))
        )
        return [dict(zip(value, each)) for each in items] if isinstance(value, dict) else items
    if isinstance(value, NestedTensor) or (isinstance(value, Tensor) and name in LENGTH_AXIS):
        axis = 1 if isinstance(value, NestedTensor) else LENGTH_AXIS[name]
        return as_packed(name, value, layout).split(lengths, axis)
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
