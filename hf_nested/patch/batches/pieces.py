"""Running a base model on parts of a batch: cache-sized pieces for speed, or padded groups the stock way."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...tensor import Layout, NestedTensor, as_nested_tensor
from ...tensor.nested import wrap
from .groups import Group, Groups
from .inputs import PER_TOKEN_OUTPUTS, STATE_OUTPUTS, Inputs, map_outputs

# The most tokens x hidden size in a piece. Its feed-forward activations then stay near the processor's cache, and below
# the size at which malloc returns memory to the system after each use.
PIECE_ELEMENTS = 1_300_000
# With fewer tokens, reading the weights starts to count against the matrix products.
PIECE_TOKENS = 1024


def piece_tokens(hidden_size: int) -> int:
    return max(PIECE_TOKENS, PIECE_ELEMENTS // hidden_size)


def piece_bounds(layout: Layout, hidden_size: int) -> list[int]:
    """The members at which pieces of about equal size start, and then the number of members."""
    count = -(-layout.total // piece_tokens(hidden_size))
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
        own = {name: wrap(x.values()[rows], piece) for name, x in inputs.items() if isinstance(x, NestedTensor)}
        outputs.append(run(**inputs | own))

    def join(name: str, parts: list[Tensor]) -> Tensor:
        if isinstance(parts[0], NestedTensor):
            return wrap(torch.cat([part.values() for part in parts]), layout)
        return torch.cat(parts)

    return joined(outputs, join)


def as_dense(run: Callable[..., Any], inputs: Inputs, layout: Layout) -> Any:
    """`run` on sequences of one length as the dense batch that they are, which spares the cost of nesting."""

    def dense(nested: NestedTensor) -> Tensor:
        return nested.values().unflatten(0, (layout.count, nested.nested_layout.width))

    def nested(name: str, tensor: Tensor) -> Tensor:
        if name == "router_logits":
            return tensor.flatten(0, -2)
        return wrap(tensor.flatten(0, 1), layout) if name in PER_TOKEN_OUTPUTS else tensor

    return map_outputs(run(**{k: dense(x) if isinstance(x, NestedTensor) else x for k, x in inputs.items()}), nested)


def in_groups(run: Callable[[Group, Inputs], Any], inputs: Inputs, layout: Layout, groups: Groups, pad: int) -> Any:
    """`run` on each group as a stock padded batch. A group of one is by definition what a sequence gets alone."""
    if layout.count == 0 or layout.shortest() == 0:
        raise ValueError("this call runs its sequences the stock way, and a stock model cannot run an empty one")

    def part(name: str, value: Any, group: Group) -> Any:
        if isinstance(value, NestedTensor) and not name.startswith("encoder_"):
            return group.padded(value.values(), fill=pad if name == "input_ids" else 0)
        if isinstance(value, NestedTensor):
            return (value if group.rows is None else value[group.members]).to_padded_tensor(0)
        if not isinstance(value, Tensor) or group.rows is None or value.dim() == 0:
            return value
        if name == "position_ids":
            value = value[..., : group.layout.width]
            return value if value.dim() == 1 or value.shape[-2] == 1 else value[..., group.members, :]
        return value[group.members] if len(value) == layout.count else value

    def join(name: str, parts: list[Tensor]) -> Tensor:
        grids = [(group.layout.count, group.layout.width) for group in groups.each]
        if name == "router_logits":
            return groups.join([x.reshape(*grid, x.shape[-1]) for x, grid in zip(parts, grids)])
        if name in PER_TOKEN_OUTPUTS and all(x.shape[:2] == grid for x, grid in zip(parts, grids)):
            return wrap(groups.join(parts), layout)
        if len(parts) == 1 and groups.places is None:
            return parts[0]
        if parts[0].dim() <= 2:
            return groups.join_members(parts)
        if len(parts) < layout.count:
            raise NotImplementedError(f"{name} does not have one entry for each token")
        order = torch.cat([group.members for group in groups.each]).argsort().tolist()
        return as_nested_tensor([parts[index].squeeze(0) for index in order])

    calls = ((group, {name: part(name, value, group) for name, value in inputs.items()}) for group in groups.each)
    return joined([run(*call) for call in calls], join)


def joined(outputs: list[Any], join: Callable[[str, list[Tensor]], Tensor]) -> Any:
    """One output from those of a batch's parts. The state of parts, such as their caches, does not join."""

    def visit(name: str, parts: Any) -> Any:
        if isinstance(parts[0], tuple | list):
            return tuple(visit(name, items) for items in zip(*parts))
        return join(name, list(parts)) if isinstance(parts[0], Tensor) else parts[0]

    if not isinstance(outputs[0], dict):
        return visit("", outputs)
    fields = {name: visit(name, [each[name] for each in outputs]) for name in outputs[0] if name not in STATE_OUTPUTS}
    state = {name: value for name, value in outputs[0].items() if name in STATE_OUTPUTS and len(outputs) == 1}
    return type(outputs[0])(**fields | state)
