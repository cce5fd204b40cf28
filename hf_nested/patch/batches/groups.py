"""Sequences of similar length as small padded batches, for code that only works on batch x length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...tensor import Layout
from ...tensor.layout import CPU, per_layout, ranges
from ...tensor.padding import pad, unpad

# What one more call of a layer costs: the rows that it takes to repay reading the weights, and its start-up time in
# multiply-adds.
CALL_COST = {"cpu": (100, 3e7), "other": (256, 1.5e11)}


@dataclass(frozen=True)
class Group:
    members: Tensor  # on the host
    layout: Layout
    rows: Tensor | None  # of the whole batch's buffer; None for all of them

    def padded(self, values: Tensor, axis: int = 0, fill: float = 0) -> Tensor:
        own = values if self.rows is None else values.index_select(axis, self.rows.to(values.device))
        if self.layout.is_dense():
            return own.unflatten(axis, (self.layout.count, self.layout.width)).movedim(axis, 0)
        return pad(own, self.layout, axis, fill)


@dataclass(frozen=True)
class Groups:
    each: list[Group]
    places: Tensor | None  # for each row of the batch, where it is among the groups' rows

    @classmethod
    def whole(cls, layout: Layout) -> Groups:
        """The padded batch that `layout` stands for."""
        flat = layout if layout.outer is None else layout.replace(outer=None)
        return cls([Group(torch.arange(layout.count, device=CPU), flat, None)], None)

    @classmethod
    def of(cls, layout: Layout, members: Sequence[Sequence[int]], device: torch.device) -> Groups:
        """Padded on the right."""
        indices = [torch.tensor(group, device=CPU) for group in members]
        layouts, order = [Layout(layout.sizes[index]) for index in indices], torch.cat(indices)
        rows = ranges(layout.offsets(CPU)[order], layout.lengths[order], layout.total)
        parts = rows.to(device, non_blocking=True).split([each.total for each in layouts])
        return cls(list(map(Group, indices, layouts, parts)), rows.argsort().to(device, non_blocking=True))

    def join(self, blocks: Sequence[Tensor], axis: int = 0) -> Tensor:
        """The batch's buffer, from a padded result for each group."""
        parts = [unpad(block, group.layout, axis) for block, group in zip(blocks, self.each, strict=True)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        return values if self.places is None else values.index_select(axis, self.places.to(values.device))

    def join_members(self, results: Sequence[Tensor]) -> Tensor:
        """The same for results that have one entry for each sequence."""
        if self.places is None:
            return results[0]
        order = torch.cat([group.members for group in self.each]).argsort()
        return torch.cat(list(results))[order.to(results[0].device, non_blocking=True)]


@per_layout
def by_length(layout: Layout, hidden_size: int, device: torch.device, most_tokens: int | None) -> Groups:
    """From the longest down, a group ends where its padding would cost more than another call."""
    rows, start_up = CALL_COST["cpu" if device.type == "cpu" else "other"]
    call, lengths = rows + start_up / (12 * hidden_size**2), layout.length_list()
    groups: list[list[int]] = []
    width = wasted = 0
    for member in sorted(range(layout.count), key=lengths.__getitem__, reverse=True):
        wasted += width - lengths[member]
        if not groups or wasted > call or (most_tokens and len(groups[-1]) * width >= most_tokens):
            groups.append([])
            width, wasted = lengths[member], 0
        groups[-1].append(member)
    return Groups.of(layout, groups, device)


def singles(layout: Layout, device: torch.device) -> Groups:
    return Groups.of(layout, [[member] for member in range(layout.count)], device)
