"""Triton and Numba kernels, and faster routes through torch's own. Importing this needs neither library, nor a GPU."""

from . import decode
from .padding import pad, supports, unpad

__all__ = ["decode", "pad", "supports", "unpad"]
