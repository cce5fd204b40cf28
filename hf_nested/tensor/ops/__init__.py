"""torch's operations on nested tensors, one module for each kind. Importing them fills the dispatch table."""

from ..dispatch import METHODS
from ..nested import NestedTensor
from . import along, complex, elementwise, indexing, joining, losses, products, reductions, runtime, shapes, tokenwise

__all__ = [
    "along",
    "complex",
    "elementwise",
    "indexing",
    "joining",
    "losses",
    "products",
    "reductions",
    "runtime",
    "shapes",
    "tokenwise",
]

for name, method in METHODS.items():
    setattr(NestedTensor, name, method)
