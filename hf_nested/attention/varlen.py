"""The entry point, and the choice of backend."""

from __future__ import annotations

import torch
from torch import Tensor

from ..tensor import Layout
from .call import FULL, Backend, Band, Call
from .cpu_flash import CpuFlash
from .dense import bias_dtype
from .flash import InstalledFlashAttn, TorchEfficient, TorchFlash
from .portable import Portable
from .regroup import regroup

# Fastest first. The last accepts everything.
BACKENDS: tuple[Backend, ...] = (InstalledFlashAttn(), TorchFlash(), TorchEfficient(), CpuFlash(), Portable())


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout | None = None,
    *,
    band: Band = FULL,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    preferred: Backend | None = None,
) -> Tensor:
    """Attention within each sequence.

    Args:
        query: (query tokens, heads, head size).
        key, value: (key tokens, key heads, size). `heads` is a multiple of `key heads`.
        queries, keys: the sequences in `query`, and in `key` and `value` if those differ.
        band: the keys that each query sees.
        softcap: scores become `softcap * tanh(score / softcap)`.
        sinks: (heads,), one more score for every query of a head, whose value is zero.
        bias: (heads, at least the most queries, at least the most keys). Each sequence adds the top-left corner to its
            scores, after the scale and the softcap.
        preferred: a backend to try before the usual ones.

    Returns:
        (query tokens, heads, value size). A query that sees no key gets zeros.
    """
    keys = queries if keys is None else keys
    tokens = (query.shape[0], key.shape[0], value.shape[0])
    if tokens != (queries.total, keys.total, keys.total) or queries.count != keys.count:
        raise ValueError(
            f"attention got {tokens} query, key and value tokens, for {queries.count} sequences of {queries.total} "
            f"queries and {keys.count} sequences of {keys.total} keys"
        )
    if min(queries.shortest(), keys.shortest()) < 0:
        raise ValueError("attention got a sequence of negative length")
    if query.shape[1] % key.shape[1]:
        raise ValueError(f"{query.shape[1]} query heads cannot share {key.shape[1]} key heads")
    if sinks is not None and sinks.shape != query.shape[1:2]:
        raise ValueError(f"sinks of shape {tuple(sinks.shape)} do not fit {query.shape[1]} heads")

    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    if not queries.total or not keys.total:  # zeros, but part of the graph
        zero = sum(tensor[:0].sum() for tensor in (query, key, value, sinks, bias) if tensor is not None)
        return value.new_zeros(*query.shape[:2], value.shape[2]) + zero

    if bias is not None:
        bias = _fitted(bias, query, queries, keys, band)
    if band.chunk is not None or not queries.shortest():
        queries, keys, read = regroup(queries, None if keys is queries else keys, band.chunk, query.device)
        if read is not None:
            key, value = key.index_select(0, read), value.index_select(0, read)
    band = Band(band.left, band.right).within(queries.longest(), keys.longest())
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    call = Call(query, key, value, queries, keys, band, scale, softcap or None, dropout, sinks, bias)
    return backend_for(call, preferred)(call)


def backend_for(call: Call, preferred: Backend | None = None) -> Backend:
    if preferred is not None and preferred.accepts(call):
        return preferred
    return next(backend for backend in BACKENDS if backend.accepts(call))


def _fitted(bias: Tensor, query: Tensor, queries: Layout, keys: Layout, band: Band) -> Tensor:
    """The part of the bias that is read."""
    shape = (query.shape[1], queries.longest(), keys.longest())
    if bias.dim() != 3 or (corner := bias[:, : shape[1], : shape[2]]).shape != shape:
        raise ValueError(f"a bias of shape {tuple(bias.shape)} does not cover (heads, queries, keys) = {shape}")
    if band.chunk is not None:
        raise NotImplementedError("attention takes chunks or a bias, but not both")
    return corner.to(bias_dtype(bias, query)).contiguous()
