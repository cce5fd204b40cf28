"""What a model has found out about a batch, for the stacks of layers inside it.

Layers never read this. Under checkpointing they run again later, so they get everything from their arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from ..tensor import Layout

# The batch came padded, and
#   stock     it must stay so
#   padded    each stack may unpad it by itself
#   unpadded  it has been nested, having passed every check
# The batch came nested, so that each sequence gets what it would alone, and
#   nested    its masks are all ones
#   merged    it has been padded, and the stack answers nested
#   repadded  it has been padded, and the stack answers padded
Route = Literal["stock", "padded", "unpadded", "nested", "merged", "repadded"] | None
route: ContextVar[Route] = ContextVar("hf_nested_route", default=None)
# The samples of audio clips that have been padded.
clips: ContextVar[Layout | None] = ContextVar("hf_nested_clips", default=None)

T = TypeVar("T")


def calling(variable: ContextVar[T], value: T, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, while `variable` has `value`."""
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)
