"""The same attention over other sequences, so that backends see no chunks and no sequences without queries."""

from __future__ import annotations

import torch
from torch import Tensor

from ..tensor import Layout
from ..tensor.layout import CPU, per_layout, ranges


@per_layout
def regroup(
    queries: Layout, keys: Layout | None, chunk: int | None, device: torch.device
) -> tuple[Layout, Layout, Tensor | None]:
    """One sequence for each chunk that has queries, and the rows of the keys that remain, unless all do.

    `keys` is None for self-attention.
    """
    query_lengths, key_lengths = queries.lengths, (keys or queries).lengths
    if chunk is not None:
        query_lengths, key_lengths = _chunks(query_lengths, key_lengths, chunk)
    kept = query_lengths > 0
    new_queries = Layout.of(query_lengths[kept])
    if keys is None:
        return new_queries, new_queries, None
    new_keys = Layout.of(key_lengths[kept])
    if new_keys.total == keys.total:
        return new_queries, new_keys, None
    rows = ranges((key_lengths.cumsum(0) - key_lengths)[kept], new_keys.lengths, new_keys.total)
    return new_queries, new_keys, rows.to(device, non_blocking=True)


def _chunks(queries: Tensor, keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The queries and keys in each chunk. Queries before the first key come first, in a chunk without keys."""
    if size < 1:
        raise ValueError(f"a chunk holds at least one position, not {size}")
    counts = (keys + size - 1) // size + 1
    owners = torch.repeat_interleave(counts)
    starts = ranges(torch.full((len(counts),), -size, device=CPU), counts, len(owners), size)
    ends, first_query = torch.minimum(starts + size, keys[owners]), (keys - queries)[owners]
    query_starts = torch.where(starts < 0, first_query, torch.maximum(starts, first_query))
    return (ends - query_starts).clamp_(min=0), ends - starts.clamp(min=0)
