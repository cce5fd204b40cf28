"""Nested logits whose buffer, tokens x vocabulary, is not made until somebody needs all of it."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from ...tensor import NestedTensor

Lazy = TypeVar("Lazy", bound="LazyLogits")


class LazyLogits(NestedTensor):
    """On first use of its buffer, it becomes an ordinary `NestedTensor`."""

    recipe: Any

    @classmethod
    def like(cls: type[Lazy], hidden: NestedTensor, vocabulary: int, dtype: torch.dtype, recipe: Any) -> Lazy:
        shape = (*hidden.shape[:-1], vocabulary)
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        structure = {"nested_layout": hidden.nested_layout, "axis": 0, "options": hidden.options, "_shape": shape}
        logits.__dict__ = {"recipe": recipe, **structure}
        return logits

    def compute(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name != "_buffer":
            raise AttributeError(name)
        self._buffer = self.compute()
        self.__class__ = NestedTensor  # type: ignore[assignment]
        del self.recipe
        with torch.enable_grad():
            return self.attach()._buffer


class RepeatedLogits(LazyLogits):
    """Those of a batch's distinct tokens, and which of them each token has. A mask picks its rows from those."""

    recipe: tuple[Tensor, Tensor]

    dtype = property(lambda self: self.recipe[0].dtype)
    device = property(lambda self: self.recipe[0].device)

    def compute(self) -> Tensor:
        return self.recipe[0].index_select(0, self.recipe[1])

    def __getitem__(self, key: Any) -> Any:
        is_mask = isinstance(key, NestedTensor) and key.dtype == torch.bool and key.dim() == self.dim() - 1
        if is_mask and key.nested_layout.same_members(self.nested_layout):
            logits, rows = self.recipe
            return logits.index_select(0, rows[key.values()])
        return NestedTensor.__getitem__(self, key)
