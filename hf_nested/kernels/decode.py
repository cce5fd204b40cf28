"""Attention of single queries straight from the pools of a KV cache, as a torch operator. It has no backward pass.

Query i attends to the slots `table[rows[i], firsts[i]:lasts[i]]`. Checking those values would cost a sync. Instead,
nothing outside the table or the pools is ever read.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 256


def supports(pool: Tensor) -> bool:
    """Whether `attend` can read this pool."""
    return (
        _HAS_TRITON
        and pool.is_cuda
        and pool.dtype in _DTYPES
        and pool.shape[-1] <= _MAX_HEAD_SIZE
        and not torch.version.hip
        and torch.cuda.get_device_properties(pool.device).major >= 8
    )


@torch.library.custom_op("hf_nested::decode_attention", mutates_args=())
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    firsts: Tensor,
    lasts: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The kernel behind `pooled_attention`, which describes and checks the arguments."""
    from .decode_triton import launch

    output = _empty_output(query, keys, values)
    launch(query, keys, values, output, table, rows, firsts, lasts, scale, softcap, sinks, bias)
    return output


@attend.register_fake
def _empty_output(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[2])
