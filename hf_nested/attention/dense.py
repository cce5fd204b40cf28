"""Attention on rectangular tensors: torch's kernel where it computes the result, and the formula elsewhere."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """Attention on (sequences, heads, length, size). `causal` is only for calls with no mask, softcap or sinks."""
    # Only the CPU kernel takes a mask that is more precise than the query.
    if softcap is sinks is None and (mask is None or query.is_cpu or mask.dtype == query.dtype):
        group = query.shape[1] // key.shape[1]
        if group > 1 and not query.is_cpu:  # on CUDA, enable_gqa rules out the fast kernels
            key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=group > 1
        )

    count, heads, length, size = query.shape
    by_key_head = (count, key.shape[1], heads // key.shape[1] * length)
    scores = ((query * scale).reshape(*by_key_head, size) @ key.mT).view(count, heads, length, -1)
    weights = F.dropout(softmax(scores, mask, softcap, sinks).to(value.dtype), dropout)
    return (weights.reshape(*by_key_head, -1) @ value).view(count, heads, length, -1)


def softmax(scores: Tensor, mask: Tensor | None, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """Attention weights, in at least fp32. `mask` is added to the scaled `scores`, and `sinks` is one more column."""
    if scores.element_size() < 4:
        scores = scores.float()
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def bias_dtype(bias: Tensor, query: Tensor) -> torch.dtype:
    """The query's dtype, or fp32 where half precision would round the bias."""
    return query.dtype if bias.dtype == query.dtype else torch.promote_types(query.dtype, torch.float32)
