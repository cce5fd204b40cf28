"""Triton kernels, and faster routes through torch's own on a CPU. Importing them needs neither Triton nor a GPU."""

from . import decode
from .padding import pad, supports, unpad

__all__ = ["decode", "pad", "supports", "unpad"]
