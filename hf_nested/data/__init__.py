"""From examples to nested batches."""

from .collator import NestedBatch, NestedCollator

__all__ = ["NestedBatch", "NestedCollator"]
