"""Running a base model on parts of a batch: cache-sized pieces for speed, or single sequences the stock way."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensor import Layout, NestedTensor, as_nested_tensor
from ..tensor.nested import wrap
from .inputs import Inputs, map_outputs

# Tokens x hidden size in a piece. The feed-forward activations of a piece then stay in the processor's cache, and
# below the size at which malloc returns memory to the system after each use.
PIECE_ELEMENTS = 400_000
# With fewer tokens, reading the weights starts to count against the matrix products.
PIECE_TOKENS = 768


def piece_bounds(layout: Layout, hidden_size: int) -> list[int]:
    """The members at which pieces of about equal size start, and then the number of members."""
    count = round(layout.total / max(PIECE_TOKENS, PIECE_ELEMENTS // hidden_size))
    if count < 2:
        return [0, layout.count]
    middles = layout.lengths.cumsum(0) - layout.lengths // 2
    cuts = torch.searchsorted(middles, torch.arange(1, count, device="cpu") * layout.total // count)
    return sorted({0, *cuts.tolist(), layout.count})


def in_pieces(run: Callable[..., Any], inputs: Inputs, layout: Layout, bounds: list[int]) -> Any:
    """`run` on each range of members. Pieces keep the batch's padded length, which some RoPE scalings depend on."""
    offsets, outputs = [0, *itertools.accumulate(layout.length_list())], []
    for first, last in itertools.pairwise(bounds):
        starts = None if layout.starts is None else layout.starts[first:last]
        piece = Layout(layout.sizes[first:last], extent=layout.extent, starts=starts)
        rows = slice(offsets[first], offsets[last])
        outputs.append(
            run(
                **{
                    name: wrap(x.values()[rows], piece) if isinstance(x, NestedTensor) else x
                    for name, x in inputs.items()
                }
            )
        )

    def join(name: str, parts: list[Tensor]) -> Tensor:
        if isinstance(parts[0], NestedTensor):
            return wrap(torch.cat([part.values() for part in parts]), layout)
        return torch.cat(parts)

    return _joined(outputs, join)


def as_dense(run: Callable[..., Any], inputs: Inputs, layout: Layout) -> Any:
    """`run` on sequences of one length as the dense batch that they are, which spares the cost of nesting."""
    grid = layout.count, layout.width
    outputs = run(**{k: x.values().unflatten(0, grid) if isinstance(x, NestedTensor) else x for k, x in inputs.items()})
    return map_outputs(outputs, lambda name, x: x if name == "pooler_output" else wrap(x.flatten(0, 1), layout))


def one_by_one(run: Callable[..., Any], inputs: Inputs, layout: Layout) -> Any:
    """`run` on each sequence as a dense batch of one: slow, and by definition what each sequence gets alone."""
    if layout.count == 0 or layout.shortest() == 0:
        raise ValueError("this call runs its sequences one by one, the stock way, and a model cannot run an empty one")
    flat = {name: x.flatten(0, x.batch_rank - 1) if isinstance(x, NestedTensor) else x for name, x in inputs.items()}

    def alone(name: str, value: Any, index: int) -> Any:
        if isinstance(value, NestedTensor):
            return value[index].unsqueeze(0)
        if name == "position_ids" and value is not None:
            start = 0 if layout.starts is None else int(layout.starts[index])
            row = value.reshape(-1, layout.width).expand(layout.count, -1)[index]
            return row[None, start : start + layout.length_list()[index]]
        is_batch = isinstance(value, Tensor) and value.dim() > 0 and len(value) == layout.count
        return value[index : index + 1] if is_batch else value

    def join(name: str, parts: list[Tensor]) -> Tensor:
        if name.endswith("attentions"):
            return as_nested_tensor([part.squeeze(0) for part in parts])
        if name == "pooler_output":
            return torch.cat(parts)
        return wrap((parts[0] if len(parts) == 1 else torch.cat(parts, 1)).squeeze(0), layout)

    calls = ({name: alone(name, value, index) for name, value in flat.items()} for index in range(layout.count))
    return _joined([run(**call) for call in calls], join)


def _joined(outputs: list[Any], join: Callable[[str, list[Tensor]], Tensor]) -> Any:
    def visit(name: str, parts: Any) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(visit(name, items) for items in zip(*parts))
        return None if parts[0] is None else join(name, list(parts))

    whole = outputs[0]
    for name in list(whole.keys()):
        whole[name] = visit(name, [output[name] for output in outputs])
    return whole
