"""`pooled_attention` on torch's kernels, against a loop over the queries."""

import pytest
import torch

from hf_nested.attention import Reads, pooled_attention
from tests.attention.pools import Step
from tests.attention.reference import assert_near


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_random_steps(dtype):
    for seed in range(50):
        Step.random(seed).check(dtype)


def test_one_reads_serves_every_layer():
    step = Step([5, 90, 0, 300, 7])
    reads = Reads(*step.indices)
    with torch.inference_mode():
        step.check(reads=reads)
    step.tensors["keys"] *= -1
    step.check(reads=reads)
    assert len(reads.memo) == 1
    step.tensors["query"] = step.tensors["query"][:, :2]
    step.check(reads=reads)


def test_a_nan_stays_with_its_query():
    step = Step([5, 9, 7, 300])
    clean = step.ours()
    step.tensors["query"][1] = torch.nan
    assert torch.equal(step.ours()[[0, 2, 3]], clean[[0, 2, 3]])


def test_gradients_are_not_lost():
    step = Step([5, 90, 300], sinks=True, bias_rows=1)
    for tensor in step.tensors.values():
        tensor.requires_grad_()
        (ours,), (truth,) = (torch.autograd.grad(output.sum(), tensor) for output in (step.ours(), step.looped()))
        assert_near(ours, truth.double(), torch.float32, step)
        tensor.requires_grad_(False)


@pytest.mark.parametrize(("lengths", "consecutive"), [([700], True), ([300, 200, 40, 500], False)])
def test_keys_are_read_where_they_lie(lengths, consecutive):
    step = Step(lengths, consecutive=consecutive)
    with torch.profiler.profile(record_shapes=True) as profile:
        step.ours()
    readers = {event.name for event in profile.events() if list(step.tensors["keys"].shape) in event.input_shapes}
    assert readers and not readers & {"aten::index_select", "aten::index", "aten::clone"}


def test_other_devices_are_never_waited_for():
    step = Step([5, 0, 9], softcap=2.0, sinks=True, bias_rows=3)
    assert step.ours(device="meta").shape == (3, 4, 8)


def test_nothing_to_read():
    reads = Reads(torch.zeros(1, 0, dtype=torch.int32), *torch.zeros(3, 2, dtype=torch.int32))
    output = pooled_attention(torch.ones(2, 4, 8), torch.ones(0, 2, 8), torch.ones(0, 2, 6), reads, scale=1.0)
    assert torch.equal(output, torch.zeros(2, 4, 6))


@pytest.mark.parametrize("slot", [-1, 10**6])
def test_a_slot_outside_the_pool_raises(slot):
    step = Step([5, 9])
    table, rows, firsts, _ = step.indices
    table[rows[0], firsts[0]] = slot
    with pytest.raises(IndexError, match="slots"):
        step.ours()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda tensor: tensor[:1], "shapes"),
        ("query", lambda tensor: tensor[:, :3], "shapes"),
        ("values", lambda tensor: tensor[1:], "shapes"),
        ("values", lambda tensor: tensor[..., ::2], "contiguous"),
        ("sinks", lambda tensor: tensor[1:], "sinks"),
        ("bias", lambda tensor: tensor[:, :2], "bias"),
    ],
)
def test_bad_input_is_named(name, change, message):
    step = Step([5, 9, 2], sinks=True, bias_rows=3)
    step.tensors[name] = change(step.tensors[name])
    with pytest.raises(ValueError, match=message):
        step.ours()


def test_bad_reads_are_named():
    table, rows, firsts, lasts = Step([5, 9]).indices
    with pytest.raises(ValueError, match="int32"):
        Reads(table.long(), rows, firsts, lasts)
    with pytest.raises(ValueError, match="queries"):
        Reads(table, rows, firsts[:1], lasts)


@pytest.mark.parametrize("lengths", [[900, 900, 900], [801, 2000, 810, 1300, 805]])
def test_a_common_prefix_is_attended_to_once(lengths):
    query, keys, values = (torch.randn(size, heads, 8) for size, heads in ((len(lengths), 6), (9000, 2), (9000, 2)))
    table, rows, lasts = torch.randint(9000, (len(lengths), 2000)), torch.randperm(len(lengths)), torch.tensor(lengths)
    table[:, :800] = table[0, :800]
    reads = Reads(*(index.int() for index in (table, rows, 0 * lasts, lasts)))
    output = pooled_attention(query, keys, values, reads, scale=0.7)
    assert len(reads.stem[0]) == 800
    for ours, own, row, last in zip(output, query, rows, lasts):
        key, value = (pool[table[row, :last]].repeat_interleave(3, 1) for pool in (keys, values))
        expected = torch.einsum("kh,khd->hd", ((key * own).sum(-1) * 0.7).softmax(0), value)
        torch.testing.assert_close(ours, expected)
