"""Linear layers that fetch the next part of the weight while they multiply by this one. Libraries do these in turn.

Few rows are dot products with the weight's rows, where those lie. For more, panels of the weight are transposed.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from .threads import Kernel, inline, integers
from .tiles import transpose
from .vectors import LANES, SUMS, floats_at, full, load, local_vectors, prefetch, store, sum_of_lanes

# Dot products win on the fewest rows, and on some more as long as the input stays near the first cache.
DOT_ROWS, DOT_CACHED_ROWS, DOT_CACHED_INPUT = 6, 32, 25_000
# Beyond those, panels win up to this weight, input and output. The features of one stay in the second cache.
PANEL_ELEMENTS, PANEL_FEATURES = 5_000_000, 4096
# The dot products that are summed at once: of this many rows of the input, and of the weight.
ROWS, OUTPUTS = 2, SUMS // 2
# In floats: a line of the cache, and how far beyond the next rows of the weight memory is asked for.
_LINE, _LEAD = 16, 1024

_for_sums, _for_panel = local_vectors(SUMS), local_vectors(PANEL_FEATURES)


@inline
def _dot_share(job: Any, thread: int) -> None:
    input, weight, output = floats_at(job.input), floats_at(job.weight), floats_at(job.output)
    rows, features, outputs, sums = job.rows, job.features, job.outputs, _for_sums()
    # The next rows of the weight are fetched at an even pace, while these are used from the cache.
    pace, end = -(-OUTPUTS * LANES // -(-rows // ROWS)), outputs * (thread + 1) // job.threads
    for first_output in range(outputs * thread // job.threads, end, OUTPUTS):
        ahead = (first_output + OUTPUTS) * features + _LEAD
        for first_row in range(0, rows, ROWS):
            for index in range(SUMS):
                sums[index] = full(0)
            for feature in range(0, features, LANES):
                for line in range(0, pace, _LINE):
                    prefetch(weight, ahead + line)
                ahead += pace
                for index in range(SUMS):
                    row, column = _place(index, first_row, rows, first_output, end)
                    sums[index] += load(input, row * features + feature) * load(weight, column * features + feature)
            for index in range(SUMS):
                row, column = _place(index, first_row, rows, first_output, end)
                bias = floats_at(job.bias)[column] if job.bias else 0
                output[row * outputs + column] = sum_of_lanes(sums[index]) + bias


@inline
def _place(index: int, first_row: int, rows: int, first_output: int, outputs: int) -> tuple[int, int]:
    """Of a sum in the output. Spare sums repeat the last row or column."""
    return min(first_row + index % ROWS, rows - 1), min(first_output + index // ROWS, outputs - 1)


@inline
def _multiply_panel(job: Any, column: int, start: int, end: int) -> None:
    """A vector of outputs from `column` on, for the rows from `start` to `end`."""
    input, weight, output = floats_at(job.input), floats_at(job.weight), floats_at(job.output)
    features, outputs, panel, sums = job.features, job.outputs, _for_panel(), _for_sums()
    transpose(panel, (floats_at(job.weight + 4 * column * features), features), LANES, features, 1)
    bias = load(floats_at(job.bias), column) if job.bias else full(0)
    ahead, pace = (column + LANES) * features, -(-LANES * SUMS // (end - start))
    for first in range(start, end, SUMS):
        for index in range(SUMS):
            sums[index] = full(0)
        for feature in range(features):
            prefetch(weight, ahead)
            ahead += pace
            for index in range(SUMS):  # spare sums repeat the last row
                sums[index] += panel[feature] * input[min(first + index, end - 1) * features + feature]
        for index in range(SUMS):
            store(output, min(first + index, end - 1) * outputs + column, sums[index] + bias)


@inline
def _panels_share(job: Any, thread: int) -> None:
    """A thread has consecutive panels, of one block of rows after another."""
    panels = job.outputs // LANES
    blocks = min(job.threads // math.gcd(job.threads, panels), -(-job.rows // SUMS))  # so that the shares are equal
    for turn in range(blocks * panels * thread // job.threads, blocks * panels * (thread + 1) // job.threads):
        block, panel = divmod(turn, panels)
        _multiply_panel(job, panel * LANES, job.rows * block // blocks, job.rows * (block + 1) // blocks)


_FIELDS = integers("input weight bias output rows features outputs")
_by_dots, _by_panels = Kernel(_dot_share, _FIELDS), Kernel(_panels_share, _FIELDS)


def product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` of tensors that are not empty. None if these kernels cannot compute it, or would be slower."""
    (outputs, features), size = weight.shape, input.numel()
    rows, has_bias = size // features, bias is None or (bias.shape == (outputs,) and bias.is_contiguous())
    if input.shape[-1] != features or features % LANES or not (has_bias and weight.is_contiguous()):
        return None
    fits_panels = features <= PANEL_FEATURES and max(weight.numel(), size, rows * outputs) <= PANEL_ELEMENTS
    if rows <= (DOT_CACHED_ROWS if size <= DOT_CACHED_INPUT else DOT_ROWS):
        kernel = _by_dots
    elif rows > DOT_CACHED_ROWS and fits_panels and outputs % LANES == 0:
        kernel = _by_panels
    else:
        return None
    input, output = input.contiguous(), input.new_empty((*input.shape[:-1], outputs))
    addresses = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), output.data_ptr()
    kernel(*addresses, rows, features, outputs)
    return output
