"""`scaled_dot_product_attention` on nested tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensor import Layout, NestedTensor
from ..tensor.dispatch import Function, implements, mismatch, unsupported
from ..tensor.factories import collect
from ..tensor.nested import wrap
from ..tensor.ops.common import members_of
from ..tensor.padding import pad, unpad
from .call import CAUSAL, FULL
from .varlen import varlen_attention


@implements("", F.scaled_dot_product_attention)
def _nested_attention(
    func: Function,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's attention on (batch, heads, length, size) or (batch, length, size). Dense operands count as all real."""
    first = next((tensor for tensor in (query, key, value) if isinstance(tensor, NestedTensor)), None)
    if first is None or first.dim() not in (3, 4) or not first.nested_layout.is_simple:
        raise unsupported(func, "other than on (batch, [heads,] length, size) with a ragged length")
    (q, queries), (k, keys), (v, values) = map(_sequences, (query, key, value))
    if queries.count != keys.count or not keys.same_members(values):
        raise mismatch(func, query, key, value)
    if q.shape[1] != k.shape[1] != 1 and not enable_gqa:
        raise mismatch(f"{func.__name__} without enable_gqa", query, key)

    # torch aligns a causal mask at the first token, and kernels at the last: the same only for equal lengths.
    if attn_mask is not None or (is_causal and not queries.same_members(keys)):
        results = []
        for index, mask in enumerate(members_of(func, first, attn_mask)):
            if mask is not None and not isinstance(attn_mask, NestedTensor):
                mask = _crop(_crop(mask, -2, queries, index), -1, keys, index)
            options = {"scale": scale, "enable_gqa": enable_gqa}
            results.append(func(query[index], key[index], value[index], mask, dropout_p, is_causal, **options))
        if not isinstance(query, NestedTensor):
            return collect(results, first, dense=True)
        return query.with_values(torch.cat(results, -2))

    if queries.is_traced or keys.is_traced:
        output = _padded_attention(q, k, v, queries, keys, is_causal, scale=scale, dropout_p=dropout_p)
    else:
        band = CAUSAL if is_causal else FULL
        output = varlen_attention(q, k, v, queries, keys, band=band, scale=scale, dropout=dropout_p)
    if not isinstance(query, NestedTensor):
        output = output.unflatten(0, (queries.count, queries.width)).transpose(1, 2)
        return output if query.dim() == 4 else output[:, 0]
    return wrap(output.transpose(0, 1) if query.dim() == 4 else output[:, 0], queries, query.axis, query.options)


def _padded_attention(
    q: Tensor, k: Tensor, v: Tensor, queries: Layout, keys: Layout, causal: bool, **options: Any
) -> Tensor:
    """A compiled graph cannot choose kernels by the lengths, so there attention is dense and masked."""
    queries, keys = queries.replace(starts=None), keys.replace(starts=None)
    q, k, v = (pad(rows, layout).transpose(1, 2) for rows, layout in ((q, queries), (k, keys), (v, keys)))
    mask = None if causal else keys.mask(q.device)[:, None, None]
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True, **options)
    return unpad(output.transpose(1, 2), queries)


def _sequences(tensor: Tensor) -> tuple[Tensor, Layout]:
    """(tokens, heads, size) and their layout."""
    heads = tensor if tensor.dim() == 4 else tensor.unsqueeze(1)
    if not isinstance(heads, NestedTensor):
        return heads.transpose(1, 2).flatten(0, 1), Layout.uniform(heads.shape[0], heads.shape[2])
    if heads.axis != 1:
        raise unsupported("scaled_dot_product_attention", "unless the ragged dimension is the last but one")
    return heads.values().transpose(0, 1), heads.nested_layout


def _crop(mask: Tensor, dim: int, layout: Layout, member: int) -> Tensor:
    if mask.shape[dim] == 1:
        return mask
    if mask.shape[dim] != layout.width:
        raise mismatch(f"scaled_dot_product_attention over {layout.width} positions", mask)
    return mask.narrow(dim, 0 if layout.starts is None else int(layout.starts[member]), layout.length_list()[member])
