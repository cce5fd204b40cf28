"""`TokenBudgetSampler`. It plans with lengths alone, and then deals examples of those lengths into the plan."""

from __future__ import annotations

import heapq
import operator
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

Plan = list[list[int]]  # the lengths in each batch

# Shuffles that an epoch tries, before it reuses the lengths of a plan that is known to have few enough batches.
_ATTEMPTS = 8


class TokenBudgetSampler(Sampler[list[int]]):
    """Batches of indices whose lengths add up to nearly `max_tokens`, for a DataLoader's `batch_sampler`.

    Every epoch has every example once, in newly shuffled batches, and the same number of batches.

    Args:
        lengths: the tokens of each example.
        seed: with the epoch, it decides the batches. All processes must use the same.
        num_replicas: the processes that share each step. By default those of `torch.distributed`, or one.
        rank: yield only the batches of this process. By default the sampler yields those of all processes in turn,
            which is how `accelerator.prepare` deals them out.

    >>> lengths = [7, 3, 5, 3, 7, 5]
    >>> sorted(sorted(lengths[index] for index in batch) for batch in TokenBudgetSampler(lengths, max_tokens=10))
    [[3, 7], [3, 7], [5, 5]]
    """

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray | Tensor,
        max_tokens: int,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if num_replicas is None:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            num_replicas = torch.distributed.get_world_size() if distributed else 1
        if not 0 <= (rank or 0) < num_replicas:
            raise ValueError(f"rank={rank} and num_replicas={num_replicas} do not name a process")
        self.max_tokens, self.seed, self.num_replicas, self.rank = operator.index(max_tokens), seed, num_replicas, rank
        self.lengths = _checked(lengths, self.max_tokens)
        self.epoch = self._skip = 0

        # Schedules and resuming need epochs of one length: that of the worst of a few plans, and a little to spare.
        rng = np.random.default_rng(self.seed)
        plans = [self._pack(rng) for _ in range(min(5, 1 + 100_000 // len(self.lengths)))]
        self._known = min(plans, key=len)
        most = max(map(len, plans))
        fitting = len(self.lengths) // num_replicas
        self._count = min(-(-(most + most // 500) // num_replicas), fitting) * num_replicas
        if self._count < len(self._known):
            raise ValueError(
                f"{len(self.lengths)} examples that need {len(self._known)} batches cannot give {num_replicas} "
                "processes the same number of steps; raise max_tokens"
            )

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return self._count if self.rank is None else self._count // self.num_replicas

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Make the next pass that epoch, without its first `skip` batches. Otherwise epochs follow one another."""
        self.epoch, self._skip = epoch, skip

    def __iter__(self) -> Iterator[list[int]]:
        batches, skip = self._batches(self.epoch), self._skip
        self.set_epoch(self.epoch + 1)
        yield from (batches if self.rank is None else batches[self.rank :: self.num_replicas])[skip:]

    def _batches(self, epoch: int) -> list[list[int]]:
        rng = np.random.default_rng([self.seed, epoch, 1])
        attempts = (self._pack(rng) for _ in range(_ATTEMPTS))
        plan = next((plan for plan in attempts if len(plan) <= self._count), self._known)
        plan = sorted(_spread(plan, self._count), key=sum)  # so that the batches of a step are about equal
        steps = rng.permutation(np.arange(self._count).reshape(-1, self.num_replicas))
        plan = [plan[index] for index in rng.permuted(steps, axis=1).ravel().tolist()]

        # The k-th place of some length gets the k-th example of that length, in a random order.
        places = np.fromiter(chain.from_iterable(plan), self.lengths.dtype, len(self.lengths))
        shuffled, examples = rng.permutation(len(places)), np.empty(len(places), np.int64)
        examples[places.argsort(kind="stable")] = shuffled[self.lengths[shuffled].argsort(kind="stable")]
        flat = examples.tolist()
        return [flat[start:stop] for start, stop in pairwise(accumulate(map(len, plan), initial=0))]

    def _pack(self, rng: np.random.Generator) -> Plan:
        """Take lengths at random while they fit, and close each gap with the longest ones left that do."""
        stream = rng.permutation(self.lengths).tolist()
        left = dict(Counter(stream))
        sizes = sorted(left)
        plan: Plan = []
        batch: list[int] = []
        # Gaps as long as a fairly short example close exactly. Shorter ones would soon use up the few that fit them.
        room, gap = self.max_tokens, int(np.quantile(self.lengths, 0.1))

        def take(length: int) -> int:
            left[length] -= 1
            if not left[length]:
                del sizes[bisect_right(sizes, length) - 1]
            return length

        for length in stream:
            if left[length] and batch and length + gap > room:
                while fitting := bisect_right(sizes, room):
                    batch.append(take(sizes[fitting - 1]))
                    room -= batch[-1]
                plan.append(batch)
                batch, room = [], self.max_tokens
            if left[length]:  # or it has closed a gap
                batch.append(take(length))
                room -= length
        return [*plan, batch] if batch else plan


def _checked(lengths: Sequence[int] | np.ndarray | Tensor, max_tokens: int) -> np.ndarray:
    array = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu" or array.min() < 0:
        raise ValueError("lengths must be a flat list of integers, one for each example and none negative")
    array = np.maximum(array, 1)  # an empty example still takes a place
    if (too_long := np.flatnonzero(array > max_tokens)).size:
        raise ValueError(
            f"example {too_long[0]} has {array[too_long[0]]} tokens, more than max_tokens={max_tokens}, as do "
            f"{too_long.size - 1} others. Raise the budget to {array.max()}, or shorten or remove them."
        )
    return array.astype(np.min_scalar_type(array.max()))  # small integers sort in linear time


def _spread(plan: Plan, count: int) -> Plan:
    """The same lengths in `count` batches. The last batch and the added ones fill up from the fullest."""
    full, added = [list(batch) for batch in plan[:-1]], count - len(plan) + 1
    light = [plan[-1][start::added] for start in range(added)]
    givers = sorted((-sum(batch), index) for index, batch in enumerate(full))
    takers = sorted((sum(batch), index) for index, batch in enumerate(light))
    while givers:
        (negated, giver), (load, taker) = givers[0], takers[0]
        # A move leaves the taker lighter than the giver was, and so within the budget.
        length = next((length for length in full[giver] if load + length < -negated), None)
        if length is None:
            heapq.heappop(givers)
            continue
        full[giver].remove(length)
        light[taker].append(length)
        heapq.heapreplace(givers, (negated + length, giver))
        heapq.heapreplace(takers, (load + length, taker))
    return full + light
