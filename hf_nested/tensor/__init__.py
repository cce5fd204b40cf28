"""`NestedTensor`, its layout and its operations."""

from . import ops, storage, tracing
from .factories import PNTensor, as_nested_tensor, nested_tensor, tensorwise, to_padded_tensor
from .layout import Layout
from .nested import NestedTensor

__all__ = [
    "Layout",
    "NestedTensor",
    "PNTensor",
    "as_nested_tensor",
    "nested_tensor",
    "ops",
    "storage",
    "tensorwise",
    "to_padded_tensor",
    "tracing",
]
