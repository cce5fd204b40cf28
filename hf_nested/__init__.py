"""Hugging Face Transformers without padding, with the stock results."""

from .data import NestedBatch, NestedCollator, TokenBudgetSampler, use_token_budget
from .generation import NestedCache
from .patch import PatchReport, patch_model, patch_report, unpatch_model
from .tensor import NestedTensor, PNTensor, as_nested_tensor, nested_tensor, tensorwise, to_padded_tensor

__all__ = [
    "NestedBatch",
    "NestedCache",
    "NestedCollator",
    "NestedTensor",
    "PNTensor",
    "PatchReport",
    "TokenBudgetSampler",
    "as_nested_tensor",
    "nested_tensor",
    "patch_model",
    "patch_report",
    "tensorwise",
    "to_padded_tensor",
    "unpatch_model",
    "use_token_budget",
]
