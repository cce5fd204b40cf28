"""From what users have (tensors, arrays, lists, masks) to a buffer and its layout."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import chain
from numbers import Number
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.memory import large_output
from .layout import CPU, Layout, is_recording

Device = torch.device | str | None
_MANY = 32  # members
_SMALL = 2**16  # elements of two members, above which the cost of setting up each copy no longer shows


def is_member(data: Any) -> bool:
    """Whether `NestedTensor(data)` means one member, and not a list of members."""
    if isinstance(data, Tensor | np.ndarray):
        return not hasattr(data, "nested_layout") and data.dtype != object
    return isinstance(data, Sequence) and len(data) > 0 and _is_scalar(data[0])


def pack(data: Any, dtype: torch.dtype | None, device: Device) -> tuple[Tensor, Layout, int]:
    """Copy the members of `data` into one buffer, keeping their history. Returns the buffer, its layout and axis."""
    if is_recording():
        raise NotImplementedError("torch.compile cannot record the packing of a list; use NestedTensor.from_values")
    members, outer = _entries(data), None
    while True:
        kinds = set(map(type, members))
        if kinds <= {Tensor}:
            return _pack_tensors(members, outer, dtype, device)
        if kinds <= {list, tuple} and _is_scalar(next(chain.from_iterable(members), 0)):
            layout = Layout(_table(map(len, members), len(members), 1), outer=outer)
            return _from_numbers(list(chain.from_iterable(members)), dtype, device), layout, 0
        if (tensors := _as_tensors(members, dtype)) is not None:
            return _pack_tensors(tensors, outer, dtype, device)
        groups = [_entries(member) for member in members]
        outer = Layout.of([len(group) for group in groups], outer=outer)
        members = list(chain.from_iterable(groups))


def layout_of_mask(mask: Tensor) -> Layout:
    """The members that a boolean mask marks: runs of a (batch, length) mask, or corners of a higher one."""
    if mask.dim() == 2:
        if (layout := Layout.from_mask(mask)) is None:
            raise ValueError("the mask has a hole: padding must come before or after each member, not inside it")
        return layout
    mask, dims = mask.cpu(), range(1, mask.dim())
    sizes = torch.stack([mask.any([other for other in dims if other != dim]).sum(1) for dim in dims], 1)
    layout = Layout(sizes, extent=mask.shape[1:])
    if not torch.equal(layout.mask(CPU), mask):
        raise ValueError("a mask of several ragged dimensions must mark a block that starts at the first corner")
    return layout


def _is_scalar(data: Any) -> bool:
    return isinstance(data, Number | np.generic) or getattr(data, "ndim", None) == 0


def _entries(data: Any) -> list[Any]:
    if type(data) is list:
        return data
    if isinstance(data, str | bytes | dict) or _is_scalar(data) or not hasattr(data, "__iter__"):
        raise TypeError(f"a nested tensor is made of tensors or lists of numbers, and {data!r:.60} is neither")
    return list(data)


def _table(numbers: Any, rows: int, columns: int) -> Tensor:
    return torch.from_numpy(np.fromiter(numbers, np.int64, rows * columns).reshape(rows, columns))


def _from_numbers(numbers: list[Any], dtype: torch.dtype | None, device: Device) -> Tensor:
    kinds = set(map(type, numbers))
    if kinds == {Tensor} and all(number.dim() == 0 for number in numbers):  # with their history
        return torch.stack(numbers).to(device=device, dtype=dtype)
    if kinds == {int}:  # token ids: numpy reads them three times as fast
        return _table(numbers, len(numbers), 1).view(-1).to(device=device or torch.get_default_device(), dtype=dtype)
    try:
        return torch.tensor(numbers, dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"members must be lists of numbers, all nested equally deep ({error})") from error


def _holds_numbers(entries: Sequence[Any]) -> bool:
    """Whether these are numbers, or lists of such lists. torch would also take a tensor of one element for a number."""
    if entries and _is_scalar(entries[0]):
        return True
    return all(isinstance(entry, list | tuple) and _holds_numbers(entry) for entry in entries)


def _as_tensors(members: list[Any], dtype: torch.dtype | None) -> list[Tensor] | None:
    """The members as plain tensors, or None if they are lists of members themselves."""
    tensors: list[Tensor] = []
    for member in members:
        if hasattr(member, "nested_layout"):
            return None
        if isinstance(member, Tensor):
            tensors.append(member.as_subclass(Tensor))
            continue
        if not is_member(member) and not _holds_numbers(_entries(member)):
            return None
        try:
            tensors.append(torch.tensor(member, dtype=dtype))
        except (TypeError, ValueError):  # not rectangular
            if is_member(member):
                raise
            return None
        if isinstance(member, list | tuple) and member and not tensors[-1].numel():
            return None  # torch reads [[], [1]] as an empty tensor
    # A list says nothing about its dtype, nor an empty one about its rank.
    written = [isinstance(member, list | tuple) for member in members]
    filled = [tensor for tensor, is_list in zip(tensors, written) if tensor.numel() or not is_list]
    if filled and any(written):
        common = torch.cat([tensor.new_empty(0, device=CPU) for tensor in filled]).dtype
        empty = filled[0].new_empty((0, *filled[0].shape[1:]), dtype=common)
        tensors = [(t.to(empty) if t.numel() else empty) if is_list else t for t, is_list in zip(tensors, written)]
    return tensors


def _joined_sequences(members: list[Tensor]) -> tuple[Tensor, np.ndarray] | None:
    """The buffer and lengths of members that differ only in their first size. torch checks that faster than we can."""
    first, features = members[0], members[0].shape[1:]
    if members[-1].shape[1:] != features or 0 in features or len(set(map(attrgetter("dtype"), members))) > 1:
        return None
    try:
        is_small = first.numel() + members[-1].numel() < _SMALL
        if len(members) >= _MANY and is_small and first.is_cpu and first.dim() and _are_plain_data(members):
            return _copied(members, features)
        sizes = list(map(Tensor.numel, members))
        large = large_output(first, (sum(sizes) // math.prod(features), *features))
        values = torch.cat(members, out=None if large is None or any(x.requires_grad for x in members) else large)
    except RuntimeError:
        return None
    lengths = np.array(sizes, np.int64) // math.prod(features)
    # torch.cat lets an empty vector pass among members of any rank.
    one_rank = lengths.all() or len(set(map(Tensor.dim, members))) == 1
    return (values, lengths) if one_rank else None


def _are_plain_data(members: list[Tensor]) -> bool:
    return not any(map(attrgetter("requires_grad"), members)) and all(map(attrgetter("is_cpu"), members))


def _copied(members: list[Tensor], features: torch.Size) -> tuple[Tensor, np.ndarray] | None:
    """torch.nested's strided constructor copies with memcpy, where torch.cat sets up a kernel for each member."""
    _silence_prototype_warning()
    strided = torch._nested_tensor_from_tensor_list(members)
    sizes = strided._nested_tensor_size().numpy()
    if (sizes[:, 1:] != sizes[0, 1:]).any():
        return None
    return strided.values().view(-1, *features).detach(), sizes[:, 0].copy()


@cache
def _silence_prototype_warning() -> None:
    """torch warns once that torch.nested is a prototype, which is nothing that our users can act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch._nested_tensor_from_tensor_list([torch.empty(1, device=CPU)])


def _pack_tensors(
    members: list[Tensor], outer: Layout | None, dtype: torch.dtype | None, device: Device
) -> tuple[Tensor, Layout, int]:
    if not members:
        return torch.empty(0, dtype=dtype, device=device), Layout.of([], outer=outer), 0
    if (joined := _joined_sequences(members)) is not None:
        values, lengths = joined
        column, longest = torch.from_numpy(lengths[:, None]), int(lengths.max())
        layout = Layout(column, total=values.shape[0], extent=[longest], outer=outer)
        return values.to(device=device, dtype=dtype), layout, 0
    shapes = [member.shape for member in members]
    rank = len(shapes[0])
    if rank == 0 or len(set(map(len, shapes))) > 1:
        found = {len(shape): tuple(shape) for shape in shapes}.values()
        raise ValueError(f"members must have one rank, of 1 or more, but have shapes {', '.join(map(str, found))}")
    for name, wanted, kinds in (
        ("dtype", dtype, {member.dtype for member in members}),
        ("device", device, {member.device for member in members}),
    ):
        if len(kinds) > 1:
            if wanted is None:
                raise ValueError(f"members must share a {name}, but have {sorted(map(str, kinds))}; pass {name}=")
            members = [member.to(wanted) for member in members]

    sizes = _table(chain.from_iterable(shapes), len(members), rank).numpy()
    ragged = np.flatnonzero((sizes != sizes[0]).any(0)).tolist() or [0]
    first, last = ragged[0], ragged[-1]
    if last > first:
        members = [member.flatten(first, last) for member in members]
    sizes = sizes[:, first : last + 1].copy()
    total, extent = int(sizes.prod(1).sum()), sizes.max(0).tolist()
    layout = Layout(torch.from_numpy(sizes), total=total, extent=extent, outer=outer)
    return torch.cat(members, first).to(device=device, dtype=dtype), layout, first
