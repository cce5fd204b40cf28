"""Between the flat buffer and the padded tensor.

The buffer is (*lead, total, *trail), with its rows along `axis`; the padded tensor is
(*batch, *lead, *extent, *trail).
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import kernels
from ..kernels.memory import large_output
from .layout import Layout


def pad(values: Tensor, layout: Layout, axis: int = 0, fill: float = 0) -> Tensor:
    if axis:
        depth, span = len(layout.batch_shape), layout.ragged_rank
        padded = pad(values.movedim(axis, 0), layout, 0, fill)
        return _move(padded, depth, span, depth + axis).contiguous()
    if layout.outer is not None:
        return pad(pad(values, layout.replace(outer=None), 0, fill), layout.outer, 0, fill)
    features = tuple(values.shape)[1:]
    shape = (layout.count, *layout.extent, *features)
    if kernels.supports(values, layout.ragged_rank):
        rows = values.reshape(layout.total, math.prod(features))
        return kernels.pad(rows, *_kernel_arguments(layout, values), layout.extent, fill).view(shape)
    flat = (layout.count * math.prod(layout.extent), *features)
    padded = values.new_full(flat, fill) if (large := large_output(values, flat)) is None else large.fill_(fill)
    return padded.index_copy_(0, layout.slots(values.device), values).view(*shape)


def unpad(padded: Tensor, layout: Layout, axis: int = 0) -> Tensor:
    """The inverse of `pad`. Batch and ragged dimensions of size one broadcast, and are never expanded."""
    depth, span = len(layout.batch_shape), layout.ragged_rank
    if axis:
        return unpad(_move(padded, depth + axis, span, depth), layout).movedim(0, axis)
    shape = tuple(padded.shape)
    grid, features = shape[: depth + span], shape[depth + span :]
    if grid == layout.batch_shape + layout.extent and padded.is_contiguous():
        if layout.outer is None and kernels.supports(padded, span):
            rows = padded.view(*grid, math.prod(features))
            return kernels.unpad(rows, *_kernel_arguments(layout, padded), layout.total).view(layout.total, *features)
        rows, large = padded.flatten(0, depth + span - 1), large_output(padded, (layout.total, *features))
        return torch.index_select(rows, 0, layout.slots(padded.device), out=large)
    varying = [index for index, size in zip(layout.coordinates(padded.device), grid) if size != 1]
    padded = padded[tuple(0 if size == 1 else slice(None) for size in grid)]
    if not varying:
        return padded.expand(layout.total, *features)
    return padded.index_select(0, varying[0]) if len(varying) == 1 else padded[tuple(varying)]


def _move(tensor: Tensor, source: int, count: int, destination: int) -> Tensor:
    return tensor.movedim(tuple(range(source, source + count)), tuple(range(destination, destination + count)))


def _kernel_arguments(layout: Layout, like: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    starts = None if layout.starts is None else layout.on("starts", like.device)
    return layout.on("sizes", like.device), layout.offsets(like.device), starts
