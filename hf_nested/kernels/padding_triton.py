"""The Triton side of `pad` and `unpad`.

Each program writes one ROWS x COLS tile of the *output*, so work is even whatever the lengths, and `unpad` spends
nothing on padding. Data moves as integer words, so every dtype is copied bit for bit. Widths and strides count
vectors of VECTOR words: multiplying by that constant is how the compiler learns that 128-bit accesses are aligned.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Triton would otherwise compile again whenever one of these is 1, or a multiple of 16, or crosses 2^31.
_SHAPE = ["count", "width", "extent0", "extent1", "extent2", "total"]
_LAYOUT = ["sizes", "offsets", "starts"]


@triton.jit(do_not_specialize=[*_SHAPE, "stride", "fill_even", "fill_odd"], do_not_specialize_on_alignment=_LAYOUT)
def _pad_kernel(
    source: tl.tensor,
    target: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    extent0: tl.int64,
    extent1: tl.int64,
    extent2: tl.int64,
    total: tl.int64,
    stride: tl.int64,
    fill_even: tl.int64,
    fill_odd: tl.int64,
    DIMS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    first, col = _tile(width * VECTOR, ROWS, COLS)
    volume = extent0.to(tl.int64) * extent1 * extent2
    # One 64-bit division for the tile leaves numbers small enough for INDEX.
    first_member = first // volume
    place = (first - first_member * volume).to(INDEX) + tl.arange(0, ROWS)
    member = first_member + place // volume.to(INDEX)
    i, j, k = _unravel(place % volume.to(INDEX), extent1.to(INDEX), extent2.to(INDEX), DIMS)

    live = member < count
    offset, start, size0, size1, size2 = _describe(tl.minimum(member, count - 1), sizes, offsets, starts, INDEX, DIMS)
    i -= start
    row = offset + ((i * size1 + j) * size2 + k)
    real = live & (i >= 0) & (i < size0) & (j < size1) & (k < size2) & (row >= 0) & (row < total)

    inside = col < width * VECTOR
    fill = tl.where(col % 2 == 0, fill_even, fill_odd).to(target.dtype.element_ty)
    words = tl.load(source + (row * stride * VECTOR)[:, None] + col, real[:, None] & inside, other=fill)
    tl.store(target + ((first + tl.arange(0, ROWS)) * width * VECTOR)[:, None] + col, words, live[:, None] & inside)


@triton.jit(
    do_not_specialize=[*_SHAPE, "stride", "stride0", "stride1", "stride2"], do_not_specialize_on_alignment=_LAYOUT
)
def _unpad_kernel(
    source: tl.tensor,
    target: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    extent0: tl.int64,
    extent1: tl.int64,
    extent2: tl.int64,
    total: tl.int64,
    stride: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    DIMS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    first, col = _tile(width * VECTOR, ROWS, COLS)
    row = first + tl.arange(0, ROWS)
    # Most tiles lie within one member, which leaves the search by row with nothing to do.
    low = _find_member(offsets, first, 0, count)
    high = _find_member(offsets, first + ROWS - 1, 0, count)
    member = _find_member(offsets, row, low, high - low + 1)

    offset, start, size0, size1, size2 = _describe(member, sizes, offsets, starts, INDEX, DIMS)
    i, j, k = _unravel((row - offset).to(INDEX), tl.maximum(size1, 1), tl.maximum(size2, 1), DIMS)
    live = row < total
    real = live & (row >= offset) & (i < size0) & (j < size1) & (k < size2)
    i += start
    real &= (i >= 0) & (i < extent0) & (j < extent1) & (k < extent2)
    position = member * stride + i.to(tl.int64) * stride0 + j.to(tl.int64) * stride1 + k.to(tl.int64) * stride2

    inside = col < width * VECTOR
    words = tl.load(source + (position * VECTOR)[:, None] + col, real[:, None] & inside, other=0)
    tl.store(target + (row * width * VECTOR)[:, None] + col, words, live[:, None] & inside)


@triton.jit
def _tile(words: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row, and its (1, COLS) columns. The grid is flat: CUDA's other axes end at 65,535."""
    across = ((words + COLS - 1) // COLS).to(tl.int32)
    first = (tl.program_id(0) // across).to(tl.int64) * ROWS
    return first, (tl.program_id(0) % across).to(tl.int64) * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def _find_member(offsets: tl.tensor, row: tl.tensor, low: tl.tensor, span: tl.tensor) -> tl.tensor:
    """The last of the `span` members from `low` that begins at or before `row`, which passes over empty ones."""
    member = low + row * 0
    while span > 1:
        half = span >> 1
        member = tl.where(tl.load(offsets + member + half) <= row, member + half, member)
        span -= half
    return member


@triton.jit
def _describe(
    member: tl.tensor, sizes: tl.tensor, offsets: tl.tensor, starts: tl.tensor, INDEX: tl.constexpr, DIMS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A member's offset, start and three sizes. Missing dimensions have size 1."""
    start = 0 if starts is None else tl.load(starts + member).to(INDEX)
    size0 = tl.load(sizes + member * DIMS).to(INDEX)
    size1 = tl.load(sizes + member * DIMS + 1).to(INDEX) if DIMS > 1 else 1
    size2 = tl.load(sizes + member * DIMS + 2).to(INDEX) if DIMS > 2 else 1
    return tl.load(offsets + member), start, size0, size1, size2


@triton.jit
def _unravel(place: tl.tensor, size1: tl.tensor, size2: tl.tensor, DIMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The three coordinates of a row-major index. Missing dimensions cost no division."""
    j = place * 0
    k = place * 0
    if DIMS > 2:
        k = place % size2
        place = place // size2
    if DIMS > 1:
        j = place % size1
        place = place // size1
    return place, j, k


def launch_pad(
    values: Tensor, padded: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, fill: complex
) -> None:
    """Write all of `padded` (N, *extent, F), which is contiguous and not empty, from `values` (total, F)."""
    # The widest element, complex128, spans two words. Narrower ones repeat, so any word is a prefix of the pattern.
    pattern = torch.full((16 // values.element_size(),), fill, dtype=values.dtype, device="cpu")
    even, odd = pattern.view(torch.int64).tolist()
    _launch(_pad_kernel, values, padded, sizes, offsets, starts, fill_even=even, fill_odd=odd)


def launch_unpad(padded: Tensor, values: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None) -> None:
    """Write all of `values` (total, F), which is contiguous, from `padded` (N, *extent, F). Neither is empty."""
    _launch(_unpad_kernel, padded, values, sizes, offsets, starts)


def _launch(
    kernel: Any, source: Tensor, target: Tensor, sizes: Tensor, offsets: Tensor, starts: Tensor | None, **fill: int
) -> None:
    if source.shape[-1] > 1 and source.stride(-1) != 1:
        source = source.contiguous()
    values, padded = (source, target) if kernel is _pad_kernel else (target, source)
    count, *extent, features = padded.shape
    missing = 3 - len(extent)

    # All in bytes. A dimension of size 1 may report any stride, which must not narrow the vector.
    item = source.element_size()
    strides = [stride * item if size > 1 else 0 for size, stride in zip(source.shape[:-1], source.stride())]
    vector = math.gcd(16, features * item, source.data_ptr(), *strides)
    word = min(vector, 8)
    if kernel is _unpad_kernel:
        strides += [0] * missing

    width = features * item // vector
    # A tile is up to 128 threads wide. Short vectors get two to a thread.
    cols = min(1 << (width - 1).bit_length(), 128 if vector > 4 else 256)
    # Eight rows a thread keep enough loads in flight. With more coordinates, their registers would spill.
    rows = max(128 // cols, 1) * (8 if len(extent) == 1 else 4)
    programs = -(-math.prod(target.shape[:-1]) // rows) * -(-width // cols)
    with torch.cuda.device_of(source):
        kernel[(programs,)](
            triton.reinterpret(source, _WORDS[word]),
            triton.reinterpret(target, _WORDS[word]),
            sizes.contiguous(),
            offsets.contiguous(),
            None if starts is None else starts.contiguous(),
            count,
            width,
            *extent,
            *[1] * missing,
            values.shape[0],
            *(stride // vector for stride in strides),
            **fill,
            DIMS=len(extent),
            # Positions within one member, where the divisions are. Addresses always have 64 bits.
            INDEX=tl.int32 if max(math.prod(extent), values.shape[0]) + rows < 2**31 else tl.int64,
            VECTOR=vector // word,
            ROWS=rows,
            COLS=cols * vector // word,
        )
