"""Logits that are not computed until somebody reads them, so that a loss can do without them.

The model's stock code runs as ever: projection, any scaling or capping, a view as rows, `cross_entropy`. The steps
before the last are only recorded. The last projects the labelled rows, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...kernels.cpu_matmul import Linear
from ...tensor import NestedTensor
from ...tensor.dispatch import Function
from ..batches.inputs import IGNORE, TOKEN_LABELS, Inputs
from ..interop.compiling import compiler
from ..modules.linears import LinearForward
from ..reuse.sharing import distinct_rows
from .chunked_loss import chunked_cross_entropy
from .lazy import LazyLogits, RepeatedLogits

# While a labelled training step runs: its head, and how many labels it has at most.
_step: ContextVar[tuple[nn.Module, int] | None] = ContextVar("hf_nested_labelled_step", default=None)

# Deferring takes two more passes over the head's weights, which cost more than the logits of fewer tokens.
FEWEST_TOKENS = 16

_SCALAR_STEPS = {"add", "sub", "mul", "div", "tanh"}
_SCALAR_STEPS |= {"__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__"}
_CASTS = {"float", "double", "half", "bfloat16", "to", "clone", "contiguous"}


@contextmanager
def deferring_logits(model: Any, inputs: Inputs, linear: Linear) -> Iterator[None]:
    labels = [inputs[name] for name in TOKEN_LABELS if isinstance(inputs.get(name), NestedTensor)]
    # A compiled wrapper would need another graph for logits of another kind.
    repays = labels and (labels[-1].numel() >= FEWEST_TOKENS or compiler.get() is not None)
    head = model.get_output_embeddings() if repays and torch.is_grad_enabled() else None
    # Quantised, adapted, offloaded and sharded heads have more to their `forward` than a matrix product.
    if (
        type(head) is not nn.Linear
        or type(head.weight) is not nn.Parameter
        or head._forward_hooks
        or head._forward_pre_hooks
    ):
        yield
        return
    HeadForward.install(head, linear)  # here, because resizing the vocabulary replaces the head
    limit = int((labels[-1].host_values() != IGNORE).sum())
    if "_loss_function" in model.__dict__:  # the user's own, which may train on any position
        limit = labels[-1].numel()
    token = _step.set((head, limit))
    try:
        yield
    finally:
        _step.reset(token)


class HeadForward(LinearForward):
    module: nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, NestedTensor):
            return self.stock(input) if self.previous else super().forward(input)
        head, step = self.module, _step.get()
        if self.previous is not None or input.axis:
            return self.stock(input)
        if step is None or step[0] is not head:
            if not torch.is_grad_enabled() and (shared := distinct_rows(input.values())) is not None:
                logits = super().forward(shared[0])
                return RepeatedLogits.like(input, logits.shape[-1], logits.dtype, (logits, shared[1]))
            return input.with_values(super().forward(input.values()))
        device = input.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device) and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if autocast else input.dtype
        weights = _Weights(head.weight, head.bias, dtype, self.linear)
        return DeferredLogits.of(_Recipe(input, weights, dtype, step[1]))


@dataclass
class _Weights:
    """The head as it was in the forward pass."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the product
    linear: Linear
    stamp: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.stamp = self._stamp()

    @torch.no_grad()
    def _stamp(self) -> Tensor:
        # Fused optimizers and writes to `.data` leave a tensor's version counter alone, so this reads the values.
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        norms = torch.linalg.vector_norm(self.weight, dim=1, dtype=dtype)
        return norms if self.bias is None else torch.cat([norms, self.bias])

    def check_unchanged(self) -> None:
        now, then = self._stamp(), self.stamp
        is_alike = (now.shape, now.dtype, now.device) == (then.shape, then.dtype, then.device)
        if not (is_alike and now.allclose(then, rtol=0, atol=0, equal_nan=True)):
            raise RuntimeError(
                "The logits of this training step were not needed for its loss, so they were left to be computed on "
                "first use, and the LM head's weights have changed since. Read them before the optimizer's step, for "
                "example with outputs.logits.values()."
            )


@dataclass(frozen=True)
class _Recipe:
    hidden: NestedTensor
    weights: _Weights
    dtype: torch.dtype  # after the steps
    label_limit: int
    steps: tuple[tuple[Function, tuple[Any, ...]], ...] = ()

    def finish(self, logits: Tensor) -> Tensor:
        for func, args in self.steps:
            logits = func(logits, *args)
        return logits

    def compute(self) -> Tensor:
        weights, hidden = self.weights, self.hidden
        if _step.get() is None:
            weights.check_unchanged()
        # As in the forward pass, whatever modes the reader is in.
        with torch.inference_mode(False), torch.enable_grad(), _without_autocast(hidden):
            operands = (
                None if x is None else x.to(weights.dtype) for x in (hidden.values(), weights.weight, weights.bias)
            )
            return self.finish(weights.linear(*operands))


def _without_autocast(tensor: Tensor) -> Any:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


class DeferredLogits(LazyLogits):
    """Of a labelled training step. What the model does to them is recorded."""

    recipe: _Recipe

    @classmethod
    def of(cls, recipe: _Recipe) -> DeferredLogits:
        return cls.like(recipe.hidden, len(recipe.weights.weight), recipe.dtype, recipe)

    def compute(self) -> Tensor:
        return self.recipe.compute()

    dtype = property(lambda self: self.recipe.dtype)
    device = property(lambda self: self.recipe.hidden.device)
    requires_grad = property(lambda self: self.recipe.hidden.requires_grad or self.recipe.weights.weight.requires_grad)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is cls and not kwargs and (recorded := args[0]._record(func, args[1:])) is not None:
            return recorded
        return NestedTensor.__torch_function__(func, types, args, kwargs)

    def _record(self, func: Function, args: tuple[Any, ...]) -> Tensor | None:
        """The result of `func`, still deferred. None if it needs the values."""
        name, recipe = getattr(func, "__name__", ""), self.recipe
        if name == "contiguous":
            return self
        if name in _SCALAR_STEPS | _CASTS and all(isinstance(arg, int | float | torch.dtype) for arg in args):
            if name == "to" and not isinstance(args[0], torch.dtype):
                return None
            dtype = func(torch.empty(0, dtype=recipe.dtype, device="cpu"), *args).dtype
            if name in _CASTS and name != "clone" and dtype == recipe.dtype:
                return self
            logits = self.of(replace(recipe, dtype=dtype, steps=(*recipe.steps, (func, args))))
            logits.options = self.options
            return logits
        if _step.get() is None:
            return None
        key = args[0] if name == "__getitem__" and isinstance(args[0], tuple) else ()
        if len(key) > 1 and all(x is Ellipsis or isinstance(x, slice) for x in key) and key[-1] == slice(None):
            return self.of(replace(recipe, hidden=cast(NestedTensor, recipe.hidden[key])))
        if name in ("view", "reshape") and args == (-1, self.shape[-1]):
            return _DeferredRows.of(self)
        return None


def _recording(name: str) -> Function:
    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(getattr(Tensor, name), (), (self, *args), kwargs)

    return method


for _name in (*_SCALAR_STEPS, *_CASTS, "__getitem__", "view", "reshape"):
    setattr(DeferredLogits, _name, torch.compiler.disable(_recording(_name)))

# A compiled wrapper of the model, such as accelerate's autocast, may see them. Tracing them would compute them.
torch._dynamo.config.nontraceable_tensor_subclasses.add(DeferredLogits)

_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device"))}


class _DeferredRows(Tensor):
    """Deferred logits as (tokens, vocabulary), on their way into the loss."""

    logits: Any

    @classmethod
    def of(cls, logits: DeferredLogits) -> _DeferredRows:
        shape = (logits.nested_layout.total, logits.shape[-1])
        rows = Tensor._make_wrapper_subclass(cls, shape, dtype=logits.dtype, device=logits.device)
        rows.logits = logits
        return rows

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss

        def computed(rows: _DeferredRows) -> Tensor:
            rows.logits.values()
            return rows.logits.view(-1, rows.logits.shape[-1])

        args, kwargs = pytree.tree_map_only(cls, computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{func} got logits that have not been computed")


def _cross_entropy(
    rows: Tensor, target: Tensor, ignore_index: int = IGNORE, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """The plain loss of class indices. None for any other."""
    if not isinstance(rows, _DeferredRows) or type(rows.logits) is not DeferredLogits or _step.get() is None:
        return None
    if any(value is not None and not (isinstance(value, float) and value == 0) for value in others.values()):
        return None
    if reduction == "none" or ignore_index != IGNORE or target.dtype != torch.int64 or target.shape != rows.shape[:1]:
        return None
    recipe, target = rows.logits.recipe, target.as_subclass(Tensor)
    weights, hidden = recipe.weights, recipe.hidden.values()
    counted = target != IGNORE
    # The host knows only a bound. Labelled rows sort first, and any others among those taken count for nothing.
    taken = int(counted.sum()) if target.is_cpu else recipe.label_limit
    chosen = counted.logical_not().to(torch.uint8).argsort(stable=True)[:taken]
    autocast = not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type)
    with _without_autocast(hidden):
        total = chunked_cross_entropy(
            hidden.index_select(0, chosen),
            weights.weight,
            weights.bias,
            target[chosen],
            weights.dtype,
            weights.linear,
            recipe.finish if recipe.steps else None,
        )
    loss = total
    if reduction == "mean":  # with no labels, stock's loss is NaN and its gradients are zero
        loss = total / counted.sum().clamp(min=1) + torch.where(counted.any(), 0.0, torch.nan)
    return loss if autocast else loss.to(recipe.dtype)
