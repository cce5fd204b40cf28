"""`NestedCache`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ..tensor import NestedTensor
from ..tensor.indices import on, spans
from .store import Pool, Store


@dataclass
class Decoding:
    """What a running `generate()` knows about its rows, and the model's arguments do not say."""

    copies: int  # neighbouring rows that start from one prompt
    finished: np.ndarray
    resuming: bool  # the next step's mask also covers tokens that the cache holds
    alone: bool  # see Runner


class NestedCache(Cache):
    """A key-value cache in which each sequence has its own length. It needs a patched model, and is for inference.

    Args:
        cuda_graphs: replay decoding steps on a GPU as CUDA graphs.

    Attributes:
        counts: (sequences,), their lengths on the host.
        cross_attention_cache: of an encoder-decoder, the keys and values of its sources.
    """

    offloading, layer_class_to_replicate = False, None

    def __init__(self, cuda_graphs: bool = False) -> None:
        self.cuda_graphs = cuda_graphs
        self.reset()

    def reset(self) -> None:
        self.pools: list[tuple[Store, Pool]] = []  # in the order of the model's attention calls
        self.stores: dict[int | None, Store] = {}
        self.cross_attention_cache: NestedCache | None = None
        self.decoding: Decoding | None = None
        self.graphs: dict[Any, Any] = {}
        self.records_past = False
        self.spoiled: str | None = None  # why its rows are not the sequences that the caller knows
        self.counts = np.zeros(0, np.int64)
        # The padded batch that transformers has in mind: its width, and the padding at the end of each row.
        self.columns, self.trailing = 0, self.counts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"graphs": {}}

    def __repr__(self) -> str:
        return f"NestedCache(lengths={self.counts.tolist()}, layers={len(self)}, reserved_bytes={self.reserved_bytes})"

    @property
    def layers(self) -> list[NestedLayer]:
        return [NestedLayer(store, pool, self) for store, pool in self.pools]

    # Sizes.

    @property
    def lengths(self) -> Tensor:
        """(sequences,): the tokens that each has seen."""
        return torch.tensor(self.counts, device="cpu")

    @property
    def occupied_bytes(self) -> int:
        """Of the tokens that it holds. One that several sequences share counts once."""
        return sum(int(store.live(cache.counts).sum()) * _slot_bytes(store) for cache, store in self._all_stores())

    @property
    def reserved_bytes(self) -> int:
        return sum(store.capacity * _slot_bytes(store) for _, store in self._all_stores())

    def _all_stores(self) -> list[tuple[NestedCache, Store]]:
        caches = [self] if self.cross_attention_cache is None else [self, self.cross_attention_cache]
        return [(cache, store) for cache in caches for store in cache.stores.values()]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The width of the padded batch so far, by which transformers slices its inputs."""
        return self.columns

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    batch_size = property(lambda self: len(self.counts) or -1)
    is_initialized = property(lambda self: bool(self.pools))
    is_compileable, is_croppable = False, True

    # Changes.

    def crop(self, tokens_to_remove: int | Sequence[int] | Tensor) -> None:
        """Forget the last tokens: `crop(-2)` two of every sequence, and `crop([-2, 0])` two of the first of two."""
        removed = -_on_host(tokens_to_remove)
        if removed.shape not in ((), self.counts.shape) or removed.dtype.kind != "i" or (removed < 0).any():
            raise ValueError(
                f"crop takes minus the number of tokens to remove, once or for each of the {len(self.counts)} "
                f"sequences, not {tokens_to_remove}"
            )
        if removed.ndim:
            counts = np.maximum(self.counts - removed, 0)
            columns, trailing = int(counts.max(initial=0)), np.zeros_like(counts)
        else:
            counts = np.maximum(self.counts - np.maximum(removed - self.trailing, 0), 0)
            columns, trailing = max(self.columns - int(removed), 0), np.maximum(self.trailing - removed, 0)
        if any(((store.oldest_seen(counts) < store.firsts) & (counts > 0)).any() for store in self.stores.values()):
            raise ValueError(
                "this crop needs tokens that have left the sliding window. Call activate_past_recording() before the "
                "steps that may be undone."
            )
        self.counts, self.columns, self.trailing = counts, columns, trailing
        self.slide()

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keep what leaves a sliding window until the next `crop`."""
        self.records_past = True

    def slide(self) -> None:
        for store in self.stores.values():
            store.firsts = store.oldest_seen(self.counts)

    def release(self, sequences: np.ndarray) -> None:
        """Empty the marked sequences, whose slots others can then use."""
        self.counts = np.where(sequences, 0, self.counts)
        for store in self.stores.values():
            store.firsts = np.where(sequences, 0, store.firsts)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Sequence i becomes what sequence `beam_idx[i]` was. No key or value is copied."""
        index = np.arange(len(self.counts))[_on_host(beam_idx)]
        self.counts, self.trailing = self.counts[index], self.trailing[index]
        for store in self.stores.values():
            store.select(index)
        if self.cross_attention_cache is not None:
            self.cross_attention_cache.reorder_cache(index)

    def batch_select_indices(self, indices: Any) -> None:
        """Keep the given sequences, and give back the memory of the others."""
        self.reorder_cache(indices)
        for cache, store in self._all_stores():
            store.shrink(cache.counts)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(np.arange(len(self.counts)).repeat(repeats))

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a NestedCache needs a patched model: call hf_nested.patch_model(model) first")

    get_mask_sizes = update

    # For steps.

    def expect(self, sequences: int) -> None:
        if self.spoiled:
            raise ValueError(f"this NestedCache cannot be continued, because {self.spoiled}; call its reset method")
        if not self.counts.any() and sequences != len(self.counts):
            self.pools, self.stores, self.graphs, self.cross_attention_cache = [], {}, {}, None
            self.counts = self.trailing = np.zeros(sequences, np.int64)
        if sequences != len(self.counts):
            raise ValueError(f"the cache holds {len(self.counts)} sequences, and this batch has {sequences}")

    def store_for(self, window: int | None) -> Store:
        if window not in self.stores:
            if self.counts.any():
                raise ValueError("this cache was filled by a model with other attention layers")
            self.stores[window] = Store(window, len(self.counts))
        return self.stores[window]

    def pool_for(self, layer: int, store: Store, key: Tensor, value: Tensor) -> Pool:
        if layer == len(self.pools):
            if self.counts.any():
                raise ValueError("this cache was filled by a model with fewer attention layers")
            self.pools.append((store, store.add_pool(key, value)))
        return self.pools[layer][1]


@dataclass
class NestedLayer:
    """One attention layer. `keys` and `values` are nested copies: (sequences, heads, length, size)."""

    store: Store
    pool: Pool
    cache: NestedCache

    keys = property(lambda self: self._gathered(self.pool.keys))
    values = property(lambda self: self._gathered(self.pool.values))
    is_sliding = property(lambda self: self.store.window is not None)

    def _gathered(self, pool: Tensor) -> Tensor:
        store = self.store
        held = self.cache.counts - store.firsts
        slots = store.table[np.arange(len(held)).repeat(held), spans(store.firsts, held)]
        tokens = pool.index_select(0, on(pool.device, slots))
        return NestedTensor.from_values(tokens, held.tolist()).transpose(1, 2)


def _slot_bytes(store: Store) -> int:
    return sum(pool.slot_bytes for pool in store.pools)


def _on_host(numbers: Any) -> np.ndarray:
    array = numbers.cpu().numpy() if isinstance(numbers, Tensor) else np.asarray(numbers)
    return array if array.size else array.astype(np.int64)
