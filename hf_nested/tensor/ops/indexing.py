"""Indexing, assignment and `gather`. Positions count within each member: `nt[:, -1]` is each one's last."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dispatch import Function, describe, implements, mismatch, unsupported
from ..factories import collect
from ..layout import CPU, count_of, ranges
from ..nested import NestedTensor, wrap
from ..padding import unpad
from . import segments
from .common import (
    buffer_dim,
    canonical,
    is_regular,
    is_sequence,
    like,
    members_of,
    on_device,
    per_member,
    rows_of,
    same_structure,
)

ALL: Any = slice(None)


@implements("__getitem__")
def getitem(func: Function, input: Tensor, key: Any) -> Tensor:
    if not isinstance(input, NestedTensor):
        return _look_up(input, key)
    if type(key) is int and input.nested_layout.is_simple:
        return _member(input, key)
    key = key if isinstance(key, tuple) else (key,)
    key = tuple(map(_as_index, key))
    if key and _is_mask(key[0]) and key[0].dim() > 1 and all(map(_is_all, key[1:])):
        return _masked(input, key[0])
    if any(isinstance(entry, NestedTensor) or (_is_mask(entry) and entry.dim() > 1) for entry in key):
        raise unsupported("indexing", "by a nested tensor or a mask among other indices (see gather)")

    used = sum(entry is not None and entry is not Ellipsis for entry in key)
    if used > input.dim():
        raise IndexError(f"too many indices for {describe(input)}")
    at = next((place for place, entry in enumerate(key) if entry is Ellipsis), len(key))
    key = (*key[:at], *[ALL] * (input.dim() - used), *key[at + 1 :])

    result = _index(input, tuple(entry for entry in key if entry is not None))
    kept = [entry for entry in key if not isinstance(entry, int)]
    if any(entry is None for entry in kept) and sum(isinstance(entry, Tensor) for entry in kept) > 1:
        raise unsupported("indexing", "by None together with several tensors")
    for dim, entry in enumerate(kept):
        if entry is None:
            result = result.unsqueeze(dim)
    return result


def _as_index(entry: Any) -> Any:
    if isinstance(entry, bool | np.bool_) or (_is_mask(entry) and entry.dim() == 0):
        raise unsupported("indexing", "by a single boolean")
    if isinstance(entry, list | range | np.ndarray):
        entry = torch.as_tensor(entry, dtype=None if len(entry) else torch.int64, device=CPU)
    if isinstance(entry, np.integer) or (isinstance(entry, Tensor) and entry.dim() == 0 and entry.is_cpu):
        return operator.index(entry)
    return entry


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


def _is_all(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start in (None, 0) and entry.stop is None and entry.step in (None, 1)


def _index(input: NestedTensor, key: tuple[Any, ...]) -> Tensor:
    """`key` has one entry for each dimension."""
    layout, depth, span = input.nested_layout, input.batch_rank, input.ragged_span
    batch, position = key[0], key[span.start]
    if isinstance(batch, int):
        return _member(input, batch)[key[1:]]
    if isinstance(batch, Tensor) and layout.is_simple and input.axis == 0 and not isinstance(position, slice):
        members = torch.arange(layout.count, device=input.device)[on_device(batch, input.device)]
        return input.values()[(_rows_at(input, members, position), *key[2:])]
    tensors = sum(isinstance(entry, Tensor) for entry in key)
    if tensors > 1:
        raise unsupported("indexing", "by several tensors, other than members and their positions")
    if not _is_all(batch):
        return _index(_members(input, batch), (ALL, *key[1:]))

    in_place = all(map(_is_all, key[1:depth]))
    if not in_place or (len(span) > 1 and not all(_is_all(key[dim]) for dim in span)):
        dense = not any(isinstance(key[dim], slice) for dim in input.ragged_dims)
        return collect([member[key[1:]] for member in input.unbind()], input, dense)

    # Regular dimensions first, one at a time from the back, so that the others keep their numbers.
    values, axis = input.values(), input.axis
    for dim in range(input.dim() - 1, depth - 1, -1):
        if dim not in span and not _is_all(key[dim]):
            rank, values = values.dim(), values[(*[ALL] * buffer_dim(input, dim), key[dim])]
            axis += (values.dim() - rank) * (dim < span.start)
    if _is_all(position):
        return like(input, values, axis)
    if isinstance(position, slice):
        return _sliced(like(input, values, axis), position)
    if isinstance(position, int) and not layout.is_traced and 0 <= position < layout.shortest():  # as poolers do
        rows = layout.offsets(input.device)[:-1] + position
    else:
        members = torch.arange(layout.count, device=input.device)
        rows = _rows_at(input, members.view(-1, *[1] * getattr(position, "ndim", 0)), position)
    picked = values.index_select(axis, rows.flatten()).unflatten(axis, rows.shape)
    return per_member(input, picked.movedim(axis, 0))


def _member(input: NestedTensor, index: int) -> Tensor:
    if not -len(input) <= index < len(input):
        raise IndexError(f"index {index} is out of range for {len(input)} members")
    index, layout = index % len(input), input.nested_layout
    if layout.outer is not None:
        entry = _members(input, slice(index, index + 1))
        inner: Any = entry.nested_layout.without_batch()
        return wrap(entry.values(), inner, input.axis, input.options)
    length = layout.length_list()[index]
    rows = input.values().narrow(input.axis, int(layout.offsets(CPU)[index]), length)
    return rows if layout.is_simple else rows.unflatten(input.axis, layout.sizes[index].tolist())


def _members(input: NestedTensor, key: slice | Tensor) -> NestedTensor:
    """Some members of the batch: a view for a plain slice, and otherwise a copy."""
    if isinstance(key, slice):
        chosen = range(len(input))[key]
        index = chosen.start + chosen.step * torch.arange(len(chosen), device=CPU)
    else:
        index = torch.arange(len(input), device=CPU)[key.cpu()]
    if index.dim() != 1:
        raise unsupported("indexing", "of the batch by a tensor of several dimensions")
    layout, members = input.nested_layout.take(index)
    firsts = input.nested_layout.offsets(CPU)[members]
    if isinstance(key, slice) and key.step in (None, 1):
        values = input.values().narrow(input.axis, int(firsts[0]) if len(firsts) else 0, layout.total)
    else:
        values = input.values().index_select(
            input.axis, on_device(ranges(firsts, layout.lengths, layout.total), input.device)
        )
    return wrap(values, layout, input.axis, input.options)


def _sliced(input: NestedTensor, key: slice) -> NestedTensor:
    old, step = input.nested_layout, 1 if key.step is None else operator.index(key.step)
    if step < 1:
        raise ValueError("step must be greater than zero")

    def span(lengths: Any, clip: Any) -> tuple[Any, Any]:
        def bound(index: Any, default: Any) -> Any:
            return default if index is None else clip(index + (lengths if index < 0 else 0 * lengths), lengths)

        start, stop = bound(key.start, 0 * lengths), bound(key.stop, lengths)
        return start, clip((stop - start + step - 1) // step, lengths)

    starts, lengths = span(old.lengths, lambda index, limit: torch.minimum(index.clamp(min=0), limit))
    _, width = span(old.width, lambda index, limit: torch.sym_min(torch.sym_max(index, 0), limit))
    if key.stop is not None and key.stop >= 0 > (key.start or 0):  # the one kind that keeps more of a shorter member
        width = count_of(lengths.max()) if old.count else 0
    new = old.resized(lengths, width)
    rows = ranges(
        on_device(old.offsets(CPU)[:-1] + starts, input.device), new.on("lengths", input.device), new.total, step
    )
    return wrap(input.values().index_select(input.axis, rows), new, input.axis, input.options)


def _rows_at(input: NestedTensor, members: Tensor, positions: int | Tensor, wrap_around: bool = True) -> Tensor:
    """The buffer's rows at `positions` of `members`. One past its member's end fails, and never reads a neighbour."""
    layout, device = input.nested_layout, input.device
    if _is_mask(positions):
        raise unsupported("indexing", "of a ragged dimension by a mask of one dimension")
    if isinstance(positions, Tensor):
        positions = on_device(positions, device)
    lengths = layout.on("lengths", device)[members]
    places = positions + lengths * ((positions < 0) & wrap_around)
    valid = (places >= 0) & (places < lengths)
    if type(valid) is Tensor and valid.is_cpu and not valid.all():
        raise IndexError(f"a position is out of range for its member, in {describe(input)}")
    return torch.where(valid, layout.offsets(device)[members] + places, layout.total)  # the device checks this bound


def _masked(input: NestedTensor, mask: Tensor) -> Tensor:
    """The real elements that `mask` selects, as one dense tensor in the order of the padded one."""
    if mask.dim() < input.ragged_span.stop or mask.dim() > input.dim():
        raise mismatch("indexing", input, mask)
    guide: Any = input[(*[ALL] * mask.dim(), *[0] * (input.dim() - mask.dim()))] if input.numel() else mask
    if isinstance(mask, NestedTensor):
        lines_up = same_structure(guide, mask)
        if not torch.equal(guide.member_sizes(), mask.member_sizes()):
            raise mismatch("indexing", input, mask)
    elif mask.shape != input.shape[: mask.dim()]:
        raise mismatch("indexing", input, mask)
    else:
        mask, lines_up = like(input, unpad(mask, input.nested_layout, input.axis)), True
    if lines_up and input.axis == 0:
        return input.values()[mask.values()]
    return torch.cat([member[chosen] for member, chosen in zip(input.leaves(), mask.leaves())])  # type: ignore[attr-defined]


def _look_up(table: Tensor, key: Any) -> Tensor:
    """A dense tensor indexed by a nested one."""
    if not isinstance(key, NestedTensor):
        raise unsupported("indexing", "of a dense tensor by a nested one among other indices")
    if _is_mask(key):
        if table.shape[: key.dim()] != key.shape:
            raise mismatch("indexing", table, key)
        return _masked(like(key, unpad(table, key.nested_layout, key.axis)), key)
    return like(key, table[key.values()])


@implements("__setitem__")
def setitem(func: Function, input: Tensor, key: Any, value: Any) -> None:
    if not isinstance(input, NestedTensor):
        return _write_into_dense(input, key, value)
    # Index the coordinates of the buffer's elements. They are expanded, so only the selected ones take memory.
    values = input.values()
    grids = torch.meshgrid([torch.arange(size, device=values.device) for size in values.shape], indexing="ij")
    places = [like(input, grid)[key] for grid in grids]
    if isinstance(places[0], NestedTensor):
        target = torch.empty_like(places[0], dtype=input.dtype)
        value = (target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)).values()
        places = [place.values() for place in places]
    elif isinstance(value, NestedTensor):
        raise mismatch("assignment", places[0], value)
    values[tuple(places)] = torch.as_tensor(value, dtype=input.dtype, device=input.device).clone()
    input.attach()


def _write_into_dense(dense: Tensor, key: Any, value: Any) -> None:
    """`dense[key] = nested` writes the real elements, and leaves the rest as it is."""
    if isinstance(key, NestedTensor) and _is_mask(key) and not isinstance(value, NestedTensor):
        dense[key.to_padded_tensor(False)] = value
        return
    region = dense[key]
    if isinstance(region, NestedTensor) or region.shape != value.shape:
        raise mismatch("assignment", region, value)
    dense[key] = torch.where(
        torch.ones_like(value, dtype=torch.bool).to_padded_tensor(False), value.to_padded_tensor(), region
    )  # type: ignore[attr-defined]


@implements("select")
def select(func: Function, input: NestedTensor, dim: int, index: int) -> Tensor:
    return input[(*[ALL] * canonical(dim, input.dim()), index)]


@implements("index_select")
def index_select(func: Function, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return input[(*[ALL] * canonical(dim, input.dim()), index)]


@implements("narrow")
def narrow(func: Function, input: NestedTensor, dim: int, start: int, length: int) -> Tensor:
    return input[(*[ALL] * canonical(dim, input.dim()), slice(start, start + length or None))]


@implements("masked_select")
def masked_select(func: Function, input: Tensor, mask: Tensor) -> Tensor:
    return input[mask.expand_as(input)]


@implements("take_along_dim")
def take_along_dim(func: Function, input: Tensor, indices: Tensor, dim: int) -> Tensor:
    dim = canonical(dim, input.dim())
    sizes = [-1 if d == dim or size != 1 else input.shape[d] for d, size in enumerate(indices.shape)]
    return input.gather(dim, indices.expand(sizes))


@implements("gather")
def gather(func: Function, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    dim = canonical(dim, input.dim())
    if index.dim() != input.dim() or input.shape[0] != index.shape[0]:
        raise mismatch(func, input, index)
    if not isinstance(input, NestedTensor):
        nested: Any = index
        if is_sequence(nested, dim) and dim == 1:  # each member reads its own row of the dense tensor
            owners = segments.column(nested.nested_layout.owners(input.device), nested.values())
            features = [
                torch.arange(size, device=input.device).view(-1, *[1] * (input.dim() - 1 - d))
                for d, size in enumerate(nested.shape[2:], 2)
            ]
            return like(nested, input[(owners, nested.values(), *features)])
        if not is_regular(nested, dim):
            raise unsupported(func, "of a dense tensor along this dimension")
        input = like(nested, rows_of(func, nested, input))
    assert isinstance(input, NestedTensor)

    layout, axis = input.nested_layout, input.axis
    if is_regular(input, dim) and (not isinstance(index, NestedTensor) or same_structure(input, index)):
        rows = index.values() if isinstance(index, NestedTensor) else rows_of(func, input, index)
        return like(input, input.values().gather(buffer_dim(input, dim), rows))
    if (
        is_sequence(input, dim)
        and not isinstance(index, NestedTensor)
        and index.shape[: input.batch_rank].numel() == layout.count
    ):
        positions = index.flatten(0, input.batch_rank - 1)
        members = segments.column(torch.arange(layout.count, device=input.device), positions)
        rows = _rows_at(input, members, positions, wrap_around=False).movedim(0, axis)
        picked = input.values().gather(axis, rows.flatten(axis, axis + 1)).view(rows.shape)
        return picked.movedim(axis, 0).reshape(index.shape)
    if isinstance(index, NestedTensor) and all(
        is_sequence(x, dim) and x.nested_layout.is_simple for x in (input, index)
    ):
        positions = index.values().movedim(axis, 0)
        members = segments.column(index.nested_layout.owners(input.device), positions)
        return like(index, input.values().gather(axis, _rows_at(input, members, positions, False).movedim(0, axis)))
    if dim == 0:
        raise unsupported(func, "across the batch")
    if is_regular(input, dim) and not torch.equal(*(x.select(dim, 0).member_sizes() for x in (input, index))):  # type: ignore[attr-defined]
        raise mismatch(func, input, index)
    return collect([member.gather(dim - 1, at) for member, at in zip(input, members_of(func, input, index))], input)
