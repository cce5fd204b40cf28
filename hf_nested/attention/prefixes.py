"""The tree of a batch's common prefixes.

In a causal model, equal tokens after an equal history have equal hidden states, so each needs computing only once.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ..tensor.indices import spans

# Sharing costs a copy of the keys and values in each layer, which a smaller saving does not repay.
LEAST_SAVING = 0.04


@dataclass(frozen=True)
class Prefixes:
    """A batch as its distinct tokens. They lie in runs, each the end of one sequence, and after their histories."""

    sequences: np.ndarray  # (runs,): the sequence that each run ends
    runs: np.ndarray  # (runs,): their lengths, none zero
    distinct: np.ndarray  # (distinct tokens,): each one's place in the batch
    sources: np.ndarray  # (tokens,): which distinct token each token of the batch is

    @classmethod
    def unshared(cls, lengths: np.ndarray) -> Prefixes:
        sequences, tokens = np.flatnonzero(lengths), np.arange(lengths.sum())
        return cls(sequences, lengths[sequences], tokens, tokens)

    @classmethod
    def find(cls, identities: np.ndarray, lengths: np.ndarray) -> Prefixes:
        """`identities` is (tokens, features): whatever makes two tokens differ. Unshared if sharing would not pay."""
        ends, features = np.cumsum(lengths), identities.shape[1]
        starts, flat = ends - lengths, np.ascontiguousarray(identities).ravel()
        members = [flat[start * features : end * features] for start, end in zip(starts.tolist(), ends.tolist())]
        # In lexical order, the longest prefix that a sequence shares with any earlier one is shared with the last.
        order = sorted(range(len(members)), key=[member.tobytes() for member in members].__getitem__)
        common = np.array([0, *(_common(members[a], members[b]) // features for a, b in itertools.pairwise(order))])
        if common.sum() <= LEAST_SAVING * len(identities):
            return cls.unshared(lengths)

        runs = lengths[order] - common
        sources = np.empty(len(identities), np.int64)
        distinct = spans(starts[order] + common, runs)
        sources[distinct] = np.arange(len(distinct))
        for before, start, size in zip(starts[order].tolist(), starts[order[1:]].tolist(), common[1:].tolist()):
            sources[start : start + size] = sources[before : before + size]
        return cls(np.array(order)[runs > 0], runs[runs > 0], distinct, sources)

    @property
    def is_shared(self) -> bool:
        return len(self.distinct) < len(self.sources)


def _common(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    if not size:
        return 0
    differ = a[:size] != b[:size]
    first = int(differ.argmax())
    return first if differ[first] else size
