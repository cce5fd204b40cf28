"""From examples to nested batches."""

from .collator import NestedBatch, NestedCollator
from .sampler import TokenBudgetSampler
from .trainer import use_token_budget

__all__ = ["NestedBatch", "NestedCollator", "TokenBudgetSampler", "use_token_budget"]
