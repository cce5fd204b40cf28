"""Operations along one dimension that keep it: softmax, running totals, sorting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import Function, describe, implements, unsupported
from ..layout import Layout, holds
from ..nested import NestedTensor
from . import segments
from .common import along_members, buffer_dim, canonical, is_regular, is_sequence, like, per_member


def _along(
    func: Function,
    input: NestedTensor,
    dim: int,
    dense: Callable[[Tensor, int], Any],
    segmented: Callable[[Tensor, Layout], Any] | None = None,
) -> Any:
    """`segmented` maps (total, ...) rows to rows; `dense` does the same job along a dimension of a dense tensor."""
    dim = canonical(dim, input.dim())
    if is_regular(input, dim):
        return like(input, dense(input.values(), buffer_dim(input, dim)))
    if segmented is None or not is_sequence(input, dim):
        return along_members(func, input, [dim], lambda member: dense(member, dim - 1))
    if not input.axis:
        return like(input, segmented(input.values(), input.nested_layout))
    rows = segmented(input.values().movedim(input.axis, 0), input.nested_layout)
    if isinstance(rows, tuple):
        return like(input, type(rows)([part.movedim(0, input.axis) for part in rows]))
    return like(input, rows.movedim(0, input.axis))


@implements("softmax log_softmax")
def softmax(
    func: Function, input: NestedTensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3
) -> Any:
    if dim is None:
        raise unsupported(func, "without a dimension")

    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        rows = rows if dtype is None else rows.to(dtype)
        if not rows.is_floating_point():
            raise RuntimeError(f"{func.__name__} needs a floating point dtype, not {rows.dtype}")
        if not func.__name__.endswith("log_softmax"):
            return segments.softmax(rows, layout).to(rows.dtype)
        shifted, _ = segments.shifted(rows, layout)
        return (shifted - segments.spread(segments.total(shifted.exp(), layout).log(), layout)).to(rows.dtype)

    return _along(func, input, dim, lambda tensor, d: func(tensor, d, dtype=dtype), segmented)


@implements("softmin")
def softmin(func: Function, input: NestedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.softmax(-input, *args, **kwargs)


@implements("cumsum cumprod logcumsumexp")
def scan(func: Function, input: NestedTensor, dim: int, **kwargs: Any) -> Any:
    return _along(
        func,
        input,
        dim,
        lambda tensor, d: func(tensor, d, **kwargs),
        lambda rows, layout: segments.scan(func, rows, layout, **kwargs),
    )


@implements("sort argsort")
def sort(func: Function, input: NestedTensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Any:
        order = segments.order(rows, layout, descending)
        positions = layout.positions(rows.device)[order]
        return positions if func.__name__ == "argsort" else torch.return_types.sort((rows.gather(0, order), positions))

    return _along(func, input, dim, lambda x, d: func(x, dim=d, descending=descending, stable=stable), segmented)


@implements("topk")
def topk(func: Function, input: NestedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    dim, layout = canonical(dim, input.dim()), input.nested_layout
    if not is_sequence(input, dim):
        return _along(func, input, dim, lambda tensor, d: func(tensor, k, d, largest, sorted))
    if k < 0 or not holds(layout.lengths >= k, "topk cannot take more elements than a member has"):
        raise ValueError(f"topk cannot take {k} elements of each member of {describe(input)}")
    rows = input.values().movedim(input.axis, 0)
    firsts = layout.offsets(rows.device)[:-1, None] + torch.arange(k, device=rows.device)
    best = segments.order(rows, layout, largest).index_select(0, firsts.flatten())
    values, indices = (
        per_member(input, part.unflatten(0, firsts.shape).movedim(1, input.axis + 1))
        for part in (rows.gather(0, best), layout.positions(rows.device)[best])
    )
    return torch.return_types.topk((values, indices))


@implements("flip")
def flip(func: Function, input: NestedTensor, *dims: Any, **kwargs: Any) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        ends = segments.spread(layout.offsets(rows.device)[1:], layout)
        return rows.index_select(0, ends - 1 - layout.positions(rows.device))

    listed = kwargs.get("dims", dims[0] if len(dims) == 1 and not isinstance(dims[0], int) else dims)
    for dim in listed:
        input = _along(func, input, dim, lambda tensor, d: tensor.flip(d), segmented)
    return input


@implements("glu cummax cummin")
def without_fast_path(func: Function, input: NestedTensor, dim: int = -1) -> Any:
    return _along(func, input, dim, func)


@implements("diff")
def diff(func: Function, input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if (dim := canonical(dim, input.dim())) == 0:
        raise unsupported(func, "across the batch")
    if prepend is not None or append is not None:
        input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = (input[(*[slice(None)] * dim, part)] for part in (slice(1, None), slice(-1)))
        input = later ^ earlier if input.dtype == torch.bool else later - earlier
    return input


@implements("roll")
def roll(func: Function, input: NestedTensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims is None:
        raise unsupported(func, "without a dimension")
    for shift, dim in zip(*([x] if isinstance(x, int) else x for x in (shifts, dims)), strict=True):
        input = _along(func, input, dim, partial(_rolled, shift=shift))
    return input


def _rolled(tensor: Tensor, dim: int, shift: int) -> Tensor:
    return tensor.roll(shift, dim)


@implements("", F.normalize)
def normalize(
    func: Function, input: NestedTensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    return torch.div(input, torch.linalg.vector_norm(input, p, dim, True).clamp_min(eps), out=out)


@implements("cosine_similarity")
def cosine_similarity(func: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = x1 + torch.zeros_like(x2), x2 + torch.zeros_like(x1)  # broadcast, and mask a dense operand's padding
    return (F.normalize(x1, dim=dim, eps=eps) * F.normalize(x2, dim=dim, eps=eps)).sum(dim)
