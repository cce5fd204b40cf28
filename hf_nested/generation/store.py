"""Where keys and values are kept: pools of slots, one token in each, and a table from positions to slots.

Sequences share a token by naming the same slot. Nothing counts references: when the free slots run out, those that
the table no longer names are free again. So dropping, cropping or reordering sequences touches only the table, and a
step that fails leaves nothing behind.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Pools are resized to hold the live tokens, a fifth more, and this many for each sequence.
SPARE_TOKENS = 32


@dataclass
class Pool:
    keys: Tensor  # (slots, key heads, size)
    values: Tensor

    @property
    def slot_bytes(self) -> int:
        return sum(tensor.stride(0) * tensor.element_size() for tensor in (self.keys, self.values))


class Store:
    """The layers that keep the same tokens.

    Attributes:
        window: how many tokens before its own a query sees. None means all.
        table: (sequences, positions), on the host. A row is valid from its entry in `firsts` to its sequence's length.
        moves: how often the pools have moved in memory.
    """

    def __init__(self, window: int | None, sequences: int) -> None:
        self.window = window
        self.table = np.zeros((sequences, 0), np.int32)
        self.firsts = np.zeros(sequences, np.int64)
        self.free = np.zeros(0, np.int64)
        self.capacity = self.moves = 0
        self.pools: list[Pool] = []

    def add_pool(self, key: Tensor, value: Tensor) -> Pool:
        self.pools.append(Pool(self._empty(key), self._empty(value)))
        return self.pools[-1]

    def allocate(self, count: int, lengths: np.ndarray, expected: int = 0) -> np.ndarray:
        """Slots for `count` new tokens, of the `expected` that are on their way. It may renumber the table."""
        if len(self.free) < count:
            live = self.live(lengths)
            needed = int(live.sum()) + max(count, expected)
            if needed + needed // 16 > self.capacity:  # with less room, the next search would come too soon
                self._resize(live, needed)
            else:
                self.free = np.flatnonzero(~live)
        slots, self.free = self.free[:count], self.free[count:]
        return slots

    def assign(self, sequences: np.ndarray, positions: np.ndarray, slots: np.ndarray) -> None:
        if len(positions) and (width := int(positions.max()) + 1) > self.table.shape[1]:
            self.table = np.pad(self.table, ((0, 0), (0, width + width // 4 + SPARE_TOKENS - self.table.shape[1])))
        self.table[sequences, positions] = slots

    def live(self, lengths: np.ndarray) -> np.ndarray:
        """(capacity,): whether a sequence holds each slot."""
        columns = np.arange(self.table.shape[1])
        live = np.zeros(self.capacity, bool)
        live[self.table[(columns >= self.firsts[:, None]) & (columns < lengths[:, None])]] = True
        return live

    def oldest_seen(self, positions: np.ndarray) -> np.ndarray:
        """The first position that a query at each of `positions` attends to."""
        return np.zeros_like(positions) if self.window is None else np.maximum(positions - self.window, 0)

    def select(self, sequences: np.ndarray) -> None:
        self.table, self.firsts = self.table[sequences], self.firsts[sequences]

    def shrink(self, lengths: np.ndarray) -> None:
        live = self.live(lengths)
        if (needed := int(live.sum())) + SPARE_TOKENS * len(lengths) < self.capacity * 3 // 4:
            self._resize(live, needed)

    def _resize(self, live: np.ndarray, needed: int) -> None:
        """Move the live tokens to the start of new pools, one tensor at a time, so that no second cache exists."""
        kept = np.flatnonzero(live)
        self.capacity = needed + needed // 5 + SPARE_TOKENS * len(self.table)
        self.free, self.moves = np.arange(len(kept), self.capacity), self.moves + 1
        if len(kept):
            self.table = (np.cumsum(live, dtype=np.int32) - 1).take(self.table, mode="clip")
        index = torch.from_numpy(kept)
        for pool in self.pools:
            index = index.to(pool.keys.device)
            pool.keys = self._moved(pool.keys, index)
            pool.values = self._moved(pool.values, index)

    def _moved(self, old: Tensor, kept: Tensor) -> Tensor:
        new = self._empty(old)
        torch.index_select(old, 0, kept, out=new[: len(kept)])
        return new

    def _empty(self, like: Tensor) -> Tensor:
        with torch.inference_mode(False):  # a later step may run outside it
            return torch.empty(self.capacity, *like.shape[1:], dtype=like.dtype, device=like.device)
