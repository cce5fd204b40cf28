"""What the patched `forward` of every model does first: tell a nested batch from a padded one."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...stock import place_of
from ...tensor import Layout, NestedTensor
from ...tensor.dispatch import describe
from ...tensor.nested import wrap
from ..batches.inputs import (
    TOKEN_INPUTS,
    TOKEN_LABELS,
    Inputs,
    as_requested,
    map_outputs,
    nest,
    on_the_right,
    tokens_of,
    wants_tuple,
)
from ..batches.padded import is_stock_decoding
from ..interop.compiling import compiler, leaves_graph, outside_graph
from ..interop.libraries import for_scoring
from ..override import Override
from ..plan import Plan, Tally
from ..reuse.cached import on_nested_cache
from ..route import calling, route
from ..support import native_classes

logger = logging.getLogger("hf_nested")

STOCK_CACHE = "a stock cache holds a padded batch, so it cannot be used with nested input"


class ModelForward(Override):
    module: Any

    def __init__(self, module: nn.Module, linear: Callable[..., Tensor]) -> None:
        super().__init__(module, linear)
        self.plan, self.tally, self.native = Plan(), Tally(), native_classes(module)
        # The probe runs again when the model has got its weights, or has moved.
        self.place = place_of(module)
        self.reprobe: Callable[[Any], None] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if is_stock_decoding(inputs := self.named(args, kwargs)) and compiler.get() is None:
                return calling(route, "stock", self.stock, **inputs)  # nothing to unpad, and no time to look around
            return for_scoring(self.module, self.routed(inputs))
        if (number := leaves_graph(kwargs)) is not None:
            return outside_graph(number, self.forward, *args, **kwargs)
        if any(isinstance(value, NestedTensor) for value in (*args, *kwargs.values())):
            return outside_graph(None, self.forward, *args, **kwargs)
        return self.stock(*args, **kwargs)

    def routed(self, inputs: Inputs) -> Any:
        if (outputs := on_nested_cache(self, inputs)) is not None:
            return outputs
        if self.is_nested(inputs):
            return self._run_nested(inputs)
        # Neither a recorded graph nor a transform of `torch.func` can depend on what a mask holds.
        if route.get() == "stock" or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            return self.as_it_is(inputs)
        return as_requested(self.padded(self._for_named_outputs(inputs)), inputs, self.module.config)

    def as_it_is(self, inputs: Inputs) -> Any:
        """A padded batch, the stock way."""
        return self.stock(**inputs)

    def is_nested(self, inputs: Inputs) -> bool:
        raise NotImplementedError

    def nested(self, inputs: Inputs) -> Any:
        """Nested in, nested out."""
        raise NotImplementedError

    def padded(self, inputs: Inputs) -> Any:
        """Padded in, padded out."""
        raise NotImplementedError

    def current_plan(self) -> Plan:
        if self.reprobe is not None and (place := place_of(self.module)) != self.place:
            self.place = place
            self.reprobe(self)
        return self.plan

    def note(self, what: str, reason: str) -> None:
        self.tally.fallbacks[reason] += 1
        logger.info("%s %s, because %s", type(self.module).__name__, what, reason)

    def _for_named_outputs(self, inputs: Inputs) -> Inputs:
        return inputs | {"return_dict": True} if wants_tuple(inputs, self.module.config) else inputs

    def _run_nested(self, inputs: Inputs) -> Any:
        run, tokens = self._for_named_outputs(inputs), tokens_of(inputs)
        if isinstance(tokens, NestedTensor):
            if tokens.ragged_span != range(tokens.batch_rank, tokens.batch_rank + 1):
                raise ValueError(f"a model takes sequences that differ only in length, not {describe(tokens)}")
            if tokens.nested_layout.starts is not None and route.get() != "unpadded":
                return as_requested(self._from_the_left(run, tokens.nested_layout), inputs, self.module.config)
        return as_requested(self.nested(run), inputs, self.module.config)

    def _from_the_left(self, inputs: Inputs, layout: Layout) -> Any:
        """Sequences that stand for a left-padded batch get what they would alone too, and stay on their side."""
        dense = [name for name in (*TOKEN_INPUTS, *TOKEN_LABELS) if type(inputs.get(name)) is Tensor]
        grid = layout.count, layout.width
        inputs = nest(inputs, layout, tuple(name for name in dense if inputs[name].shape[:2] == grid))
        if "position_ids" in dense:
            inputs["position_ids"] = tokens_of(inputs).nested_like(inputs["position_ids"].expand(layout.count, -1))

        def moved(name: str, tensor: Tensor) -> Tensor:
            is_own = type(tensor) is NestedTensor and not tensor.axis and tensor.nested_layout.same_members(layout)
            return wrap(tensor.values(), layout, 0, tensor.options) if is_own else tensor  # type: ignore[attr-defined]

        return map_outputs(self.nested(on_the_right(inputs)), moved)


def refuse_stray_nested(inputs: Inputs) -> None:
    for name, value in inputs.items():
        if isinstance(value, NestedTensor):
            raise ValueError(f"{name} is nested, but the tokens are not; nest both or neither")
