"""Functions that make and unmake nested tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

from .dispatch import Function, mismatch
from .layout import Layout, Side
from .nested import NestedTensor, Options, wrap
from .packing import Device, pack


def nested_tensor(
    data: Any,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    **options: Any,
) -> NestedTensor:
    """A nested tensor with a copy of `data` and no autograd history, like `torch.tensor`."""
    with torch.no_grad():
        nested = as_nested_tensor(data, dtype, device, **options).detach()
        if isinstance(data, Tensor):
            nested = nested.clone()
    return (nested.pin_memory() if pin_memory else nested).requires_grad_(requires_grad)  # type: ignore[return-value]


def as_nested_tensor(
    data: Any, dtype: torch.dtype | None = None, device: Device = None, **options: Any
) -> NestedTensor:
    """A nested tensor that keeps the autograd history of `data`, and shares its memory if it is one tensor."""
    if isinstance(data, NestedTensor):
        moved: Any = data.to(device=device, dtype=dtype)
        return (
            wrap(moved.values(), data.nested_layout, data.axis, data.options._replace(**options)) if options else moved
        )
    if isinstance(data, Tensor) and data.layout == torch.jagged:
        return as_nested_tensor(NestedTensor.from_jagged(data, **options), dtype, device)
    if isinstance(data, Tensor) and not data.is_nested and data.dim() > 1:
        values = data.flatten(0, 1).to(device=device, dtype=dtype)
        return wrap(values, Layout.uniform(*data.shape[:2]), 0, Options(**options))
    members = data.unbind() if isinstance(data, Tensor) else data
    return wrap(*pack(members, dtype, device), Options(**options))


def to_padded_tensor(
    input: NestedTensor,
    padding: float | None = None,
    output_size: Sequence[int] | None = None,
    *,
    side: Side | None = None,
) -> Tensor:
    """See `NestedTensor.to_padded_tensor`."""
    return input.to_padded_tensor(padding, output_size, side=side)


def tensorwise(function: Function | None = None) -> Callable[..., Any]:
    """Lift a function of plain tensors over the members of its nested arguments, at any depth.

    Other arguments reach every call whole. Each tensor that the function returns becomes a nested tensor; scalars
    become a dense one.

    >>> tensorwise(torch.flip)(nested_tensor([[1, 2, 3], [4, 5]]), [0]).tolist()
    [[3, 2, 1], [5, 4]]
    """
    if function is None:
        return tensorwise

    @functools.wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        flat, spec = pytree.tree_flatten((args, kwargs))
        nested = {index: leaf for index, leaf in enumerate(flat) if isinstance(leaf, NestedTensor)}
        if not nested:
            return function(*args, **kwargs)
        first = next(iter(nested.values()))
        if any(len(other) != len(first) for other in nested.values()):
            raise mismatch("tensorwise", *nested.values())
        results = []
        for members in zip(*nested.values()):
            for index, member in zip(nested, members):
                flat[index] = member
            member_args, member_kwargs = pytree.tree_unflatten(flat, spec)
            results.append(lifted(*member_args, **member_kwargs))
        return collect(results, first)

    return lifted


def collect(results: list[Any], like: NestedTensor, dense: bool = False) -> Any:
    """One result from those of the members of `like`: stacked if they are scalars or `dense`, and otherwise nested."""
    if not results:
        return like

    def join(*members: Any) -> Any:
        if members[0] is None:
            return None
        if not isinstance(members[0], Tensor):
            return torch.tensor(members, device=like.device)
        if dense or members[0].dim() == 0:
            return torch.stack(members)
        # Members that kept their ragged sizes keep their structure, even where those sizes happen to be equal.
        if _have_structure(members, like):
            rows = [member.flatten(like.axis, like.axis + like.nested_layout.ragged_rank - 1) for member in members]
            return like.with_values(torch.cat(rows, like.axis))
        values, layout, axis = pack(members, None, None)
        if layout.same_members(like.nested_layout):
            layout = like.nested_layout
        return wrap(values, layout, axis, like.options)

    return pytree.tree_map(join, *results)


def _have_structure(members: Sequence[Tensor], like: NestedTensor) -> bool:
    layout, start = like.nested_layout, like.axis
    if layout.outer is not None or any(isinstance(member, NestedTensor) for member in members):
        return False
    stop, shapes = start + layout.ragged_rank, [member.shape for member in members]
    regular = {(shape[:start], shape[stop:], member.dtype) for shape, member in zip(shapes, members)}
    return len(regular) == 1 and [list(shape[start:stop]) for shape in shapes] == layout.sizes.tolist()


class PNTensor(Tensor):
    """A tensor that torch's default collation nests with its neighbours, where it would stack a plain one."""

    def __new__(cls, data: Any, **kwargs: Any) -> PNTensor:
        return torch.as_tensor(data, **kwargs).as_subclass(cls)

    def __init__(self, data: Any, **kwargs: Any) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> PNTensor:
        return PNTensor(self.tensor.detach().clone()).requires_grad_(self.requires_grad)  # type: ignore[return-value]

    @property
    def tensor(self) -> Tensor:
        return self.as_subclass(Tensor)

    @property
    def mask(self) -> Tensor:
        return torch.ones(self.shape, dtype=torch.bool, device=self.device)


def _collate(batch: list[PNTensor], *, collate_fn_map: Any = None) -> NestedTensor:
    return as_nested_tensor(batch)


default_collate_fn_map[PNTensor] = _collate
torch.serialization.add_safe_globals([PNTensor])
