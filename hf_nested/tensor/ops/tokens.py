"""What `nested.view(-1, ...)` returns.

Code written for padded batches flattens tokens, computes a loss for each, and views the result as (batch, -1).
Cutting the rows into equal parts would then mix sequences, so such a view gives a nested tensor again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils import _pytree as pytree

from ..dispatch import Function, unsupported
from ..layout import Layout
from ..nested import NestedTensor, Options, plain, wrap

Origin = tuple[Layout, Options]

_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.unflatten, torch.unflatten}
_TUPLES = {tuple, *torch.return_types.all_return_types}


def as_tokens(rows: Tensor, origin: Origin) -> Tensor:
    if origin[0].is_traced:
        return _Wrap.apply(rows, origin)
    tokens = rows.as_subclass(Tokens)
    tokens.origin = origin
    return tokens


class Tokens(Tensor):
    """A plain (total, ...) tensor that remembers the sequences in it."""

    origin: Origin

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        source = _first(Tokens, args, kwargs or {})
        with plain():
            if func in torch.overrides.get_default_nowrap_functions():  # `_base` and `grad`
                return func(*args)
            return _call(func, source, source.origin, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tokens:
        return self.clone()  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _first(kind: type, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = (*args, *kwargs.values())
    flat = (item for operand in operands for item in (operand if isinstance(operand, list | tuple) else [operand]))
    return next(item for item in flat if isinstance(item, kind))


def _call(func: Function, rows: Tensor, origin: Origin, args: Any, kwargs: dict[str, Any]) -> Any:
    """Results that still have the rows of the operand `rows` remember its origin."""
    if func in _RESHAPES and rows is args[0]:
        sizes: Any = (*args[1:], *kwargs.values())
        if func.__name__ == "unflatten":
            sizes = (*sizes[1], *rows.shape[1:]) if sizes[0] % rows.dim() == 0 else ()
        elif len(sizes) == 1:
            sizes = sizes[0] if isinstance(sizes[0], Sequence) else ()
        if (nested := _unflattened(rows, tuple(sizes), *origin)) is not None:
            return nested

    def marked(part: Any) -> Any:
        if not isinstance(part, Tensor) or hasattr(part, "origin") or not part.dim() or part.layout != torch.strided:
            return part
        return as_tokens(part, origin) if statically_known_true(part.shape[0] == rows.shape[0]) else part

    result = func(*args, **kwargs)
    return type(result)([marked(part) for part in result]) if type(result) in _TUPLES else marked(result)


def _unflattened(rows: Tensor, sizes: tuple[int, ...], layout: Layout, options: Options) -> NestedTensor | None:
    """The nested tensor that a reshape to the batch's shape asks for, or None for any other reshape."""
    grid = layout.batch_shape + layout.extent
    if len(sizes) < 2 or (guard_or_false(sizes[0] == rows.shape[0]) and not guard_or_false(sizes[0] == grid[0])):
        return None
    if sizes[0] == -1 and sizes[1:] == rows.shape[1:]:
        return None  # (-1, features), even if the features number as many as the longest sequence
    if len(sizes) < len(grid) or any(size not in (-1, wanted) for size, wanted in zip(sizes, grid)):
        if sizes[0] == grid[0] and not guard_or_false(grid[0] == rows.shape[0]):
            raise ValueError(
                f"these rows are the tokens of a nested tensor of shape {grid}, and shape {sizes} would mix its "
                "sequences"
            )
        return None
    rows = rows.as_subclass(Tensor) if isinstance(rows, Tokens) else rows
    return wrap(rows.reshape(layout.total, *sizes[len(grid) :]), layout, 0, options)


class TracedTokens(Tensor):
    """`Tokens` in a compiled graph, where only a wrapper can be a subclass. The history is on the wrapper."""

    rows: Tensor
    guide: NestedTensor  # the origin, in a form that the compiler can take apart

    @staticmethod
    def around(rows: Tensor, guide: NestedTensor) -> TracedTokens:
        tokens = Tensor._make_wrapper_subclass(TracedTokens, rows.shape, dtype=rows.dtype, device=rows.device)
        tokens.rows, tokens.guide = rows, guide
        return tokens

    @property
    def origin(self) -> Origin:
        return self.guide.nested_layout, self.guide.options

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rows", "guide"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], context: None, shape: Any, stride: Any) -> TracedTokens:
        return TracedTokens.around(**parts)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.rows)

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in _OF_WRAPPER and getattr(getattr(func, "__self__", None), "__name__", "") not in _VIEWS:
            with plain():
                return func(*args, **kwargs)
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
            raise unsupported(func, "in place on tokens that were flattened in a compiled function")
        source = _first(cls, args, kwargs)
        rows = _Unwrap.apply(source)
        args, kwargs = pytree.tree_map_only(cls, lambda x: rows if x is source else _Unwrap.apply(x), (args, kwargs))
        return _call(func, rows, source.origin, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only autograd's C++ gets here, to alias or add gradients."""
        guide = _first(cls, args, {}).guide
        return cls.around(func(*pytree.tree_map_only(cls, lambda x: x.rows, args), **(kwargs or {})), guide)


_OF_WRAPPER = {"__get__", "__set__", "_is_view", "requires_grad_", "size", "stride", "untyped_storage"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}
_ASSIGNMENTS = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__imod__", "__ifloordiv__", "__idiv__"}


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, origin: Origin) -> Tensor:
        layout, options = origin
        return TracedTokens.around(
            rows.detach(), wrap(rows.new_empty(layout.total, dtype=torch.bool), layout, 0, options)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Unwrap.apply(grad) if isinstance(grad, TracedTokens) else grad, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: TracedTokens) -> Tensor:
        ctx.guide = tokens.guide
        return tokens.rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return TracedTokens.around(grad, ctx.guide)
