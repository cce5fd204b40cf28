"""What fields mean together: the choices of a question, and the padding that a mask marks."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import Column, Packed, as_tensor

IGNORE = -100
POSITION_FIELDS = ("start_positions", "end_positions", "mc_token_ids")  # their values index the tokens


def split_choices(columns: dict[str, Column], dense: set[str]) -> tuple[int, set[str]]:
    """Make each choice of a multiple-choice example an example. Returns their number, and the fields that have them."""

    def has_choices(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.dim() > 1
        return isinstance(value, list | tuple | np.ndarray) and all(isinstance(as_tensor(x), Tensor) for x in value)

    ids = columns.get("input_ids", [None])
    if "input_ids" in dense or isinstance(ids, Packed) or not has_choices(ids[0]):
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
        columns[name] = [as_tensor(choice) for value in columns[name] for choice in value]
    # One row for each example is what `tokenizer(text, return_tensors="pt")` gives, and is no choice.
    return count, names if count > 1 else set()


def strip_padding(columns: dict[str, Column], dense: set[str]) -> None:
    """Cut what each attention mask marks from the fields that it covers, and drop masks that then say nothing."""
    prefixes = [name.removesuffix("attention_mask") for name in columns if name.endswith("attention_mask")]

    def prefix_of(name: str) -> str | None:
        name = "decoder_labels" if name == "labels" and "decoder_input_ids" in columns else name
        return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)

    for prefix in prefixes:
        mask_name, ids_name = prefix + "attention_mask", prefix + "input_ids"
        masks, tokens = columns[mask_name], columns.get(ids_name) or columns.get(prefix + "inputs_embeds")
        if tokens is None or ids_name in dense:
            continue
        if _covers_everything(masks, tokens):
            del columns[mask_name]
        elif all(getattr(mask, "ndim", 0) == 1 for mask in masks):
            names = [name for name in columns if prefix_of(name) == prefix and len(columns[name]) == len(masks)]
            covered = {name: list(columns[name]) for name in names}
            for index, (mask, sequence) in enumerate(zip(masks, tokens)):
                if len(mask) != len(sequence):
                    raise ValueError(f"example {index} has {len(sequence)} tokens, but a mask of {len(mask)}")
                if not mask.all():
                    _cut(covered, index, mask, sequence[mask == 0].tolist() if ids_name in columns else [], dense)
            columns.update(covered)
            if all(mask.all() for mask in covered[mask_name]):  # one with a hole has to reach the model
                del columns[mask_name]


def _covers_everything(masks: Column, tokens: Column) -> bool:
    if not (isinstance(masks, Packed) and isinstance(tokens, Packed)):
        return False
    return masks.lengths == tokens.lengths and bool(masks.values.count_nonzero() == masks.values.numel())


def _cut(columns: dict[str, list[Any]], index: int, mask: Tensor, pad_ids: list[int], dense: set[str]) -> None:
    real = mask.nonzero()[:, 0].tolist() or [0, -1]
    start, stop = real[0], real[-1] + 1
    for name, column in columns.items():
        value = column[index]
        if name in POSITION_FIELDS:
            column[index] = torch.where(value >= start, value - start, value)
        elif name not in dense and _is_per_token(name, value, mask, pad_ids):
            column[index] = value[start:stop]


def _is_per_token(name: str, value: Any, mask: Tensor, pad_ids: list[int]) -> bool:
    if not isinstance(value, Tensor) or value.shape[:1] != mask.shape or value.dim() > 2:
        return False
    if name != "labels" or value.is_floating_point():
        return True
    # The target of a sequence-to-sequence task may be as long as its padded source. It is text there, not filling.
    return set(value[mask == 0].flatten().tolist()) <= {IGNORE, 0, *pad_ids}
