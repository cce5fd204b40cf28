"""`NestedTensor`: a flat buffer and a layout, behind the interface of the padded tensor."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import packing
from .dispatch import HANDLERS, Function, mismatch, unsupported
from .layout import CPU, Layout, Side, holds, is_recording
from .padding import pad, unpad

plain = torch._C.DisableTorchFunctionSubclass
_make_wrapper = Tensor._make_wrapper_subclass


class Options(NamedTuple):
    """How `.tensor` and `.mask` look. Results inherit the options of their first nested operand."""

    padding_value: float = 0
    mask_value: bool = False
    batch_first: bool = True


def _option(name: str) -> Any:
    def store(self: NestedTensor, value: Any) -> None:
        self.options = self.options._replace(**{name: value})

    return property(lambda self: getattr(self.options, name), store)


def _of_values(name: str) -> Any:
    return property(lambda self: getattr(self._buffer, name))


class NestedTensor(Tensor):
    """A batch of tensors of different sizes, stored without padding.

    Shapes and dimension numbers are those of the padded tensor, and every operation treats each member as if it were
    alone. The buffer is (*lead, total, *trail): the members' ragged dimensions are flattened into rows, which lie end
    to end along `axis`.

    >>> nt = NestedTensor([1, 2, 3], [4])
    >>> nt.shape, (nt * 2).sum(1)
    (torch.Size([2, 3]), tensor([12,  8]))
    """

    _buffer: Tensor
    nested_layout: Layout
    axis: int
    options: Options
    _shape: tuple[int, ...]
    _attached = False  # whether autograd knows that this tensor and `_buffer` are one
    _host: tuple[Tensor, int] | None = None  # a host copy of `_buffer`, and the version that it is a copy of

    def __new__(
        cls,
        *members: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
        **options: Any,
    ) -> NestedTensor:
        one_list = len(members) == 1 and not packing.is_member(members[0])
        values, layout, axis = packing.pack(members[0] if one_list else members, dtype, device)
        nested = wrap(values, layout, axis, Options(**options))
        return nested.requires_grad_() if requires_grad else nested

    def __init__(self, *members: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def from_values(values: Tensor, lengths: Sequence[int] | Tensor, **options: Any) -> NestedTensor:
        """Members that lie end to end in `values` (total, ...), which is not copied."""
        counts = torch.as_tensor(lengths, device=CPU)
        if (
            counts.dim() != 1
            or (counts.numel() and counts.is_floating_point())
            or not holds(counts >= 0, "a length < 0")
        ):
            raise ValueError(f"lengths must be a flat list of integers, none negative, not {lengths}")
        if values.dim() == 0 or not holds(counts.sum() == values.shape[0], "the lengths do not add up to the values"):
            raise ValueError(f"the lengths add up to {counts.sum()}, but the values have shape {tuple(values.shape)}")
        return wrap(values, Layout.of(counts.clone(), total=values.shape[0]), 0, Options(**options))

    @staticmethod
    def from_tensor_mask(padded: Tensor, mask: Tensor, **options: Any) -> NestedTensor:
        """The parts of `padded` that `mask` marks: the inverse of `.tensor` and `.mask`, given the same options."""
        settings = Options(**options)
        real = mask.bool() != settings.mask_value
        if real.dim() < 2 or real.shape != padded.shape[: real.dim()]:
            raise mismatch("from_tensor_mask", padded, mask)
        if not settings.batch_first:
            padded, real = padded.transpose(0, 1), real.transpose(0, 1)
        layout = packing.layout_of_mask(real)
        return wrap(unpad(padded, layout), layout, 0, settings)

    @staticmethod
    def from_jagged(jagged: Tensor, **options: Any) -> NestedTensor:
        """A jagged `torch.nested` tensor, on the same buffer unless that has gaps."""
        if jagged.layout != torch.jagged:
            raise ValueError(f"from_jagged takes a torch.nested tensor of layout torch.jagged, not {jagged.layout}")
        source: Any = jagged
        if source.lengths() is not None:
            return NestedTensor(list(jagged.unbind()), **options)
        offsets, axis = source.offsets().cpu().long(), source._ragged_idx - 1
        if not holds(offsets.diff() >= 0, "a length < 0"):
            raise ValueError(f"the offsets of a jagged tensor must not decrease, unlike {offsets}")
        values = jagged.values().narrow(axis, int(offsets[0]), int(offsets[-1] - offsets[0]))
        return wrap(values, Layout.of(offsets.diff()), axis, Options(**options))

    def to_jagged(self) -> Tensor:
        """A jagged `torch.nested` tensor on the same buffer."""
        layout = self.nested_layout
        if not layout.is_simple:
            raise unsupported("to_jagged", "with several ragged dimensions, which torch.jagged cannot hold")
        return torch.nested.nested_tensor_from_jagged(
            self.values(),
            layout.offsets(self.device),
            jagged_dim=self.axis + 1,
            min_seqlen=layout.shortest(),
            max_seqlen=layout.longest(),
        )

    def nested_like(self, padded: Tensor) -> NestedTensor:
        """The parts of `padded`, which is laid out like `.tensor` but may have other features, that this one fills."""
        source = padded if self.options.batch_first else padded.transpose(0, 1)
        layout, shape, depth = self.nested_layout, tuple(source.shape), self.batch_rank
        extent = shape[depth + self.axis :][: layout.ragged_rank]
        fits = len(extent) == layout.ragged_rank and all(map(operator.ge, extent, layout.extent))
        if not fits or shape[:depth] != layout.batch_shape:
            raise mismatch("nested_like", self, padded)
        return wrap(unpad(source, layout.padded_to(extent), self.axis), layout, self.axis, self.options)

    def with_values(self, values: Tensor) -> NestedTensor:
        """This structure around another buffer with the same rows."""
        if values.dim() <= self.axis or values.shape[self.axis] != self.nested_layout.total:
            raise mismatch("with_values", self, values)
        return wrap(values, self.nested_layout, self.axis, self.options)

    # Structure.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._shape)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return torch.Size(self._shape) if dim is None else self._shape[dim]

    def dim(self) -> int:
        return len(self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def numel(self) -> int:
        """The number of real elements."""
        return self._buffer.numel()

    ndim = property(dim)  # type: ignore[assignment]
    dtype = _of_values("dtype")
    device = _of_values("device")
    padding_value = _option("padding_value")
    mask_value = _option("mask_value")
    batch_first = _option("batch_first")

    @property
    def batch_rank(self) -> int:
        """How many leading dimensions count members: one, and one more for each level of lists."""
        return len(self.nested_layout.batch_shape)

    @property
    def ragged_span(self) -> range:
        """The dimensions that are flattened into rows."""
        first = len(self.nested_layout.batch_shape) + self.axis
        return range(first, first + self.nested_layout.ragged_rank)

    @property
    def ragged_dims(self) -> tuple[int, ...]:
        """The dimensions along which members may differ. The others are regular."""
        span, layout = self.ragged_span, self.nested_layout
        dims = [span.start] + [d for d, size in zip(span[1:], layout.sizes.T[1:]) if (size != size[:1]).any()]
        while (outer := layout.outer) is not None:
            if not outer.regular:
                dims.insert(0, len(outer.batch_shape))
            layout = outer
        return tuple(dims)

    def member_sizes(self) -> Tensor:
        """(members, rank): the shape of each member, or of each innermost member of a list of lists."""
        span, sizes = self.ragged_span, self.nested_layout.sizes
        shapes = sizes.new_tensor(self._shape).repeat(len(sizes), 1)
        shapes[:, span.start : span.stop] = sizes
        return shapes[:, self.batch_rank :]

    def lengths(self) -> Tensor:
        """(members,): the rows of each member, on this tensor's device."""
        return self.nested_layout.on("lengths", self.device).clone()

    def offsets(self) -> Tensor:
        """(members + 1,): each member's first row in `values()`, then their number."""
        return self.nested_layout.offsets(self.device).clone()

    # Contents.

    def values(self) -> Tensor:
        """The buffer: no copy, and differentiable."""
        if not self._attached and torch.is_grad_enabled():
            with plain():
                # A custom autograd function that returned this tensor has put the history on it, not on its values.
                if _requires_grad(self):
                    self._buffer, self._attached = _Open.apply(self), True
        return self._buffer

    def host_values(self) -> Tensor:
        """The buffer on the host. For integers that came from there, and have not changed, this costs no transfer."""
        if self._host is not None and self._host[1] == self._buffer._version:
            return self._host[0]
        return self._buffer.cpu()

    def to_padded_tensor(  # type: ignore[override]
        self, padding: float | None = None, output_size: Sequence[int] | None = None, *, side: Side | None = None
    ) -> Tensor:
        """A new dense tensor, batch first. By default it has this tensor's shape, padding value and side."""
        fill = self.options.padding_value if padding is None else padding
        if output_size is None and side is None:
            return pad(self.values(), self.nested_layout, self.axis, fill)
        if side not in (None, "left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        size, span = self._shape if output_size is None else tuple(output_size), self.ragged_span
        if len(size) != self.dim() or any(wanted < needed for wanted, needed in zip(size, self._shape)):
            raise ValueError(f"output_size {size} cannot hold a nested tensor of shape {self._shape}")
        padded = pad(self.values(), self.nested_layout.padded_to(size[span.start : span.stop], side), self.axis, fill)
        if padded.shape == size:
            return padded
        larger = padded.new_full(size, fill)
        larger[tuple(map(slice, padded.shape))] = padded
        return larger

    @property
    def tensor(self) -> Tensor:
        """The padded tensor, filled with `padding_value`."""
        padded = self.to_padded_tensor()
        return padded if self.batch_first else padded.transpose(0, 1)

    @property
    def mask(self) -> Tensor:
        """The padded shape up to the last ragged dimension: `mask_value` at padding, and its opposite elsewhere."""
        mask, depth = self.nested_layout.mask(self.device), self.batch_rank
        if self.axis:
            mask = mask[(slice(None),) * depth + (None,) * self.axis].expand(self._shape[: self.ragged_span.stop])
        mask = ~mask if self.mask_value else mask
        return mask if self.batch_first else mask.transpose(0, 1)

    def leaves(self) -> list[Tensor]:
        """Views of the innermost members."""
        layout = self.nested_layout
        if not layout.count:
            return []
        parts = self.values().split_with_sizes(layout.length_list(), self.axis)
        if layout.ragged_rank == 1:
            return list(parts)
        return [part.unflatten(self.axis, size) for part, size in zip(parts, layout.sizes.tolist())]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def tolist(self) -> list[Any]:
        return [member.tolist() for member in self.detach().cpu().unbind()]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.nested_layout.is_traced:
            return f"NestedTensor(shape={self._shape}, dtype={self.dtype})"
        plain, count = self.detach(), len(self)
        shown = range(count) if count <= 8 else (0, 1, 2, None, count - 2, count - 1)
        members = "".join("\n" + ("..." if index is None else repr(plain[index])) + "," for index in shown)
        grad = ", requires_grad=True" if self.requires_grad else ""
        return "NestedTensor([" + members.replace("\n", "\n  ") + f"\n], shape={self._shape}{grad})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    # Autograd. The history lives in `_buffer`, where operations cost what they cost on a flat tensor. The wrapper is
    # attached to it for code that only sees the wrapper: custom autograd functions, checkpointing, DDP.

    def attach(self) -> NestedTensor:
        """Make autograd see this tensor as `_buffer` is now. Needed again after that changes in place."""
        if self._buffer.requires_grad and torch.is_grad_enabled():
            if torch._C._are_functorch_transforms_active():
                raise unsupported("torch.func transforms")
            with plain():
                _attach(self._buffer, self)
            self._attached = True
        return self

    def requires_grad_(self, mode: bool = True) -> NestedTensor:
        if self.nested_layout.is_traced:  # the compiler differentiates with respect to the wrapper
            with plain():
                return Tensor.requires_grad_(self, mode)  # type: ignore[return-value]
        with torch.enable_grad():
            self.values().requires_grad_(mode)
            if self._attached and not mode:
                with plain():
                    Tensor.detach_(self)
                self._attached = False
            return self.attach()

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        with plain():
            return self._buffer.requires_grad or _requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    @property
    def grad(self) -> NestedTensor | None:  # type: ignore[override]
        grad = None if is_recording() else self._buffer.grad
        return None if grad is None else self.with_values(grad)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._buffer.grad = None if grad is None else _rows_of(grad, self.nested_layout, self.axis)

    # Protocols.

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = HANDLERS.get(func)
        if handler is None:
            raise unsupported(func)
        return handler(func, *args, **kwargs) if kwargs else handler(func, *args)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only torch's C++ gets here: autograd, when it copies, aliases or adds wrappers, and scatter."""
        first, name = args[0], func.overloadpacket.__name__
        if name in ("detach", "alias") or (name == "view" and tuple(args[1]) == first._shape):
            return first.with_values(first._buffer.detach())
        if name in ("clone", "_to_copy", "zeros_like", "ones_like", "empty_like"):
            return first.with_values(func(first._buffer.detach(), **(kwargs or {})))
        if name == "add":
            nested = first if isinstance(first, NestedTensor) else args[1]
            terms = (_rows_of(term, nested.nested_layout, nested.axis) for term in args[:2])
            return nested.with_values(func(*terms, **(kwargs or {})))
        if name in ("split", "split_with_sizes", "slice"):
            raise NotImplementedError(
                "nn.DataParallel, which Trainer picks on a machine with several GPUs, cannot split a nested batch. "
                "Start one process for each GPU with `accelerate launch` or `torchrun`, or pass padded batches."
            )
        raise unsupported(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        from .storage import restore, store

        return restore, (store(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> NestedTensor:
        return self.with_values(self._buffer.__deepcopy__(memo))


def wrap(values: Tensor, layout: Layout, axis: int = 0, options: Options = Options()) -> NestedTensor:  # noqa: B008
    """A nested tensor from its parts, unchecked."""
    sizes = tuple(values.shape)
    shape = layout.batch_shape + sizes[:axis] + layout.extent + sizes[axis + 1 :]
    nested = _make_wrapper(NestedTensor, shape, dtype=values.dtype, device=values.device)
    nested.__dict__ = {"_buffer": values, "nested_layout": layout, "axis": axis, "options": options, "_shape": shape}
    return nested.attach() if values.requires_grad else nested


def _rows_of(grad: Tensor, layout: Layout, axis: int) -> Tensor:
    """The buffer of a gradient. One that autograd made up, or a custom function computed, can be dense."""
    return grad.values() if isinstance(grad, NestedTensor) else unpad(grad, layout, axis)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, nested: NestedTensor) -> Tensor:
        ctx.mark_dirty(nested)
        ctx.structure = nested.nested_layout, nested.axis
        ctx.checks_version = not values.is_leaf  # a change through another view must not go unnoticed
        if ctx.checks_version:
            ctx.save_for_backward(values)
        return nested

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.checks_version:
            ctx.saved_tensors  # noqa: B018
        return _rows_of(grad, *ctx.structure), None


class _Open(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nested: NestedTensor) -> Tensor:
        ctx.structure = nested.nested_layout, nested.axis, nested.options
        return nested._buffer.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return wrap(grad, *ctx.structure)


_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_attach = super(torch.autograd.Function, _Attach).apply  # type: ignore[misc]  # without 5 µs of Python in front
