"""How a batch divides into calls of a dense attention kernel. It is planned once, for all layers.

Neighbours of equal length share a block without a copy. Where that would still be many small calls, sequences of
similar length are gathered into blocks first.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor import Layout
from ..tensor.buckets import Buckets
from ..tensor.layout import CPU, per_layout
from .call import CAUSAL, FULL, Band

# What a call costs, counted in elements of the query that could be gathered meanwhile.
CALL_COST = {"cpu": 40_000, "other": 2_000_000}
# To plan and start the gathering costs as much as this many calls.
GATHER_CALLS = 2
# This many scores cost as much as gathering one row.
SCORES_PER_ROW = 24
# The CPU kernel takes keys a vector at a time, and each of the remainder at the cost of this many more.
LANES, REMAINDER_COST = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8, 2
# The CPU kernel skips hidden keys only 512 at a time, so tiles are faster for causal sequences of these lengths.
TILED_CAUSAL = range(128, 640)
# Queries in a tile. Tiles skip the keys outside a band, and bound the scores that exist at once.
# They are wide where there is nothing to skip, or where calls are dear.
TILE, WIDE_TILE = 64, 512
# Masks of up to this many keys are kept. Wider ones would take quadratic memory, and cost little beside their scores.
KEPT_KEYS = 640

Shape = tuple[int, int]  # a sequence's queries and keys


class Kernel(NamedTuple):
    """What a plan needs to know of the dense kernel."""

    row_size: int  # elements in a token's query
    dtype: torch.dtype
    device: torch.device
    plain: bool  # it needs no tiles and no mask tensor for causal attention


class Tile:
    """Some queries of a block, and the keys that they reach."""

    def __init__(self, block: Block, rows: slice, columns: slice, band: Band, causal: bool = False) -> None:
        self.rows, self.columns, self.band, self.causal = rows, columns, band, causal
        self.shift, self.lengths, self.kernel = block.keys - block.queries, block.lengths, block.kernel
        self.kept = self._build_mask() if band == FULL or columns.stop - columns.start <= KEPT_KEYS else None

    def mask(self) -> Tensor | None:
        """What to add to the scores, if anything."""
        return self._build_mask() if self.kept is None else self.kept

    def _build_mask(self) -> Tensor | None:
        if self.band == FULL and (self.lengths is None or self.causal):
            return None
        device, (left, right, _) = self.kernel.device, self.band
        rows, columns = (torch.arange(part.start, part.stop, device=device) for part in (self.rows, self.columns))
        if self.lengths is None:
            positions, hidden = rows[:, None] + self.shift, []
        else:  # a padded query stands at the last key, so that none is left without keys
            queries, keys = self.lengths
            positions, hidden = torch.minimum(rows[:, None] + (keys - queries), keys - 1), [columns >= keys]
        if left is not None:
            hidden.append(columns < positions - left)
        if right is not None:
            hidden.append(columns > positions + right)
        mask = functools.reduce(torch.logical_or, hidden)
        return torch.zeros_like(mask, dtype=self.kernel.dtype).masked_fill_(mask, -torch.inf)


class Block:
    """Sequences that share their calls, padded on the right to `queries` and `keys`.

    Attributes:
        lengths: (2, sequences, 1, 1, 1), the real queries and keys, or None if nothing is padded.
        blind: how many of the first queries see no key. They are in no tile.
    """

    def __init__(self, shapes: list[Shape], band: Band, kernel: Kernel, lanes: int = 1) -> None:
        queries, keys = max(q for q, _ in shapes), max(k for _, k in shapes)
        self.count, self.queries, self.keys, self.kernel = len(shapes), queries, _widened(keys, lanes), kernel
        self.blind = _blind(queries, keys, band)
        self.lengths = None
        if set(shapes) != {(queries, self.keys)}:
            self.lengths = (
                torch.tensor(shapes, device=CPU).to(kernel.device, non_blocking=True).T[..., None, None, None]
            )

        band = band.within(queries, keys)
        if band.right == 0 and queries == 1:
            band = Band(band.left, None)
        shifts = {k - q for q, k in shapes}
        own_causal = shifts == {0} and not (kernel.device.type == "cpu" and queries in TILED_CAUSAL)
        if kernel.plain and keys and (band == FULL or (band == CAUSAL and own_causal)):
            self.tiles = [Tile(self, slice(0, queries), slice(0, self.keys), FULL, causal=band == CAUSAL)]
            return
        self.tiles, size = [], TILE if kernel.device.type == "cpu" and band != FULL else WIDE_TILE
        for first in range(self.blind, queries, size):
            last = min(first + size, queries)
            earliest = min(min(first, q - 1) + k - q for q, k in shapes)
            low = 0 if band.left is None else max(earliest - band.left, 0)
            high = keys if band.right is None else min(last + max(shifts) + band.right, keys)
            high = min(low + _widened(high - low, lanes), self.keys)
            self.tiles.append(Tile(self, slice(first, last), slice(low, high), band))


@dataclass(frozen=True)
class Plan:
    """The blocks, and how to gather their queries and keys unless they lie in place."""

    blocks: list[Block]
    queries: Buckets | None = None
    keys: Buckets | None = None


@per_layout
def plan(queries: Layout, keys: Layout | None, band: Band, kernel: Kernel) -> Plan:
    """`keys` is None for self-attention."""
    shapes = list(zip(queries.length_list(), (keys or queries).length_list()))
    runs = [list(run) for _, run in groupby(shapes)]
    on_cpu = kernel.device.type == "cpu"
    call_cost = CALL_COST["cpu" if on_cpu else "other"] / kernel.row_size
    lanes = LANES if on_cpu and kernel.plain else 1
    if len(runs) > 1 + GATHER_CALLS and not any(_blind(*run[0], band) for run in runs):
        groups, cost = _group(shapes, call_cost, lanes)
        if cost + GATHER_CALLS * call_cost < sum(call_cost + len(run) * _scores_cost(*run[0], lanes) for run in runs):
            blocks = [Block([shapes[member] for member in group], band, kernel, lanes) for group in groups]
            of_queries = Buckets.plan(queries, groups, kernel.device)
            of_keys = Buckets.plan(keys or queries, groups, kernel.device, [block.keys for block in blocks])
            return Plan(blocks, of_queries, of_keys)
    return Plan([Block(run, band, kernel) for run in runs])


def _blind(queries: int, keys: int, band: Band) -> int:
    return queries if not keys else 0 if band.right is None else max(queries - keys - band.right, 0)


def _widened(keys: int, lanes: int) -> int:
    """The keys, padded to whole vectors where that is cheaper than the remainder."""
    return keys + -keys % lanes if keys % lanes * (1 + REMAINDER_COST) > lanes else keys


def _scores_cost(queries: int, keys: int, lanes: int) -> float:
    return queries * (keys + keys % lanes * REMAINDER_COST) / SCORES_PER_ROW


def _group(shapes: list[Shape], call_cost: float, lanes: int) -> tuple[list[list[int]], float]:
    """Sequences of similar shapes, each group's padding costing less than a call, and what they all cost."""

    @functools.cache
    def cost_of(queries: int, keys: int) -> float:
        keys = _widened(keys, lanes)
        return (queries + keys) / 2 + _scores_cost(queries, keys, lanes)

    costs = [cost_of(*shape) for shape in shapes]
    ranks = [(_widened(keys, lanes), queries) for queries, keys in shapes]
    groups: list[list[int]] = []
    queries, keys, real, padded, total = 0, 0, 0.0, 0.0, 0.0
    for member in sorted(range(len(shapes)), key=ranks.__getitem__, reverse=True):
        queries, keys, real = max(queries, shapes[member][0]), max(keys, shapes[member][1]), real + costs[member]
        if groups and (joined := (len(groups[-1]) + 1) * cost_of(queries, keys)) - real <= call_cost:
            groups[-1].append(member)
            padded = joined
        else:
            groups.append([member])
            total += padded + call_cost
            (queries, keys), real, padded = shapes[member], costs[member], costs[member]
    return groups, total + padded
