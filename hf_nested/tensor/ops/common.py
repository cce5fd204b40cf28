"""What the kinds of operation share: dimension numbers, operands, and the member-by-member fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Function, mismatch, unsupported
from ..factories import collect
from ..layout import Layout
from ..nested import NestedTensor, wrap
from ..padding import unpad


def canonical(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def is_regular(nested: NestedTensor, dim: int) -> bool:
    """Whether `dim` is a dimension of the buffer too."""
    return dim >= nested.batch_rank and dim not in nested.ragged_span


def is_sequence(nested: NestedTensor, dim: int) -> bool:
    """Whether `dim` is the members' one ragged dimension."""
    return nested.nested_layout.ragged_rank == 1 and dim == nested.batch_rank + nested.axis


def buffer_dim(nested: NestedTensor, dim: int) -> int:
    """The buffer's dimension for a dimension of the members."""
    dim -= nested.batch_rank
    return dim if dim <= nested.axis else max(nested.axis, dim - nested.nested_layout.ragged_rank + 1)


def like(nested: NestedTensor, values: Any, axis: int | None = None) -> Any:
    """`values`, or each tensor of a tuple, in the structure of `nested`."""
    if isinstance(values, Tensor):
        return wrap(values, nested.nested_layout, nested.axis if axis is None else axis, nested.options)
    return type(values)([like(nested, part, axis) for part in values]) if isinstance(values, tuple) else values


def without(nested: NestedTensor, values: Any, dims: Iterable[int]) -> Any:
    """`like`, for a buffer that has lost the regular dimensions `dims`."""
    return like(nested, values, nested.axis - sum(dim < nested.ragged_span.start for dim in dims))


def per_member(nested: NestedTensor, results: Tensor) -> Tensor:
    """(members, ...) results in the grouping of `nested`: dense, unless its lists are ragged."""
    outer: Layout | None = nested.nested_layout.outer
    while outer is not None and outer.regular:
        results, outer = results.unflatten(0, (outer.count, outer.width)), outer.outer
    return results if outer is None else wrap(results, outer, 0, nested.options)


def same_structure(a: NestedTensor, b: NestedTensor) -> bool:
    """Whether the two buffers line up."""
    if a.axis != b.axis or len(a._shape) != len(b._shape):
        return False
    return a.nested_layout is b.nested_layout or a.nested_layout.same_members(b.nested_layout)


def rows_of(func: Function | str, nested: NestedTensor, dense: Tensor) -> Tensor:
    """A dense tensor that broadcasts against the padded shape, as one that broadcasts against the buffer."""
    rank, span = len(nested._shape), nested.ragged_span
    if dense.dim() <= rank - span.stop:
        return dense
    padded = dense[(None,) * (rank - dense.dim())]
    dims = (*range(nested.batch_rank), *span)
    if padded.dim() > rank or any(padded.shape[dim] not in (1, nested._shape[dim]) for dim in dims):
        raise mismatch(func, nested, dense)
    return unpad(padded, nested.nested_layout, nested.axis)


def members_of(func: Function, nested: NestedTensor, operand: Any) -> Iterable[Any]:
    """What each member of `nested` meets of `operand`."""
    if not isinstance(operand, Tensor) or operand.dim() == 0:
        return [operand] * len(nested)
    if not isinstance(operand, NestedTensor):
        operand = operand[(None,) * (nested.dim() - operand.dim())]
        if len(operand) == 1:
            operand = operand.expand(len(nested), *operand.shape[1:])
    if len(operand) != len(nested):
        raise mismatch(func, nested, operand)
    return operand.unbind()


def along_members(
    func: Function, nested: NestedTensor, dims: Iterable[int], apply: Callable[[Tensor], Any], dense: bool = False
) -> Any:
    """The slow path for an operation along `dims`: `apply` it to each member."""
    if 0 in dims:
        raise unsupported(func, "across the batch, where members of different sizes have no elements in common")
    return collect([apply(member) for member in nested.unbind()], nested, dense)


def on_device(index: Tensor, device: torch.device) -> Tensor:
    """Host-made indices on `device`, without waiting for it."""
    return index.to(device, non_blocking=device.type != "cpu")
