"""Linear layers: on the CPU matrix route, and skipping the padding inside code that needs batch x length."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...tensor import Layout, NestedTensor
from ...tensor.padding import pad, unpad
from ..override import Override
from ..route import calling

# With less padding than this, copying the real rows out and back costs more than it saves.
LEAST_PADDING = 0.08

_block: ContextVar[Layout | None] = ContextVar("hf_nested_block", default=None)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def is_worth_skipping(layout: Layout) -> bool:
    # Some models work on (length, batch, hidden), which a square batch could not be told from.
    return layout.total <= (1 - LEAST_PADDING) * layout.count * layout.width and layout.count != layout.width


def skipping_padding(layout: Layout, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on a padded batch of `layout`."""
    return calling(_block, layout if is_worth_skipping(layout) else None, function, *args, **kwargs)


class LinearForward(Override):
    """For the layers that are a matrix product and nothing else."""

    module: Any

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module) in (nn.Linear, Conv1D) and "forward" not in module.__dict__

    def forward(self, input: Tensor) -> Tensor:
        forward, given = type(self.module).forward, self.module._parameters  # FSDP and others change a layer's class
        if "weight" in given and "bias" in given:  # unlike where pruning computes them
            if forward is nn.Linear.forward:
                return self.linear(input, given["weight"], given["bias"])
            if forward is Conv1D.forward and type(input) is Tensor and type(given["weight"]) is nn.Parameter:
                return self.linear(input, given["weight"].T, given["bias"])
        return self.stock(input)


class RowsForward(LinearForward):
    """Takes nested input, and the padded batch of `skipping_padding`, whose padding it answers with zeros."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, NestedTensor) and input.dim() > input.ragged_span.stop:
            return input.with_values(self._product(input.values()))
        layout = None if torch.compiler.is_compiling() else _block.get()
        if layout is not None and input.dim() > 2:
            if input.shape[:2] == (layout.count, layout.width):
                return pad(self._product(unpad(input, layout)), layout)
            if input.shape[:2] == (layout.width, layout.count):
                return pad(self._product(unpad(input.transpose(0, 1), layout)), layout).transpose(0, 1).contiguous()
        return self._product(input)

    def _product(self, input: Tensor) -> Tensor:
        is_plain = self.previous is None and type(self.module) in (nn.Linear, Conv1D)
        return super().forward(input) if is_plain else self.stock(input)


@dataclass
class _Checkpoint:
    """transformers' checkpoint function, for layers that must skip the same rows when they run again."""

    stock: Callable[..., Any]

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layout = None if torch.compiler.is_compiling() else _block.get()
        return self.stock(function if layout is None else partial(calling, _block, layout, function), *args, **kwargs)


def prepare_recomputation(stack: nn.Module) -> bool:
    """Make checkpointed layers skip the same rows again. False if something else than transformers checkpoints them."""
    for module in stack.modules():
        state = module.__dict__
        if "_checkpoint_wrapped_module" in state["_modules"]:
            return False
        if (function := state.get("_gradient_checkpointing_func")) and not isinstance(function, _Checkpoint):
            state["_gradient_checkpointing_func"] = _Checkpoint(function)
    return True


def restore_recomputation(module: nn.Module) -> None:
    if isinstance(function := module.__dict__.get("_gradient_checkpointing_func"), _Checkpoint):
        module.__dict__["_gradient_checkpointing_func"] = function.stock
