"""Attention from torch's dense kernels: the CPU path, and the last resort on other devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tensor.buckets import as_blocks
from .blocks import Block, Kernel, Tile, plan
from .call import Call
from .dense import dense_attention


class Portable:
    def accepts(self, call: Call) -> bool:
        return True

    def __call__(self, call: Call) -> Tensor:
        query, key, value = call.query, call.key, call.value
        plain = call.softcap is call.sinks is call.bias is None
        kernel = Kernel(query.shape[1] * query.shape[2], query.dtype, query.device, plain)
        planned = plan(call.queries, None if call.keys is call.queries else call.keys, call.band, kernel)
        blocks = planned.blocks
        biases: dict[Tile, Tensor] = {}
        if call.bias is not None:
            tiles = [tile for block in blocks for tile in block.tiles]
            biases = dict(zip(tiles, _Windows.apply(call.bias[None], [(..., t.rows, t.columns) for t in tiles])))
        if planned.queries is not None and planned.keys is not None:
            query, key, value = planned.queries.gather(query), planned.keys.gather(key), planned.keys.gather(value)
        queries, keys = [(b.count, b.queries) for b in blocks], [(b.count, b.keys) for b in blocks]
        parts = zip(blocks, _by_heads(query, queries), _by_heads(key, keys), _by_heads(value, keys))
        output = _join([_attend(call, biases, *part).flatten(0, 1) for part in parts], 0)
        return output if planned.queries is None else planned.queries.scatter(output)


class _Windows(torch.autograd.Function):
    """Slices that may overlap. Plain slicing would fill a gradient as large as the whole tensor for each of them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, windows: list[Any]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.windows = tensor.shape, windows
        return tuple(tensor[window] for window in windows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape)
        for window, grad in zip(ctx.windows, grads):
            total[window].add_(grad)
        return total, None


def _by_heads(rows: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Views of (tokens, heads, size) as blocks of (sequences, heads, length, size)."""
    if rows.requires_grad:  # the gradient of each strided view would be as large as all the rows
        return [block.transpose(1, 2) for block in as_blocks(rows, shapes)]
    (_, heads, size), (token, head, feature), start, views = rows.shape, rows.stride(), rows.storage_offset(), []
    for count, length in shapes:
        views.append(rows.as_strided((count, heads, length, size), (length * token, head, token, feature), start))
        start += count * length * token
    return views


def _join(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)


def _attend(call: Call, biases: dict[Tile, Tensor], block: Block, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """From (sequences, heads, length, size) to (sequences, length, heads, size)."""
    outputs = []
    tiled: Sequence[Tensor] = [query]
    if block.blind or len(block.tiles) > 1:
        blind, *tiled = query.split([block.blind, *(tile.rows.stop - tile.rows.start for tile in block.tiles)], 2)
        outputs.append((blind @ key[:, :1, :0].mT @ value[:, :1, :0]).transpose(1, 2))  # zeros, but part of the graph
    for tile, rows in zip(block.tiles, tiled):
        whole = tile.columns == slice(0, block.keys)
        reached = (key, value) if whole else (key[:, :, tile.columns], value[:, :, tile.columns])
        outputs.append(_attend_tile(call, tile, biases.get(tile), rows, *reached).transpose(1, 2))
    return _join(outputs, 1)


def _attend_tile(call: Call, tile: Tile, bias: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask = tile.mask()
    if bias is not None:
        if mask is not None:
            mask = bias + mask
        else:  # CUDA kernels need a mask that starts on an aligned address
            mask = bias if bias.is_cpu else bias.clone(memory_format=torch.contiguous_format)
    sinks = None if call.sinks is None else call.sinks[:, None, None]
    return dense_attention(query, key, value, mask, call.scale, call.softcap, sinks, call.dropout, tile.causal)
