"""Where the members of a batch lie: in the flat buffer, and in the padded tensor that it stands for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

Side = Literal["left", "right"]
CPU = torch.device("cpu")

P = ParamSpec("P")
R = TypeVar("R")


def per_layout(build: Callable[Concatenate[Layout, P], R]) -> Callable[Concatenate[Layout, P], R]:
    """Memoise a function of a layout (and of hashable, positional arguments) on that layout."""

    @functools.wraps(build)
    def lookup(layout: Layout, *args: Any) -> R:
        key = (build, *args)
        if key not in layout.memo:
            # Autograd cannot save inference tensors, and a batch may be evaluated first and trained on later.
            with torch.inference_mode(False):
                layout.memo[key] = build(layout, *args)  # type: ignore[call-arg]
        return layout.memo[key]

    return cast(Callable[Concatenate["Layout", P], R], lookup)


def ranges(firsts: Tensor, counts: Tensor, total: int, step: int = 1) -> Tensor:
    """`counts[i]` integers from `firsts[i]` in steps of `step`, for each i, end to end."""
    shift = firsts - (counts.cumsum(0) - counts) * step
    return torch.arange(total, device=firsts.device) * step + shift.repeat_interleave(counts, output_size=total)


class Layout:
    """The structure of a batch. It is immutable, lives on the host, and builds its device index maps on first use.

    Each member fills `sizes[i].prod()` consecutive rows of the buffer, in row-major order.

    Attributes:
        sizes: (members, ragged dimensions), int64.
        lengths: (members,), the rows of each member.
        total: the rows of all members.
        extent: the padded size of each ragged dimension.
        starts: (members,), the padding before each member. None when all padding is on the right.
        outer: the layout that groups the members, for lists of lists. Its rows are this layout's members.
        regular: this layout groups members in equal numbers by construction, like the choices of a question.
    """

    def __init__(
        self,
        sizes: Tensor,
        *,
        total: int | None = None,
        extent: Sequence[int] | None = None,
        starts: Tensor | None = None,
        outer: Layout | None = None,
        regular: bool = False,
    ) -> None:
        self.sizes = sizes
        self.count, self.ragged_rank = sizes.shape
        self.lengths = sizes.view(self.count) if self.ragged_rank == 1 else sizes.prod(1)
        self.total = int(self.lengths.sum()) if total is None else total
        if extent is None:
            extent = sizes.amax(0).tolist() if self.count else [0] * self.ragged_rank
        self.extent = tuple(extent)
        self.starts, self.outer, self.regular = starts, outer, regular
        self.batch_shape: tuple[int, ...] = (self.count,) if outer is None else outer.batch_shape + outer.extent
        self.is_simple = outer is None and self.ragged_rank == 1
        self.memo: dict[Any, Any] = {}

    @classmethod
    def of(cls, lengths: Sequence[int] | Tensor, **kwargs: Any) -> Layout:
        """The layout of sequences of the given lengths."""
        return cls(torch.as_tensor(lengths, dtype=torch.int64, device=CPU).reshape(-1, 1), **kwargs)

    @classmethod
    def uniform(cls, count: int, length: int, **kwargs: Any) -> Layout:
        return cls(torch.full((count, 1), length, device=CPU), total=count * length, extent=(length,), **kwargs)

    @classmethod
    def from_mask(cls, mask: Tensor) -> Layout | None:
        """The layout of a (batch, width) boolean mask, or None if a row has a hole. One transfer to the host."""
        mask = mask.cpu()
        count, width = mask.shape
        lengths = mask.sum(1, keepdim=True)
        if width == 0 or not (mask[:, 1:] > mask[:, :-1]).any():
            return cls(lengths, extent=(width,))
        starts = mask.to(torch.uint8).argmax(1)
        layout = cls(lengths, extent=(width,), starts=starts)
        return layout if count and torch.equal(layout.mask(CPU), mask) else None

    def replace(self, **changes: Any) -> Layout:
        fields = {name: getattr(self, name) for name in ("total", "extent", "starts", "outer", "regular")}
        return Layout(self.sizes, **fields | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.sizes,), self.__dict__ | {"memo": {}}

    @property
    def width(self) -> int:
        """The padded length of sequences."""
        return self.extent[0]

    @per_layout
    def length_list(self) -> list[int]:
        return self.lengths.tolist()

    @per_layout
    def shortest(self) -> int:
        return int(self.lengths.min()) if self.count else 0

    @per_layout
    def longest(self) -> int:
        return int(self.lengths.max()) if self.count else 0

    def is_dense(self) -> bool:
        """Whether this is a flat batch of sequences that fill their padded tensor."""
        return self.is_simple and 0 < self.total == self.count * self.width

    def same_members(self, other: Layout) -> bool:
        """Whether the members have the same sizes and grouping, wherever their padding is."""
        if self.sizes is not other.sizes and not _equal(self.sizes, other.sizes):
            return False
        if self.outer is None or other.outer is None:
            return self.outer is other.outer
        return self.outer.same_members(other.outer)

    # Index maps. They are computed on the device from the lengths alone, and never wait for it.

    @per_layout
    def on(self, name: Literal["sizes", "lengths", "starts"], device: torch.device) -> Tensor:
        return getattr(self, name).to(device, non_blocking=True)

    @per_layout
    def offsets(self, device: torch.device) -> Tensor:
        """(members + 1,): each member's first row, then the total."""
        return torch.nn.functional.pad(self.on("lengths", device).cumsum(0), (1, 0))

    @per_layout
    def cu_seqlens(self, device: torch.device) -> Tensor:
        """The offsets as attention kernels take them."""
        if self.total >= 2**31:
            raise ValueError(f"attention kernels address at most 2**31 - 1 tokens, and this batch has {self.total}")
        return self.offsets(device).int()

    @per_layout
    def owners(self, device: torch.device) -> Tensor:
        """(total,): the member of each row."""
        return torch.repeat_interleave(self.on("lengths", device), output_size=self.total)

    @per_layout
    def positions(self, device: torch.device) -> Tensor:
        """(total,): each row's place in its member."""
        return torch.arange(self.total, device=device) - self.offsets(device).index_select(0, self.owners(device))

    @per_layout
    def coordinates(self, device: torch.device) -> tuple[Tensor, ...]:
        """Each row's index in the padded tensor: a (total,) tensor for every batch and ragged dimension."""
        owners, position = self.owners(device), self.positions(device)
        inner: list[Tensor] = []
        for dim in range(self.ragged_rank - 1, 0, -1):
            size = self.on("sizes", device)[:, dim].index_select(0, owners)
            inner.insert(0, position % size)
            position = position // size
        if self.starts is not None:
            position = position + self.on("starts", device).index_select(0, owners)
        batch = [owners] if self.outer is None else [index[owners] for index in self.outer.coordinates(device)]
        return (*batch, position, *inner)

    @per_layout
    def slots(self, device: torch.device) -> Tensor:
        """(total,): each row's index in the padded tensor with its batch and ragged dimensions flattened."""
        slots, *rest = self.coordinates(device)
        for index, size in zip(rest, (self.batch_shape + self.extent)[1:]):
            slots = torch.add(index, slots, alpha=size) if isinstance(size, int) else index + slots * size
        return slots

    def mask(self, device: torch.device) -> Tensor:
        """Batch shape + extent: true where a member is."""
        if not self.is_simple:
            mask = torch.zeros(self.batch_shape + self.extent, dtype=torch.bool, device=device)
            return mask.view(-1).index_fill_(0, self.slots(device), True).view(mask.shape)
        columns = torch.arange(self.width, device=device)
        if self.starts is None:
            return columns < self.on("sizes", device)
        columns = columns - self.on("starts", device)[:, None]
        return (columns >= 0) & (columns < self.on("sizes", device))

    # Derived layouts.

    def padded_to(self, extent: Sequence[int], side: Side | None = None) -> Layout:
        """The same members in another padded tensor. By default the padding stays on its side."""
        extent = tuple(extent)
        if side is None and extent == self.extent:
            return self
        left = self.starts is not None if side is None else side == "left"
        if left and self.ragged_rank > 1:
            raise ValueError("only members with one ragged dimension can be padded on the left")
        return self.replace(extent=extent, starts=extent[0] - self.lengths if left else None)

    def resized(self, lengths: Tensor, width: int, total: int | None = None) -> Layout:
        """These sequences after a change of length, as near their place in the padded tensor as they fit."""
        starts = None if self.starts is None else torch.minimum(self.starts, width - lengths)
        return Layout(lengths[:, None], total=total, extent=(width,), starts=starts, outer=self.outer)

    def regrouped(self, batch_shape: tuple[int, ...]) -> Layout | None:
        """The same members under another batch shape, as when each question's choices join the batch, if they fit."""
        if batch_shape == self.batch_shape:
            return self
        if not math.prod(batch_shape) == math.prod(self.batch_shape) == self.count:
            return None
        outer = None
        for depth in range(1, len(batch_shape)):
            outer = Layout.uniform(math.prod(batch_shape[:depth]), batch_shape[depth], outer=outer, regular=True)
        return self.replace(outer=outer)

    def take(self, index: Tensor) -> tuple[Layout, Tensor]:
        """The layout of the entries `index` of the first dimension, and which members those hold."""
        outer = None
        if self.outer is not None:
            outer, groups = self.outer.take(index)
            index = ranges(self.outer.offsets(CPU)[groups], outer.lengths, outer.total)
        if self.starts is None:
            extent = self.extent if self.regular else None
            return Layout(self.sizes[index], extent=extent, outer=outer, regular=self.regular), index
        return Layout(self.sizes[index], extent=self.extent, starts=self.starts[index], outer=outer), index

    def without_batch(self) -> Layout | None:
        """The layout of a batch of one entry, seen as that entry. None if the entry is a plain tensor."""
        return None if self.outer is None else self.replace(outer=self.outer.without_batch())


def _equal(a: Tensor, b: Tensor) -> bool:
    if type(a) is Tensor and type(b) is Tensor:
        return torch.equal(a, b)
    # Under torch.compile the lengths are unknown, so the compiled code checks them.
    if a.shape != b.shape:
        return False
    torch._assert_async((a == b).all(), "nested tensors of unequal lengths do not combine")
    return True
