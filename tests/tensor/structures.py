"""Random batches of every structure, and the comparison with a loop over their members."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from hf_nested import NestedTensor, as_nested_tensor

R = None  # a ragged size

# The shape of a member, and how the batch is drawn.
STRUCTURES = {
    "ids": ((R,), {}),
    "sequences": ((R, 4), {}),
    "as many members as features": ((R, 4), {"count": 4}),
    "left padded": ((R, 4), {"left": True}),
    "empty members": ((R, 4), {"shortest": 0}),
    "one member": ((R, 4), {"count": 1}),
    "equal lengths": ((3, 4), {}),
    "one token each": ((1, 4), {}),
    "ragged last": ((3, R), {}),
    "heads": ((2, R, 4), {}),
    "maps": ((R, R), {}),
    "images": ((R, R, 4), {}),
    "regular between ragged": ((R, 2, R), {}),
    "documents": ((R, 4), {"depth": 2}),
    "books": ((R,), {"depth": 3}),
}
WITH_FEATURES = [name for name, (shape, _) in STRUCTURES.items() if shape[-1] == 4]
SEQUENCES = [name for name in WITH_FEATURES if len(STRUCTURES[name][0]) == 2 and name != "documents"]


class Batch:
    """`members` is a list (of lists) of leaf tensors, and `nested` holds them, with their history."""

    def __init__(self, structure, seed=0, dtype=torch.float64):
        self.template, options = STRUCTURES[structure]
        self.rank, self.depth, self.left = len(self.template), options.get("depth", 1), options.get("left", False)
        self.dtype, rng, shortest = dtype, random.Random(f"{structure}{seed}"), options.get("shortest", 2)

        def sizes(count):  # never all equal, and at times the shortest
            drawn = [shortest, 6, *(rng.randint(shortest, 6) for _ in range(count))][:count]
            return rng.sample(drawn, count)

        def draw(depth, count):
            if depth > 1:
                return [draw(depth - 1, n) for n in rng.sample([2, 3, 2], count)]
            return list(zip(*(sizes(count) if size is R else [size] * count for size in self.template)))

        self.shapes = draw(self.depth, options.get("count", rng.choice([2, 3, 5] if self.depth == 1 else [2, 3])))
        self.members, self.nested = self.another()

    def another(self):
        """Other members of the same shapes, and a nested tensor that was built separately."""
        members = each(lambda shape: torch.randn(shape, dtype=self.dtype, requires_grad=True), self.shapes)
        if not self.left:
            return members, as_nested_tensor(members)
        padded = pad_sequence(members, True, torch.nan, "left")
        return members, NestedTensor.from_tensor_mask(padded, ~padded[..., 0].isnan())


def each(function, *trees):
    return [each(function, *items) for items in zip(*trees)] if isinstance(trees[0], list) else function(*trees)


def leaves(tree):
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list) else [tree]


def _pairs(result, expected):
    if isinstance(result, tuple):
        for index, part in enumerate(result):
            yield from _pairs(part, each(lambda parts, index=index: parts[index], expected))
    elif isinstance(expected, list):
        assert len(result) == len(expected)
        for member, wanted in zip(result, expected):
            yield from _pairs(member, wanted)
    else:
        yield result, expected


def assert_members(result, expected, inputs=()):
    """`result` has the members `expected`, and gives the tensors `inputs` the same gradients."""
    losses = [0, 0]
    for actual, wanted in _pairs(result, expected):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if not torch.equal(actual, wanted):
            assert_close(actual, wanted, equal_nan=True)
        if wanted.requires_grad:
            weight = torch.randn_like(wanted)
            losses = [loss + (part * weight).sum() for loss, part in zip(losses, (actual, wanted))]
    if (inputs := leaves(list(inputs))) and torch.is_tensor(losses[1]):
        grads = (torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True) for loss in losses)
        assert_close(*(torch.cat([grad.flatten() for grad in side]) for side in grads), equal_nan=True)
