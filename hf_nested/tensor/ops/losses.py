"""Loss functions. Means are over real elements."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import Function, describe, implements, mismatch, unsupported
from ..nested import NestedTensor
from .common import like, rows_of, same_structure
from .elementwise import elementwise


@implements(
    "",
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.huber_loss,
    F.kl_div,
    F.l1_loss,
    F.mse_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
)
def pointwise(func: Function, input: Tensor, target: Tensor, **kwargs: Any) -> Any:
    def expanded(input: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
        return func(*torch.broadcast_tensors(input, target), **kwargs)

    if isinstance(input, NestedTensor) and isinstance(target, NestedTensor) and not same_structure(input, target):
        if input.dim() != target.dim():
            raise mismatch(func, input, target)
        target = torch.empty_like(input, dtype=target.dtype).copy_(target)
    expanded.__name__ = func.__name__
    if kwargs.get("reduction") == "batchmean":
        return elementwise(expanded, input, target, **kwargs | {"reduction": "sum"}) / input.shape[0]
    return elementwise(expanded, input, target, **kwargs)


@implements("", F.cross_entropy, F.nll_loss)
def classification(func: Function, input: Tensor, target: Tensor, **kwargs: Any) -> Any:
    """As on the padded tensor, the classes are dimension 1: (batch, classes, length), or (batch, length)."""
    if not isinstance(input, NestedTensor):
        labels: Any = target
        input = like(labels, rows_of(func, labels.unsqueeze(1), input), labels.axis + 1)
    if input.batch_rank == 1 and input.axis == 0 and input.dim() == 2:
        return _over_positions(func, input, target, **kwargs)
    if input.batch_rank > 1 or input.axis == 0:
        raise unsupported(func, "with ragged classes; pass (batch, classes, length), as in logits.transpose(1, 2)")

    scores = input.values()
    guide: Any = input if target.is_floating_point() else like(input, scores[0], input.axis - 1)
    if isinstance(target, NestedTensor):
        if not same_structure(guide, target):
            raise mismatch(func, input, target)
        rows = target.values()
    elif target.shape != guide.shape:
        raise mismatch(func, input, target)
    else:
        rows = rows_of(func, guide, target)
    soft = target.is_floating_point()
    if input.dim() == 3 and input.axis == 1:  # (tokens, classes) is torch's fast case
        loss = func(scores.T, rows.T if soft else rows, **kwargs)
    else:
        loss = func(scores[None], rows[None], **kwargs).squeeze(0)
    return like(input, loss, input.axis - 1) if loss.dim() else loss


def _over_positions(
    func: Function,
    input: NestedTensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> Tensor:
    """Each member's positions are its classes, as in extractive question answering."""
    if any(value is not None for value in others.values()):
        raise unsupported(func, "with class weights over a ragged dimension")
    scores = input.log_softmax(1) if func is F.cross_entropy else input
    if target.is_floating_point():
        losses = -(scores * target).sum(1)
        counted = torch.ones_like(losses, dtype=torch.bool)
    elif target.shape != input.shape[:1]:
        raise ValueError(f"{func.__name__}: {describe(input)} needs one target position for each member")
    else:
        counted = target != ignore_index
        losses = -scores.gather(1, (target * counted)[:, None])[:, 0]
    if label_smoothing:
        losses = torch.lerp(losses, -scores.mean(1), label_smoothing)
    losses = losses.masked_fill(~counted, 0)
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)
