"""Which slots of a pool each query reads, and the index tensors that torch's kernels need to read them."""

from __future__ import annotations

import functools
import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# What one more group costs, counted in keys of padding.
GROUP_COST = 400
# The keys that a group gathers stay in the processor's cache if they take at most this many bytes.
GROUP_BYTES = 2**22
# The repeated reads of a common prefix that repay attending to it separately, in one dense product.
STEM_READS = 1500


@dataclass(frozen=True, eq=False)
class Reads:
    """Query i attends to the slots `table[rows[i], firsts[i]:lasts[i]]`. All four are int32, on the pools' device.

    On the CPU, what is derived from them is kept for the next layer, so they must not change. On other devices they
    may be overwritten, as between replays of a CUDA graph.
    """

    table: Tensor
    rows: Tensor
    firsts: Tensor
    lasts: Tensor
    memo: dict[Any, Route] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        tensors = (self.table, self.rows, self.firsts, self.lasts)
        if any(tensor.dtype != torch.int32 or tensor.device != self.table.device for tensor in tensors):
            raise ValueError(f"reads must be int32 on one device, got {[(t.dtype, t.device) for t in tensors]}")
        if self.table.dim() != 2 or not self.rows.shape == self.firsts.shape == self.lasts.shape == (len(self.rows),):
            raise ValueError(f"expected a 2D table and three (queries,) tensors, got {[t.shape for t in tensors]}")

    @functools.cached_property
    def stem(self) -> tuple[Tensor, Reads] | None:
        """On the CPU: the slots that every query reads first, if they are many, and the reads that are left."""
        width = int(self.lasts.min()) - 1  # each query keeps a key of its own
        if (len(self.rows) - 1) * width < STEM_READS or self.firsts.any():
            return None
        slots = self.table[self.rows, :width]
        width = int((slots == slots[0]).all(0).cumprod(0).sum())
        if (len(self.rows) - 1) * width < STEM_READS:
            return None
        return slots[0, :width], Reads(self.table, self.rows, self.firsts + width, self.lasts)

    def route(self, heads: int, pool: Tensor) -> Route:
        if not pool.is_cpu:
            return Route(self, heads, pool)
        key = (heads, pool.shape, pool.dtype)
        if key not in self.memo:
            with torch.inference_mode(False):  # autograd cannot save inference tensors
                self.memo[key] = Route(self, heads, pool)
        return self.memo[key]


@dataclass(frozen=True)
class Group:
    """Queries that read about as many keys. Shorter ones repeat their last key, since other slots may hold a NaN."""

    queries: slice  # in the route's order
    columns: Tensor  # (queries, width), of the table
    slots: Tensor  # (queries, width)
    mask: Tensor | None  # (queries, 1, 1, width), -inf at the repeats


class Route:
    """The queries in groups.

    Attributes:
        order, inverse: the queries as the groups hold them, and back. None if that is the given order.
        empty: (queries, 1, 1), true for queries without keys, which read slot 0 in vain. None if there are none.
        run: the slots of a single query, if they are consecutive.
    """

    def __init__(self, reads: Reads, heads: int, pool: Tensor) -> None:
        self.heads, self.pool_shape, self.dtype = heads, pool.shape, pool.dtype
        self.order = self.inverse = self.empty = self.run = None
        rows, firsts, lengths = reads.rows, reads.firsts, reads.lasts - reads.firsts
        count, width = len(rows), reads.table.shape[1]
        known = lengths.tolist() if pool.is_cpu else None  # elsewhere, reading them would wait for the device
        if known is None or min(known) <= 0:
            self.empty = (lengths <= 0)[:, None, None]
            firsts, lengths = firsts.where(lengths > 0, 0), lengths.clamp(min=1)
        spans = [(0, count, width, True)]
        if known is not None:
            spans = _spans(sorted((max(n, 1) for n in known), reverse=True), GROUP_BYTES // pool[0].nbytes)
        if len(spans) > 1:
            self.order = lengths.argsort(descending=True, stable=True)
            self.inverse = self.order.argsort()
            rows, firsts, lengths = rows[self.order], firsts[self.order], lengths[self.order]

        self.groups = []
        steps = torch.arange(spans[0][2], dtype=torch.int32, device=pool.device)
        empty = self.empty if self.empty is None or self.order is None else self.empty[self.order]
        for start, stop, width, padded in spans:
            part, mask = slice(start, stop), None
            columns = (torch.minimum(steps[:width], lengths[part, None] - 1) + firsts[part, None]).long()
            slots = reads.table.index_select(0, rows[part]).gather(1, columns)
            if empty is not None:
                slots.masked_fill_(empty[part, 0], 0)
            if padded:
                mask = torch.where(steps[:width] < lengths[part, None, None, None], 0.0, -torch.inf).to(pool.dtype)
            self.groups.append(Group(part, columns, slots, mask))

        if known is not None:
            low, high = map(int, torch.cat([group.slots.view(-1) for group in self.groups]).aminmax())
            if low < 0 or high >= len(pool):
                raise IndexError(f"the table names slots {low} to {high}, in a pool of {len(pool)}")
            if count == 1 and torch.equal(slots[0], steps + low):
                self.run = slice(low, high + 1)

    @functools.cached_property
    def pattern(self) -> Tensor:
        """The scores as a sparse matrix of (queries × heads, slots × key heads). Its entries lie group by group."""
        slots, key_heads, _ = self.pool_shape
        sizes = [group.slots.numel() * self.heads for group in self.groups]
        index = torch.int32 if max(slots * key_heads, sum(sizes)) < 2**31 else torch.int64
        key_head = torch.arange(self.heads, dtype=index, device="cpu")[:, None] // (self.heads // key_heads)
        columns = torch.cat([(group.slots[:, None].to(index) * key_heads + key_head).view(-1) for group in self.groups])
        firsts = list(itertools.accumulate(sizes, initial=0))
        bounds = zip(firsts, [*firsts[1:-1], firsts[-1] + 1], (group.slots.shape[1] for group in self.groups))
        offsets = torch.cat([torch.arange(*bound, dtype=index, device="cpu") for bound in bounds])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse ")  # torch calls the format a beta
            shape, zeros = (len(offsets) - 1, slots * key_heads), torch.zeros_like(columns, dtype=self.dtype)
            return torch.sparse_csr_tensor(offsets, columns, zeros, shape, check_invariants=False)


def _spans(lengths: list[int], most_keys: int) -> list[tuple[int, int, int, bool]]:
    """Cut descending lengths into groups: each one's start, stop and width, and whether it is padded."""
    spans, start, waste = [], 0, 0
    for index, length in enumerate(lengths):
        width = lengths[start]
        if index and (waste + width - length > GROUP_COST or (index + 1 - start) * width > most_keys):
            spans.append((start, index, width, waste > 0))
            start, waste = index, 0
        else:
            waste += width - length
    return [*spans, (start, len(lengths), lengths[start], waste > 0)]
