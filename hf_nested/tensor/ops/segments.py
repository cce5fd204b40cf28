"""Reductions and scans of (total, ...) rows within each member of a layout, with no loop over members."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..buckets import Buckets, as_blocks
from ..layout import CPU, Layout, per_layout
from ..padding import pad, unpad

_SMALL = 2**13  # elements, with the padding
_CACHED = 2**18  # elements that stay in a core's cache


def widened(rows: Tensor) -> Tensor:
    """Half precision accumulates in fp32."""
    return rows.float() if rows.dtype in (torch.float16, torch.bfloat16) else rows


def column(vector: Tensor, like: Tensor) -> Tensor:
    """A vector that broadcasts along the first dimension of `like`."""
    return vector.view(-1, *[1] * (like.dim() - 1))


def spread(results: Tensor, layout: Layout) -> Tensor:
    """(members, ...) to (total, ...): each row gets its member's result."""
    return results.index_select(0, layout.owners(results.device))


def _is_small(rows: Tensor, layout: Layout) -> bool:
    """Whether padding costs less than the index maps and threads of a segmented kernel."""
    if not layout.is_simple or layout.is_traced or not rows.is_cpu:
        return False
    return rows.numel() * layout.count * layout.width < _SMALL * layout.total


def total(rows: Tensor, layout: Layout) -> Tensor:
    rows = widened(rows) if rows.is_floating_point() or rows.is_complex() else rows.long()
    if _is_small(rows, layout):
        return pad(rows, layout).sum(1)
    if rows.is_floating_point() and not layout.is_traced:
        return _Sum.apply(rows, layout) if rows.requires_grad and torch.is_grad_enabled() else _sum(rows, layout)
    return rows.new_zeros(layout.count, *rows.shape[1:]).index_add_(0, layout.owners(rows.device), rows)


def _sum(rows: Tensor, layout: Layout) -> Tensor:
    # embedding_bag is torch's fastest segment sum, and unlike index_add it is deterministic on CUDA.
    features = math.prod(rows.shape[1:])
    if not features or not layout.total:
        return rows.new_zeros(layout.count, *rows.shape[1:])
    table = rows.detach().reshape(-1, features).contiguous()
    index, offsets = _every_row(layout, rows.device), layout.offsets(rows.device)
    sums = F.embedding_bag(index, table, offsets, mode="sum", include_last_offset=True)
    return sums.view(layout.count, *rows.shape[1:])


@per_layout
def _every_row(layout: Layout, device: torch.device) -> Tensor:
    return torch.arange(layout.total, device=device)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        return _sum(rows, layout).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return spread(grad.contiguous(), ctx.layout), None


def extreme(rows: Tensor, layout: Layout, largest: bool) -> Tensor:
    """Each member's maximum or minimum. An empty member gets an infinity, or 0 if the rows are not floats."""
    start = (-math.inf if largest else math.inf) if rows.is_floating_point() else 0
    index = column(layout.owners(rows.device), rows).expand_as(rows)
    results = rows.new_full((layout.count, *rows.shape[1:]), start)
    return results.scatter_reduce(0, index, rows, "amax" if largest else "amin", include_self=rows.is_floating_point())


def arg_extreme(rows: Tensor, layout: Layout, largest: bool) -> Tensor:
    """The position of each member's first maximum or minimum."""
    rows = rows.detach()
    hits = (rows == spread(extreme(rows, layout, largest), layout)) | rows.isnan()
    return extreme(torch.where(hits, column(layout.positions(rows.device), rows), layout.total), layout, False)


def shifted(rows: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The rows less their member's maximum, which keeps `exp` in range, and that maximum."""
    rows = widened(rows)
    peak = extreme(rows.detach(), layout, True).nan_to_num(0, 0, 0)
    return rows - spread(peak, layout), peak


def softmax(rows: Tensor, layout: Layout) -> Tensor:
    if layout.is_traced:
        weights = shifted(rows, layout)[0].exp()
        return weights / spread(total(weights, layout), layout)
    rows = widened(rows)
    if _is_small(rows, layout):
        return unpad(pad(rows, layout, 0, -math.inf).softmax(1), layout)
    return _Softmax.apply(rows, layout) if rows.requires_grad and torch.is_grad_enabled() else _softmax(rows, layout)


def _softmax(rows: Tensor, layout: Layout) -> Tensor:
    """With one new tensor of the size of `rows`: on a CPU, fresh memory costs more than the arithmetic."""
    weights = spread(extreme(rows, layout, True), layout)
    sums = _sum(torch.sub(rows, weights, out=weights).exp_(), layout)
    if not rows.is_cpu or rows.numel() <= _CACHED:
        return weights.div_(spread(sums, layout))
    step = max(_CACHED * len(rows) // rows.numel(), 1)
    for piece, owners in zip(weights.split(step), layout.owners(CPU).split(step)):
        piece.div_(sums.index_select(0, owners))
    return weights


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(weights := _softmax(rows, layout))
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (weights,) = ctx.saved_tensors
        weighted = grad * weights
        return torch.addcmul(weighted, weights, spread(total(weighted, ctx.layout), ctx.layout), value=-1), None


def order(rows: Tensor, layout: Layout, descending: bool) -> Tensor:
    """For each row, the row that a stable sort of its member puts there."""
    by_value = rows.argsort(dim=0, descending=descending, stable=True)
    return by_value.gather(0, layout.owners(rows.device)[by_value].argsort(dim=0, stable=True))


def scan(func: Any, rows: Tensor, layout: Layout, **kwargs: Any) -> Tensor:
    """A running total. One pass over the buffer would lose precision, and carry a NaN into later members."""
    if layout.is_traced or _is_small(rows, layout):  # in a graph, blocks would depend on the lengths
        layout = layout if layout.starts is layout.outer is None else layout.replace(starts=None, outer=None)
        return unpad(func(pad(rows, layout, 0, 1), 1, **kwargs), layout)
    if not layout.total:
        return func(rows, 0, **kwargs)
    buckets = _by_octave(layout, rows.device)
    blocks = as_blocks(buckets.gather(rows), buckets.shapes)
    return buckets.scatter(torch.cat([func(block, 1, **kwargs).flatten(0, 1) for block in blocks]))


@per_layout
def _by_octave(layout: Layout, device: torch.device) -> Buckets:
    octaves = np.frexp(layout.lengths.numpy())[1]
    return Buckets.plan(layout, [np.flatnonzero(octaves == octave) for octave in np.unique(octaves) if octave], device)
