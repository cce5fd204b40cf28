"""Matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch import Function, implements, mismatch
from ..factories import collect
from ..nested import NestedTensor
from ..padding import unpad
from .common import like, members_of, same_structure


@implements("matmul bmm __matmul__")
def matmul(func: Function, input: Tensor, other: Tensor) -> Any:
    left, right = _features(input), _features(other)
    if left and right is None and other.dim() <= 2:
        return like(input, input.values() @ other)  # type: ignore[arg-type]
    if left and right and min(left, right) >= 2 and same_structure(input, other):  # type: ignore[arg-type]
        return like(input, input.values() @ other.values())  # type: ignore[arg-type]

    nested: Any = input if left is not None else other
    a, b = input, other
    if right is None:
        b = _cropped(func, nested, other, inner=-1, own=-2)
    elif left is None:
        a = _cropped(func, nested, input, inner=-2, own=-1)
    if nested.dim() == 2 and nested is other:
        raise mismatch(func, input, other)  # this would contract the batch
    pairs = zip(
        *(members_of(func, nested, x) if x.dim() > 2 or _features(x) is not None else [x] * len(nested) for x in (a, b))
    )
    try:
        results = [x @ y for x, y in pairs]
    except RuntimeError as error:
        raise mismatch(func, input, other) from error
    # The product is dense if it has contracted every ragged dimension.
    contracted = ((input, input.dim() - 1), (other, other.dim() - 2))
    dense = all(x.ragged_dims == (dim,) for x, dim in contracted if isinstance(x, NestedTensor))
    return collect(results, nested, dense)


@implements("__rmatmul__")
def rmatmul(func: Function, input: Tensor, other: Tensor) -> Any:
    return matmul(func, other, input)


def _features(tensor: Tensor) -> int | None:
    """How many regular dimensions a nested tensor ends with. None for a dense one."""
    return tensor.dim() - tensor.ragged_span.stop if isinstance(tensor, NestedTensor) else None


def _cropped(func: Function, nested: NestedTensor, dense: Tensor, inner: int, own: int) -> Tensor:
    """A dense factor without the padding that it has along the sequence of `nested`.

    The product contracts dimension `inner` of `nested` with dimension `own` of `dense`.
    """
    layout, sequence = nested.nested_layout, nested.ragged_span.start - nested.dim()
    if not layout.is_simple or (sequence != inner and (sequence >= -2 or dense.dim() < -sequence)):
        return dense
    if dense.dim() == 1:
        dense, dim = dense[None], -1
    else:
        dense, dim = (
            dense[(None,) * max(nested.dim() - dense.dim(), 3 - dense.dim())],
            own if sequence == inner else sequence,
        )
    if len(dense) not in (1, layout.count) or dense.shape[dim] not in (
        layout.width,
        layout.width if sequence == inner else 1,
    ):
        raise mismatch(func, nested, dense)
    axis = dense.dim() + dim - 1
    return like(nested, unpad(dense, layout, axis), axis)
