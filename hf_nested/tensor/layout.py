"""Where the members of a batch lie: in the flat buffer, and in the padded tensor that it stands for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

import numpy as np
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
            if torch.is_inference_mode_enabled():
                # Autograd cannot save inference tensors, and a batch may be evaluated first and trained on later.
                with torch.inference_mode(False):
                    return lookup(layout, *args)
            layout.memo[key] = build(layout, *args)  # type: ignore[call-arg]
        return layout.memo[key]

    return cast(Callable[Concatenate["Layout", P], R], lookup)


def ranges(firsts: Tensor, counts: Tensor, total: int, step: int = 1) -> Tensor:
    """`counts[i]` integers from `firsts[i]` in steps of `step`, for each i, end to end."""
    shift = firsts - (counts.cumsum(0) - counts) * step
    return torch.arange(total, device=firsts.device) * step + shift.repeat_interleave(counts, output_size=total)


def is_recording() -> bool:
    """Whether `torch.compile` is at work on a graph."""
    return torch._guards.TracingContext.try_get() is not None


def count_of(number: Tensor) -> int:
    """A number of things, on the host. Under `torch.compile` it is a symbol that stands for any count."""
    count: Any = number.item()
    if not isinstance(count, int):
        torch._check(count >= 0)
    return count


def holds(condition: Tensor, failure: str) -> bool:
    """Whether a condition on the host is true everywhere. Under `torch.compile`, the graph checks it as it runs."""
    if type(condition) is Tensor:
        return bool(condition.all())
    torch._assert_async(condition.all(), failure)
    return True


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
        is_traced: `torch.compile` is recording, so the sizes are unknown and the other numbers are symbols.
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
        outline: Tensor | None = None,
    ) -> None:
        self.sizes, self.is_traced = sizes, type(sizes) is not Tensor
        self.count, self.ragged_rank = sizes.shape
        self.lengths = sizes.view(self.count) if self.ragged_rank == 1 else sizes.prod(1)
        self.total = count_of(self.lengths.sum()) if total is None else total
        if extent is None:
            extent = sizes.amax(0).tolist() if self.count else [0] * self.ragged_rank
        self.extent = tuple(extent)
        self.starts, self.outer, self.regular = starts, outer, regular
        self.batch_shape: tuple[int, ...] = (self.count,) if outer is None else outer.batch_shape + outer.extent
        self.is_simple = outer is None and self.ragged_rank == 1
        self.memo: dict[Any, Any] = {}
        if self.is_traced:
            self.outline = self.new_outline() if outline is None else outline

    def new_outline(self) -> Tensor:
        """The extent as a tensor without elements: a compiled graph only keeps sizes that some tensor has."""
        return self.sizes.new_empty(*self.extent, 0)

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

    def _known_lengths(self) -> Tensor:
        if self.is_traced:  # the compiler breaks the graph at this kind of error
            raise NotImplementedError(
                "this operation depends on each member's length, so torch.compile cannot record it"
            )
        return self.lengths

    @per_layout
    def length_list(self) -> list[int]:
        return self._known_lengths().tolist()

    @per_layout
    def shortest(self) -> int:
        return int(self._known_lengths().min()) if self.count else 0

    @per_layout
    def longest(self) -> int:
        return int(self._known_lengths().max()) if self.count else 0

    def is_dense(self) -> bool:
        """Whether this is a flat batch of sequences that fill their padded tensor."""
        return self.is_simple and not self.is_traced and 0 < self.total == self.count * self.width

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
        return torch.constant_pad_nd(self.on("lengths", device).cumsum(0), (1, 0))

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
        if self.is_simple and device == CPU and not self.is_traced and not torch._C._are_functorch_transforms_active():
            # On a small batch, numpy takes a fifth of torch's time.
            starts = None if self.starts is None else self.starts.numpy()
            mask = _within(np.arange(self.width), self.sizes.numpy(), starts)
            return torch.from_numpy(mask.ravel().nonzero()[0])
        slots, *rest = self.coordinates(device)
        for index, size in zip(rest, (self.batch_shape + self.extent)[1:]):
            slots = index + slots * size
        return slots

    def mask(self, device: torch.device) -> Tensor:
        """Batch shape + extent: true where a member is."""
        if not self.is_simple:
            mask = torch.zeros(self.batch_shape + self.extent, dtype=torch.bool, device=device)
            return mask.view(-1).index_fill_(0, self.slots(device), True).view(mask.shape)
        starts = None if self.starts is None else self.on("starts", device)
        return _within(torch.arange(self.width, device=device), self.on("sizes", device), starts)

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


def _within(columns: Any, sizes: Any, starts: Any) -> Any:
    """(members, width): which columns hold a member. For tensors and arrays alike."""
    if starts is None:
        return columns < sizes
    return (columns >= starts[:, None]) & (columns < starts[:, None] + sizes)


def _equal(a: Tensor, b: Tensor) -> bool:
    if type(a) is Tensor and type(b) is Tensor:
        return torch.equal(a, b)
    return a.shape == b.shape and holds(a == b, "nested tensors of unequal lengths do not combine")
