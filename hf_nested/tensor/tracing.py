"""`torch.compile`. It takes a nested tensor apart, and runs our operations on stand-ins with symbolic sizes.

The lengths are then a tensor of unknown values (`Layout.is_traced`), so one graph serves every batch.
"""

from __future__ import annotations

from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import TensorVariable
from torch._subclasses.fake_tensor import is_fake

from . import factories
from .layout import Layout
from .nested import NestedTensor, wrap
from .ops.tokens import Tokens, TracedTokens


def _varying(tensor: Tensor, *dims: int) -> Tensor:
    """An alias without history, whose `dims` are symbolic from the first graph on."""
    if is_fake(tensor):
        return tensor
    alias = tensor.detach()
    alias._dynamo_weak_dynamic_indices = set(dims)  # type: ignore[attr-defined]
    return alias


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@cache
def _source_hash() -> str:
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))).hexdigest()


class Traceable:
    """torch's protocol for wrapper subclasses. Its members become those of `NestedTensor`."""

    @cached_property
    def _traced_values(self: Any) -> Tensor:
        return _varying(self._buffer, self.axis)

    @cached_property
    def _traced_sizes(self: Any) -> Tensor:
        """For lists of lists, the sizes are nested like the members."""
        sizes, outer = _varying(self.nested_layout.sizes, 0), self.nested_layout.outer
        return sizes if outer is None else wrap(sizes, outer)

    @cached_property
    def _traced_starts(self: Any) -> Tensor:
        return _varying(self.nested_layout.starts, 0)

    @cached_property
    def _traced_extent(self: Any) -> Tensor:
        layout = self.nested_layout
        return layout.outline if layout.is_traced else _varying(layout.new_outline(), *range(layout.ragged_rank))

    @property
    def _dynamo_weak_dynamic_indices(self: Any) -> set[int]:
        return {*range(self.batch_rank), *self.ragged_span}

    def __tensor_flatten__(self: Any) -> tuple[list[str], Any]:
        layout = self.nested_layout
        if not self._attached and not layout.is_traced:
            self.attach()  # the compiler follows gradients through the wrapper alone
        names = ["_traced_values", "_traced_sizes", "_traced_extent"] + ["_traced_starts"] * (layout.starts is not None)
        return names, (self.axis, self.options, layout.regular)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], context: Any, shape: Any, stride: Any) -> NestedTensor:
        values, sizes, (axis, options, regular) = parts["_traced_values"], parts["_traced_sizes"], context
        sizes, outer = (sizes._buffer, sizes.nested_layout) if isinstance(sizes, NestedTensor) else (sizes, None)
        first = axis + (1 if outer is None else len(outer.batch_shape + outer.extent))
        extent, starts = shape[first : first + sizes.shape[1]], parts.get("_traced_starts")
        layout = Layout(
            sizes,
            total=values.shape[axis],
            extent=extent,
            starts=starts,
            outer=outer,
            regular=regular,
            outline=parts["_traced_extent"],
        )
        return wrap(values, layout, axis, options)

    def _stable_hash_for_caching(self: Any) -> str:
        """A cached graph has our operations written into it, so it must not outlive their code."""
        names, context = self.__tensor_flatten__()
        parts = [getattr(self, name) for name in names]
        described = [x._stable_hash_for_caching() if hasattr(x, "nested_layout") else _metadata(x) for x in parts]
        return repr((_source_hash(), context, self._shape, self.requires_grad, described))

    def __coerce_same_metadata_as_tangent__(self: Any, context: Any, kind: type | None = None) -> NestedTensor | None:
        """A gradient is accepted whatever its options."""
        return None if kind else wrap(self._buffer, self.nested_layout, self.axis, context[1])


for _name, _member in vars(Traceable).items():
    if _name.startswith(("_traced", "_dynamo", "__tensor", "__coerce", "_stable")):
        setattr(NestedTensor, _name, _member)


def _record_property(name: str) -> None:
    """The compiler takes a subclass's properties for constants. This makes it record one as a call."""

    def read(variable: TensorVariable, tracer: Any) -> Any:
        is_nested = issubclass(variable.python_type(), NestedTensor)
        return variable.call_method(tracer, f"_get_{name}", [], {}) if is_nested else None

    setattr(NestedTensor, f"_get_{name}", getattr(NestedTensor, name).fget)
    setattr(TensorVariable, f"method_attr_{name}", read)


_record_property("tensor")
_record_property("mask")
torch.compiler.allow_in_graph([NestedTensor.from_values, factories.nested_tensor, factories.as_nested_tensor])

# After a graph break an operation runs eagerly, and the compiler must not try to compile its insides.
torch._dynamo.config.nontraceable_tensor_subclasses.add(Tokens)
for _member in (
    *vars(NestedTensor).values(),
    Tokens.__torch_function__,
    TracedTokens.__torch_function__,
    wrap,
    factories.nested_tensor,
    factories.as_nested_tensor,
):
    _function = getattr(_member, "fget", None) or getattr(_member, "__func__", _member)
    if hasattr(_function, "__code__"):
        set_code_exec_strategy(_function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
