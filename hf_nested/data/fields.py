"""Examples as columns of tensors, without the padding that they came with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORE = -100
LABEL_ALIASES = ("label", "label_ids")
POSITION_FIELDS = ("start_positions", "end_positions", "mc_token_ids")  # their values index the tokens

# One field of every example: a tensor where it is numbers, None where it is missing, and otherwise as it came.
Column = list[Any]


def read_columns(examples: Sequence[Any]) -> dict[str, Column]:
    if isinstance(examples, Mapping):
        raise TypeError("the collator takes a list of examples, not one mapping of columns")
    if len(examples) == 0:
        raise ValueError("there are no examples to collate")
    columns: dict[str, Column] = {}
    for index, example in enumerate(examples):
        for name, value in (example if isinstance(example, Mapping) else {"input_ids": example}).items():
            if value is None:
                continue
            if name == "input_ids" and isinstance(value, str):
                raise TypeError(f"example {index} is text, not token ids; tokenize it first")
            column = columns.setdefault("labels" if name in LABEL_ALIASES else name, [None] * len(examples))
            if column[index] is None or name == "labels":
                column[index] = _as_tensor(value)
    for index, value in enumerate(columns.get("labels", ())):
        if isinstance(value, str):
            raise TypeError(f"example {index} has the label {value!r:.40}; map class names to integers first")
    return columns


def _as_tensor(value: Any) -> Any:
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


def split_choices(columns: dict[str, Column], dense: set[str]) -> tuple[int, set[str]]:
    """Make each choice of a multiple-choice example an example. Returns their number, and the fields that have them."""

    def has_choices(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.dim() > 1
        return isinstance(value, list | tuple | np.ndarray) and all(isinstance(_as_tensor(x), Tensor) for x in value)

    ids = columns.get("input_ids", [None])
    if "input_ids" in dense or not has_choices(ids[0]):
        return 1, set()
    if len(counts := set(map(len, ids))) > 1:
        raise ValueError(f"examples must have the same number of choices, but have {sorted(counts)}")
    (count,) = counts
    names = {
        name
        for name, column in columns.items()
        if (name == "mc_token_ids" or (name not in dense and all(map(has_choices, column))))
        and all(len(value) == count for value in column)
    }
    for name in names:
        columns[name] = [_as_tensor(choice) for value in columns[name] for choice in value]
    # One row for each example is what `tokenizer(text, return_tensors="pt")` gives, and is no choice.
    return count, names if count > 1 else set()


def strip_padding(columns: dict[str, Column], dense: set[str]) -> None:
    """Cut what each attention mask marks from the fields that it covers, and drop masks that then say nothing."""
    prefixes = [name.removesuffix("attention_mask") for name in columns if name.endswith("attention_mask")]

    def prefix_of(name: str) -> str | None:
        name = "decoder_labels" if name == "labels" and "decoder_input_ids" in columns else name
        return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)

    for prefix in prefixes:
        masks, ids = columns[prefix + "attention_mask"], columns.get(prefix + "input_ids")
        tokens = ids or columns.get(prefix + "inputs_embeds")
        if tokens is None or prefix + "input_ids" in dense or not all(getattr(x, "ndim", 0) == 1 for x in masks):
            continue
        covered = [name for name in columns if prefix_of(name) == prefix and len(columns[name]) == len(masks)]
        for index, mask in enumerate(masks):
            if len(mask) != len(tokens[index]):
                raise ValueError(f"example {index} has {len(tokens[index])} tokens, but a mask of {len(mask)}")
            if mask.all():
                continue
            real = mask.nonzero()[:, 0].tolist() or [0, -1]
            start, stop = real[0], real[-1] + 1
            pad_ids = [] if ids is None else ids[index][mask == 0].tolist()
            for name in covered:
                value = columns[name][index]
                if name in POSITION_FIELDS:
                    columns[name][index] = torch.where(value >= start, value - start, value)
                elif name not in dense and _is_per_token(name, value, mask, pad_ids):
                    columns[name][index] = value[start:stop]
        if all(mask.all() for mask in masks):  # one with a hole has to reach the model
            del columns[prefix + "attention_mask"]


def _is_per_token(name: str, value: Any, mask: Tensor, pad_ids: list[int]) -> bool:
    if not isinstance(value, Tensor) or value.shape[:1] != mask.shape or value.dim() > 2:
        return False
    if name != "labels" or value.is_floating_point():
        return True
    # The target of a sequence-to-sequence task may be as long as its padded source. It is text there, not filling.
    return set(value[mask == 0].flatten().tolist()) <= {IGNORE, 0, *pad_ids}
