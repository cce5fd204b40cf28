"""What a backend is asked to compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..tensor import Layout


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. None means all of them.

    Positions align at the end: the last query is at the last key. A causal window of W tokens is `Band(W - 1, 0)`.
    With `chunk`, a query also sees only its own chunk of that many positions, counted from the sequence's first key.
    """

    left: int | None = None
    right: int | None = None
    chunk: int | None = None

    def within(self, queries: int, keys: int) -> Band:
        """This band without the limits that sequences of these lengths never reach: kernels are faster so."""
        left = None if self.left is None or self.left >= keys - 1 else self.left
        right = None if self.right and self.right >= queries - 1 else self.right
        return Band(left, right, self.chunk)


FULL = Band()
CAUSAL = Band(None, 0)


def needs_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)


@dataclass(frozen=True)
class Call:
    query: Tensor  # (query tokens, heads, head size)
    key: Tensor  # (key tokens, key heads, head size)
    value: Tensor  # (key tokens, key heads, value size)
    queries: Layout
    keys: Layout
    band: Band  # never with chunks, which have become sequences by now
    scale: float
    softcap: float | None
    dropout: float
    sinks: Tensor | None = None  # (heads,)
    bias: Tensor | None = None  # (heads, longest queries, longest keys)

    def needs_gradient(self) -> bool:
        return needs_gradient(self.query, self.key, self.value, self.sinks, self.bias)

    def boundaries(self) -> tuple[Tensor, Tensor, int, int]:
        """`cu_seqlens` and `max_seqlen` of queries and keys. The maxima are host integers, so nothing waits."""
        device = self.query.device
        return (
            self.queries.cu_seqlens(device),
            self.keys.cu_seqlens(device),
            self.queries.longest(),
            self.keys.longest(),
        )


class Backend(Protocol):
    def accepts(self, call: Call) -> bool:
        """Whether it computes this call exactly, forward and backward."""

    def __call__(self, call: Call) -> Tensor:
        """(query tokens, heads, value size). A query that sees no key gets zeros."""
