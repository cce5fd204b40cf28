"""The stored form of a nested tensor, for pickle and `torch.save`. docs/nested-tensors.md specifies it.

Saved files name `hf_nested.tensor.storage.restore`, so that name is permanent, and it must read every format.
"""

from __future__ import annotations

from typing import Any

import torch

from .layout import Layout
from .nested import NestedTensor, Options, wrap

FORMAT = 1


def store(nested: NestedTensor) -> dict[str, Any]:
    levels: list[dict[str, Any]] = []
    level: Layout | None = nested.nested_layout
    while level is not None:
        # As lists, because `map_location` would move tensors off the host, and a worker would send each as a file.
        sizes, starts = level.sizes.flatten().tolist(), None if level.starts is None else level.starts.tolist()
        levels.insert(0, {"sizes": sizes, "starts": starts, "extent": list(level.extent), "regular": level.regular})
        level = level.outer
    values = nested._buffer.detach()
    if values.untyped_storage().nbytes() > values.nbytes and not values.is_shared():
        values = values.clone()  # a slice must not take the rest of its batch along
    options = {
        name: value.item() if hasattr(value, "item") else value for name, value in nested.options._asdict().items()
    }
    return {
        "format": FORMAT,
        "values": values,
        "requires_grad": nested.requires_grad,
        "axis": nested.axis,
        "levels": levels,
        "options": options,
    }


def restore(stored: dict[str, Any]) -> NestedTensor:
    if stored["format"] != FORMAT:
        raise ValueError(
            f"this nested tensor was saved in format {stored['format']}, and this version of hf_nested reads up to "
            f"format {FORMAT}; upgrade hf_nested"
        )
    layout = None
    for level in stored["levels"]:
        sizes = _on_host(level["sizes"]).view(-1, len(level["extent"]))
        starts = None if level["starts"] is None else _on_host(level["starts"])
        layout = Layout(sizes, extent=level["extent"], starts=starts, outer=layout, regular=level["regular"])
        ends = sizes if starts is None else sizes + starts[:, None]
        fits = (sizes >= 0).all() and (ends >= sizes).all() and (ends <= sizes.new_tensor(layout.extent)).all()
        if not fits or (layout.outer is not None and layout.outer.total != layout.count):
            raise ValueError("this saved nested tensor is damaged: its sizes contradict each other")
    values, axis = stored["values"], stored["axis"]
    if layout is None or values.shape[axis] != layout.total:
        raise ValueError("this saved nested tensor is damaged: its sizes do not add up to its values")
    return wrap(values, layout, axis, Options(**stored["options"])).requires_grad_(stored["requires_grad"])


def _on_host(numbers: list[int]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


torch.serialization.add_safe_globals([restore])
