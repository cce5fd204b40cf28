"""GPU kernels. Importing them needs neither Triton nor a GPU."""

from . import decode
from .padding import pad, supports, unpad

__all__ = ["decode", "pad", "supports", "unpad"]
