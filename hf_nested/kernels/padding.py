"""Copies between the packed and the padded form of a batch, as differentiable torch operators.

A batch of N members with k ragged dimensions is described by int64 tensors on the data's device:

    sizes    (N, k)        each member's shape
    offsets  (N + 1,)      each member's first packed row: zero, then the cumulative `sizes.prod(1)`
    starts   (N,) or None  the padding before each member along its first ragged dimension

Checking their values would cost a sync. Instead, a row that lies outside either buffer is never read or written.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None
_MAX_RAGGED_DIMS = 3


def supports(tensor: Tensor, ragged_dims: int) -> bool:
    """Whether `pad` and `unpad` can run on this tensor."""
    return _HAS_TRITON and tensor.is_cuda and 1 <= ragged_dims <= _MAX_RAGGED_DIMS


def pad(
    values: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, extent: Sequence[int], fill: complex
) -> Tensor:
    """Spread `values` (total, F), each member in row-major order, into (N, *extent, F), with `fill` around them."""
    return _pad(values, sizes, offsets, starts, extent, fill)


def unpad(padded: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, total: int) -> Tensor:
    """Gather the members of `padded` (N, *extent, F) into (total, F). The inverse of `pad`."""
    return _unpad(padded, sizes, offsets, starts, total)


# Schemas are spelled out because torch cannot infer a complex scalar from an annotation.
@torch.library.custom_op(
    "hf_nested::pad",
    mutates_args=(),
    schema="(Tensor values, Tensor sizes, Tensor offsets, Tensor? starts, SymInt[] extent, Scalar fill) -> Tensor",
)
def _pad(
    values: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, extent: Sequence[int], fill: complex
) -> Tensor:
    from .padding_triton import launch_pad

    padded = _empty_padded(values, sizes, offsets, starts, extent, fill)
    if padded.numel():
        launch_pad(values, padded, sizes, offsets, starts, fill)
    return padded


@torch.library.custom_op(
    "hf_nested::unpad",
    mutates_args=(),
    schema="(Tensor padded, Tensor sizes, Tensor offsets, Tensor? starts, SymInt total) -> Tensor",
)
def _unpad(padded: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, total: int) -> Tensor:
    from .padding_triton import launch_unpad

    values = _empty_values(padded, sizes, offsets, starts, total)
    if not (values.numel() and padded.numel()):
        return values.zero_()
    launch_unpad(padded, values, sizes, offsets, starts)
    return values


def _empty_padded(
    values: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, extent: Sequence[int], fill: complex
) -> Tensor:
    if values.dim() != 2:
        raise ValueError(f"values must have shape (total, features), got {tuple(values.shape)}")
    padded = values.new_empty((*sizes.shape[:1], *extent, values.shape[1]))
    _check_layout(padded, sizes, offsets, starts)
    return padded


def _empty_values(padded: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, total: int) -> Tensor:
    _check_layout(padded, sizes, offsets, starts)
    return padded.new_empty((total, padded.shape[-1]))


def _check_layout(padded: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None) -> None:
    dims = padded.dim() - 2
    if not 1 <= dims <= _MAX_RAGGED_DIMS:
        raise ValueError(f"expected 1 to {_MAX_RAGGED_DIMS} ragged dimensions, got padded shape {tuple(padded.shape)}")
    count = padded.shape[0]
    expected = ("sizes", sizes, (count, dims)), ("offsets", offsets, (count + 1,)), ("starts", starts, (count,))
    for name, index, shape in expected:
        if index is not None and (index.shape != shape or index.dtype != torch.int64 or index.device != padded.device):
            raise ValueError(
                f"{name} must be torch.int64 of shape {shape} on {padded.device}, "
                f"got {index.dtype} of shape {tuple(index.shape)} on {index.device}"
            )


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.input_shape = inputs[0].shape
    ctx.save_for_backward(*inputs[1:4])


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sizes, offsets, starts = ctx.saved_tensors
    return unpad(grad, sizes, offsets, starts, ctx.input_shape[0]), None, None, None, None, None


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sizes, offsets, starts = ctx.saved_tensors
    return pad(grad, sizes, offsets, starts, ctx.input_shape[1:-1], 0), None, None, None, None


_pad.register_fake(_empty_padded)
_pad.register_autograd(_pad_backward, setup_context=_save_layout)
_unpad.register_fake(_empty_values)
_unpad.register_autograd(_unpad_backward, setup_context=_save_layout)
