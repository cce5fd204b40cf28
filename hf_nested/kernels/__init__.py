"""GPU kernels. Importing them needs neither Triton nor a GPU."""

from .padding import pad, supports, unpad

__all__ = ["pad", "supports", "unpad"]
