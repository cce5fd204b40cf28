"""The new tokens in a call's arguments, nested or padded, and the way back from flat results."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..tensor import NestedTensor
from ..tensor.dispatch import describe
from ..tensor.indices import on, spans
from .cache import NestedCache


class Arrivals:
    """The tokens that a call adds to a cache, in the order of their rows.

    Attributes:
        counts: (sequences,), the new tokens of each.
        sequences, columns: (tokens,), where each is. Nested sequences count as padded on the left.
    """

    def __init__(self, tokens: Tensor, mask: Tensor | None, cache: NestedCache) -> None:
        self.tokens, self.cache, self.device = tokens, cache, tokens.device
        self.is_nested, self.width = isinstance(tokens, NestedTensor), tokens.shape[1]
        cache.expect(len(tokens))
        self.seen = cache.columns + self.width
        if isinstance(tokens, NestedTensor):
            if tokens.ragged_dims != (1,) or (mask is not None and not mask.all()):
                raise ValueError(f"a NestedCache takes whole sequences, without a mask, not {describe(tokens)}")
            self.counts = tokens.nested_layout.lengths.numpy()
            self.columns = spans(self.width - self.counts, self.counts)
        else:
            real = self._real(mask)
            self.counts, self.columns = real.sum(1), real.nonzero()[1]
        self.sequences = np.arange(len(tokens)).repeat(self.counts)
        if not len(self.columns):
            raise ValueError("this call has no token that the cache does not hold already")

    def _real(self, mask: Tensor | None) -> np.ndarray:
        cache, decoding, shape = self.cache, self.cache.decoding, (len(self.tokens), self.width)
        resuming = decoding is not None and decoding.resuming
        if mask is None:
            marks = np.ones((shape[0], self.seen if resuming else self.width), bool)
        elif mask.dim() != 2 or len(mask) != shape[0] or mask.shape[1] < self.width:
            raise ValueError(f"a NestedCache needs a (batch, length) mask for tokens {shape}, not {tuple(mask.shape)}")
        else:
            marks = mask.cpu().bool().numpy()
        real = marks[:, -self.width :]
        if resuming:
            real, self.seen = real & (marks.cumsum(1)[:, -self.width :] > cache.counts[:, None]), marks.shape[1]
        elif decoding is None and marks.shape[1] > self.width and (marks[:, : -self.width].sum(1) < cache.counts).any():
            raise ValueError("the mask hides tokens that the NestedCache holds; remove those with its crop method")
        return real if decoding is None else real & ~decoding.finished[:, None]

    def flat(self, name: str, value: Tensor) -> Tensor:
        """A per-token argument as (tokens, ...)."""
        if isinstance(value, NestedTensor):
            if value.nested_layout.length_list() != self.counts.tolist():
                raise ValueError(f"{name} is {describe(value)}, but the tokens are {describe(self.tokens)}")
            return value.values()
        if self.is_nested or value.shape[:2] not in ((len(self.counts), self.width), (1, self.width)):
            raise ValueError(f"{name} is {describe(value)}, but the tokens are {describe(self.tokens)}")
        if len(value) == len(self.counts) and len(self.columns) == len(value) * self.width:
            return value.flatten(0, 1)
        index = self.columns if len(value) == 1 else self.sequences * self.width + self.columns
        return value.flatten(0, 1).index_select(0, on(value.device, index))

    def last(self, keep: Any) -> tuple[np.ndarray, int]:
        """The tokens in the last `keep` columns, and the number of those. Zero means all."""
        if not isinstance(keep, int):
            raise TypeError("with a NestedCache, logits_to_keep must be a number of positions")
        keep = min(keep or self.width, self.width)
        return np.flatnonzero(self.columns >= self.width - keep), keep

    def arranged(self, rows: Tensor, keep: int = 0) -> Tensor:
        """Results for the tokens of `last(keep)`, in the form that the tokens came in. Padding gets zeros."""
        (kept, keep), count = self.last(keep), len(self.counts)
        if self.is_nested:
            return NestedTensor.from_values(rows, np.minimum(self.counts, keep).tolist())
        if len(kept) < count * keep:
            places = on(rows.device, self.sequences[kept] * keep + self.columns[kept] - self.width + keep)
            rows = rows.new_zeros(count * keep, *rows.shape[1:]).index_copy_(0, places, rows)
        return rows.unflatten(0, (count, keep))

    def commit(self) -> None:
        """Move the cache's padded batch on."""
        cache, trailing = self.cache, self.cache.trailing + self.width
        trailing[self.sequences] = self.width - 1 - self.columns  # a row's last token is assigned last
        cache.columns, cache.trailing = self.seen, trailing * (not self.is_nested)
        if cache.decoding is not None:
            cache.decoding.resuming = False
