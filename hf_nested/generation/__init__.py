"""`NestedCache`, a model's steps on it, and `generate()` around them."""

from .cache import NestedCache
from .forward import Runner, unknown_arguments
from .generate import generate
from .probe import why_no_nested_cache
from .step import Step

__all__ = ["NestedCache", "Runner", "Step", "generate", "unknown_arguments", "why_no_nested_cache"]
