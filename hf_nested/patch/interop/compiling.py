"""`torch.compile` of a patched model.

Which route a batch takes depends on its values, so that is decided outside the compiler. The layers are then compiled
one by one, with the caller's backend, on the packed row. Only its length varies, so one graph serves every batch.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import cache_of
from ...tensor import Layout
from ..override import Override
from ..route import calling


class Compiler:
    """The backend that a model was compiled with."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend = backend
        self.forwards: dict[Callable[..., Any], Callable[..., Any]] = {}

    def stock(self, override: Override, /, *args: Any, **kwargs: Any) -> Any:
        """`override.stock`, compiled."""
        if override.previous is not None:  # such as the hook that fetches offloaded weights
            return override.previous(*args, **kwargs)
        module: Any = override.module
        forward: Any = type(module).forward
        # Newer versions of transformers checkpoint inside `forward`, where the compiler allows no side effects.
        while forward.__code__.co_name == "forward_with_checkpointing":
            forward = forward.__wrapped__
        run = partial(self._run, forward, module, **kwargs)
        if forward is not type(module).forward and module.gradient_checkpointing and module.training:
            return module._gradient_checkpointing_func(run, *args) if torch.is_grad_enabled() else run(*args)
        return run(*args)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if forward not in self.forwards:
            self.forwards[forward] = torch._dynamo.optimize(self.backend)(forward)
        # Inside DDP torch would split the graph, and then use another when a checkpointed layer runs again.
        with torch._dynamo.config.patch(optimize_ddp=False):
            return self.forwards[forward](*args, **kwargs)


compiler: ContextVar[Compiler | None] = ContextVar("hf_nested_compiler", default=None)
_compilers: list[Compiler] = []


def leaves_graph(kwargs: dict[str, Any]) -> int | None:
    """While a model's call is traced: the number of the compiler for its layers, or None to trace the stock code."""
    cache = cache_of(kwargs)
    is_stock_step = cache is not None and type(cache).__module__.startswith("transformers.")
    return None if is_stock_step or not torch.compiler.is_dynamo_compiling() else _current_compiler()


@torch.compiler.assume_constant_result  # so it runs, and is not traced
def _current_compiler() -> int | None:
    tracer: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    if tracer.one_graph or tracer.export:
        return None
    backend = tracer.output.compiler_fn
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # without DDP's splitting
    if not any(known.backend is backend for known in _compilers):
        _compilers.append(Compiler(backend))
    return [known.backend for known in _compilers].index(backend)


@torch.compiler.disable
def outside_graph(number: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return calling(compiler, None if number is None else _compilers[number], function, *args, **kwargs)


def for_this_call(layout: Layout) -> Layout:
    """`layout`, carrying the compiler: a checkpointed layer runs again later, and has only its arguments then."""
    if compiler_of(layout) is not compiler.get():
        layout = layout.replace()
        layout.memo[Compiler] = compiler.get()
    return layout


def compiler_of(layout: Layout) -> Compiler | None:
    return layout.memo.get(Compiler)


def varying(tensor: Tensor, grid: torch.Size) -> Tensor:
    """An argument of a compiled layer. If it has an entry for each token, their number is a symbol from the start."""
    if tensor.shape[1:2] != grid[1:] or len(tensor) not in (1, grid[0]):
        return tensor
    # The compiler would specialise on the shape that a view comes from.
    alias = torch.ops.aten._unsafe_view(tensor.contiguous(), tensor.shape)
    torch._dynamo.maybe_mark_dynamic(alias, [0, 1])
    return alias


def compiled_calls(module: nn.Module) -> list[tuple[str, nn.Module, Callable[..., Any]]]:
    """Each attribute of `module` that holds a compiled call, the module that it calls, and that call uncompiled."""
    state, found = vars(module), []
    if (inner := state["_modules"].get("_orig_mod")) is not None:  # torch.compile(module)
        found.append(("forward", inner, inner))
    elif (original := getattr(state.get("forward"), "_torchdynamo_orig_callable", None)) is not None:
        found.append(("forward", module, original))
    if state.get("_compiled_call_impl") is not None:  # module.compile()
        found.append(("_compiled_call_impl", module, module._call_impl))
    return found
