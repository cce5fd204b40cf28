"""The vocabulary projection and cross-entropy in one pass over chunks of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from ...kernels.cpu_matmul import Linear, add_linear

# Logits in a chunk. On a CPU, larger buffers come from the system page by page, each time they are allocated.
CHUNK_ELEMENTS = {"cpu": 8_000_000, "other": 128_000_000}
# With fewer rows, a chunk spends its time reading the weights and their gradient.
CHUNK_ROWS = 128


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    linear: Linear,
    finish: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """The summed loss of `finish(linear(hidden, weight, bias))`, in fp32 at least.

    Args:
        hidden: (rows, features).
        target: (rows,). Off the CPU, where dropping rows would wait for the device, those of -100 add nothing.
        dtype: that of the matrix products.
        linear: `F.linear`, or a faster route to it.
        finish: an element-wise function of the logits.
    """
    return _ChunkedLoss.apply(hidden, weight, bias, target, dtype, linear, finish)


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist, which saves projecting it again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        dtype: torch.dtype,
        linear: Linear,
        finish: Any,
    ) -> Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        given, ctx.dtype, ctx.finish = (hidden, weight, bias, target), dtype, finish
        needs = ctx.needs_input_grad
        of_hidden, of_weight = torch.empty_like(hidden, dtype=exact) if needs[0] else None, None
        of_bias = weight.new_zeros(len(weight), dtype=exact) if needs[2] else None
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        counted, total = (target != -100)[:, None], hidden.new_zeros((), dtype=exact)
        classes = target[:, None] * counted

        most = max(CHUNK_ROWS, CHUNK_ELEMENTS["cpu" if hidden.is_cpu else "other"] // len(weight))
        chunks = max(-(-len(hidden) // most), 1)
        for chunk in range(chunks):
            rows = slice(chunk * len(hidden) // chunks, (chunk + 1) * len(hidden) // chunks)
            raw = linear(hidden[rows], weight, bias)
            with torch.enable_grad():
                logits = raw if finish is None else finish(raw.requires_grad_())
            scores = logits.detach().log_softmax(-1, dtype=exact)
            total -= scores.gather(1, classes[rows]).masked_fill_(~counted[rows], 0).sum()

            grad = scores.exp_().scatter_add_(1, classes[rows], scores.new_full(classes[rows].shape, -1))
            if not hidden.is_cpu:
                grad *= counted[rows]
            if finish is not None:
                (grad,) = torch.autograd.grad(logits, raw, grad.to(logits.dtype))
            grad = grad.to(dtype)
            if of_hidden is not None:
                of_hidden[rows] = linear(grad, weight.T)
            if of_weight is not None:
                add_linear(of_weight, grad.T, hidden[rows].T, linear)
            elif needs[1]:
                of_weight = linear(grad.T, hidden[rows].T).to(exact)
            if of_bias is not None:
                of_bias += grad.sum(0, dtype=exact)
        ctx.save_for_backward(*given, of_hidden, of_weight, of_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        saved: Any = ctx.saved_tensors
        inputs, target, grads = saved[:3], saved[3], saved[4:]
        if torch.is_grad_enabled():  # the gradients will be differentiated, so they need a graph, and all the logits
            inputs = [x if x is None else x.view_as(x) for x in inputs]  # a tied weight also lies behind `hidden`
            logits = F.linear(*(x.to(ctx.dtype) for x in inputs if x is not None))
            logits = logits if ctx.finish is None else ctx.finish(logits)
            loss = F.cross_entropy(logits.to(scale.dtype), target, reduction="sum")
            wanted = [x for x, grad in zip(inputs, grads) if grad is not None]
            found = iter(torch.autograd.grad(loss, wanted, scale, create_graph=True))
            return *(grad if grad is None else next(found) for grad in grads), *[None] * 4
        # The weight's gradient is large, so it is scaled in place unless another backward pass may need it.
        is_needed = torch._C._autograd._get_current_graph_task_keep_graph() or is_legacy_batchedtensor(scale)
        scaled = Tensor.mul if is_needed else Tensor.mul_
        return *(x if x is None else scaled(x, scale).to(like.dtype) for x, like in zip(grads, inputs)), *[None] * 4
