"""FlashAttention on a CPU, for all sequences in one call.

A vector holds the scores of one key for a tile of queries. So the softmax never sums across lanes, and keys and values
are read where they lie. Scores are in base 2. Tensors are (tokens, heads, size), as `readable` makes them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .threads import Kernel, inline, integers
from .tiles import Rows, add_product, clear, copy, exp2, transpose
from .vectors import (
    LANES,
    floats_at,
    floats_of,
    full,
    lane_numbers,
    load,
    local_vectors,
    offsets_at,
    sum_of_lanes,
    where_less,
)

MAX_HEAD_SIZE = 256
# Keys in a step, whose scores stay in the first cache.
KEYS = 64
_UNLIMITED, _LOWEST, _LOG2_E = 2**40, float(np.finfo(np.float32).min), math.log2(math.e)

_for_queries, _for_scores, _for_head = local_vectors(3), local_vectors(KEYS), local_vectors(MAX_HEAD_SIZE)


class _Tile(NamedTuple):
    head: int
    token: int  # the first query's
    queries: int
    position: int  # of the first query, among its sequence's keys
    key_token: int
    keys: int


@inline
def _tile(job: Any, sequence: int, head: int, first: int) -> _Tile:
    queries, keys = offsets_at(job.query_offsets), offsets_at(job.key_offsets)
    token, end, count = queries[sequence] + first, queries[sequence + 1], keys[sequence + 1] - keys[sequence]
    return _Tile(head, token, min(LANES, end - token), count - (end - token), keys[sequence], count)


@inline
def _tile_count(job: Any, sequence: int) -> int:
    offsets = offsets_at(job.query_offsets)
    return -((offsets[sequence] - offsets[sequence + 1]) // LANES)


@inline
def _rows(states: Any, token: int, head: int) -> Rows:
    """A head's features from `token` on, and the stride between tokens."""
    return floats_at(states.address + 4 * (token * states.token + head * states.head)), states.token


@inline
def _reach(job: Any, tile: _Tile) -> tuple[int, int]:
    """The first key that the tile sees, and the end of them."""
    return max(0, tile.position - job.left), min(tile.keys, tile.position + tile.queries + job.right)


@inline
def _dot_products(results: Any, rows: Rows, transposed: Any, count: int, size: int) -> None:
    """For each of `count` rows, a vector of its products with the tile's."""
    total = floats_of(results), LANES
    clear(total, count, LANES)
    add_product(total, (*rows, 1), (floats_of(transposed), LANES), count, size, LANES)


@inline
def _score(job: Any, tile: _Tile, queries: Any, first: int, width: int, scores: Any) -> None:
    keys = _rows(job.key, tile.key_token + first, tile.head // job.group)
    _dot_products(scores, keys, queries, width, job.size)
    if first + width - 1 - tile.position > job.right or tile.position + LANES - 1 - first > job.left:
        for key in range(width):  # not by adding, which would keep the NaN of a hidden key
            ahead = (first + key - tile.position) - lane_numbers()
            scores[key] = where_less(job.right, ahead, -np.inf, where_less(ahead, -job.left, -np.inf, scores[key]))


@inline
def _attend_tile(job: Any, tile: _Tile) -> None:
    head, token, count = tile[:3]
    queries, scores, factors = _for_head(), _for_scores(), _for_queries()
    # In a tensor, rows lie so far apart that they may evict each other from the cache.
    output = floats_of(_for_head()), job.value_size
    transpose(queries, _rows(job.query, token, head), count, job.size, job.scale * _LOG2_E)
    clear(output, count, job.value_size)
    peak, total, (start, end) = full(_LOWEST), full(0), _reach(job, tile)
    for first in range(start, end, KEYS):
        width, previous = min(KEYS, end - first), peak
        _score(job, tile, queries, first, width, scores)
        for key in range(width):
            peak = where_less(peak, scores[key], scores[key], peak)
        factors[0] = exp2(previous - peak)
        total *= factors[0]
        for key in range(width):
            scores[key] = exp2(scores[key] - peak)
            total += scores[key]
        if first > start:
            copy(output, output, count, job.value_size, floats_of(factors))
        values = _rows(job.value, tile.key_token + first, head // job.group)
        add_product(output, (floats_of(scores), 1, LANES), values, count, width, job.value_size)

    factors[0], factors[1] = where_less(0, total, 1 / total, 0), peak
    copy(_rows(job.output, token, head), output, count, job.value_size, floats_of(factors))
    softmax, stride = _rows(job.softmax, token, head)
    for query in range(count):
        softmax[query * stride] = floats_of(factors)[query]
        softmax[query * stride + 1] = floats_of(factors)[LANES + query]


@inline
def _attend_share(job: Any, thread: int) -> None:
    """Threads take the tiles in turn. Neighbouring tiles cost about the same, so the shares do too."""
    turn = thread
    for sequence in range(job.sequences):
        tiles = _tile_count(job, sequence)
        while turn < tiles * job.heads:
            _attend_tile(job, _tile(job, sequence, turn // tiles, turn % tiles * LANES))
            turn += job.threads
        turn -= tiles * job.heads


@inline
def _differentiate_tile(job: Any, tile: _Tile) -> None:
    head, token, count = tile[:3]
    query, of_query = (floats_of(_for_head()), job.size), (floats_of(_for_head()), job.size)
    grad = floats_of(_for_head()), job.value_size
    queries, grads, weights, slopes, numbers = _for_head(), _for_head(), _for_scores(), _for_scores(), _for_queries()
    copy(query, _rows(job.query, token, head), count, job.size)
    copy(grad, _rows(job.grad, token, head), count, job.value_size)
    transpose(queries, query, count, job.size, job.scale * _LOG2_E)
    transpose(grads, grad, count, job.value_size, 1)
    clear(of_query, count, job.size)
    (softmax, stride), (output, output_stride) = _rows(job.softmax, token, head), _rows(job.output, token, head)
    numbers[0] = numbers[1] = numbers[2] = full(0)
    for row in range(count):
        products = full(0)
        for feature in range(0, job.value_size, LANES):
            products += load(output, row * output_stride + feature) * load(grad[0], row * grad[1] + feature)
        for index, number in enumerate((softmax[row * stride], softmax[row * stride + 1], sum_of_lanes(products))):
            floats_of(numbers)[index * LANES + row] = number
    share, peak, mean = numbers[0], numbers[1], numbers[2]

    start, end = _reach(job, tile)
    for first in range(start, end, KEYS):
        width, at = min(KEYS, end - first), (tile.key_token + first, head // job.group)
        _score(job, tile, queries, first, width, weights)
        _dot_products(slopes, _rows(job.value, *at), grads, width, job.value_size)
        for key in range(width):
            weights[key] = exp2(weights[key] - peak) * share
            slopes[key] = (slopes[key] - mean) * weights[key] * job.scale
        add_product(_rows(job.of_value, *at), (floats_of(weights), LANES, 1), grad, width, count, job.value_size)
        add_product(_rows(job.of_key, *at), (floats_of(slopes), LANES, 1), query, width, count, job.size)
        add_product(of_query, (floats_of(slopes), 1, LANES), _rows(job.key, *at), count, width, job.size)
    copy(_rows(job.of_query, token, head), of_query, count, job.size)


@inline
def _differentiate_share(job: Any, thread: int) -> None:
    """One thread sums all that a key head of a sequence gets, so the order of the sums is always the same."""
    key_heads = job.heads // job.group
    for turn in range(thread, job.sequences * key_heads, job.threads):
        sequence, key_head = divmod(turn, key_heads)
        whole = _tile(job, sequence, 0, 0)
        clear(_rows(job.of_key, whole.key_token, key_head), whole.keys, job.size)
        clear(_rows(job.of_value, whole.key_token, key_head), whole.keys, job.value_size)
        for head in range(key_head * job.group, (key_head + 1) * job.group):
            for index in range(_tile_count(job, sequence)):
                _differentiate_tile(job, _tile(job, sequence, head, index * LANES))


def _fields(tensors: str) -> list[tuple[str, Any]]:
    states = [(name, integers("address token head")) for name in tensors.split()]  # the strides are in floats
    return (
        states
        + integers("query_offsets key_offsets sequences heads group size value_size left right")
        + [("scale", np.float64)]
    )


_attend = Kernel(_attend_share, _fields("query key value output softmax"))
_differentiate = Kernel(_differentiate_share, _fields("query key value output softmax grad of_query of_key of_value"))

# The offsets of queries and of keys in int64, a band's left and right, and the scale.
Setting = tuple[Tensor, Tensor, int | None, int | None, float]


def _launch(kernel: Kernel, setting: Setting, *tensors: Tensor) -> None:
    query_offsets, key_offsets, *window, scale = setting
    (_, heads, size), (_, key_heads, value_size) = tensors[0].shape, tensors[2].shape
    kernel(
        *[number for tensor in tensors for number in (tensor.data_ptr(), *tensor.stride()[:2])],
        *(query_offsets.data_ptr(), key_offsets.data_ptr(), query_offsets.numel() - 1),
        *(heads, heads // key_heads, size, value_size),
        *[_UNLIMITED if limit is None else int(limit) for limit in window],
        scale,
    )


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    has_shapes = query.shape[2] == key.shape[2] and key.shape[1] == value.shape[1] and not query.shape[1] % key.shape[1]
    return has_shapes and max(key.shape[2], value.shape[2]) <= MAX_HEAD_SIZE


def readable(states: Tensor) -> Tensor:
    """With consecutive features that fill whole vectors."""
    if missing := -states.shape[2] % LANES:
        states = F.pad(states, (0, missing))
    return states if states.stride(2) == 1 else states.contiguous()


def forward(setting: Setting, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and of each softmax the inverse of its sum and its highest score."""
    tokens, heads, _ = query.shape
    output = query.new_empty((tokens, heads, value.shape[2]))
    softmax = query.new_empty_strided((tokens, heads, 2), (2, 2 * tokens, 1))  # so that threads write apart
    _launch(_attend, setting, query, key, value, output, softmax)
    return output, softmax


def backward(setting: Setting, grad: Tensor, *saved: Tensor) -> list[Tensor]:
    """The gradients of the query, key and value. `saved` are those three, and the results of `forward`."""
    grads = [states.new_empty(states.shape) for states in saved[:3]]
    # A hook on saved tensors may have given them other strides.
    _launch(_differentiate, setting, *(x if x.stride(2) == 1 else x.contiguous() for x in (*saved, grad)), *grads)
    return grads
