"""`NestedCollator`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..tensor import Layout, NestedTensor, as_nested_tensor
from ..tensor.nested import Options, wrap
from .columns import LABEL_ALIASES, Column, Packed, read_columns
from .fields import IGNORE, POSITION_FIELDS, split_choices, strip_padding


class NestedBatch(dict[str, Any]):
    """The keyword arguments of one forward pass."""

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> NestedBatch:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> NestedBatch:
        return self._map(lambda tensor: tensor.pin_memory())

    def __reduce__(self) -> tuple[Any, ...]:
        """Fields that share a layout, and so its index maps, still do when they come from a worker."""
        first: dict[Layout, str] = {}
        nested = ((name, x) for name, x in self.items() if isinstance(x, NestedTensor))
        return _restore_batch, (dict(self), {name: first.setdefault(x.nested_layout, name) for name, x in nested})

    def _map(self, function: Any) -> NestedBatch:
        return NestedBatch({name: function(x) if isinstance(x, Tensor) else x for name, x in self.items()})


def _restore_batch(fields: dict[str, Any], layout_sources: dict[str, str]) -> NestedBatch:
    for name, source in layout_sources.items():
        fields[name].nested_layout = fields[source].nested_layout
    return NestedBatch(fields)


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
            columns["labels"] = _with_derived_labels(columns.get("labels"), columns["input_ids"])
        for name, column in columns.items():
            missing = [] if isinstance(column, Packed) else [index for index, x in enumerate(column) if x is None]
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
        if isinstance(column, Packed):
            return column.lengths is None or name in POSITION_FIELDS
        tensors = [value for value in column if isinstance(value, Tensor)]
        is_target = name == "labels" and any(x.is_floating_point() and x.dim() == 1 for x in tensors)
        return is_target or name in POSITION_FIELDS or any(x.dim() == 0 for x in tensors)

    def _mask_tokens(self, batch: NestedBatch) -> None:
        """The stock collator does it on the padded batch, so that the same seed masks the same tokens."""
        ids = batch["input_ids"]
        fields = {name: batch.pop(name).tolist() for name in ("input_ids", "special_tokens_mask") if name in batch}
        masked = self._masker([dict(zip(fields, row)) for row in zip(*fields.values())])
        real = ids.nested_layout.padded_to(masked["input_ids"].shape[1:], self.tokenizer.padding_side).mask(ids.device)
        batch["input_ids"], batch["labels"] = (ids.with_values(masked[name][real]) for name in ("input_ids", "labels"))
        batch["labels"].padding_value = IGNORE


def _with_derived_labels(labels: Column | None, ids: Column) -> Column:
    if labels is None:
        return Packed(ids.values.clone(), ids.lengths) if isinstance(ids, Packed) else list(ids)
    return labels if isinstance(labels, Packed) else [own if x is None else x for x, own in zip(labels, ids)]


def _collate(name: str, column: Column, dense: bool, batch: NestedBatch) -> Any:
    # Fields of equal lengths share one layout, and so its index maps.
    layouts = (other.nested_layout for other in batch.values() if isinstance(other, NestedTensor))
    padding_value = IGNORE if "label" in name else 0
    if isinstance(column, Packed) and dense and column.lengths is None:
        return column.values
    if isinstance(column, Packed) and not dense and (lengths := column.lengths) is not None:
        layout = next((x for x in layouts if x.is_simple and x.length_list() == lengths), None)
        if layout is None:
            sizes = torch.from_numpy(np.array(lengths, np.int64)[:, None])
            layout = Layout(sizes, total=sum(lengths), extent=(max(lengths),))
        return wrap(column.values, layout, 0, Options(padding_value))

    column = list(column)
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
        nested = as_nested_tensor(column, dtype, padding_value=padding_value)
    except ValueError as error:
        raise ValueError(f"cannot nest {name!r}: {error}") from error
    nested.nested_layout = next(filter(nested.nested_layout.same_members, layouts), nested.nested_layout)
    return nested


def _check_labels(batch: NestedBatch) -> None:
    labels = batch["labels"]
    if not isinstance(labels, NestedTensor) or labels.nested_layout is not batch["input_ids"].nested_layout:
        raise ValueError(
            "task='causal_lm' needs one label for each token, and these examples have other labels. "
            "Remove their 'label' or 'labels' field to train on every token."
        )
