"""Code that cannot take nested tensors and may arrive at any time: compiled layers, kernels and sharded weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...tensor import Layout
from ..masking.masks import Delegate
from ..modules.layers import PackedForward
from ..override import Override
from ..support import comes_from
from .compiling import compiled_calls


class AroundCompiled(PackedForward):
    """Packs outside of a layer's compiled call, which then sees plain tensors and has no reason to break."""

    previous: Callable[..., Any]

    def __init__(self, layer: nn.Module, compiled: Callable[..., Any], eager: Callable[..., Any]) -> None:
        super().__init__(layer, nn.functional.linear)
        self.previous, self.eager = compiled, eager

    def plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_step = any(isinstance(value, Delegate) for value in (*args, *kwargs.values()))  # on a `NestedCache`
        return self.eager(*args, **kwargs) if is_step else super().plain(args, kwargs)

    def runner(self, layout: Layout) -> Callable[..., Any]:
        return partial(self.compiled, self.previous, self.eager)


def adopt(parent: nn.Module) -> bool:
    """Give such code plain rows of tokens. True if a layer is compiled.

    This runs for every batch, because nothing tells a module what has been done to its descendants.
    """
    found = False
    for module in parent._modules.values():
        if module is None:
            continue
        state = vars(module)
        override = state.get("_hf_nested")
        if override is not None and override.is_entered_by(state.get("forward")) and not module._compiled_call_impl:
            continue  # as the patch left it
        for name, layer, eager in compiled_calls(module):
            if type(Override.of(layer)) is PackedForward and not isinstance(state[name], AroundCompiled):
                state[name] = AroundCompiled(layer, state[name], eager)
        found |= AroundCompiled in (type(state.get("forward")), type(state.get("_compiled_call_impl")))
        if override is not None or isinstance(module, PreTrainedModel):
            continue
        if state["_modules"]:
            found |= adopt(module)
        elif _needs_rows(state["forward"]) if "forward" in state else _class_needs_rows(type(module).forward):
            PackedForward.install(module)
    return found


def _needs_rows(forward: Any) -> bool:
    return comes_from(forward, "liger_kernel.", "transformers.distributed.")


_class_needs_rows = cache(_needs_rows)


def release(module: nn.Module) -> None:
    for name in ("forward", "_compiled_call_impl"):
        if isinstance(around := vars(module).get(name), AroundCompiled):
            vars(module)[name] = around.previous
