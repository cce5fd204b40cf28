"""The table from torch's functions to their nested implementations, and the errors that they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
H = TypeVar("H", bound=Function)

# A handler is called with the torch function that it stands in for, then with that function's arguments.
HANDLERS: dict[Any, Function] = {}
METHODS: dict[str, Function] = {}

_MODEL_HINT = "If this comes from inside a model, call hf_nested.patch_model(model) first."
_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)


def implements(names: str = "", *functions: Function) -> Callable[[H], H]:
    """Register a handler for every torch function and method of the given names, and for `functions`."""

    def register(handler: H) -> H:
        for name in names.split():
            found = [getattr(space, name) for space in _NAMESPACES if callable(getattr(space, name, None))]
            if not found:
                raise AttributeError(f"torch has no function or method named {name}")
            HANDLERS.update(dict.fromkeys(found, handler))
            if callable(getattr(Tensor, name, None)):
                METHODS[name] = _as_method(handler, getattr(Tensor, name))
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _as_method(handler: Function, func: Function) -> Function:
    # A Python method skips the round trip through torch's argument parser and `__torch_function__`.
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler(func, *args, **kwargs)

    method.__name__, method.__doc__ = func.__name__, func.__doc__
    return method


def unsupported(func: Function | str, detail: str = "") -> NotImplementedError:
    name = func if isinstance(func, str) else getattr(func, "__name__", str(func))
    if name == "__get__":
        name = func.__self__.__name__  # type: ignore[union-attr]
    return NotImplementedError(
        f"NestedTensor does not support {name}{' ' + detail if detail else ''}. Apply it to each member with "
        f"hf_nested.tensorwise, to the flat .values(), or to the padded .tensor and .mask. {_MODEL_HINT}"
    )


def mismatch(func: Function | str, *tensors: Tensor) -> ValueError:
    name = func if isinstance(func, str) else func.__name__
    shapes = " and ".join(describe(tensor) for tensor in tensors)
    return ValueError(f"{name}: {shapes} do not match. {_MODEL_HINT}")


def describe(tensor: Any) -> str:
    """A tensor's shape, for error messages."""
    if not hasattr(tensor, "member_sizes"):
        return f"a dense tensor of shape {tuple(tensor.shape)}"
    members = ", ".join(str(tuple(size)) for size in tensor.member_sizes()[:8].tolist())
    more = ", ..." if tensor.nested_layout.count > 8 else ""
    return f"a nested tensor of shape {tuple(tensor.shape)} with members {members}{more}"
