"""Attention of single queries over keys that lie anywhere in a pool, as a KV cache needs it to decode."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import decode
from .call import needs_gradient
from .dense import bias_dtype, dense_attention, softmax
from .reads import Group, Reads, Route


def pooled_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    reads: Reads,
    *,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention of each query over the slots that `reads` gives it.

    Args:
        query: (queries, heads, size).
        keys, values: (slots, key heads, size), contiguous and of one dtype. Slots that are not read may hold anything.
        softcap, sinks: as in `varlen_attention`.
        bias: (heads, queries or 1, columns), added to the scores by their column in the table. It covers `lasts`.

    Returns:
        (queries, heads, value size), in the pools' dtype. A query that reads nothing gets zeros.
    """
    _check(query, keys, values, reads, sinks, bias)
    count, heads, size = query.shape
    if not (count and keys.shape[0] and reads.table.numel()):
        return values.new_zeros(count, heads, values.shape[2])
    if query.dtype != keys.dtype:
        query = query.to(keys.dtype)
    training = needs_gradient(query, keys, values, sinks, bias)
    if decode.supports(keys) and decode.supports(values) and not training:
        indices = reads.table, reads.rows, reads.firsts, reads.lasts
        return decode.attend(query, keys, values, *indices, scale, softcap, sinks, bias)

    sparse = keys.is_cpu and keys.element_size() > 2 and not training  # the sampled product has no half precision
    if sparse and count > 1 and softcap is sinks is bias is None and size == values.shape[2] and reads.stem is not None:
        return _after_stem(query, keys, values, *reads.stem, scale)

    route = reads.route(heads, keys)
    # The heads that share a key head become the rows of one attention head.
    query = query.reshape(count, keys.shape[1], -1, size)
    sinks = None if sinks is None else sinks.reshape(keys.shape[1], -1, 1)
    masks = [group.mask if bias is None else _biased(bias, route, group, query) for group in route.groups]
    if route.order is not None:
        query = query.index_select(0, route.order)
    if route.run is not None:
        key, value = keys[None, route.run].transpose(1, 2), values[None, route.run].transpose(1, 2)
        output = dense_attention(query, key, value, masks[0], scale, softcap or None, sinks)
    elif sparse:
        scores = _scores(query, keys, route, scale)
        weights = [softmax(own, mask, softcap or None, sinks) for own, mask in zip(scores, masks)]
        output = _weighted(values, route, weights)
    else:
        output = _gathered(query, keys, values, route, masks, scale, softcap or None, sinks)
    output = output.reshape(count, heads, -1)
    if route.inverse is not None:
        output = output.index_select(0, route.inverse)
    return output if route.empty is None else output.masked_fill(route.empty, 0)


def _check(
    query: Tensor, keys: Tensor, values: Tensor, reads: Reads, sinks: Tensor | None, bias: Tensor | None
) -> None:
    count, heads, size = query.shape
    slots, key_heads, key_size = keys.shape
    if values.shape[:2] != (slots, key_heads) or heads % key_heads or size != key_size or count != reads.rows.shape[0]:
        shapes = [tuple(tensor.shape) for tensor in (query, keys, values, reads.rows)]
        raise ValueError(f"the shapes of the query, keys, values and reads do not fit: {shapes}")
    if keys.dtype != values.dtype or not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError(f"the pools must be contiguous and of one dtype, got {keys.dtype} and {values.dtype}")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks of shape {tuple(sinks.shape)} do not fit {heads} heads")
    if bias is not None and (bias.dim() != 3 or bias.shape[:2] not in ((heads, count), (heads, 1))):
        raise ValueError(f"a bias of shape {tuple(bias.shape)} does not fit {heads} heads and {count} queries")


def _biased(bias: Tensor, route: Route, group: Group, query: Tensor) -> Tensor:
    """The group's mask with the bias: (queries, key heads, heads of each, width)."""
    count, width = group.slots.shape
    if bias.shape[1] > 1:
        bias = bias[:, group.queries if route.order is None else route.order[group.queries]]
    columns = group.columns[:, None].expand(-1, len(bias), -1)
    bias = bias.transpose(0, 1).expand(count, -1, -1).gather(2, columns).to(bias_dtype(bias, query))
    bias = bias.view(count, *query.shape[1:3], width)
    return bias if group.mask is None else bias + group.mask


def _gathered(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    route: Route,
    masks: list[Tensor | None],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    outputs = []
    for group, mask in zip(route.groups, masks):
        shape, slots = (*group.slots.shape, keys.shape[1], -1), group.slots.view(-1)
        key, value = (pool.index_select(0, slots).view(shape).transpose(1, 2) for pool in (keys, values))
        outputs.append(dense_attention(query[group.queries], key, value, mask, scale, softcap, sinks))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _scores(query: Tensor, keys: Tensor, route: Route, scale: float) -> list[Tensor]:
    """Each group's, as a sampled product, so that no key is copied."""
    scores = torch.sparse.sampled_addmm(route.pattern, query.flatten(0, 2), keys.flatten(0, 1).T, beta=0, alpha=scale)
    parts = scores.values().split_with_sizes([group.slots.numel() * route.heads for group in route.groups])
    return [part.view(-1, *query.shape[1:3], group.slots.shape[1]) for part, group in zip(parts, route.groups)]


def _weighted(values: Tensor, route: Route, weights: list[Tensor]) -> Tensor:
    """Sums of the pool's rows, so that no value is copied."""
    return F.embedding_bag(
        route.pattern.col_indices(),
        values.flatten(0, 1),
        route.pattern.crow_indices(),
        mode="sum",
        per_sample_weights=torch.cat([part.reshape(-1) for part in weights]),
        include_last_offset=True,
    )


def _after_stem(query: Tensor, keys: Tensor, values: Tensor, stem: Tensor, rest: Reads, scale: float) -> Tensor:
    """All queries attend to their common prefix at once. To the other keys, that is then one more key."""
    (count, heads, size), route = query.shape, rest.route(query.shape[1], keys)
    query = query.reshape(count, keys.shape[1], -1, size)
    query = query if route.order is None else query.index_select(0, route.order)
    key, value = (pool.index_select(0, stem).transpose(0, 1)[None] for pool in (keys, values))
    attended = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query.transpose(0, 1).flatten(1, 2)[None], key, value, scale=scale
    )
    shared, logsumexp = (x[0].unflatten(1, (count, -1)).transpose(0, 1) for x in attended)
    weights = []
    for own, group in zip(_scores(query, keys, route, scale), route.groups):
        scores = own if group.mask is None else own + group.mask
        weights.append(torch.cat([scores, logsumexp[group.queries, ..., None]], -1).softmax(-1))
    output = _weighted(values, route, [part[..., :-1] for part in weights]).view(shared.shape)
    output = output.addcmul_(shared, torch.cat([part[..., -1:] for part in weights])).view(count, heads, size)
    return output if route.inverse is None else output.index_select(0, route.inverse)
