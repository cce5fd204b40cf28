"""Operations on each element, with broadcasting: they run once, on the buffer."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import Function, implements, mismatch, unsupported
from ..factories import collect
from ..nested import NestedTensor, wrap
from .common import like, members_of, rows_of, same_structure

FUNCTIONS = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bernoulli bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip conj
    copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expit expm1 float_power floor floor_divide
    fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside hypot i0 isclose isfinite isinf isnan isneginf
    isposinf isreal lcm ldexp le lerp less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul multiply nan_to_num ndtr ne neg negative
    nextafter not_equal positive pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc
    sinh sqrt square sub subtract tan tanh true_divide trunc xlogy
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh conj_physical fix igamma igammac mvlgamma polygamma
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu silu
    softplus softshrink softsign tanhshrink threshold alpha_dropout dropout
    empty_like full_like ones_like rand_like randint_like randn_like zeros_like clone detach
    __abs__ __invert__ __neg__ __pos__ __eq__ __ge__ __gt__ __le__ __lt__ __ne__
"""
OPERATORS = ["add", "and", "floordiv", "lshift", "mod", "mul", "or", "pow", "rshift", "sub", "truediv", "xor"]
_SPECIAL = [getattr(torch.special, name) for name in torch.special.__all__ if not name.endswith(("softmax", "sumexp"))]
_IN_PLACE = [
    *(
        f"{name}_"
        for name in FUNCTIONS.split()
        if name != "detach" and (hasattr(Tensor, f"{name}_") or hasattr(F, f"{name}_"))
    ),
    *(f"__i{name}__" for name in OPERATORS),
    *("copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"),
]


@implements(FUNCTIONS + " ".join(f"__{name}__ __r{name}__" for name in OPERATORS), *_SPECIAL)
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs and (out := kwargs.pop("out")) is not None:
        return in_place(Tensor.copy_, out, elementwise(func, *args, **kwargs))
    operands = (*args, *kwargs.values()) if kwargs else args
    nested: Any = None
    for operand in operands:
        if isinstance(operand, NestedTensor) and (nested is None or len(operand._shape) > len(nested._shape)):
            nested = operand

    flat = []
    for operand in operands:
        if operand is nested:
            operand = nested.values()
        elif isinstance(operand, NestedTensor):
            if not same_structure(nested, operand):
                return _by_member(func, nested, operands, list(kwargs))
            operand = operand.values()
        elif isinstance(operand, Tensor):
            if operand.dim() > len(nested._shape):
                return _by_member(func, nested, operands, list(kwargs))
            operand = rows_of(func, nested, operand)
        flat.append(operand)

    result = _call(func, flat, list(kwargs)) if kwargs else func(*flat)
    if result is nested._buffer:
        return nested.attach() if kwargs.get("inplace") else nested
    if isinstance(result, Tensor) and result.dim():
        return wrap(result, nested.nested_layout, nested.axis, nested.options)
    return like(nested, result) if isinstance(result, tuple) else result


@implements(" ".join(_IN_PLACE))
def in_place(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(input, NestedTensor):
        raise unsupported(func, "in place on a dense tensor")
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, Tensor) and operand.dim() > input.dim():
            raise mismatch(func, input, operand)

    def lined_up(operand: Any) -> Any:
        # Autograd forbids writing into the members one by one.
        if not isinstance(operand, NestedTensor) or same_structure(input, operand):
            return operand
        expanded = operand.expand_as(input)
        if not torch.equal(expanded.member_sizes(), input.member_sizes()):  # type: ignore[attr-defined]
            raise mismatch(func, input, operand)
        return expanded

    elementwise(func, input, *map(lined_up, args), **{name: lined_up(value) for name, value in kwargs.items()})
    return input.attach()


@implements("prelu")
def prelu(func: Function, input: Tensor, weight: Tensor) -> Tensor:
    """As on the padded tensor, the channels are dimension 1."""
    return torch.where(input > 0, input, input * weight.view(-1, *[1] * (input.dim() - 2)))


@implements("where")
def where(func: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise unsupported(func, "with one argument")
    return elementwise(func, *args, **kwargs)


@implements("equal allclose")
def compare(func: Function, input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    if func.__name__ == "allclose":
        return bool(torch.isclose(input, other, *args, **kwargs).all())
    if isinstance(input, NestedTensor) and isinstance(other, NestedTensor) and same_structure(input, other):
        return torch.equal(input._buffer, other._buffer)
    return input.dim() == other.dim() and len(input) == len(other) and all(map(torch.equal, input, other))


def _call(func: Function, operands: Any, keywords: list[str]) -> Any:
    positional = len(operands) - len(keywords)
    return func(*operands[:positional], **dict(zip(keywords, operands[positional:])))


def _by_member(func: Function, nested: NestedTensor, operands: tuple[Any, ...], keywords: list[str]) -> Any:
    """Operands whose buffers do not line up: they align on the batch, and broadcast within each member."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor) and operand.dim()]
    _check_broadcast(func, [tensor for tensor in tensors if isinstance(tensor, NestedTensor)])

    def cropped(operand: Any) -> Any:
        # A dense operand that spans a ragged dimension has padding there, which must not take part.
        if type(operand) is not NestedTensor and isinstance(operand, Tensor) and 0 < operand.dim() <= nested.dim():
            rows = rows_of(func, nested, operand)
            return operand if rows is operand else like(nested, rows)
        return operand

    columns = [members_of(func, nested, cropped(operand)) for operand in operands]
    try:
        return collect([_call(func, members, keywords) for members in zip(*columns)], nested)
    except RuntimeError as error:
        if "must match" not in str(error) and "broadcast" not in str(error):
            raise
        raise mismatch(func, *tensors) from error


def _check_broadcast(func: Function, operands: list[NestedTensor]) -> None:
    """A dimension broadcasts only if it is 1 in every member: lengths (3, 1) and (3, 2) are a mistake."""
    first = operands[0]
    for other in operands[1:]:
        if other.batch_rank != first.batch_rank:
            continue  # checked one level down
        a, b = first.member_sizes(), other.member_sizes()
        if len(a) != len(b):
            raise mismatch(func, first, other)
        rank = min(a.shape[1], b.shape[1])
        a, b = a[:, -rank:], b[:, -rank:]
        if not ((a == b).all(0) | (a == 1).all(0) | (b == 1).all(0)).all():
            raise mismatch(func, first, other)
