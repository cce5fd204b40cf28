"""Layers that treat each token alone, and norms."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch import Function, implements, mismatch, unsupported
from ..factories import collect
from ..nested import NestedTensor, wrap
from .common import like


def _features_only(func: Function, input: Tensor, features: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply `func`, which works on the last `features` dimensions, to the buffer if those are regular."""
    if not isinstance(input, NestedTensor):
        raise unsupported(func, "with a nested weight")
    values = input.values()
    if values.dim() - input.axis > features:
        return wrap(func(values, *args, **kwargs), input.nested_layout, input.axis, input.options)
    try:
        return collect([func(member, *args, **kwargs) for member in input.unbind()], input)
    except RuntimeError as error:
        raise mismatch(f"{func.__name__} over a ragged dimension", input) from error


@implements("linear")
def linear(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _features_only(func, input, 1, args, kwargs)


@implements("embedding one_hot bucketize")
def lookup(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _features_only(func, input, 0, args, kwargs)


@implements("layer_norm rms_norm")
def norm(func: Function, input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    return _features_only(func, input, len(normalized_shape), (normalized_shape, *args), kwargs)


@implements("isin")
def isin(func: Function, elements: Any, test_elements: Any, **kwargs: Any) -> Any:
    pool = test_elements.values() if isinstance(test_elements, NestedTensor) else test_elements
    if not isinstance(elements, NestedTensor):
        return func(elements, pool, **kwargs)
    return like(elements, func(elements.values(), pool, **kwargs))


@implements("batch_norm")
def batch_norm(func: Function, input: NestedTensor, *args: Any, **kwargs: Any) -> Any:
    """The statistics are those of the real elements of the whole batch."""
    if input.batch_rank > 1 or input.axis == 0:
        raise unsupported(func, "with ragged channels")
    return like(input, func(input.values()[None], *args, **kwargs)[0])


@implements("tril triu")
def triangle(func: Function, input: NestedTensor, diagonal: int = 0) -> Any:
    if input.dim() == 2:
        raise unsupported(func, "across the batch")
    return _features_only(func, input, 2, (diagonal,), {})


@implements("group_norm instance_norm conv1d conv2d avg_pool1d avg_pool2d max_pool1d max_pool2d interpolate")
def one_at_a_time(func: Function, input: NestedTensor, *args: Any, **kwargs: Any) -> Any:
    """Layers that mix positions see each member as a batch of one."""
    if not isinstance(input, NestedTensor) or input.batch_rank > 1:
        raise unsupported(func, "with a nested weight, or on lists of lists")
    if kwargs.get("running_mean") is not None and kwargs.get("use_input_stats"):
        raise unsupported(func, "that tracks running statistics")
    return collect([func(member[None], *args, **kwargs)[0] for member in input.unbind()], input)
