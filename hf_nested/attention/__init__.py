"""Attention without padding: over sequences that lie end to end, and over the pools of a KV cache."""

from . import nested  # noqa: F401  (it registers its operation)
from .call import CAUSAL, FULL, Backend, Band
from .flash import FlashKernel
from .pooled import pooled_attention
from .reads import Reads
from .varlen import varlen_attention

__all__ = ["CAUSAL", "FULL", "Backend", "Band", "FlashKernel", "Reads", "pooled_attention", "varlen_attention"]
