"""What `nested.view(-1, ...)` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import Function
from ..layout import Layout
from ..nested import NestedTensor, Options, wrap


class Tokens(Tensor):
    """A plain (total, ...) tensor that remembers the sequences in it.

    Code written for padded batches flattens tokens, computes a loss for each, and views the result as (batch, -1).
    Cutting the rows into equal parts would then mix sequences, so such a view gives a nested tensor again.
    """

    origin: tuple[Layout, Options]

    @classmethod
    def of(cls, rows: Tensor, origin: tuple[Layout, Options]) -> Tokens:
        tokens = rows.as_subclass(cls)
        tokens.origin = origin
        return tokens

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        operands = (*args, *kwargs.values())
        flat = (item for operand in operands for item in (operand if isinstance(operand, list | tuple) else [operand]))
        source = next(item for item in flat if isinstance(item, Tokens))
        with torch._C.DisableTorchFunctionSubclass():
            if (
                func in _RESHAPES
                and source is args[0]
                and (nested := source._unflattened(func, args[1:], kwargs)) is not None
            ):
                return nested
            result = func(*args, **kwargs)
            rows = len(source)

            def marked(part: Any) -> Any:
                is_rows = type(part) is Tensor and part.dim() > 0 and part.layout == torch.strided and len(part) == rows
                return cls.of(part, source.origin) if is_rows else part

            return type(result)(map(marked, result)) if type(result) in _TUPLES else marked(result)

    def _unflattened(self, func: Function, args: Any, kwargs: dict[str, Any]) -> NestedTensor | None:
        """The nested tensor that a reshape to the batch's shape asks for, or None for any other reshape."""
        layout, options = self.origin
        sizes: Any = (*args, *kwargs.values())
        if func.__name__ == "unflatten":
            sizes = (*sizes[1], *self.shape[1:]) if sizes[0] % self.dim() == 0 else ()
        elif len(sizes) == 1:
            sizes = sizes[0] if isinstance(sizes[0], Sequence) else ()
        grid = layout.batch_shape + layout.extent
        if len(sizes) < len(grid) or any(size not in (-1, wanted) for size, wanted in zip(sizes, grid)):
            if len(sizes) > 1 and sizes[0] == grid[0] != len(self):
                raise ValueError(
                    f"these rows are the tokens of a nested tensor of shape {grid}, and shape {tuple(sizes)} would mix "
                    "its sequences"
                )
            return None
        if tuple(sizes[1:]) == tuple(self.shape[1:]) and sizes[0] == -1 and layout.total != layout.count:
            return None  # (-1, features), where the features happen to number as many as the longest sequence
        rows = self.as_subclass(Tensor)
        if len(rows) != layout.total:
            rows = rows.unflatten(0, (layout.total, -1))
        return wrap(rows.reshape(layout.total, *sizes[len(grid) :]), layout, 0, options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tokens:
        return self.clone()  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self.as_subclass(Tensor))


_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.unflatten, torch.unflatten}
_TUPLES = {tuple, *torch.return_types.all_return_types}
