"""Attention over sequences that lie end to end: one entry point, and the backends behind it."""

from .call import CAUSAL, FULL, Backend, Band
from .flash import FlashKernel
from .varlen import varlen_attention

__all__ = ["CAUSAL", "FULL", "Backend", "Band", "FlashKernel", "varlen_attention"]
