"""Inside a layer, the batch is one plain row of tokens."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..compat import CACHE_NAMES
from ..tensor import Layout, NestedTensor
from ..tensor.nested import wrap
from ..tensor.padding import pad, unpad
from .override import Override, parameter_names


class LayerForward(Override):
    """Takes and returns nested hidden states, and runs the stock layer on (1, tokens, hidden)."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(hidden, NestedTensor):
            return self.stock(*args, **kwargs)
        layout = hidden.nested_layout
        # Positional arguments stay positional: reentrant checkpointing only follows gradients through those.
        output = self.stock(
            *(_packed(name, value, layout) for name, value in zip(parameter_names(type(self.module)), args)),
            **{name: _packed(name, value, layout) for name, value in kwargs.items()},
        )
        return wrap(output.squeeze(0), layout, 0, hidden.options)


def _packed(name: str, value: Any, layout: Layout) -> Any:
    if value is None:
        return None
    if name == "hidden_states":
        return value.values().unsqueeze(0)
    if name == "position_ids":
        return _row(value, layout)
    if name == "position_embeddings":
        return tuple(_row(part, layout) for part in value)
    return _PaddedCache(value, layout) if name in CACHE_NAMES else value


def _row(tensor: Tensor, layout: Layout) -> Tensor:
    """(batch or 1, length, ...) as (1, tokens, ...)."""
    if isinstance(tensor, NestedTensor):
        return tensor.values().unsqueeze(0)
    # Every layer gets the same tensor, so the packed one is kept on it, and lives no longer than it does.
    known = tensor.__dict__.get("_hf_nested_row")
    if known is None or known[0] is not layout:
        known = layout, unpad(tensor, layout).unsqueeze(0)
        if tensor.is_floating_point():  # made for this call, unlike position ids, which may be the caller's
            tensor.__dict__["_hf_nested_row"] = known
    return known[1]


class _PaddedCache:
    """Fills an empty stock cache as the padded batch would, while attention goes on with the packed keys."""

    def __init__(self, cache: Any, layout: Layout) -> None:
        self.cache, self.layout = cache, layout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        padded = (pad(states.squeeze(0).transpose(0, 1), self.layout).transpose(1, 2) for states in (keys, values))
        self.cache.update(*padded, *args, **kwargs)
        return keys, values
