"""The Triton side of decoding attention.

A program takes one query, the heads that share a key head, and a share of the query's keys, so it reads each key once
for all those heads. When few queries would leave the GPU idle, the keys are split into several shares, which a second
kernel merges. The number of shares depends on shapes alone, so a CUDA graph stays valid as the sequences grow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512  # about four for each multiprocessor of a large GPU
_MIN_SHARE = 128  # columns of the table
_MAX_SHARES = 32

# Triton would otherwise compile again whenever one of these is 1, or a multiple of 16, or crosses 2^31.
_SIZES = ["slots", "height", "width", "row_stride", "bias_head_stride", "bias_query_stride", "bias_column_stride"]
_INDICES = ["table", "rows", "firsts", "lasts", "sinks", "bias"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_INDICES)
def _attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,  # (queries, heads, shares, value size)
    lse: tl.tensor,  # (queries, heads, shares), or None for one share
    table: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    slots: tl.int64,
    height: tl.int32,
    width: tl.int32,
    row_stride: tl.int64,
    bias_head_stride: tl.int64,
    bias_query_stride: tl.int64,
    bias_column_stride: tl.int64,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    index, share, shares = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    key_head = tl.program_id(1) % KEY_HEADS
    member = tl.program_id(1) // KEY_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    head, real_head = key_head * GROUP + member, member < GROUP
    place = index * (KEY_HEADS * GROUP) + head
    dim, value_dim = tl.arange(0, BLOCK_SIZE)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]
    q = tl.load(query + place[:, None] * SIZE + dim, real_head[:, None] & (dim < SIZE), 0.0)

    row = tl.load(rows + index)
    first = tl.minimum(tl.maximum(tl.load(firsts + index), 0), width)
    last = tl.where((row >= 0) & (row < height), tl.minimum(tl.maximum(tl.load(lasts + index), first), width), first)
    span = (last - first + shares * BLOCK_KEYS - 1) // (shares * BLOCK_KEYS) * BLOCK_KEYS
    first += share * span
    last = tl.minimum(last, first + span)

    # The online softmax: the largest score so far, and the sums of weights and of weighted values relative to it.
    top = tl.full([BLOCK_HEADS], float("-inf"), tl.float32)
    total = tl.full([BLOCK_HEADS], 0.0, tl.float32)
    mixed = tl.full([BLOCK_HEADS, BLOCK_VALUE], 0.0, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head, real_head & (share == 0), float("-inf")).to(tl.float32)
        total = tl.where(top == float("-inf"), 0.0, 1.0)
    for start in range(first, last, BLOCK_KEYS):
        column = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + row.to(tl.int64) * row_stride + column, column < last, -1).to(tl.int64)
        real = (slot >= 0) & (slot < slots)
        token = (slot * KEY_HEADS + key_head)[:, None]
        k = tl.load(keys + token * SIZE + dim, real[:, None] & (dim < SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (1 - 2 / (1 + tl.exp(tl.minimum(2 * scores / softcap, 80.0, tl.PropagateNan.ALL))))
        if bias is not None:
            own = bias + index * bias_query_stride + head[:, None].to(tl.int64) * bias_head_stride
            at = own + column[None, :].to(tl.int64) * bias_column_stride
            scores += tl.load(at, real_head[:, None] & real[None, :], 0.0).to(tl.float32)
        scores = tl.where(real[None, :], scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(scores - base[:, None]), tl.exp(top - base)
        v = tl.load(values + token * VALUE_SIZE + value_dim, real[:, None] & (value_dim < VALUE_SIZE), 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        total, top = total * decay + tl.sum(weights, 1), new_top

    total = tl.where(total == 0, 1.0, total)
    place = place * shares + share
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + place[:, None] * VALUE_SIZE + value_dim, result, real_head[:, None] & (value_dim < VALUE_SIZE))
    if lse is not None:
        tl.store(lse + place, top + tl.log(total), real_head)


@triton.jit(do_not_specialize=["shares"])
def _merge_kernel(
    parts: tl.tensor,
    lse: tl.tensor,
    output: tl.tensor,
    shares: tl.int32,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SHARES: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    place, share, dim = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SHARES), tl.arange(0, BLOCK_VALUE)
    at, real = place * shares + share, share < shares
    logs = tl.load(lse + at, real, float("-inf"))
    top = tl.max(logs, 0)
    weights = tl.exp(logs - tl.where(top == float("-inf"), 0.0, top))
    part = tl.load(parts + at[:, None] * VALUE_SIZE + dim[None, :], real[:, None] & (dim[None, :] < VALUE_SIZE), 0.0)
    total = tl.sum(weights, 0)
    result = tl.sum(part * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(output + place * VALUE_SIZE + dim, result.to(output.dtype.element_ty), dim < VALUE_SIZE)


def launch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    table: Tensor,
    rows: Tensor,
    firsts: Tensor,
    lasts: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
) -> None:
    """Write all of `output`, which is contiguous and not empty."""
    (count, heads, size), (slots, key_heads, value_size) = query.shape, values.shape
    group = heads // key_heads
    # A matrix product is at least 16 wide.
    block_size, block_value = (max(triton.next_power_of_2(n), 16) for n in (size, value_size))
    row_bytes = max(block_size, block_value) * query.element_size()
    block_heads = 16 if group <= 16 or row_bytes > 256 else 32
    programs = key_heads * triton.cdiv(group, block_heads)
    shares = min(triton.cdiv(_PROGRAMS, count * programs), triton.cdiv(table.shape[1], _MIN_SHARE), _MAX_SHARES)

    parts, lse = output, None
    if shares > 1:
        parts = output.new_empty(count, heads, shares, value_size, dtype=torch.float32)
        lse = parts.new_empty(count, heads, shares)
    if table.stride(1) != 1:
        table = table.contiguous()
    with torch.cuda.device_of(query):
        _attend_kernel[(count, programs, shares)](
            query.contiguous(),
            keys.contiguous(),
            values.contiguous(),
            parts,
            lse,
            table,
            rows.contiguous(),
            firsts.contiguous(),
            lasts.contiguous(),
            None if sinks is None else sinks.contiguous(),
            bias,
            scale,
            softcap or None,
            slots,
            len(table),
            table.shape[1] if bias is None else min(table.shape[1], bias.shape[2]),
            table.stride(0),
            *((0, 0, 0) if bias is None else bias.expand(heads, count, -1).stride()),
            KEY_HEADS=key_heads,
            GROUP=group,
            SIZE=size,
            VALUE_SIZE=value_size,
            BLOCK_HEADS=block_heads,
            BLOCK_KEYS=16 if query.element_size() == 4 else 64 if row_bytes <= 256 else 32,
            BLOCK_SIZE=block_size,
            BLOCK_VALUE=block_value,
            num_warps=4 if row_bytes <= 256 else 8,
            num_stages=3,  # one of them loads the slots, from which the next loads its keys
        )
        if shares > 1:
            _merge_kernel[(count * heads,)](
                parts, lse, output, shares, VALUE_SIZE=value_size, BLOCK_SHARES=_MAX_SHARES, BLOCK_VALUE=block_value
            )
