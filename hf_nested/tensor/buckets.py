"""Sequences of similar length as small padded blocks, for operations that torch only has for dense tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import CPU, Layout


@dataclass(frozen=True)
class Buckets:
    """Index maps between the rows of a layout and blocks of (members, width) rows.

    A sequence is padded on the right with copies of its own last row, so that nothing crosses between sequences,
    not even a NaN.
    """

    shapes: list[tuple[int, int]]
    sources: Tensor  # for each row of the blocks, the row that it copies
    places: Tensor  # for each row, where it is in the blocks

    @classmethod
    def plan(cls, layout: Layout, groups: Iterable[Tensor], device: torch.device) -> Buckets:
        """`groups` holds the members of each block. Together they hold every member that is not empty."""
        shapes, sources, base = [], [], 0
        firsts = torch.zeros_like(layout.lengths)
        for members in groups:
            lengths = layout.lengths[members]
            count, width = len(members), int(lengths.max())
            columns = torch.minimum(torch.arange(width, device=CPU), lengths[:, None] - 1)
            sources.append((layout.offsets(CPU)[members, None] + columns).flatten())
            firsts[members] = torch.arange(base, base + count * width, width, device=CPU)
            shapes.append((count, width))
            base += count * width
        places = firsts[layout.owners(CPU)] + layout.positions(CPU)
        return cls(shapes, torch.cat(sources).to(device, non_blocking=True), places.to(device, non_blocking=True))

    def split(self, rows: Tensor) -> list[Tensor]:
        """(total, ...) to one (members, width, ...) tensor for each block."""
        blocks = rows.index_select(0, self.sources).split([count * width for count, width in self.shapes])
        return [block.unflatten(0, shape) for block, shape in zip(blocks, self.shapes)]

    def merge(self, blocks: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = [block.flatten(0, 1) for block in blocks]
        return (flat[0] if len(flat) == 1 else torch.cat(flat)).index_select(0, self.places)
