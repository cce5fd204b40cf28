"""FlashAttention's forward pass on a CPU, in fp32, for all sequences in one call.

A vector holds the scores of one key for a tile of queries. So the softmax never sums across lanes, and keys and values
are read where they lie. Scores are in base 2.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .threads import Kernel, inline, integers
from .vectors import (
    LANES,
    SUMS,
    as_exponent,
    floats_at,
    floats_of,
    full,
    interleave_high,
    interleave_low,
    lane_numbers,
    load,
    local_vectors,
    offsets_at,
    store,
    where_less,
)

MAX_HEAD_SIZE = 256
# Keys in a step, whose scores stay in the first cache.
KEYS = 64
_UNLIMITED, _LOWEST, _ROUNDS = 2**40, float(np.finfo(np.float32).min), LANES.bit_length() - 1
# Added to a float, this leaves the nearest integer in the lowest bits, with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
# Highest power first. Between -0.5 and 0.5, its error is far below fp32's rounding.
_EXP2 = tuple(np.polyfit(_nodes := np.cos(np.linspace(0, np.pi, 64)) / 2, np.exp2(_nodes), 6).tolist())

_for_sums, _for_scores, _for_head = local_vectors(SUMS), local_vectors(KEYS), local_vectors(MAX_HEAD_SIZE)


@inline
def _at(states: Any, token: int, head: int, feature: int) -> Any:
    return floats_at(states.address + 4 * (token * states.token + head * states.head + feature))


@inline
def _exp2(x: Any) -> Any:
    """For x <= 0. Tiny results are zero, because denormal ones are slow to multiply."""
    rounded = x + _ROUNDER
    rest, result = x - (rounded - _ROUNDER), full(_EXP2[0])
    for coefficient in _EXP2[1:]:
        result = result * rest + coefficient
    return where_less(x, -100, 0, result * as_exponent(rounded))


@inline
def _add_product(total: Any, start: int, matrix: Any, strides: Any, shape: Any, floats: Any, stride: int) -> None:
    """Vector `start + row` of `total` gains the vectors in `floats`, weighted by that row of `matrix`."""
    (rows, columns), sums = shape, _for_sums()
    for first in range(0, rows, SUMS):
        last = min(SUMS, rows - first) - 1  # spare sums repeat this row
        for row in range(SUMS):
            sums[row] = total[start + first + min(row, last)]
        for column in range(columns):
            vector = load(floats, column * stride)
            for row in range(SUMS):
                sums[row] += vector * matrix[(first + min(row, last)) * strides[0] + column * strides[1]]
        for row in range(SUMS):
            total[start + first + min(row, last)] = sums[row]


@inline
def _transposed_queries(job: Any, head: int, token: int, count: int) -> Any:
    """A vector for each feature. Interleaving a square's halves, once for each bit of its side, transposes it."""
    queries, square, other = _for_head(), _for_scores(), _for_scores()
    for first in range(0, job.size, LANES):
        for lane in range(LANES):
            square[lane] = load(_at(job.query, token + min(lane, count - 1), head, first), 0) * job.scale
        for _ in range(_ROUNDS):
            for row in range(LANES // 2):
                pair = square[row], square[row + LANES // 2]
                other[2 * row], other[2 * row + 1] = interleave_low(*pair), interleave_high(*pair)
            square, other = other, square
        for feature in range(LANES):
            queries[first + feature] = square[feature]
    return queries


@inline
def _attend_tile(job: Any, head: int, token: int, count: int, position: int, key_token: int, keys: int) -> None:
    """`count` queries from `token` on, the first of which stands at `position` among its sequence's `keys`."""
    queries, key_head = floats_of(_transposed_queries(job, head, token, count)), head // job.group
    scores, results, factors = _for_scores(), _for_head(), _for_sums()
    peak, total, features = full(_LOWEST), full(0), range(0, job.value_size, LANES)
    for feature in features:  # each query's results for these features start at `feature`
        for query in range(count):
            results[feature + query] = full(0)

    end = min(keys, position + count + job.right)
    for first in range(max(0, position - job.left), end, KEYS):
        width = min(KEYS, end - first)
        for key in range(width):
            ahead = (first + key - position) - lane_numbers()
            scores[key] = where_less(job.right, ahead, -np.inf, where_less(ahead, -job.left, -np.inf, 0))
        matrix = _at(job.key, key_token + first, key_head, 0)
        _add_product(scores, 0, matrix, (job.key.token, 1), (width, job.size), queries, LANES)

        previous = peak
        for key in range(width):
            peak = where_less(peak, scores[key], scores[key], peak)
        factors[0] = _exp2(previous - peak)
        total *= factors[0]
        for key in range(width):
            scores[key] = _exp2(scores[key] - peak)
            total += scores[key]

        for feature in features:
            for query in range(count):
                results[feature + query] *= floats_of(factors)[query]
            values = _at(job.value, key_token + first, key_head, feature)
            _add_product(results, feature, floats_of(scores), (1, LANES), (count, width), values, job.value.token)

    factors[0] = where_less(0, total, 1 / total, 0)
    for query in range(count):
        output = _at(job.output, token + query, head, 0)
        for feature in features:
            store(output, feature, results[feature + query] * floats_of(factors)[query])


@inline
def _attend_share(job: Any, thread: int) -> None:
    """Threads take the tiles in turn. Neighbouring tiles cost about the same, so the shares do too."""
    query_offsets, key_offsets, turn = offsets_at(job.query_offsets), offsets_at(job.key_offsets), thread
    for sequence in range(job.sequences):
        token, key_token = query_offsets[sequence], key_offsets[sequence]
        queries, keys = query_offsets[sequence + 1] - token, key_offsets[sequence + 1] - key_token
        tiles = -(-queries // LANES)
        while turn < tiles * job.heads:
            head, first = turn // tiles, turn % tiles * LANES
            _attend_tile(job, head, token + first, min(LANES, queries - first), first + keys - queries, key_token, keys)
            turn += job.threads
        turn -= tiles * job.heads


_STATES = integers("address token head")  # the strides are in floats
_attend = Kernel(
    _attend_share,
    [(name, _STATES) for name in ("query", "key", "value", "output")]
    + integers("query_offsets key_offsets sequences heads group size value_size left right")
    + [("scale", np.float64)],
)


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    has_shapes = query.shape[2] == key.shape[2] and key.shape[1] == value.shape[1]
    return has_shapes and max(key.shape[2], value.shape[2]) <= MAX_HEAD_SIZE


def launch(
    query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], window: tuple[Any, Any], scale: float
) -> Tensor:
    """As `varlen_attention`. `offsets` are int64, of queries and keys, and `window` is a band's left and right."""
    (tokens, heads, size), value_size = query.shape, value.shape[2]
    query, key, value = _readable(query, LANES), _readable(key, 1), _readable(value, LANES)
    output = value.new_empty(tokens, heads, value.shape[2])
    states = [number for x in (query, key, value, output) for number in (x.data_ptr(), *x.stride()[:2])]
    sizes = offsets[0].numel() - 1, heads, heads // key.shape[1], size, value_size
    limits = [_UNLIMITED if limit is None else limit for limit in window]
    _attend(*states, *map(Tensor.data_ptr, offsets), *sizes, *limits, scale / math.log(2))
    return output[..., :value_size].contiguous() if value_size % LANES else output


def _readable(states: Tensor, multiple: int) -> Tensor:
    """With consecutive features, as many as a multiple of `multiple`."""
    if missing := -states.shape[2] % multiple:
        states = F.pad(states, (0, missing))
    return states if states.stride(2) == 1 else states.contiguous()
