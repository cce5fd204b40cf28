"""One graph serves every batch, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from hf_nested import NestedTensor, as_nested_tensor, nested_tensor, tensorwise
from tests.tensor.structures import Batch, assert_members, leaves

WEIGHT = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # the comparison retains the graph
        yield


def flattened(outputs):
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    kinds = [(x.shape, isinstance(x, NestedTensor)) for x in outputs]
    parts = (x.tensor if isinstance(x, NestedTensor) else x for x in outputs)
    return kinds, torch.cat([x.flatten() for x in parts] + [torch.zeros(1)])


def check(function, structure="sequences", backend="aot_eager", graphs=1, fullgraph=True):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=fullgraph)
    for seed in range(4):
        batch = Batch(structure, seed)
        inputs = [*leaves(batch.members), WEIGHT]
        results, expected = compiled(batch.nested), function(batch.nested)
        kinds, values = zip(*map(flattened, (results, expected)))
        assert kinds[0] == kinds[1]
        assert_members(*values, inputs)
    assert graphs is None or counter.frame_count == graphs


def block(x):
    hidden = F.layer_norm(x + F.gelu(F.linear(x, WEIGHT)), (4,))
    return (hidden * (hidden @ WEIGHT[0]).softmax(1)[..., None]).sum(1), hidden


def lm_loss(x):
    logits, labels = (x @ WEIGHT)[:, :-1], x.argmax(-1)[:, 1:]
    per_token = F.cross_entropy(logits.view(-1, 4), labels.view(-1), reduction="none")
    return per_token.mean(), per_token.view(x.shape[0], -1).sum(1), F.cross_entropy(logits.mT, labels)


FUNCTIONS = {
    "block": block,
    "lm_loss": lm_loss,
    "flat rows": lambda x: x.view(-1, 4).sin(),
    "reductions": lambda x: (x.mean(1), x.amax(1), x.min(1).values, x.std(1), x.logsumexp(1), (x > 0).any(1), x.sum()),
    "along": lambda x: (x.log_softmax(1), x.cumsum(1), x.sort(1).values, x.topk(2, 1).values, x.flip(1)),
    "padding": lambda x: (x.tensor, x.sin().tensor * x.mask[..., None], x.nested_like(x.to_padded_tensor(1) * 2)),
    "dense operands": lambda x: (x - x.mean(1, keepdim=True), x * x.tensor, x.where(x > 0, WEIGHT[0])),
    "indexing": lambda x: (x[:, 0], x[:, -1], x[:, 1:] - x[:, :-1], x[..., :2], x.gather(1, x.argmax(1, True))),
    "joining": lambda x: (torch.cat([x, x.sin()]), torch.cat([x, x.cos()], 1), torch.cat([x, x.exp()], 2)),
    "heads": lambda x: x.view(*x.shape[:2], 2, 2).transpose(1, 2).softmax(2).transpose(1, 2).flatten(2),
    "from values": lambda x: NestedTensor.from_values(x.values() * 2, x.lengths()),
    "in place": lambda x: (x * 2).add_(x).relu_(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_graph_for_every_batch(name):
    check(FUNCTIONS[name])


@pytest.mark.parametrize("structure", ["left padded", "empty members", "heads", "images", "documents"])
def test_other_structures(structure):
    check(lambda x: (F.linear(x, WEIGHT).tanh(), x.tensor.cos()), structure)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("structure", ["left padded", "empty members", "heads"])
def test_attention(structure, causal):
    check(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=causal), structure)


def test_inductor():
    check(lambda x: (x * x.softmax(1)).sum(1), backend="inductor")


def test_graph_breaks_run_eagerly():
    def function(x):
        tokens = (tensorwise(torch.tril)(x.sin()) @ x.mT @ x).view(-1, 4).cos()
        torch._dynamo.graph_break()
        return as_nested_tensor([x[0], x[1] * 2]).sum(1), tokens.exp().view(len(x), -1, 4)

    check(function, graphs=None, fullgraph=False)


def test_a_leaf_is_trained_and_an_input_changed_in_place():
    leaf = nested_tensor([[1.0, 2.0], [3.0]], requires_grad=True)
    loss = torch.compile(lambda x: x.square().sum(), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        loss(leaf).backward()
    assert leaf.grad.tolist() == [[4, 8], [12]]
    doubled = torch.compile(lambda x: x.mul_(2).tensor, backend="aot_eager", fullgraph=True)(leaf.detach())
    assert (doubled.tolist(), leaf.tolist()) == ([[2, 4], [6, 0]], [[2, 4], [6]])


def test_the_graph_checks_the_lengths():
    add = torch.compile(lambda x, y: (x + y).amax(1), backend="aot_eager", fullgraph=True)
    assert_close(add(nested_tensor([[1, 2], [3]]), nested_tensor([[4, 5], [6]])), torch.tensor([7, 9]))
    with pytest.raises(RuntimeError, match="unequal lengths"):
        add(nested_tensor([[1, 2], [3]]), nested_tensor([[4], [5, 6]]))
    with pytest.raises(RuntimeError, match="empty member"):
        add(nested_tensor([[1, 2], []]), nested_tensor([[4, 5], []]))
