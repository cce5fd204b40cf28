"""Token-budget batches in transformers' `Trainer`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .fields import IGNORE
from .sampler import TokenBudgetSampler

AnyTrainer = TypeVar("AnyTrainer")

_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def use_token_budget(trainer: AnyTrainer, max_tokens: int, lengths: Sequence[int] | None = None) -> AnyTrainer:
    """Make a `Trainer` train on batches of up to `max_tokens` tokens a process, and return it.

    The loss of a step is the mean over all its labels, however they fall among accumulated batches and processes.

    Args:
        lengths: the tokens of each training example. By default they are read from its `input_ids`.
    """
    budget = _Budget(trainer, max_tokens, lengths)
    for name in ("get_train_dataloader", "get_batch_samples", "training_step", "compute_loss"):
        setattr(trainer, name, getattr(budget, name))
    return trainer


class _Budget:
    """Methods that stand in front of those of one trainer's class."""

    def __init__(self, trainer: Any, max_tokens: int, lengths: Sequence[int] | None) -> None:
        args, dataset = trainer.args, trainer.train_dataset
        if dataset is None or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError("a token budget needs a train_dataset that has a length and can be indexed")
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise NotImplementedError("a token budget does not work with tensor, context or sequence parallelism")
        if lengths is None:
            lengths = [_tokens(dataset[index]) for index in range(len(dataset))]
        if len(lengths) != len(dataset):
            raise ValueError(f"there are {len(lengths)} lengths for {len(dataset)} training examples")
        seed = args.seed if args.data_seed is None else args.data_seed
        self.sampler = TokenBudgetSampler(
            lengths, max_tokens, seed=seed, num_replicas=args.world_size, rank=args.process_index
        )
        self.trainer, self.stock = trainer, type(trainer)
        self.weights: list[Tensor | None] = []  # of the step's remaining batches
        self.weight: Tensor | None = None

    def get_train_dataloader(self) -> DataLoader:
        stock = self.stock.get_train_dataloader(self.trainer)
        options = {name: getattr(stock, name) for name in _LOADER_OPTIONS}
        loader: Any = DataLoader(stock.dataset, batch_sampler=self.sampler, **options)
        loader.set_epoch = self.sampler.set_epoch
        return loader

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[list[Any], Any]:
        trainer = self.trainer
        step, items = self.stock.get_batch_samples(trainer, batches, count, device)
        if trainer.compute_loss_func is not None:  # it is handed the step's count, and divides by that itself
            self.weights = []
            return step, items
        # Many heads accept `num_items_in_batch` and ignore it. Without it, every loss is its batch's mean.
        counts = torch.tensor([self._labels(batch) for batch in step], device=device)
        total = trainer.accelerator.reduce(counts.sum(), "sum").clamp(min=1)
        averaged = trainer.args.world_size * (1 if getattr(trainer, "loss_is_scaled_for_ga", None) else len(step))
        self.weights = list(counts * averaged / total)
        return step, None

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.weight = self.weights.pop(0) if self.weights else None
        try:
            return self.stock.training_step(self.trainer, *args, **kwargs)
        finally:
            self.weight = None

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = self.stock.compute_loss(self.trainer, *args, **kwargs)
        if self.weight is None:
            return result
        loss, *rest = result if isinstance(result, tuple) else (result,)
        loss = torch.where(self.weight > 0, loss * self.weight, 0)  # the mean of no labels is not a number
        return (loss, *rest) if rest else loss

    def _labels(self, batch: Mapping[str, Any]) -> int:
        """How many terms the batch's mean loss has, up to a factor that all batches share."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if labels is None or labels.is_floating_point():
            return len(next(value for value in batch.values() if isinstance(value, Tensor)))
        model = self.trainer.model
        name = type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__
        if "shift_labels" not in batch and (self.trainer._loss_shifts_labels or name.endswith("LMHeadModel")):
            labels = labels[..., 1:]
        return int(labels.ne(IGNORE).sum())


def _tokens(example: Any) -> int:
    if isinstance(example, Mapping):
        if "input_ids" not in example:
            raise ValueError(f"the training examples have no 'input_ids', only {list(example)}; pass lengths=")
        example = example["input_ids"]
    has_choices = len(example) > 0 and (isinstance(example[0], Sequence) or getattr(example[0], "ndim", 0) > 0)
    return sum(map(len, example)) if has_choices else len(example)
