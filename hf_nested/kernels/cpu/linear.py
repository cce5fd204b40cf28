"""A linear layer on a few rows, as in decoding. Libraries repack the weight for it; this reads it once, where it is."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .threads import Kernel, inline, integers
from .vectors import LANES, SUMS, floats_at, full, load, local_vectors, prefetch, sum_of_lanes

# The dot products that are summed at once: of this many rows of the input, and of the weight.
ROWS, OUTPUTS = 2, SUMS // 2
# In floats: a line of the cache, and how far beyond the next rows of the weight memory is asked for.
_LINE, _LEAD = 16, 1024

_for_sums = local_vectors(SUMS)


@inline
def _multiply_share(job: Any, thread: int) -> None:
    input, weight, bias, output = (
        floats_at(job.input),
        floats_at(job.weight),
        floats_at(job.bias),
        floats_at(job.output),
    )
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
                output[row * outputs + column] = sum_of_lanes(sums[index]) + (bias[column] if job.bias else 0)


@inline
def _place(index: int, first_row: int, rows: int, first_output: int, outputs: int) -> tuple[int, int]:
    """Of a sum in the output. Spare sums repeat the last row or column."""
    return min(first_row + index % ROWS, rows - 1), min(first_output + index // ROWS, outputs - 1)


_multiply = Kernel(_multiply_share, integers("input weight bias output rows features outputs"))


def fits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """For a matrix `weight`."""
    outputs, features = weight.shape
    has_shapes = input.shape[-1] == features and (bias is None or (bias.shape == (outputs,) and bias.is_contiguous()))
    return has_shapes and features % LANES == 0 and weight.is_contiguous()


def launch(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on at least one row."""
    (outputs, features), input = weight.shape, input.contiguous()
    output = input.new_empty((*input.shape[:-1], outputs))
    addresses = input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), output.data_ptr()
    _multiply(*addresses, input.numel() // features, features, outputs)
    return output
