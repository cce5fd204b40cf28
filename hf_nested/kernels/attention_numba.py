"""FlashAttention's forward pass on a CPU, in fp32, for all sequences in one call. Importing this file compiles it.

A vector holds the scores of one key for a tile of queries. So the softmax never sums across lanes, and keys and values
are read where they lie. Scores are in base 2.
"""

from __future__ import annotations

import ctypes
import inspect
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray, cfunc, types
from numba.extending import register_jitable
from torch import Tensor

from . import vectors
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

_STATES = np.dtype([(name, np.int64) for name in ("address", "token", "head")])  # the strides are in floats
_NUMBERS = ("query_offsets", "key_offsets", "sequences", "heads", "group", "size", "value_size", "left", "right")
_JOB = np.dtype(
    [(name, _STATES) for name in ("query", "key", "value", "output")]
    + [(name, np.int64) for name in (*_NUMBERS, "threads")]
    + [("scale", np.float64)]
)

_inline = register_jitable(error_model="numpy", forceinline=True)
_for_sums, _for_scores, _for_head = local_vectors(SUMS), local_vectors(KEYS), local_vectors(MAX_HEAD_SIZE)


@_inline
def _at(states: Any, token: int, head: int, feature: int) -> Any:
    return floats_at(states.address + 4 * (token * states.token + head * states.head + feature))


@_inline
def _exp2(x: Any) -> Any:
    """For x <= 0. Tiny results are zero, because denormal ones are slow to multiply."""
    rounded = x + _ROUNDER
    rest, result = x - (rounded - _ROUNDER), full(_EXP2[0])
    for coefficient in _EXP2[1:]:
        result = result * rest + coefficient
    return where_less(x, -100, 0, result * as_exponent(rounded))


@_inline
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
                sums[row] = sums[row] + vector * matrix[(first + min(row, last)) * strides[0] + column * strides[1]]
        for row in range(SUMS):
            total[start + first + min(row, last)] = sums[row]


@_inline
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


@_inline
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
        total = total * factors[0]
        for key in range(width):
            scores[key] = _exp2(scores[key] - peak)
            total = total + scores[key]

        for feature in features:
            for query in range(count):
                results[feature + query] = results[feature + query] * floats_of(factors)[query]
            values = _at(job.value, key_token + first, key_head, feature)
            _add_product(results, feature, floats_of(scores), (1, LANES), (count, width), values, job.value.token)

    factors[0] = where_less(0, total, 1 / total, 0)
    for query in range(count):
        output = _at(job.output, token + query, head, 0)
        for feature in features:
            store(output, feature, results[feature + query] * floats_of(factors)[query])


@_inline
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


def _compile(other_source: str) -> Any:
    def work(begin: int, end: int, address: Any) -> None:
        other_source  # noqa: B018  Numba's cache looks only at this file, and at what this function closes over
        for thread in range(begin, end):
            _attend_share(carray(address, 1, _JOB)[0], thread)

    signature = types.void(types.int64, types.int64, types.voidptr)
    try:
        return cfunc(signature, error_model="numpy", cache=True)(work)
    except (RuntimeError, OSError):  # there is nowhere to keep it
        return cfunc(signature, error_model="numpy")(work)


_work = _compile(inspect.getsource(vectors))
# From torch's stable C interface. Threads of Numba's own would compete with torch's, which spin between operations.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


def launch(
    query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], window: tuple[Any, Any], scale: float
) -> Tensor:
    """As `varlen_attention`. `offsets` are int64, of queries and keys, and `window` is a band's left and right."""
    (tokens, heads, size), value_size, threads = query.shape, value.shape[2], torch.get_num_threads()
    query, key, value = _readable(query, LANES), _readable(key, 1), _readable(value, LANES)
    output = value.new_empty(tokens, heads, value.shape[2])
    states = [(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in (query, key, value, output)]
    sizes = offsets[0].numel() - 1, heads, heads // key.shape[1], size, value_size
    limits = [_UNLIMITED if limit is None else limit for limit in window]
    job = np.array((*states, *map(Tensor.data_ptr, offsets), *sizes, *limits, threads, scale / math.log(2)), _JOB)
    if _parallel_for(0, threads, 1, _work.address, job.ctypes.data):
        raise RuntimeError("torch could not run attention on its threads")
    return output[..., :value_size].contiguous() if value_size % LANES else output


def _readable(states: Tensor, multiple: int) -> Tensor:
    """With consecutive features, as many as a multiple of `multiple`."""
    if missing := -states.shape[2] % multiple:
        states = F.pad(states, (0, missing))
    return states if states.stride(2) == 1 else states.contiguous()
