"""Arithmetic on matrices that fit the first cache. One is passed as its first float and its strides."""

from __future__ import annotations

from typing import Any

import numpy as np

from .threads import inline
from .vectors import (
    LANES,
    SUMS,
    as_exponent,
    full,
    interleave_high,
    interleave_low,
    load,
    local_vectors,
    store,
    where_less,
)

Rows = tuple[Any, int]  # the floats in a row are consecutive, and fill whole vectors

# Added to a float, this leaves the nearest integer in the lowest bits, with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
# Highest power first. Between -0.5 and 0.5, its error is far below fp32's rounding.
_EXP2 = tuple(np.polyfit(_nodes := np.cos(np.linspace(0, np.pi, 64)) / 2, np.exp2(_nodes), 6).tolist())
_LANE_BITS = LANES.bit_length() - 1

_for_sums, _for_square = local_vectors(SUMS), local_vectors(LANES)


@inline
def exp2(x: Any) -> Any:
    """For x <= 0. Tiny results are zero, because denormal ones are slow to multiply."""
    rounded = x + _ROUNDER
    rest, result = x - (rounded - _ROUNDER), full(_EXP2[0])
    for coefficient in _EXP2[1:]:
        result = result * rest + coefficient
    return where_less(x, -100, 0, result * as_exponent(rounded))


@inline
def clear(matrix: Rows, rows: int, columns: int) -> None:
    floats, stride = matrix
    for row in range(rows):
        for at in range(row * stride, row * stride + columns, LANES):
            store(floats, at, 0)


@inline
def copy(target: Rows, source: Rows, rows: int, columns: int, factors: Any = None) -> None:
    """Each row times its factor, if there are any."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            vector = load(source[0], row * source[1] + column)
            store(target[0], row * target[1] + column, vector if factors is None else vector * factors[row])


@inline
def add_product(total: Rows, left: tuple[Any, int, int], right: Rows, rows: int, depth: int, columns: int) -> None:
    """`total += left @ right`, where `left` is rows × depth."""
    sums = _for_sums()
    for column in range(0, columns, LANES):
        for first in range(0, rows, SUMS):
            last = rows - 1  # spare sums repeat this row
            for index in range(SUMS):
                sums[index] = load(total[0], min(first + index, last) * total[1] + column)
            for step in range(depth):
                vector = load(right[0], step * right[1] + column)
                for index in range(SUMS):
                    sums[index] += vector * left[0][min(first + index, last) * left[1] + step * left[2]]
            for index in range(SUMS):
                store(total[0], min(first + index, last) * total[1] + column, sums[index])


@inline
def transpose(vectors: Any, matrix: Rows, rows: int, columns: int, factor: float) -> None:
    """A vector for each column, times `factor`. Spare lanes repeat the last row."""
    square, other = _for_square(), _for_square()
    for first in range(0, columns, LANES):
        for row in range(LANES):
            square[row] = load(matrix[0], min(row, rows - 1) * matrix[1] + first) * factor
        for _ in range(_LANE_BITS):  # each round moves one bit of an index from the row to the column
            for row in range(LANES // 2):
                pair = square[row], square[row + LANES // 2]
                other[2 * row], other[2 * row + 1] = interleave_low(*pair), interleave_high(*pair)
            square, other = other, square
        for column in range(LANES):
            vectors[first + column] = square[column]
