"""Transformers' logits processors and stopping criteria, applied so that they see no padding and no finished row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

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
class Group:
    """Nested prompts of one length, as `generate` would see them without the others."""

    members: list[int]
    batch_size: int
    padding: int  # columns in front of their tokens
    prompts: Tensor
    config: Any

    def rows(self, total: int) -> np.ndarray:
        """Theirs among `total`, where each prompt has the same number: its beams, candidates or samples."""
        return np.arange(total).reshape(self.batch_size, -1)[self.members].ravel()


def are_blind(rules: list[Any]) -> bool:
    return all(type(rule) in _BLIND_PROCESSORS or type(rule) in _BLIND_CRITERIA for rule in rules)


class Processors(LogitsProcessorList):
    """A list of processors for each group. Groups that have finished are left out."""

    def __init__(self, lists: list[tuple[Group, LogitsProcessorList]], finished: np.ndarray) -> None:
        super().__init__(lists[0][1])
        self.lists, self.finished = lists, finished

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        processed = scores.clone()
        for group, processors in self.lists:
            if not self.finished[rows := group.rows(len(scores))].all():
                processed[rows] = processors(input_ids[rows, group.padding :], scores[rows], **kwargs)
        return processed


class BlindProcessors(LogitsProcessorList):
    """For the rows that still run. Top-p sorts the vocabulary, which can cost as much as a small model's step."""

    def __init__(self, processors: LogitsProcessorList, finished: np.ndarray) -> None:
        super().__init__(processors)
        self.processors, self.finished = processors, finished

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if not self.finished.any():
            return self.processors(input_ids, scores, **kwargs)
        rows = torch.from_numpy(np.flatnonzero(~self.finished)).to(scores.device)
        return scores.index_copy(0, rows, self.processors(input_ids[rows], scores[rows], **kwargs))


class Criteria(StoppingCriteriaList):
    """The batch's criteria, or those of each group, and somebody who is told of their verdicts."""

    def __init__(
        self,
        criteria: StoppingCriteriaList,
        lists: list[tuple[Group, StoppingCriteriaList]],
        observe: Callable[[Tensor, int], None] | None,
    ) -> None:
        super().__init__(criteria)
        self.criteria, self.lists, self.observe = criteria, lists, observe

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = (
            input_ids.new_empty(len(input_ids), dtype=torch.bool)
            if self.lists
            else self.criteria(input_ids, scores, **kwargs)
        )
        for group, criteria in self.lists:
            rows = group.rows(len(input_ids))
            own = None if scores is None or are_blind(criteria) else tuple(x[group.rows(len(x))] for x in scores)
            done[rows] = criteria(input_ids[rows, group.padding :], own, **kwargs)
        if self.observe is not None:
            self.observe(done, input_ids.shape[1])
        return done
