"""Time and memory."""

from __future__ import annotations

import gc
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def median_seconds(
    jobs: Mapping[str, Sequence[Callable[[], Any]]], rounds: int, device: str = "cpu", reset: Callable[[], Any] = dict
) -> dict[str, float]:
    """For each name, the sum over its jobs of their median times.

    Names take turns job by job, so that a machine's slow spells hit all alike, and in a random order, so that none
    always finds the caches as the same other left them.
    """
    samples: dict[str, list[list[float]]] = {name: [[] for _ in steps] for name, steps in jobs.items()}
    names, chance = list(jobs), random.Random(0)
    for _, index in itertools.product(range(rounds), range(max(map(len, jobs.values())))):
        chance.shuffle(names)
        for name in (name for name in names if index < len(jobs[name])):
            reset()
            _wait(device)
            start = time.perf_counter()
            jobs[name][index]()
            _wait(device)
            samples[name][index].append(time.perf_counter() - start)
    return {name: sum(map(statistics.median, times)) for name, times in samples.items()}


def with_peak_bytes(job: Callable[[], Result], device: str = "cpu") -> tuple[Result, int]:
    """Run `job`. Also returns the most tensor memory that it held at once, beyond what was there before."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return job(), torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = job()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")  # type: ignore[union-attr]
    return result, max(itertools.accumulate((size for _, size in events), initial=0))


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()
