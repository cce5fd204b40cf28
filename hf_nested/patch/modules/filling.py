"""What layers get in place of a stock cache while their batch is unpadded."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import Cache

from ...tensor import Layout, NestedTensor
from ...tensor.padding import pad


class Recording:
    """The cache of a compiled layer. It ignores the layer's number, so that all layers share a graph."""

    states: tuple[Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.states = keys, values
        return keys, values


class Filling:
    """Fills an empty stock cache as the padded batch would, while attention goes on with the unpadded keys."""

    def __init__(self, cache: Any, layout: Layout) -> None:
        self.cache: Any = cache.cache if isinstance(cache, Filling) else cache
        self.layout = layout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(_padded(keys, self.layout), _padded(values, self.layout), *args, **kwargs)
        return keys, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


class SharedFilling(Cache):
    """The same for a whole stack that runs on a batch's distinct tokens. `sources` says which of them each token is."""

    def __init__(self, cache: Cache, layout: Layout, sources: Tensor) -> None:
        super().__init__(layers=cache.layers)  # a model that loops over its layers adds to them
        self.filling, self.sources = Filling(cache, layout), sources

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        sources = self.sources.to(keys.device)
        self.filling.update(keys.index_select(2, sources), values.index_select(2, sources), *args, **kwargs)
        return keys, values


def _padded(states: Tensor, layout: Layout) -> Tensor:
    rows = states.values() if isinstance(states, NestedTensor) else states.squeeze(0)
    return pad(rows.transpose(0, 1), layout).flatten(0, -4).transpose(1, 2)
