"""Attention from torch's dense kernels: the CPU path, and the last resort on other devices.

Neighbours of equal length share a call without a copy. Where that would still be many small calls, sequences of
similar length are gathered into blocks first.
"""

from __future__ import annotations

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensor import Layout
from ..tensor.buckets import Buckets
from ..tensor.layout import CPU, per_layout
from .call import CAUSAL, FULL, Call

# What a call costs, counted in elements of the query that could be gathered meanwhile.
CALL_COST = {"cpu": 20_000, "other": 2_000_000}
# Padding a sequence by one token costs one gathered row, and one more for about this many keys that it attends to.
KEYS_PER_ROW = 24
# Queries in a tile. Tiles skip the keys outside a window, and bound the scores that exist at once.
TILE = 128


class Portable:
    def accepts(self, call: Call) -> bool:
        return True

    def __call__(self, call: Call) -> Tensor:
        query, device = call.query, call.query.device
        plan = None
        if call.queries is call.keys and call.queries.count > 2:
            rows_per_call = CALL_COST["cpu" if query.is_cpu else "other"] // (query.shape[1] * query.shape[2])
            plan = _plan_blocks(call.queries, rows_per_call, device)
        if plan is None:
            return _in_place(call)
        buckets, masks = plan
        blocks = zip(buckets.split(query), buckets.split(call.key), buckets.split(call.value), masks)
        return buckets.merge([_attend(call, *block) for block in blocks])


def _in_place(call: Call) -> Tensor:
    pairs = zip(call.queries.length_list(), call.keys.length_list())
    runs = [(len(list(run)), queries, keys) for (queries, keys), run in groupby(pairs)]
    query_rows, key_rows = [count * n for count, n, _ in runs], [count * n for count, _, n in runs]
    parts = zip(runs, call.query.split(query_rows), call.key.split(key_rows), call.value.split(key_rows))
    outputs = [
        _attend(call, q.view(count, m, *q.shape[1:]), k.view(count, n, *k.shape[1:]), v.view(count, n, *v.shape[1:]))
        for (count, m, n), q, k, v in parts
    ]
    return outputs[0].flatten(0, 1) if len(outputs) == 1 else torch.cat([output.flatten(0, 1) for output in outputs])


@per_layout
def _plan_blocks(
    layout: Layout, rows_per_call: int, device: torch.device
) -> tuple[Buckets, list[Tensor | None]] | None:
    """Blocks and the masks of their real keys, or None if running in place is cheaper."""
    lengths = layout.length_list()
    in_place = rows_per_call * sum(1 for _ in groupby(lengths))
    if in_place <= layout.total:
        return None
    groups: list[list[int]] = []
    width, wasted, cost = 0, 0.0, float(layout.total)
    for member in sorted(range(layout.count), key=lengths.__getitem__, reverse=True):
        waste = (width - lengths[member]) * (1 + (width + lengths[member]) / KEYS_PER_ROW)
        if not groups or wasted + waste > rows_per_call:
            groups.append([])
            width, wasted, waste = lengths[member], 0.0, 0.0
            cost += rows_per_call
        groups[-1].append(member)
        wasted, cost = wasted + waste, cost + waste
    if cost >= in_place:
        return None
    members = [torch.tensor(group, device=CPU) for group in groups]
    masks = [torch.arange(lengths[group[0]], device=CPU) < layout.sizes[index] for group, index in zip(groups, members)]
    on_device = [None if mask.all() else mask[:, None, None].to(device, non_blocking=True) for mask in masks]
    return Buckets.plan(layout, members, device), on_device


def _attend(call: Call, query: Tensor, key: Tensor, value: Tensor, real_keys: Tensor | None = None) -> Tensor:
    """Dense attention on (sequences, length, heads, size). `real_keys` is (sequences, 1, 1, length)."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    queries, keys = query.shape[2], key.shape[2]
    band = call.band.within(queries, keys)
    if band.right == 0:
        real_keys = None  # the padding follows every real query
    if call.softcap is None and queries and keys and (band == FULL or (band == CAUSAL and queries == keys)):
        return _kernel(call, query, key, value, real_keys, causal=band == CAUSAL).transpose(1, 2)

    # Queries before the first that reaches a key get zeros.
    shift = keys - queries
    blind = queries if not keys else 0 if band.right is None else min(max(-shift - band.right, 0), queries)
    tiles = [value.new_zeros(len(query), blind, query.shape[1], value.shape[3])]
    for first, tile in zip(range(blind, queries, TILE), query[:, :, blind:].split(TILE, 2)):
        last = first + tile.shape[2]
        low = 0 if band.left is None else max(first + shift - band.left, 0)
        high = keys if band.right is None else min(last + shift + band.right, keys)
        mask = torch.ones(last - first, high - low, dtype=torch.bool, device=query.device)
        if band.left is not None:
            mask.triu_(first + shift - low - band.left)
        if band.right is not None:
            mask.tril_(first + shift - low + band.right)
        if real_keys is not None:  # padded queries keep the whole band, so that none is left without keys
            mask = mask & (real_keys[..., low:high] | ~real_keys[..., first:last].mT)
        tiles.append(_kernel(call, tile, key[:, :, low:high], value[:, :, low:high], mask).transpose(1, 2))
    return torch.cat(tiles, 1)


def _kernel(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and (call.softcap is not None or not query.is_cpu):  # on CUDA, enable_gqa rules out the fast kernels
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    if call.softcap is None:
        return F.scaled_dot_product_attention(
            query, key, value, mask, call.dropout, causal, scale=call.scale, enable_gqa=group > 1
        )
    assert mask is not None
    scores = torch.tanh(query @ key.mT * (call.scale / call.softcap))
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * call.softcap
    weights = scores.masked_fill_(~mask, -torch.inf).softmax(-1).to(value.dtype)
    return F.dropout(weights, call.dropout) @ value
