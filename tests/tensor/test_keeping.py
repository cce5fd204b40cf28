"""Saving, copying, sending to other processes, and autograd's machinery."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from hf_nested import NestedTensor, PNTensor, nested_tensor
from hf_nested.tensor import storage
from tests.tensor.structures import STRUCTURES, Batch, assert_members, each


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: torch.load(io.BytesIO(saved(x)))]
)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_copies(structure, duplicate):
    nested = Batch(structure).nested.detach().requires_grad_()
    nested.padding_value = 7
    twin = duplicate(nested)
    assert torch.equal(twin.tensor, nested.tensor) and torch.equal(twin, nested)
    assert (twin.requires_grad, twin.ragged_dims) == (True, nested.ragged_dims)
    assert twin.values().data_ptr() != nested.values().data_ptr()


def test_format_1_opens_for_ever():
    """Never write this file again: it stands for the files that users have."""
    stored = torch.load(Path(__file__).with_name("format-1.pt"))
    assert stored["left"].tensor.tolist() == [[1, 2, 3], [-100, -100, 4]]
    assert stored["documents"].tolist() == [[[1, 2], []], [[3]]]
    assert stored["maps"].tolist() == [[[1.0, 2.0], [3.0, 4.0]], [[5.0]]]
    assert stored["maps"].requires_grad
    assert stored["channels"].tolist() == [[[1, 2], [3, 4]], [[5], [6]]]
    assert stored["channels"].options == (0, True, False)
    assert stored["choices"].sum(-1).tolist() == [[1, 5]] and stored["choices"].ragged_dims == (2,)


def test_the_stored_form_is_small():
    nested = nested_tensor([torch.ones(10_000), torch.ones(2)])
    nested.tensor, nested.sum(1)  # index maps are not stored
    assert len(saved(nested)) < nested.nbytes + 2500
    assert len(saved(nested[1:])) < 2500


def test_newer_and_damaged_files_are_refused():
    stored = storage.store(nested_tensor([[1, 2], [3]]))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        storage.restore(stored | {"format": 2})
    with pytest.raises(ValueError, match="damaged"):
        storage.restore(stored | {"values": torch.ones(2)})
    with pytest.raises(ValueError, match="damaged"):
        storage.restore(stored | {"levels": [stored["levels"][0] | {"sizes": [4, -1]}]})


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_default_collation_nests_marked_tensors(context):
    rows = [[1, 2, 3], [4], [5, 6]]
    dataset = [{"ids": PNTensor(row), "label": len(row)} for row in rows]
    first, last = DataLoader(dataset, batch_size=2, num_workers=int(bool(context)), multiprocessing_context=context)
    assert type(first["ids"]) is NestedTensor and first["label"].tolist() == [3, 1]
    assert first["ids"].tolist() + last["ids"].tolist() == rows
    assert first["ids"].is_shared() == bool(context)


def test_a_marked_tensor_looks_like_a_batch_member():
    marked = PNTensor([1, 2])
    assert (type(marked.tensor), marked.tensor.tolist(), marked.mask.tolist()) == (torch.Tensor, [1, 2], [True, True])
    assert type(copy.deepcopy(marked)) is type(torch.load(io.BytesIO(saved(marked)))) is type(marked + 1) is PNTensor


def test_data_parallel_is_refused_with_the_way_round():
    nested = nested_tensor([[1, 2], [3]])
    with pytest.raises(NotImplementedError, match="accelerate launch"), torch._C.DisableTorchFunctionSubclass():
        torch.chunk(nested, 2)  # as scatter's C++ calls it


def test_shared_memory():
    nested = nested_tensor([[1, 2], [3]])
    assert not nested.is_shared() and nested.share_memory_() is nested and nested.is_shared()


def test_pinning_pins_the_buffer():
    pinned = []

    class Pinning(torch.overrides.TorchFunctionMode):  # stands in for an accelerator
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.Tensor.pin_memory:
                return func(*args, **(kwargs or {}))
            pinned.append(args[0].clone())
            return pinned[-1]

    with Pinning():
        nested = nested_tensor([[1, 2], [3]], pin_memory=True)
        (batch,) = torch.utils.data._utils.pin_memory.pin_memory([nested])
    assert nested.values() is pinned[0] and batch.values() is pinned[1] and batch.tolist() == [[1, 2], [3]]


@pytest.mark.cuda
def test_pinned_transfer():
    nested = nested_tensor([[1, 2], [3]], pin_memory=True)
    assert nested.is_pinned() and nested.to("cuda", non_blocking=True).tensor.tolist() == [[1, 2], [3, 0]]


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


@pytest.mark.parametrize(
    "triple",
    [
        Triple.apply,
        lambda x: Triple.apply(x) - Triple.apply(Triple.apply(x)) / 3 + x * 3,
        lambda x: checkpoint(lambda y: y * 3, x, use_reentrant=True),
        lambda x: checkpoint(lambda y: y * 3, x, use_reentrant=False),
    ],
)
def test_gradients_pass_through_code_that_only_sees_the_wrapper(triple):
    leaf = nested_tensor([[1.0, 2.0], [3.0]], requires_grad=True)
    for step in (1, 2):
        triple(leaf).square().sum().backward()
        triple(leaf + 0).sum().backward()
        assert leaf.grad.tolist() == [[21 * step, 39 * step], [57 * step]]


def test_a_change_behind_the_back_of_autograd_raises():
    nested = nested_tensor([[1.0, 2.0], [3.0]], requires_grad=True) + 0
    nested[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        Triple.apply(nested).sum().backward()


def test_hooks_and_explicit_gradients():
    batch, seen = Batch("images"), []
    doubled = batch.nested * 2
    doubled.register_hook(seen.append)
    (grad,) = torch.autograd.grad(doubled, batch.nested, grad_outputs=batch.nested.detach())
    assert_members(grad, each(lambda x: x.detach() * 2, batch.members))
    assert torch.equal(seen[0], batch.nested)


def test_a_batch_can_be_evaluated_and_then_trained_on():
    values = torch.randn(5, 2, requires_grad=True)
    nested = NestedTensor.from_values(values, [2, 3])
    with torch.inference_mode():
        nested.tensor, nested.amax(1), nested.cumsum(1)
    (nested.tensor.sum() + nested.amax(1).sum() + nested.cumsum(1)[:, 0].sum()).backward()
    assert values.grad.sum() == 10 + 4 + 4
