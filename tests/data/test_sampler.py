"""`TokenBudgetSampler`."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader

from hf_nested import NestedCollator, TokenBudgetSampler
from hf_nested.data import sampler as module

REAL = json.loads((Path(__file__).parents[2] / "benchmarks" / "lengths.json").read_text())


def real_lengths(name, longest=512):
    return [min(sum(parts), longest) for parts in REAL[name]]


def loads(lengths, batches):
    return [sum(lengths[index] for index in batch) for batch in batches]


@pytest.mark.parametrize("attempts", [8, 0], ids=["new plans", "the known plan"])
def test_every_example_once_within_the_budget(monkeypatch, attempts):
    monkeypatch.setattr(module, "_ATTEMPTS", attempts)
    for seed in range(300):
        rng = random.Random(seed)
        low, high = rng.choice([(0, 3), (1, 40), (20, 40), (7, 7), (100, 300)])
        lengths = [rng.randint(low, high) for _ in range(rng.choice([1, 2, 5, 12, 150]))]
        budget, replicas = high + rng.choice([0, 5, high, 20 * high]), rng.choice([1, 1, 2, 3, 8])
        try:
            sampler = TokenBudgetSampler(lengths, budget, seed=seed, num_replicas=replicas)
        except ValueError as error:
            assert "same number of steps" in str(error)
            assert len(TokenBudgetSampler(lengths, budget, seed=seed)) > len(lengths) // replicas * replicas
            continue
        for _ in range(3):
            batches = list(sampler)
            assert len(batches) == len(sampler) and len(batches) % replicas == 0 and all(batches)
            assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
            assert max(loads(lengths, batches)) <= budget


@pytest.mark.parametrize("name", ["instructions", "xquad_en", "banking77"])
@pytest.mark.parametrize("budget", [512, 1024])
def test_real_lengths_fill_their_batches(name, budget):
    lengths = real_lengths(name)
    assert sum(lengths) / (budget * len(TokenBudgetSampler(lengths, budget))) >= 0.97


@pytest.mark.parametrize(("lengths", "count"), [([5, 5], 1), ([5] * 6, 3), ([10] * 3, 3), ([1, 2, 3, 4], 1), ([0], 1)])
def test_no_batch_is_wasted(lengths, count):
    assert len(TokenBudgetSampler(lengths, 10)) == count


def test_epochs_are_seeded_and_differ():
    lengths = real_lengths("instructions")
    sampler, state = TokenBudgetSampler(lengths, 1024, seed=5), (random.getstate(), torch.get_rng_state())
    first, second = list(sampler), list(sampler)
    assert first == list(TokenBudgetSampler(torch.tensor(lengths), 1024, seed=5))
    for other in (second, list(TokenBudgetSampler(lengths, 1024, seed=6))):
        assert len(set(map(frozenset, first)) & set(map(frozenset, other))) <= 2
    assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])


def test_neither_length_nor_index_decides_when_an_example_comes():
    lengths = np.sort(real_lengths("xquad_en"))
    order = np.concatenate(list(TokenBudgetSampler(lengths, 1024)))
    assert all(abs(np.corrcoef(np.arange(len(order)), x)[0, 1]) < 0.15 for x in (order, lengths[order]))


def test_a_resumed_run_continues_where_it_stopped():
    lengths, options = real_lengths("instructions"), {"num_replicas": 2, "rank": 1}
    sampler, resumed = (TokenBudgetSampler(lengths, 1024, **options) for _ in range(2))
    run = [batch for _ in range(3) for batch in sampler]
    resumed.set_epoch(1, skip=7)
    assert [*resumed, *resumed] == run[len(sampler) + 7 :]


@pytest.mark.parametrize("replicas", [2, 8])
@pytest.mark.parametrize("name", ["instructions", "xquad_en", "banking77"])
def test_processes_get_equal_steps_and_balanced_work(name, replicas):
    lengths = real_lengths(name)
    shared = [TokenBudgetSampler(lengths, 2048, num_replicas=replicas) for _ in range(replicas)]
    ranks = [list(TokenBudgetSampler(lengths, 2048, num_replicas=replicas, rank=rank)) for rank in range(replicas)]
    assert ranks == [list(BatchSamplerShard(sampler, replicas, rank)) for rank, sampler in enumerate(shared)]
    assert sorted(index for batches in ranks for batch in batches for index in batch) == list(range(len(lengths)))
    work = np.array([loads(lengths, batches) for batches in ranks])
    assert work.mean(0).sum() / work.max(0).sum() > 0.98  # a step lasts as long as its fullest batch


@pytest.mark.parametrize("workers", [0, 1])
def test_as_a_batch_sampler(workers):
    lengths = real_lengths("banking77")[:60]
    examples = [[index] * length for index, length in enumerate(lengths)]
    sampler, twin = TokenBudgetSampler(lengths, 200), TokenBudgetSampler(lengths, 200)
    loader = DataLoader(examples, batch_sampler=sampler, collate_fn=NestedCollator(), num_workers=workers)
    for _ in range(2):
        assert [batch["input_ids"].tolist() for batch in loader] == [[examples[i] for i in batch] for batch in twin]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 11, 4, 12], {}, "example 1 has 11 tokens, more than max_tokens=10.*to 12"),
        ([], {}, "list of integers"),
        ([1.5], {}, "list of integers"),
        ([[1, 2]], {}, "list of integers"),
        ([2, -1], {}, "negative"),
        ([2, 2], {"num_replicas": 2, "rank": 2}, "rank=2"),
        ([2, 2], {"num_replicas": 0}, "num_replicas=0"),
        ([9, 9, 9], {"num_replicas": 2}, "same number of steps"),
    ],
)
def test_bad_input_is_named(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(lengths, 10, **options)
