"""Attention one sequence at a time, written plainly, and random problems to compare it on."""

import random
from dataclasses import dataclass, field

import torch

from hf_nested.attention import FULL, Band, varlen_attention
from hf_nested.tensor import Layout


def exact_noise(*shape):
    """Numbers that every dtype holds exactly."""
    return (torch.randn(shape) * 32).round() / 32


def assert_near(actual, truth, dtype, what, slack=1):
    """Within a few roundings of `dtype`."""
    assert actual.dtype == dtype
    largest = float(truth.detach().abs().max()) if truth.numel() else 0
    atol = (16 if dtype.itemsize > 2 else 4) * torch.finfo(dtype).eps * slack * max(largest, 2)
    torch.testing.assert_close(actual.double().cpu(), truth, rtol=0, atol=atol, msg=lambda text: f"{what}: {text}")


def visible(queries, keys, band):
    position, column = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    seen = torch.ones(queries, keys, dtype=torch.bool)
    if band.left is not None:
        seen &= column >= position - band.left
    if band.right is not None:
        seen &= column <= position + band.right
    if band.chunk is not None:
        seen &= column // band.chunk == position // band.chunk
    return seen


def attend(query, key, value, band=FULL, scale=None, softcap=None, sinks=None, bias=None):
    """One sequence, (length, heads, size)."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias[:, : len(query), : len(key)]
    weights = scores.exp() * visible(len(query), len(key), band)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total.where(total != 0, 1), value)


@dataclass
class Problem:
    queries: list
    keys: list | None = None
    band: Band = FULL
    heads: tuple = (4, 2)
    sizes: tuple = (8, 8)
    softcap: float | None = None
    sinks: bool = False
    bias: bool = False
    tensors: dict = field(init=False, repr=False)

    def __post_init__(self):
        keys, (heads, key_heads) = self.keys or self.queries, self.heads
        shapes = {
            "query": (sum(self.queries), heads, self.sizes[0]),
            "key": (sum(keys), key_heads, self.sizes[0]),
            "value": (sum(keys), key_heads, self.sizes[1]),
        }
        shapes |= {"sinks": (heads,)} if self.sinks else {}
        shapes |= {"bias": (heads, max(self.queries) + 1, max(keys) + 2)} if self.bias else {}
        self.tensors = {name: exact_noise(*shape) for name, shape in shapes.items()}

    @classmethod
    def random(cls, seed, shortest=0, **fixed):
        rng = random.Random(seed)
        count, longest = rng.choice([(1, 9), (3, 5), (24, 3), (24, 12), (4, 40)])
        queries = [rng.randint(shortest, longest) for _ in range(count)]
        more, other = [n + rng.randint(0, longest) for n in queries], [rng.randint(shortest, longest) for _ in queries]
        bias = fixed.get("bias", rng.random() < 0.3)
        chunk = None if bias else rng.choice([None, None, 1, 4])
        options = {
            "keys": rng.choice([None, None, more, other]),
            "band": Band(rng.choice([None, None, 0, 2, 7]), rng.choice([None, 0, 0, 3]), chunk),
            "heads": rng.choice([(2, 2), (4, 2), (3, 1)]),
            "sizes": rng.choice([(8, 8), (12, 12), (8, 4)]),
            "softcap": rng.choice([None, None, 1.5]),
            "sinks": rng.random() < 0.3,
            "bias": bias,
        }
        return cls(queries, **options | fixed)

    def ours(self, query, key, value, **options):
        layouts = Layout.of(self.queries), self.keys and Layout.of(self.keys)
        return varlen_attention(query, key, value, *layouts, band=self.band, scale=0.3, softcap=self.softcap, **options)

    def looped(self, query, key, value, **options):
        keys = self.keys or self.queries
        sequences = zip(query.split(self.queries), key.split(keys), value.split(keys))
        return torch.cat([attend(*sequence, self.band, 0.3, self.softcap, **options) for sequence in sequences])

    def check(self, dtype=torch.float32, device="cpu", backward=True, **options):
        """Compare the output and every gradient with the loop's in fp64."""
        ours = self._results(self.ours, dtype, device, backward, **options)
        expected = self._results(self.looped, torch.float64, "cpu", backward)
        for name, truth in expected.items():
            # The gradient of a sink is a sum over all queries, of terms that mostly cancel.
            assert_near(ours[name], truth, dtype, (name, self), slack=4 if name == "sinks" else 1)

    def _results(self, function, dtype, device, backward, **options):
        inputs = {name: t.to(device, dtype, copy=True).requires_grad_(backward) for name, t in self.tensors.items()}
        output = function(**inputs, **options)
        if not backward:
            return {"output": output}
        upstream = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(0)) / 8
        grads = torch.autograd.grad(output, list(inputs.values()), upstream.to(output), materialize_grads=True)
        return {"output": output.detach(), **dict(zip(inputs, grads))}
