"""Joining and splitting."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import Function, implements, mismatch, unsupported
from ..factories import as_nested_tensor, collect
from ..layout import Layout
from ..nested import NestedTensor, wrap
from .common import (
    along_members,
    buffer_dim,
    canonical,
    is_regular,
    is_sequence,
    like,
    members_of,
    rows_of,
    same_structure,
    without,
)


@implements("cat concat concatenate")
def cat(func: Function, tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    first = next(tensor for tensor in tensors if isinstance(tensor, NestedTensor))
    dim = canonical(dim if axis is None else axis, first.dim())
    if dim == 0:
        return _cat_batches(func, first, tensors)
    if any(tensor.dim() != first.dim() or tensor.shape[0] != first.shape[0] for tensor in tensors):
        raise mismatch(func, *tensors)
    nested = [tensor for tensor in tensors if isinstance(tensor, NestedTensor)]
    if is_regular(first, dim) and all(same_structure(first, tensor) for tensor in nested):
        parts = [x.values() if isinstance(x, NestedTensor) else rows_of(func, first, x) for x in tensors]
        return like(first, torch.cat(parts, buffer_dim(first, dim)))
    if all(is_sequence(tensor, dim) and tensor.nested_layout.is_simple for tensor in nested):
        return _cat_sequences(first, [_as_sequences(tensor, first.axis) for tensor in tensors])
    try:
        columns = (members_of(func, first, tensor) for tensor in tensors)
        return collect([torch.cat(members, dim - 1) for members in zip(*columns)], first)
    except RuntimeError as error:
        raise mismatch(func, *tensors) from error


def _as_sequences(tensor: Tensor, axis: int) -> NestedTensor:
    """A dense tensor as members of equal length, all of it real."""
    if isinstance(tensor, NestedTensor):
        return tensor
    return wrap(
        tensor.movedim(0, axis).flatten(axis, axis + 1), Layout.uniform(tensor.shape[0], tensor.shape[axis + 1]), axis
    )


def _cat_batches(func: Function, first: NestedTensor, tensors: Sequence[Tensor]) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.shape[0] or not isinstance(tensor, NestedTensor)] or [first]
    if any(tensor.dim() != tensors[0].dim() for tensor in tensors):
        raise mismatch(func, *tensors)
    parts = [_as_sequences(tensor, first.axis) for tensor in tensors]
    features = {(part.axis, *part._buffer.movedim(part.axis, 0).shape[1:]) for part in parts}
    if len(features) > 1 or not all(part.nested_layout.is_simple for part in parts):
        return as_nested_tensor([member for tensor in tensors for member in tensor], **first.options._asdict())
    layouts, axis = [part.nested_layout for part in parts], parts[0].axis
    total, width = sum(x.total for x in layouts), reduce(torch.sym_max, (x.width for x in layouts))
    layout = Layout(torch.cat([layout.sizes for layout in layouts]), total=total, extent=[width])
    return wrap(torch.cat([part.values() for part in parts], axis), _on_side_of(layouts, layout), axis, first.options)


def _cat_sequences(first: NestedTensor, parts: list[NestedTensor]) -> Tensor:
    layouts, device = [part.nested_layout for part in parts], first.device
    layout = Layout(torch.stack([layout.sizes for layout in layouts]).sum(0), total=sum(x.total for x in layouts))
    places, filled = [], layout.offsets(device)[:-1]
    for part in layouts:
        places.append(filled.index_select(0, part.owners(device)) + part.positions(device))
        filled = filled + part.on("lengths", device)
    rows = torch.cat([part.values() for part in parts], first.axis)
    values = torch.empty_like(rows).index_copy_(first.axis, torch.cat(places), rows)
    return wrap(values, _on_side_of(layouts, layout), first.axis, first.options)


def _on_side_of(parts: list[Layout], whole: Layout) -> Layout:
    return whole.padded_to(whole.extent, "left") if any(part.starts is not None for part in parts) else whole


@implements("stack")
def stack(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    first = next(tensor for tensor in tensors if isinstance(tensor, NestedTensor))
    if canonical(dim, first.dim() + 1) == 0:
        return as_nested_tensor(list(tensors), **first.options._asdict())
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@implements("", F.pad)
def pad(
    func: Function, input: NestedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Any:
    """Pads each member: the new elements are real."""
    inner = 2 * (input.dim() - input.batch_rank)
    if any(pad[inner:]):
        raise unsupported(func, "of the batch dimension")
    pad = pad[:inner]
    if input.batch_rank > 1:
        return along_members(func, input, [1], lambda members: func(members, pad, mode, value))
    if mode != "constant" or not input.nested_layout.is_simple or min(pad, default=0) < 0:
        return along_members(func, input, [1], lambda member: func(member[None], pad, mode, value)[0])
    widths, at = list(pad), 2 * (input.dim() - 1 - input.ragged_span.start)
    before, after = widths[at : at + 2] or (0, 0)
    widths[at : at + 2] = [0] * len(widths[at : at + 2])
    rows = func(input.values(), widths, mode, value) if any(widths) else input.values()
    old, device = input.nested_layout, input.device
    new = old.resized(
        old.lengths + before + after, old.width + before + after, old.total + old.count * (before + after)
    )
    places = torch.arange(before, before + old.total, device=device) + old.owners(device) * (before + after)
    values = rows.new_full((*rows.shape[: input.axis], new.total, *rows.shape[input.axis + 1 :]), value or 0)
    return wrap(values.index_copy_(input.axis, places, rows), new, input.axis, input.options)


@implements("unbind")
def unbind(func: Function, input: NestedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim = canonical(dim, input.dim())
    if dim == 0:
        return tuple(input.leaves() if input.batch_rank == 1 else (input[index] for index in range(len(input))))
    if not is_regular(input, dim):
        raise unsupported(func, "along a ragged dimension")
    return without(input, input.values().unbind(buffer_dim(input, dim)), [dim])


@implements("split split_with_sizes chunk tensor_split")
def split(func: Function, input: NestedTensor, sections: Any = None, dim: int = 0, **kwargs: Any) -> tuple[Tensor, ...]:
    dim, sections = canonical(dim, input.dim()), next(iter(kwargs.values()), sections)
    if is_regular(input, dim):
        return like(input, tuple(func(input.values(), sections, buffer_dim(input, dim))))
    if dim != 0:
        raise unsupported(func, "along a ragged dimension")
    ends = list(accumulate(map(len, func(torch.empty(len(input), device="meta"), sections))))
    return tuple(input[start:end] for start, end in zip([0, *ends], ends))
