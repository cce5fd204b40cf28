"""One pass of the model over new tokens: where their keys go, and which keys each of them attends to."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ..attention import Band, Reads, pooled_attention, varlen_attention
from ..tensor import Layout
from ..tensor.indices import on, spans
from .cache import NestedCache
from .store import Pool, Store

# Up to this many queries of a sequence read its keys where they lie. More repay a copy for the prefill kernels.
MOST_POOLED_QUERIES = 8


@dataclass(frozen=True)
class Addition:
    """The tokens of a step. The model computes them in runs, each of which ends one sequence."""

    counts: np.ndarray  # (sequences,): the tokens that each gains
    sources: np.ndarray  # (counts.sum(),): which of the computed keys each of those has
    sequences: np.ndarray  # (runs,)
    runs: np.ndarray  # (runs,): their queries
    expected: int = 0  # distinct tokens, with those of the chunks that follow


@dataclass
class Plan:
    """A step's indices into one store. Either `reads` or the layouts say what the queries see."""

    slots: Tensor  # where the stored keys go
    stored: Tensor | None  # which of the computed keys those are, if not all
    reads: Reads | None = None
    past: Tensor | None = None  # the slots of the earlier keys, which are joined in front of the computed ones
    order: Tensor | None = None  # the joined keys in the order of `keys`
    queries: Layout | None = None
    keys: Layout | None = None


class Step(Cache):
    """What the model gets for a cache. Its `update` keeps nothing: keys are stored when attention receives them.

    So a model may compute on what `update` returns, and layers are told apart by the order of their attention calls.
    """

    def __init__(self, cache: NestedCache, addition: Addition, seen: int, causal: bool = True) -> None:
        super().__init__(layers=[])
        self.cache, self.addition, self.seen, self.causal = cache, addition, seen, causal
        self.ends = cache.counts + addition.counts
        self.pooled = addition.runs.max() <= MOST_POOLED_QUERIES and (cache.counts.any() or not causal)
        self.may_view = True  # whether the plan may depend on the slots happening to be in order
        self.calls = 0
        self._written: dict[int | None, tuple[np.ndarray, np.ndarray | None]] = {}
        self.plans: dict[tuple[int | None, torch.device], Plan] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, band: Band, **options: Any) -> Tensor:
        """Store the new keys and values, and attend. The arguments are those of `varlen_attention`."""
        if band != (Band(band.left, 0) if self.causal else Band()):
            raise NotImplementedError(f"a NestedCache cannot serve attention over {band}")
        store = self.cache.store_for(band.left)
        plan = self.plan(store, query.device)
        pool = self.cache.pool_for(self.calls, store, key, value)
        self.calls += 1
        if len(plan.slots):
            for slots, new in ((pool.keys, key), (pool.values, value)):
                slots.index_copy_(0, plan.slots, _taken(new, plan.stored).to(slots.dtype))
        if not self.causal:
            options.pop("bias", None)  # T5's zeros, as wide as the keys that it was given
        if plan.reads is None:
            assert plan.queries is not None
            key, value = self._joined(pool, plan, key, value)
            return varlen_attention(query, key, value, plan.queries, plan.keys, band=band, **options)

        if (bias := options.get("bias")) is not None and bias.shape[1] > 1:
            bias = bias.repeat(1, len(self.addition.runs), 1)
        return pooled_attention(
            query,
            pool.keys,
            pool.values,
            plan.reads,
            scale=options.get("scale") or query.shape[-1] ** -0.5,
            softcap=options.get("softcap"),
            sinks=options.get("sinks"),
            bias=bias,
        ).to(query.dtype)

    def commit(self) -> None:
        """Until now the cache is as it was."""
        if self.calls != len(self.cache.pools) or not self.calls:
            raise NotImplementedError("this model's attention layers do not all go through its NestedCache")
        self.cache.counts = self.ends
        if not self.cache.records_past:
            self.cache.slide()

    def plan(self, store: Store, device: torch.device) -> Plan:
        if (known := self.plans.get((store.window, device))) is None:
            if store.window not in self._written:
                self._written[store.window] = self._reserve(store)
            slots, stored = self._written[store.window]
            known = Plan(on(device, slots), None if stored is None else on(device, stored))
            (self._plan_reads if self.pooled else self._plan_copy)(known, store, device)
            self.plans[store.window, device] = known
        return known

    def _reserve(self, store: Store) -> tuple[np.ndarray, np.ndarray | None]:
        """Give the new tokens slots, except those that a window has passed by the end of the step."""
        cache, addition = self.cache, self.addition
        sequences = np.arange(len(self.ends)).repeat(addition.counts)
        positions, sources, stored = spans(cache.counts, addition.counts), addition.sources, None
        if store.window is not None and not self.pooled and not cache.records_past:
            kept = positions >= store.oldest_seen(self.ends)[sequences]
            sequences, positions = sequences[kept], positions[kept]
            stored, sources = np.unique(sources[kept], return_inverse=True)
        expected = addition.expected if store.window is None else 0
        slots = store.allocate(int(sources.max(initial=-1)) + 1, cache.counts, expected)
        store.assign(sequences, positions, slots[sources])
        return slots, stored

    def _plan_reads(self, plan: Plan, store: Store, device: torch.device) -> None:
        sequences, runs = self.addition.sequences, self.addition.runs
        rows, ends = np.arange(len(runs)).repeat(runs), self.ends[sequences]
        lasts = spans(ends - runs + 1, runs) if self.causal else ends[rows]
        firsts = store.oldest_seen(lasts - 1)
        start = int(firsts.min())
        table = store.table[sequences, start : ends.max()]
        if device.type == "cuda" and self.may_view and store.window is None:
            # Sequences that lie end to end, as a single one and unshared sources do, can use FlashAttention.
            slots = table[np.arange(table.shape[1]) < ends[:, None]]
            if np.array_equal(slots, np.arange(len(slots))):
                plan.queries, plan.keys = Layout.of(runs.tolist()), Layout.of(ends.tolist())
                return
        plan.reads = Reads(*(on(device, x.astype(np.int32)) for x in (table, rows, firsts - start, lasts - start)))

    def _plan_copy(self, plan: Plan, store: Store, device: torch.device) -> None:
        addition, counts = self.addition, self.cache.counts
        ends = self.ends[addition.sequences]
        firsts = store.oldest_seen(ends - addition.runs)
        sequences, positions = addition.sequences.repeat(ends - firsts), spans(firsts, ends - firsts)
        is_past = positions < counts[sequences]
        past, order = store.table[sequences[is_past], positions[is_past]], np.cumsum(is_past) - 1
        new = (np.cumsum(addition.counts) - self.ends)[sequences] + positions
        order[~is_past] = len(past) + addition.sources[new[~is_past]]
        plan.past = on(device, past) if len(past) else None
        plan.queries = Layout.of(addition.runs.tolist())
        plan.keys = (
            plan.queries if np.array_equal(addition.runs, ends - firsts) else Layout.of((ends - firsts).tolist())
        )
        plan.order = on(device, order) if len(past) or plan.keys is not plan.queries or not self.causal else None

    def _joined(self, pool: Pool, plan: Plan, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        assert plan.keys is not None
        if self.pooled:
            return pool.keys[: plan.keys.total].to(key.dtype), pool.values[: plan.keys.total].to(value.dtype)
        if plan.past is not None:
            key = torch.cat([pool.keys.index_select(0, plan.past).to(key.dtype), key])
            value = torch.cat([pool.values.index_select(0, plan.past).to(value.dtype), value])
        return _taken(key, plan.order), _taken(value, plan.order)


class TargetStep(Step):
    """An encoder-decoder's decoder. T5 sizes its relative bias by the keys, so it gets empty ones of full length."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.states = [states.transpose(1, 2).flatten(0, 1) for states in (key_states, value_states)]
        _, heads, length, size = key_states.shape
        return (value_states.new_empty(0, heads, self.seen + length, size),) * 2

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, band: Band, **options: Any) -> Tensor:
        return super().attend(query, *self.states, band=band, **options)


class SourceStep(Step):
    """Cross-attention. Once the sources are stored, the model reads its keys from `layers`, and gets none."""

    def __init__(self, cache: NestedCache, addition: Addition) -> None:
        super().__init__(cache, addition, 0, causal=False)
        self.is_updated = dict.fromkeys(range(len(cache.pools)), True) if cache.counts.any() else {}
        self.layers: Any = defaultdict(SimpleNamespace)
        for index, (_, pool) in enumerate(cache.pools):
            self.layers[index].keys, self.layers[index].values = (
                slots[None, :0].transpose(1, 2) for slots in (pool.keys, pool.values)
            )

    def __len__(self) -> int:
        return 0


def _taken(rows: Tensor, index: Tensor | None) -> Tensor:
    return rows if index is None else rows.index_select(0, index)
