"""`NestedCache`, a model's steps on it, and `generate()` around them."""

from .cache import NestedCache
from .forward import Runner, unknown_arguments
from .generate import generate
from .step import Step

__all__ = ["NestedCache", "Runner", "Step", "generate", "unknown_arguments"]
