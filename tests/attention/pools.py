"""Random decoding steps, and their attention one query at a time."""

import random
from dataclasses import dataclass

import torch

from hf_nested.attention import Reads, pooled_attention
from tests.attention.reference import assert_near, attend, exact_noise


@dataclass
class Step:
    """Queries that read `lengths` slots each. Whatever they do not read is a NaN or a wild index."""

    lengths: list
    heads: tuple = (4, 2)
    sizes: tuple = (8, 8)
    softcap: float | None = None
    sinks: bool = False
    bias_rows: int = 0
    consecutive: bool = False

    def __post_init__(self):
        count, (heads, key_heads), width = len(self.lengths), self.heads, max(self.lengths) + 3
        slots = 2 * width  # few enough that queries share them
        rows, firsts = torch.randperm(count + 1)[:count], torch.randint(4, (count,))
        lasts = firsts + torch.tensor(self.lengths)
        table = torch.randint(2**30, (count + 1, width)) * torch.randint(-1, 2, (count + 1, width))
        unread = torch.ones(slots, dtype=torch.bool)
        for row, first, length in zip(rows, firsts, self.lengths):
            chosen = torch.arange(2, 2 + length) if self.consecutive else 1 + torch.randperm(slots - 1)[:length]
            table[row, first : first + length], unread[chosen] = chosen, False
        self.indices = [tensor.int() for tensor in (table, rows, firsts, lasts)]
        self.tensors = {"query": exact_noise(count, heads, self.sizes[0])}
        for name, size in zip(("keys", "values"), self.sizes):
            self.tensors[name] = exact_noise(slots, key_heads, size).masked_fill(unread[:, None, None], torch.nan)
        self.tensors |= {"sinks": exact_noise(heads)} if self.sinks else {}
        self.tensors |= {"bias": exact_noise(heads, self.bias_rows, width)} if self.bias_rows else {}

    @classmethod
    def random(cls, seed, most=20):
        rng = random.Random(seed)
        longest = rng.choice([3, 20, 150])
        lengths = [rng.randint(0, longest) for _ in range(rng.choice([1, 3, most]))]
        return cls(
            lengths,
            heads=rng.choice([(2, 2), (4, 2), (3, 1)]),
            sizes=rng.choice([(8, 8), (20, 20), (24, 6)]),
            softcap=rng.choice([None, 1.5]),
            sinks=rng.random() < 0.4,
            bias_rows=rng.choice([0, 0, 1, len(lengths)]),
            consecutive=rng.random() < 0.4,
        )

    def ours(self, dtype=torch.float32, device="cpu", reads=None):
        tensors = {name: tensor.to(device, dtype) for name, tensor in self.tensors.items()}
        reads = reads or Reads(*(index.to(device) for index in self.indices))
        return pooled_attention(reads=reads, scale=0.2, softcap=self.softcap, **tensors)

    def looped(self):
        query, keys, values, sinks, bias = (
            self.tensors[name].double() if name in self.tensors else None
            for name in ("query", "keys", "values", "sinks", "bias")
        )
        table, *ranges = self.indices
        outputs = []
        for i, (row, first, last) in enumerate(zip(*ranges)):
            slots = table[row, first:last]
            own = None if bias is None else bias[:, i % self.bias_rows, None, first:last]
            options = {"scale": 0.2, "softcap": self.softcap, "sinks": sinks, "bias": own}
            outputs.append(attend(query[i, None], keys[slots], values[slots], **options))
        return torch.cat(outputs)

    def check(self, dtype=torch.float32, device="cpu", reads=None):
        assert_near(self.ours(dtype, device, reads), self.looped(), dtype, self)
