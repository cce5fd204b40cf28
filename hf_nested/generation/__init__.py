"""`NestedCache`, a model's steps on it, and `generate()` around them."""

from .cache import NestedCache
from .forward import Runner, scales_rope_by_length, unknown_arguments
from .generate import generate, is_sharded
from .probe import kind_of_positions, why_no_nested_cache, why_no_token_types
from .step import Step

__all__ = [
    "NestedCache",
    "Runner",
    "Step",
    "generate",
    "is_sharded",
    "kind_of_positions",
    "scales_rope_by_length",
    "unknown_arguments",
    "why_no_nested_cache",
    "why_no_token_types",
]
