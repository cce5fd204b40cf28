"""Views that rearrange dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import HANDLERS, Function, describe, implements, mismatch, unsupported
from ..nested import NestedTensor, wrap
from .common import along_members, buffer_dim, canonical, is_regular, like, without
from .tokens import Tokens, as_tokens


def _listed(sizes: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """torch takes sizes one by one, as a sequence, or by keyword."""
    sizes = (*sizes, *kwargs.values())
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


@implements("view reshape")
def reshape(func: Function, input: NestedTensor, *sizes: Any, **kwargs: Any) -> Tensor:
    shape, layout, values = _listed(sizes, kwargs), input.nested_layout, input.values()
    if len(shape) == 1 and isinstance(shape[0], torch.dtype):
        return input.with_values(values.view(shape[0]))
    lead, trail = math.prod(values.shape[: input.axis]), math.prod(values.shape[input.axis + 1 :])
    asked = shape
    if -1 in shape:
        known = -math.prod(shape)
        shape = tuple(math.prod(input._shape) // max(known, 1) if size == -1 else size for size in shape)

    # The members stay whole: regular dimensions are reshaped on each side of the ragged ones.
    span = layout.ragged_rank
    for depth in (input.batch_rank, *range(1, len(shape))):
        if (grouped := layout.regrouped(shape[:depth])) is None:
            continue
        for axis in (input.axis, *range(len(shape) - depth)):
            before, after = shape[depth : depth + axis], shape[depth + axis + span :]
            ragged, ragged_asked = shape[depth + axis :][:span], asked[depth + axis :][:span]
            fits = ragged == layout.extent or (ragged_asked == (-1,) and span == 1)
            if fits and len(before) == axis and math.prod(before) == lead and math.prod(after) == trail:
                return wrap(values.reshape(*before, layout.total, *after), grouped, axis, input.options)

    # The batch and its ragged dimensions are flattened into one.
    features = math.prod(shape[1:])
    if lead == 1 and shape and features and trail % features == 0:
        rows, slots = (
            count * (trail // features) for count in (layout.total, math.prod(layout.batch_shape + layout.extent))
        )
        if asked[0] == -1 or shape[0] in (rows, slots):
            tail = (trail if size == -1 else size for size in asked[1:])
            return as_tokens(values.reshape(rows, *tail), (layout, input.options))
    if lead == 1 and asked == (layout.total, -1):
        return as_tokens(values.reshape(layout.total, trail), (layout, input.options))
    if asked == (input._shape[0], -1):
        return input.flatten(1)
    if asked == (-1,):
        return torch.cat([member.reshape(-1) for member in input.leaves()])
    raise unsupported(func, f"to {asked}, which cuts across the ragged dimensions of {describe(input)}")


@implements("view_as reshape_as")
def reshape_as(func: Function, input: Tensor, other: Tensor) -> Tensor:
    if (
        isinstance(input, Tokens)
        and isinstance(other, NestedTensor)
        and not input.origin[0].same_members(other.nested_layout)
    ):
        raise mismatch(func, input, other)
    return input.reshape(other.shape)


@implements("atleast_1d atleast_2d")
def at_least(func: Function, *tensors: Tensor) -> Any:
    results = tuple(tensor if isinstance(tensor, NestedTensor) else func(tensor) for tensor in tensors)
    return results[0] if len(results) == 1 else results


@implements("flatten")
def flatten(func: Function, input: NestedTensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end, shape = canonical(start_dim, input.dim()), canonical(end_dim, input.dim()), input._shape
    if start == end:
        return input
    if all(is_regular(input, dim) for dim in range(start, end + 1)):
        return without(
            input, input.values().flatten(buffer_dim(input, start), buffer_dim(input, end)), range(start, end)
        )
    if start == 0:
        return input.reshape(-1, *shape[end + 1 :])
    return along_members(func, input, [start], lambda member: member.flatten(start - 1, end - 1))


@implements("unflatten")
def unflatten(func: Function, input: NestedTensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim = canonical(dim, input.dim())
    if is_regular(input, dim):
        axis = input.axis + (len(sizes) - 1) * (dim < input.ragged_span.start)
        return like(input, input.values().unflatten(buffer_dim(input, dim), sizes), axis)
    if dim == 0:
        return input.reshape(*sizes, *input.shape[1:])
    return along_members(func, input, [dim], lambda member: member.unflatten(dim - 1, sizes))


@implements("unsqueeze")
def unsqueeze(func: Function, input: NestedTensor, dim: int) -> Tensor:
    dim, span = canonical(dim, input.dim() + 1), input.ragged_span
    if dim >= span.stop:
        return like(input, input.values().unsqueeze(dim - input.batch_rank - len(span) + 1))
    if input.batch_rank <= dim <= span.start:
        return like(input, input.values().unsqueeze(dim - input.batch_rank), input.axis + 1)
    if dim == 0:
        return input.reshape(1, *input.shape)
    return along_members(func, input, [dim], lambda member: member.unsqueeze(dim - 1))


@implements("squeeze")
def squeeze(func: Function, input: NestedTensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Only regular dimensions go, so that one member, or members of one token, behave like any other batch."""
    rank = input.dim()
    asked = range(rank) if dim is None else [canonical(d, rank) for d in ([dim] if isinstance(dim, int) else dim)]
    dims = [d for d in asked if is_regular(input, d) and input._shape[d] == 1]
    if dim is not None and 0 in asked and len(input) == 1:
        return input.squeeze(dims)[0]
    return without(input, input.values().squeeze([buffer_dim(input, d) for d in dims]), dims) if dims else input


@implements("permute")
def permute(func: Function, input: NestedTensor, *dims: Any, **kwargs: Any) -> Tensor:
    order, depth, span = [canonical(d, input.dim()) for d in _listed(dims, kwargs)], input.batch_rank, input.ragged_span
    if sorted(order) != list(range(input.dim())):
        raise ValueError(f"{order} is not an order of the dimensions of {describe(input)}")
    first = order.index(span.start)
    if order[:depth] == list(range(depth)) and order[first : first + len(span)] == list(span):
        moved = [buffer_dim(input, d) for d in order[depth:] if d not in span[1:]]
        return like(input, input.values().permute(moved), first - depth)
    if order[0] != 0:
        raise unsupported(func, "that moves the batch dimension (for a batch-second .tensor, set batch_first=False)")
    return along_members(func, input, [1], lambda member: member.permute([d - 1 for d in order[1:]]))


@implements("transpose swapaxes swapdims")
def transpose(func: Function, input: NestedTensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(input.dim()))
    a, b = canonical(dim0, len(order)), canonical(dim1, len(order))
    order[a], order[b] = b, a
    return permute(func, input, order)


HANDLERS[Tensor.mT.__get__] = lambda func, input: transpose(Tensor.transpose, input, -2, -1)  # type: ignore[attr-defined]


@implements("movedim moveaxis")
def movedim(func: Function, input: NestedTensor, source: Any, destination: Any) -> Tensor:
    labels = torch.empty(list(range(input.dim())), device="meta")  # each dimension's size is its number
    return permute(func, input, labels.movedim(source, destination).shape)


@implements("expand broadcast_to")
def expand(func: Function, input: NestedTensor, *sizes: Any, **kwargs: Any) -> Tensor:
    shape, span = _listed(sizes, kwargs), input.ragged_span
    fixed = (*range(input.batch_rank), *span)
    if len(shape) != input.dim() or any(shape[dim] not in (-1, input._shape[dim]) for dim in fixed):
        raise unsupported(func, f"to {shape}, which changes the batch or a ragged dimension of {describe(input)}")
    return like(input, input.values().expand(*shape[input.batch_rank : span.start], -1, *shape[span.stop :]))


@implements("expand_as")
def expand_as(func: Function, input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, NestedTensor):
        return input.expand(other.shape)
    return torch.where(torch.ones_like(other, dtype=torch.bool), input, input)


@implements("repeat")
def repeat(func: Function, input: NestedTensor, *repeats: Any, **kwargs: Any) -> Tensor:
    counts, span = _listed(repeats, kwargs), input.ragged_span
    if len(counts) != input.dim() or any(count != 1 for dim, count in enumerate(counts) if not is_regular(input, dim)):
        raise unsupported(func, "of the batch or a ragged dimension (torch.cat joins those)")
    return like(input, input.values().repeat(*counts[input.batch_rank : span.start], 1, *counts[span.stop :]))
