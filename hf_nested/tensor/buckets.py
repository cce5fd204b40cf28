"""Sequences of similar length as small padded blocks, for operations that torch only has for dense tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .indices import on, spans
from .layout import Layout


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
    def plan(
        cls, layout: Layout, groups: Sequence[Any], device: torch.device, widths: Sequence[int] | None = None
    ) -> Buckets:
        """`groups` holds the members of each block, and together every member that is not empty.

        By default, a block is as wide as its longest member.
        """
        lengths, members = layout.lengths.numpy(), np.concatenate(groups)
        widths = widths or [int(lengths[group].max()) for group in groups]
        shapes = [(len(group), width) for group, width in zip(groups, widths)]
        sizes, ends = np.repeat(widths, list(map(len, groups))), lengths.cumsum()[members]
        sources = np.minimum(spans(ends - lengths[members], sizes), (ends - 1).repeat(sizes))
        firsts = np.zeros_like(lengths)
        firsts[members] = sizes.cumsum() - sizes
        return cls(shapes, on(device, sources), on(device, spans(firsts, lengths)))

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of the blocks, end to end."""
        return rows.index_select(0, self.sources)

    def scatter(self, rows: Tensor) -> Tensor:
        """The inverse of `gather`."""
        return rows.index_select(0, self.places)


def as_blocks(rows: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Views of consecutive rows as blocks of (members, width, ...)."""
    parts = [rows] if len(shapes) == 1 else rows.split_with_sizes([count * width for count, width in shapes])
    return [part.view(*shape, *rows.shape[1:]) for part, shape in zip(parts, shapes)]
