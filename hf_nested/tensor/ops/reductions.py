"""Operations that reduce dimensions. The result is dense when nothing ragged is left."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Function, describe, implements, unsupported
from ..layout import Layout, holds
from ..nested import NestedTensor
from . import segments
from .common import along_members, buffer_dim, canonical, is_regular, like, per_member, without
from .elementwise import elementwise

Dims = int | Sequence[int] | None
Segmented = Callable[[Tensor, Layout], Any]


def _reduce(
    func: Function, input: NestedTensor, dim: Dims, keepdim: bool, segmented: Segmented | None, **kwargs: Any
) -> Any:
    """`segmented` reduces (total, ...) rows to (members, ...); `func` does the same job on dense tensors."""
    rank, layout, span = input.dim(), input.nested_layout, input.ragged_span
    if isinstance(dim, int):
        dims = [canonical(dim, rank)]
    else:
        dims = sorted(canonical(d, rank) for d in dim) if dim else list(range(rank))
    regular = [d for d in dims if is_regular(input, d)]

    def dense(tensor: Tensor, over: list[int], keepdim: bool) -> Any:
        return func(tensor, dim=over[0] if len(over) == 1 else over, keepdim=keepdim, **kwargs)

    def with_kept_dims(result: Tensor) -> Tensor:
        for d in dims if keepdim else ():
            result = result.unsqueeze(d)
        return result

    if len(regular) == len(dims):
        result = dense(input.values(), [buffer_dim(input, d) for d in dims], keepdim)
        return like(input, result) if keepdim else without(input, result, dims)
    if len(dims) - len(regular) == input.batch_rank + len(span):
        return with_kept_dims(dense(input.values(), [input.axis, *(buffer_dim(input, d) for d in regular)], False))
    if dims == [1] and input.axis == 0 and layout.is_dense():
        return dense(input.values().unflatten(0, (layout.count, layout.width)), dims, keepdim)
    if segmented is None or dims[0] < input.batch_rank or len(dims) - len(regular) < len(span):
        inner, all_ragged = [d - 1 for d in dims], set(input.ragged_dims) <= set(dims)
        return along_members(func, input, dims, lambda member: dense(member, inner, keepdim), all_ragged)

    rows = input.values()
    if regular:  # their elements become rows too
        moved = (input.axis, *(buffer_dim(input, d) for d in regular))
        rows = rows.movedim(moved, tuple(range(len(moved)))).flatten(0, len(regular))
        layout = Layout.of(layout.lengths * math.prod(input.shape[d] for d in regular))
    elif input.axis:
        rows = rows.movedim(input.axis, 0)
    result = segmented(rows, layout)
    if isinstance(result, tuple):
        return type(result)([with_kept_dims(per_member(input, part)) for part in result])
    return with_kept_dims(per_member(input, result))


def _keywords(dim: Dims, keepdim: bool, kwargs: dict[str, Any]) -> tuple[Dims, bool]:
    """torch also takes numpy's spelling."""
    return kwargs.pop("axis", dim), kwargs.pop("keepdims", keepdim)


def _lengths(layout: Layout, like: Tensor) -> Tensor:
    return segments.column(layout.on("lengths", like.device), like)


def _require_filled(func: Function, input: NestedTensor, layout: Layout) -> None:
    if not holds(layout.lengths > 0, "an empty member has no maximum or minimum"):
        raise ValueError(f"{func.__name__} of an empty member is undefined, in {describe(input)}")


@implements("sum mean")
def total(func: Function, input: NestedTensor, dim: Dims = None, keepdim: bool = False, **kwargs: Any) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        dtype = kwargs.get("dtype")
        rows = rows if dtype is None else rows.to(dtype)
        inexact = rows.is_floating_point() or rows.is_complex()
        sums = segments.total(rows, layout)
        if func.__name__ == "mean":
            if not inexact:
                raise RuntimeError(f"mean needs a floating point or complex dtype, not {rows.dtype}")
            sums = sums / _lengths(layout, sums)
        return sums.to(rows.dtype) if inexact or dtype else sums

    return _reduce(func, input, *_keywords(dim, keepdim, kwargs), segmented, **kwargs)


@implements("all any")
def truth(func: Function, input: NestedTensor, dim: Dims = None, keepdim: bool = False, **kwargs: Any) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        hits = segments.total(rows.bool(), layout)
        return hits > 0 if func.__name__ == "any" else hits == _lengths(layout, hits)

    return _reduce(func, input, *_keywords(dim, keepdim, kwargs), segmented, **kwargs)


@implements("amax amin")
def extreme(func: Function, input: NestedTensor, dim: Dims = None, keepdim: bool = False, **kwargs: Any) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        _require_filled(func, input, layout)
        return segments.extreme(rows, layout, func.__name__ == "amax")

    return _reduce(func, input, *_keywords(dim, keepdim, kwargs), segmented, **kwargs)


@implements("argmax argmin max min")
def arg_extreme(func: Function, input: Any, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    name = func.__name__
    if isinstance(dim, Tensor) or "other" in kwargs:
        return elementwise(func, input, kwargs.get("other", dim))
    dim, keepdim = _keywords(dim, keepdim, kwargs)
    if dim is None:
        if name.startswith("arg"):
            raise unsupported(func, "without a dimension")
        return func(input.values())

    def segmented(rows: Tensor, layout: Layout) -> Any:
        _require_filled(func, input, layout)
        index = segments.arg_extreme(rows, layout, name.endswith("max"))
        if name.startswith("arg"):
            return index
        values = rows.gather(0, index + segments.column(layout.offsets(rows.device)[:-1], index))
        return getattr(torch.return_types, name)((values, index))

    return _reduce(func, input, dim, keepdim, segmented, **kwargs)


@implements("var std")
def deviation(
    func: Function, input: NestedTensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dim, keepdim = _keywords(dim, keepdim, kwargs)
    correction = kwargs.pop("correction", None)
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)

    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        lengths = _lengths(layout, rows)
        centred = rows - segments.spread(segments.total(rows, layout) / lengths.clamp(min=1), layout)
        variance = segments.total(centred.abs().square(), layout) / (lengths - correction).clamp(min=0)
        return (_root(variance, 2) if func.__name__ == "std" else variance).to(rows.real.dtype)

    return _reduce(func, input, dim, keepdim, segmented, correction=correction, **kwargs)


@implements("logsumexp")
def logsumexp(func: Function, input: NestedTensor, dim: Dims, keepdim: bool = False) -> Any:
    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        rows = rows if rows.is_floating_point() else rows.to(torch.get_default_dtype())
        shifted, peak = segments.shifted(rows, layout)
        return (segments.total(shifted.exp_(), layout).log() + peak).to(rows.dtype)

    return _reduce(func, input, dim, keepdim, segmented)


@implements("vector_norm", torch.norm, Tensor.norm)
def norm(
    func: Function, input: NestedTensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    p = kwargs.pop("ord", 2 if p in ("fro", None) else p)

    def segmented(rows: Tensor, layout: Layout) -> Tensor:
        sizes = rows.to(kwargs.get("dtype") or rows.dtype).abs()
        if math.isinf(p):
            return segments.extreme(sizes, layout, p > 0).clamp(min=0)
        if p == 0:
            return segments.total(sizes != 0, layout).to(sizes.dtype)
        return _root(segments.total(segments.widened(sizes) ** p, layout), p).to(sizes.dtype)

    vector_norm: Any = partial(torch.linalg.vector_norm, ord=p)
    vector_norm.__name__ = "norm"
    return _reduce(vector_norm, input, dim, keepdim, segmented, **kwargs)


def _root(power: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, as in torch's `std` and norms."""
    return power.masked_fill(power == 0, 1).pow(1 / degree).masked_fill(power == 0, 0)


@implements("prod median")
def without_fast_path(
    func: Function, input: NestedTensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    return func(input.values(), **kwargs) if dim is None else _reduce(func, input, dim, keepdim, None, **kwargs)


@implements("nansum nanmean")
def skipping_nan(func: Function, input: NestedTensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Tensor:
    missing = input.isnan()
    sums = input.masked_fill(missing, 0).sum(dim, keepdim, **kwargs)
    return sums if func.__name__ == "nansum" else sums / (~missing).sum(dim, keepdim)


@implements("count_nonzero")
def count_nonzero(func: Function, input: NestedTensor, dim: Any = None) -> Tensor:
    return (input != 0).sum(dim)
