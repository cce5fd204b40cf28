"""Examples as columns of tensors."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

LABEL_ALIASES = ("label", "label_ids")


@dataclass
class Packed:
    """The usual field, converted in one go: a list of integers for each example, or without `lengths` one number."""

    values: Tensor
    lengths: list[int] | None = None

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.values if self.lengths is None else self.values.split(self.lengths))


# One field of every example. In a list: a tensor where it is numbers, None where it is missing, or else as it came.
Column = Packed | list[Any]


def read_columns(examples: Sequence[Any]) -> dict[str, Column]:
    if isinstance(examples, Mapping):
        raise TypeError("the collator takes a list of examples, not one mapping of columns")
    if len(examples) == 0:
        raise ValueError("there are no examples to collate")
    rows = [row if type(row) is dict or isinstance(row, Mapping) else {"input_ids": row} for row in examples]
    found: dict[str, list[Any]] = {}
    for name in {name: None for row in rows for name in row}:
        values = [row.get(name) for row in rows]
        field = "labels" if name in LABEL_ALIASES else name
        if field in found:  # "labels" itself comes before its aliases
            pairs = zip(values, found[field]) if name == field else zip(found[field], values)
            values = [second if first is None else first for first, second in pairs]
        found[field] = values
    return {name: _column(name, values) for name, values in found.items() if any(x is not None for x in values)}


def _column(name: str, values: list[Any]) -> Column:
    kinds = set(map(type, values))
    if str in kinds and name in ("input_ids", "labels"):
        index = list(map(type, values)).index(str)
        if name == "input_ids":
            raise TypeError(f"example {index} is text, not token ids; tokenize it first")
        raise TypeError(f"example {index} has the label {values[index]!r:.40}; map class names to integers first")
    if kinds <= {int, float} and isinstance(numbers := as_tensor(values), Tensor):
        return Packed(numbers)
    if kinds == {list} and (integers := _integers(values)) is not None:
        return Packed(integers, list(map(len, values)))
    if kinds == {np.ndarray} and all(x.ndim == 1 and x.dtype.kind == "i" for x in values):
        return Packed(torch.from_numpy(np.concatenate(values, dtype=np.int64)), list(map(len, values)))
    if kinds == {Tensor} and all(x.dtype is torch.int64 and x.ndim == 1 for x in values):
        return Packed(torch.cat(values), [x.numel() for x in values])
    return [as_tensor(value) for value in values]


def _integers(lists: list[list[Any]]) -> Tensor | None:
    """The lists end to end, if they hold only integers. `struct` checks that, and is three times as fast as NumPy."""
    flat: list[Any] = []
    for part in lists:
        flat += part
    if not flat or type(flat[0]) is not int:
        return None
    array = np.empty(len(flat), np.int64)
    try:
        struct.Struct(f"{len(flat)}q").pack_into(array.data, 0, *flat)
    except (struct.error, TypeError):
        return None
    return torch.from_numpy(array)


def as_tensor(value: Any) -> Any:
    """Numbers as a tensor of the dtype that models expect: int64, or the default float."""
    if not isinstance(value, Tensor | np.ndarray | np.generic | list | tuple | Number):
        return value
    if isinstance(value, Tensor):
        tensor = value.as_subclass(Tensor) if type(value) is not Tensor else value
    else:
        try:
            array = np.array(value)
        except ValueError:  # lists of different lengths
            return value
        if array.dtype.kind not in "biuf":
            return value
        tensor = torch.from_numpy(array if array.size else array.astype(np.int64))
    if tensor.dtype == torch.float64 and tensor is not value:
        return tensor.to(torch.get_default_dtype())
    is_image = tensor.dtype == torch.uint8 and tensor.dim() > 1
    return (
        tensor if tensor.is_floating_point() or tensor.dtype in (torch.int64, torch.bool) or is_image else tensor.long()
    )
