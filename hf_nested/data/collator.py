"""`NestedCollator`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..tensor import NestedTensor, as_nested_tensor
from .fields import IGNORE, LABEL_ALIASES, POSITION_FIELDS, Column, read_columns, split_choices, strip_padding


class NestedBatch(dict[str, Any]):
    """The keyword arguments of one forward pass."""

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> NestedBatch:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> NestedBatch:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, function: Any) -> NestedBatch:
        return NestedBatch({name: function(x) if isinstance(x, Tensor) else x for name, x in self.items()})


@dataclass
class NestedCollator:
    """Collates examples into a batch without padding.

    A field's kind follows from its type, never from lengths that happen to match. Scalars and float label vectors
    are dense, other lists and arrays are nested, and anything that is not numbers stays a list. Padding that an
    example's `attention_mask` marks is removed, and the mask with it.

    Args:
        task: "causal_lm" makes labels of the tokens where an example has none. "masked_lm" masks tokens as
            `DataCollatorForLanguageModeling` does. By default labels come from the data.
        tokenizer, mlm_probability, seed: for "masked_lm".
        dense, nested: fields to collate that way, whatever their type.

    >>> batch = NestedCollator()([{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}])
    >>> batch["input_ids"].tolist(), batch["labels"]
    ([[5, 6, 7], [8]], tensor([1, 0]))
    """

    task: Literal["causal_lm", "masked_lm"] | None = None
    _: KW_ONLY
    tokenizer: Any = None
    mlm_probability: float = 0.15
    seed: int | None = None
    dense: Collection[str] = ()
    nested: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.task not in (None, "causal_lm", "masked_lm"):
            raise ValueError(f"task must be None, 'causal_lm' or 'masked_lm', not {self.task!r:.60}")
        self.dense, self.nested = (
            {"labels" if name in LABEL_ALIASES else name for name in ([names] if isinstance(names, str) else names)}
            for names in (self.dense, self.nested)
        )
        if both := self.dense & self.nested:
            raise ValueError(f"{sorted(both)} cannot be both dense and nested")
        if self.task == "masked_lm":
            if self.tokenizer is None:
                raise ValueError("task='masked_lm' needs tokenizer=, for its mask token and special tokens")
            from transformers import DataCollatorForLanguageModeling

            self._masker = DataCollatorForLanguageModeling(
                self.tokenizer, mlm_probability=self.mlm_probability, seed=self.seed
            )

    def __call__(self, examples: Sequence[Any]) -> NestedBatch:
        columns = read_columns(examples)
        if self.task and "input_ids" not in columns:
            raise ValueError(f"task={self.task!r} needs 'input_ids', but the examples have only {list(columns)}")
        if self.task == "causal_lm":
            pairs = zip(columns.get("labels", [None] * len(examples)), columns["input_ids"])
            columns["labels"] = [ids if labels is None else labels for labels, ids in pairs]
        for name, column in columns.items():
            missing = [index for index, value in enumerate(column) if value is None]
            if missing and any(isinstance(value, Tensor) for value in column):
                raise ValueError(f"example {missing[0]} has no {name!r}, which others in its batch have")

        dense = {name for name, column in columns.items() if self._is_dense(name, column)}
        choices, per_choice = split_choices(columns, dense)
        strip_padding(columns, dense)
        batch = NestedBatch()
        for name, column in columns.items():
            batch[name] = _collate(name, column, name in dense, batch)
        if self.task == "causal_lm":
            _check_labels(batch)
        if self.task == "masked_lm":
            self._mask_tokens(batch)
        for name in per_choice & batch.keys():
            batch[name] = batch[name].unflatten(0, (len(examples), choices))
        return batch

    def _is_dense(self, name: str, column: Column) -> bool:
        if name in self.dense or name in self.nested:
            return name in self.dense
        tensors = [value for value in column if isinstance(value, Tensor)]
        is_target = name == "labels" and any(x.is_floating_point() and x.dim() == 1 for x in tensors)
        return is_target or name in POSITION_FIELDS or any(x.dim() == 0 for x in tensors)

    def _mask_tokens(self, batch: NestedBatch) -> None:
        """The stock collator masks the whole buffer as one row."""
        ids = batch["input_ids"]
        row = {"input_ids": ids.values().tolist()}
        if "special_tokens_mask" in batch:
            row["special_tokens_mask"] = batch.pop("special_tokens_mask").values().tolist()
        masked = self._masker([row])
        batch["input_ids"], batch["labels"] = (ids.with_values(masked[name][0]) for name in ("input_ids", "labels"))
        batch["labels"].padding_value = IGNORE


def _collate(name: str, column: Column, dense: bool, batch: NestedBatch) -> Any:
    if not all(isinstance(value, Tensor) for value in column):
        return [value.tolist() if isinstance(value, Tensor) else value for value in column]
    if dense:
        if len(shapes := {tuple(value.shape) for value in column}) > 1:
            raise ValueError(
                f"{name!r} is collated as a dense tensor, but has shapes {sorted(shapes)}. "
                f"If it has one value for each token, pass nested=[{name!r}]."
            )
        return torch.stack(column)
    try:
        dtype = torch.cat([value.new_empty(0) for value in {x.dtype: x for x in column}.values()]).dtype
        nested = as_nested_tensor(column, dtype, padding_value=IGNORE if "label" in name else 0)
    except ValueError as error:
        raise ValueError(f"cannot nest {name!r}: {error}") from error
    for other in batch.values():  # fields of equal lengths share one layout, and so its index maps
        if isinstance(other, NestedTensor) and other.nested_layout.same_members(nested.nested_layout):
            nested.nested_layout = other.nested_layout
            break
    return nested


def _check_labels(batch: NestedBatch) -> None:
    labels = batch["labels"]
    if not isinstance(labels, NestedTensor) or labels.nested_layout is not batch["input_ids"].nested_layout:
        raise ValueError(
            "task='causal_lm' needs one label for each token, and these examples have other labels. "
            "Remove their 'label' or 'labels' field to train on every token."
        )
