"""Making a nested tensor, looking at it, and the errors on the way."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from hf_nested import NestedTensor, as_nested_tensor, nested_tensor, tensorwise, to_padded_tensor
from tests.tensor.structures import STRUCTURES, Batch, assert_members, each

ROWS = [[1, 2, 3], [4], [5, 6]]


@pytest.mark.parametrize(
    "make",
    [
        nested_tensor,
        as_nested_tensor,
        NestedTensor,
        lambda rows: NestedTensor(*rows),
        lambda rows: NestedTensor(*map(torch.tensor, rows)),
        lambda rows: NestedTensor(torch.tensor(row) for row in rows),
        lambda rows: nested_tensor([np.array(row) for row in rows]),
        lambda rows: nested_tensor((rows[0], torch.tensor(rows[1]), tuple(rows[2]))),
        lambda rows: nested_tensor(nested_tensor(rows)),
        lambda rows: NestedTensor.from_values(torch.arange(1, 7), [3, 1, 2]),
    ],
)
def test_ways_to_make_one(make):
    nested = make(ROWS)
    assert (nested.tolist(), nested.dtype) == (ROWS, torch.int64)
    assert (nested.shape, nested.size(), nested.size(-1), nested.dim(), len(nested)) == ((3, 3), (3, 3), 3, 2, 3)
    assert (nested.member_sizes().tolist(), nested.ragged_dims, nested.numel()) == ([[3], [1], [2]], (1,), 6)


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        ([], (0, 0)),
        ([[], []], (2, 0)),
        ([[], [1.5]], (2, 1)),
        ([[True], [False, True]], (2, 2)),
        ([[[1, 2], [3, 4]], []], (2, 2, 2)),
        ([[[1, 2], [3]], [[4, 5, 6]]], (2, 2, 3)),
        ([[[], [1]], [], [[2, 3]]], (3, 2, 2)),
        ([[[[1], [2, 3]], [[4]]], [[[5, 6, 7]]]], (2, 2, 2, 3)),
    ],
)
def test_lists_of_any_depth_in_one_buffer(data, shape):
    nested = nested_tensor(data)
    assert (nested.tolist(), nested.shape, nested.tensor.shape) == (data, shape, shape)
    assert nested.values().flatten().tolist() == torch.utils._pytree.tree_leaves(data)
    assert "NestedTensor" in repr(nested)


def test_nested_tensor_copies_and_as_nested_tensor_keeps_history():
    member = torch.ones(1, 2, requires_grad=True)
    for data in ([member], member, as_nested_tensor([member])):
        copy = nested_tensor(data)
        assert not copy.requires_grad
        assert copy.zero_().sum() == 0 and member.sum() == 2
    as_nested_tensor([member, member], dtype=torch.float64).sum().backward()
    assert member.grad.tolist() == [[2, 2]]
    made = nested_tensor(ROWS, dtype=torch.float16, device="meta", requires_grad=True)
    assert (made.dtype, made.device.type, made.requires_grad, made.is_leaf) == (torch.float16, "meta", True, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize(
    "odd", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x[:0], lambda x: x[:, :1], torch.conj]
)
def test_many_members_with_an_odd_one(dtype, odd):
    members = [
        (torch.randn(n % 5 + 1, 3, dtype=torch.complex64 if dtype.is_complex else None) * 3).to(dtype)
        for n in range(40)
    ]
    members[7] = odd(members[7])
    assert_members(nested_tensor(members), members)


def test_one_of_many_members_keeps_its_history():
    members = [torch.randn(n, requires_grad=n == 7) for n in range(40)]
    assert_members(as_nested_tensor(members), members, [members[7]])


def test_tensors_of_one_element_are_not_taken_for_numbers():
    one = torch.ones(1, requires_grad=True)
    for data in ([[[one], [one]], [[one], [one]]], [[one[0], one[0]], [one[0]]]):
        assert_members(as_nested_tensor(data), data, [one])


def test_conversions_that_share_memory():
    values = torch.randn(6, 2, requires_grad=True)
    nested = NestedTensor.from_values(values, torch.tensor([2, 0, 4]))
    jagged = nested.to_jagged()
    back = as_nested_tensor(jagged)
    assert {x.values().data_ptr() for x in (nested, jagged, back)} == {values.data_ptr()}
    assert_members(back, list(values.split([2, 0, 4])), [values])
    assert_members(NestedTensor.from_jagged(jagged.transpose(1, 2)), [x.T for x in values.split([2, 0, 4])], [values])
    assert nested.mT.to_jagged().unbind()[2].shape == (2, 4)


def test_members_are_views():
    nested = nested_tensor([[[1, 2], [3]], [[4]]])
    nested.unbind()[0].unbind()[1].add_(10)
    nested[1][0].zero_()
    nested[:1].mul_(2)
    assert nested.tolist() == [[[2, 4], [26]], [[0]]]


@pytest.mark.parametrize("structure", STRUCTURES)
def test_padding_and_back(structure):
    batch = Batch(structure)
    nested = batch.nested
    expected = torch.full(nested.shape, -1.0, dtype=torch.float64)

    def fill(target, member):
        if isinstance(member, list):
            return [fill(target[index], entry) for index, entry in enumerate(member)]
        start = len(target) - len(member) if batch.left else 0
        target[(slice(start, start + len(member)), *map(slice, member.shape[1:]))] = member

    fill(expected, batch.members)
    assert_members(nested.to_padded_tensor(-1), expected, batch.members)
    assert torch.equal(nested.mask, (expected != -1).view(*nested.mask.shape, -1).all(-1))
    assert_members(nested.nested_like(expected * 2), each(lambda x: x * 2, batch.members), batch.members)
    larger = to_padded_tensor(nested, -1, [size + 1 for size in nested.shape], side="right")
    assert torch.equal(larger[tuple(map(slice, nested.shape))], nested.to_padded_tensor(-1, side="right"))
    assert (larger != -1).sum() == nested.numel()
    if batch.depth == 1:
        assert_members(NestedTensor.from_tensor_mask(expected, nested.mask), batch.members, batch.members)


def test_a_left_padded_origin_is_remembered():
    padded = pad_sequence(list(map(torch.tensor, ROWS)), True, 0, "left")
    nested = NestedTensor.from_tensor_mask(padded, (padded > 0).long())
    assert nested.tolist() == nested.nested_like(padded).tolist() == ROWS
    assert nested.nested_like(F.pad(padded, (2, 0))).tolist() == ROWS
    assert torch.equal((nested + padded).tensor, 2 * padded)
    assert torch.equal(nested[1:, 1:].tensor, torch.tensor([[0, 0], [0, 6]]))
    assert (nested[:, 0].tolist(), nested[:, -1].tolist()) == ([1, 4, 5], [3, 4, 6])
    assert torch.equal(nested, nested_tensor(ROWS))
    assert torch.equal(nested_tensor(ROWS).to_padded_tensor(side="left"), padded)


def test_options_shape_tensor_and_mask():
    options = {"padding_value": -1, "mask_value": True, "batch_first": False}
    nested = nested_tensor([[1, 2, 3], [4]], **options)
    assert nested.tensor.tolist() == [[1, 4], [2, -1], [3, -1]]
    assert nested.mask.tolist() == [[False, False], [False, True], [False, True]]
    assert torch.equal(NestedTensor.from_tensor_mask(nested.tensor, nested.mask, **options), nested)
    assert torch.equal(nested.nested_like(nested.tensor), nested)
    nested.padding_value = 9
    assert nested.tensor[-1, -1] == 9


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 + x.sin(),
        lambda x: x.to(torch.float32).detach(),
        lambda x: F.linear(x, x[0]),
        lambda x: x.softmax(1).sort(1).values.sum(2),
        lambda x: x[1:][[0]][:, 1:],
        lambda x: torch.cat([torch.cat([x, x])] * 2, 1),
        lambda x: torch.stack([x, x]).sum(2),
        lambda x: x @ x.mT,
        lambda x: F.pad(x, (0, 0, 1, 1)),
        lambda x: x.view(-1, 4).view(len(x), -1, 4),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        tensorwise(torch.tril),
        as_nested_tensor,
    ],
)
def test_options_survive(function):
    nested = as_nested_tensor(Batch("sequences").members, padding_value=-3, mask_value=True, batch_first=False)
    assert function(nested).options == (-3, True, False)


@pytest.mark.parametrize("features", [3, 5])
def test_a_reduction_that_leaves_nothing_ragged_is_dense(features):
    members = [torch.randn(features, length) for length in (2, 1, 3)]
    nested = nested_tensor(members)
    mean = nested.mean(2, keepdim=True)
    assert (type(mean), mean.shape, nested.ragged_dims) == (torch.Tensor, (3, features, 1), (2,))
    assert_close(mean, torch.stack([member.mean(1, keepdim=True) for member in members]))
    assert_members(nested.sum(2, keepdim=True) / nested_tensor([[2], [1], [3]]), list(mean))


def test_what_is_dense_and_what_stays_nested():
    for structure in ("sequences", "equal lengths", "one member", "one token each"):
        nested = Batch(structure).nested
        assert {type(x) for x in (nested[0], nested[:, 0], nested[:, -1], nested.sum(1))} == {torch.Tensor}
        assert {type(x) for x in (nested[:1], nested[[0]], nested[:, 1:], nested.sum(2))} == {NestedTensor}
    assert type(Batch("images").nested.mean((1, 2))) is torch.Tensor
    assert type(Batch("documents").nested.mean(2).mean(1)) is torch.Tensor


def test_a_nested_operand_of_lower_rank_aligns_on_the_batch():
    members = [torch.randn(length, 3) for length in (3, 1, 2)]
    scales = [torch.randn(3) for _ in members]
    nested = nested_tensor(members)
    assert_members(nested * nested_tensor(scales), each(torch.mul, members, scales))
    assert_members(nested.clone().mul_(nested_tensor(scales)), each(torch.mul, members, scales))
    with pytest.raises(ValueError, match=r"\(3, 3\), \(1, 3\), \(2, 3\).* \(3,\), \(1,\), \(2,\)"):
        nested * nested.sum(2)


def test_tensorwise():
    @tensorwise()
    def function(a, b):
        assert type(a) is type(b) is torch.Tensor
        return a + 1 + b

    assert function(torch.tensor([1, 2]), nested_tensor([[7, 8], [5, 6]])).tolist() == [[9, 11], [7, 9]]
    assert function(torch.tensor([1]), b=torch.tensor([2])).tolist() == [4]
    batch = Batch("books")
    assert_members(function(batch.nested, b=batch.nested), each(lambda x: 2 * x + 1, batch.members), batch.members)
    results = tensorwise(lambda x: {"median": x.median(), "steps": x.diff(), "size": len(x)})(nested_tensor(ROWS))
    assert [x.tolist() for x in results.values()] == [[2, 4, 5], [[1, 1], [], [1]], [3, 1, 2]]


def test_repr():
    text = repr(nested_tensor([[1, 2], [3]]))
    assert text == "NestedTensor([\n  tensor([1, 2]),\n  tensor([3]),\n], shape=(2, 2))"
    assert len(repr(nested_tensor([[1]] * 1000)).splitlines()) == 8


def test_a_hundred_thousand_members_take_no_loop():
    def calls(count):
        nested = NestedTensor.from_values(torch.randn(count * 2), [1, 3] * (count // 2))
        with torch.profiler.profile() as profile:
            for name in ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "std", "logsumexp"):
                getattr(nested, name)(1)
            for name in ("all", "any", "softmax", "log_softmax", "cumsum", "sort"):
                getattr(nested, name)(1)
            nested.topk(1), nested[:, 1:], nested[:, -1], nested.nested_like(nested.tensor)
        return sum(event.cpu_parent is None for event in profile.events())

    assert calls(100_000) == calls(10_000)


ERRORS = {
    r"one rank.* \(2,\), \(2, 2\)": lambda x: nested_tensor([torch.ones(2), torch.ones(2, 2)]),
    r"one rank.* \(1, 2\), \(0,\)": lambda x: nested_tensor([torch.ones(2, 2), torch.ones(0), torch.ones(1, 2)]),
    "one rank, of 1 or more": lambda x: nested_tensor([torch.tensor(1), torch.tensor(2)]),
    "share a dtype.*float32.*int64": lambda x: nested_tensor([torch.ones(2), torch.arange(2)]),
    "share a device": lambda x: nested_tensor([torch.ones(2), torch.ones(2, device="meta")]),
    "nested equally deep": lambda x: nested_tensor([[1, 2], [[3]]]),
    "'ab' is neither": lambda x: nested_tensor(["ab"]),
    "add up to 4.* shape .3,": lambda x: NestedTensor.from_values(torch.ones(3), [2, 2]),
    "none negative": lambda x: NestedTensor.from_values(torch.ones(3), [4, -1]),
    "hole": lambda x: NestedTensor.from_tensor_mask(torch.ones(1, 3), torch.tensor([[1, 0, 1]])),
    "from_tensor_mask.*do not match": lambda x: NestedTensor.from_tensor_mask(torch.ones(2, 3), torch.ones(1, 3)),
    "nested_like.*do not match": lambda x: x.nested_like(torch.ones(2, 3)),
    "cannot hold": lambda x: x.to_padded_tensor(0, (3, 2)),
    "'left' or 'right'": lambda x: x.to_padded_tensor(side="up"),
    r"\(3,\), \(1,\), \(2,\).*\(2,\), \(1,\), \(3,\) do not": lambda x: x + x[[2, 1, 0]],
    r"\(3, 3\).*\(2, 3\).*do not match": lambda x: x + x[:2],
    r"\(3, 3\).*\(1, 3\).*do not match": lambda x: x * x[:1],
    r"dense tensor of shape \(2, 3\)": lambda x: x + torch.ones(2, 3),
    r"dense tensor of shape \(3, 4\)": lambda x: x + torch.ones(3, 4),
    "cat.*do not match": lambda x: torch.cat([x, x[:2]], 1),
    "tensorwise.*do not match": lambda x: tensorwise(torch.add)(x, x[:2]),
    r"\(3,\), \(1,\) and .* \(1,\), \(2,\) do not match": lambda x: x.clone().__setitem__(slice(2), x[1:]),
    "not support fft_fft.*tensorwise.*values.*tensor and .mask": torch.fft.fft,
    "not support T": lambda x: x.T,
    "sum across the batch": lambda x: x.sum(0),
    "softmax across the batch": lambda x: x.softmax(0),
    "moves the batch": lambda x: x.transpose(0, 1),
    "cuts across": lambda x: x.unsqueeze(2).expand(-1, -1, 2).reshape(2, 9),
    "in place on a dense": lambda x: torch.zeros(3, 3).add_(x),
    "amax of an empty member": lambda x: x[:, 1:].amax(1),
    "cannot take 2": lambda x: x.topk(2),
    "out of range for its member": lambda x: x[:, 1],
    "position is out of range": lambda x: x.gather(1, torch.tensor([[0], [1], [0]])),
    "out of range for 3 members": lambda x: x[3],
    "single boolean": lambda x: x[True],
    "torch.func": lambda x: torch.func.grad(lambda values: x.with_values(values).sum())(x.values()),
    "too many indices": lambda x: x[0, 0, 0],
    "linear over a ragged dimension": lambda x: F.linear(x, torch.ones(2, 3)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((ValueError, TypeError, IndexError, NotImplementedError), match=message):
        ERRORS[message](nested_tensor(ROWS, dtype=torch.float32))


def test_jagged_offsets_that_decrease_are_refused():
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(6, 2), torch.tensor([0, 100, 6]))
    with pytest.raises(ValueError, match="must not decrease"):
        NestedTensor.from_jagged(jagged)
