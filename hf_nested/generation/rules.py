"""Transformers' logits processors and stopping criteria, applied so that they see no padding and no finished row."""

from __future__ import annotations

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..tensor.indices import on

# These read each row's scores and nothing else.
_BLIND_PROCESSORS = {
    getattr(transformers, name)
    for name in (
        *(
            f"{kind}LogitsWarper"
            for kind in ("Temperature", "TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
        ),
        *("InfNanRemoveLogitsProcessor", "SuppressTokensLogitsProcessor", "LogitNormalization"),
    )
}
_BLIND_CRITERIA = {transformers.MaxLengthCriteria, transformers.MaxTimeCriteria, transformers.EosTokenCriteria}


@dataclass
class Solo:
    """One of several nested prompts, as `generate` would see it without the others."""

    index: int
    batch_size: int
    padding: int  # columns in front of its tokens
    prompt: Tensor
    config: Any

    def rows(self, batch: Sized) -> slice:
        """Each prompt has the same number of rows: its beams, candidates or samples."""
        each = len(batch) // self.batch_size
        return slice(self.index * each, (self.index + 1) * each)


def are_blind(rules: list[Any]) -> bool:
    return all(type(rule) in _BLIND_PROCESSORS or type(rule) in _BLIND_CRITERIA for rule in rules)


class Processors(LogitsProcessorList):
    """A list of processors for each prompt. Prompts that have finished are left out."""

    def __init__(self, lists: list[tuple[Solo, LogitsProcessorList]], finished: np.ndarray) -> None:
        super().__init__(lists[0][1])
        self.lists, self.finished = lists, finished

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        parts = []
        for solo, processors in self.lists:
            rows = solo.rows(scores)
            done = self.finished[rows].all()
            parts.append(scores[rows] if done else processors(input_ids[rows, solo.padding :], scores[rows], **kwargs))
        return torch.cat(parts)


class BlindProcessors(LogitsProcessorList):
    """For the rows that still run. Top-p sorts the vocabulary, which can cost as much as a small model's step."""

    def __init__(self, processors: LogitsProcessorList, finished: np.ndarray) -> None:
        super().__init__(processors)
        self.processors, self.finished = processors, finished

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if not self.finished.any():
            return self.processors(input_ids, scores, **kwargs)
        rows = on(scores.device, np.flatnonzero(~self.finished))
        return scores.index_copy(0, rows, self.processors(input_ids[rows], scores[rows], **kwargs))


class Criteria(StoppingCriteriaList):
    """The batch's criteria, or those of each prompt, and somebody who is told of their verdicts."""

    def __init__(
        self,
        criteria: StoppingCriteriaList,
        lists: list[tuple[Solo, StoppingCriteriaList]],
        observe: Callable[[Tensor, int], None] | None,
    ) -> None:
        super().__init__(criteria)
        self.criteria, self.lists, self.observe = criteria, lists, observe

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        parts = []
        for solo, criteria in self.lists:
            own = None if scores is None or are_blind(criteria) else tuple(step[solo.rows(step)] for step in scores)
            parts.append(criteria(input_ids[solo.rows(input_ids), solo.padding :], own, **kwargs))
        done = torch.cat(parts) if parts else self.criteria(input_ids, scores, **kwargs)
        if self.observe is not None:
            self.observe(done, input_ids.shape[1])
        return done
