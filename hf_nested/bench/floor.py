"""The least time in which this machine could do a workload's real tokens."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..kernels.cpu_matmul import chosen_linear
from .measure import median_seconds
from .workloads import Batch


class Machine(NamedTuple):
    rate: float  # FLOPs a second in a large matrix product
    bandwidth: float  # bytes a second in reading a matrix that no cache holds


def machine(device: str, dtype: torch.dtype) -> Machine:
    """Its best rates now: a shared machine's change from minute to minute."""
    size, linear = 768 if device == "cpu" else 8192, chosen_linear()
    square, rows, tall = (torch.ones(count, size, device=device, dtype=dtype) for count in (size, 2 * size, 65536))
    jobs = [partial(linear, rows, square), partial(linear, square[:1], tall)]
    with torch.no_grad():
        compute, memory = (min(median_seconds({"": [job]}, 5, device)[""] for _ in range(5)) for job in jobs)
    return Machine(4 * size**3 / compute, tall.nbytes / memory)


def floor_seconds(
    best: Machine, model: Any, task: str, batches: Iterable[Batch], new_tokens: list[int] | None = None
) -> float | None:
    """Each pass takes the longer of its FLOPs and its weights' bytes. None unless the model is one dense stack.

    Args:
        new_tokens: for generation, how many each example of the batches got.
    """
    config, head = model.config, model.get_output_embeddings()
    if config.is_encoder_decoder or config.get_text_config() is not config or "expert" in str(config):
        return None
    matrices = [x for name, x in model.named_modules() if isinstance(x, nn.Linear | Conv1D) and "pooler" not in name]
    body, out = sum(x.weight.numel() for x in matrices if x is not head), 0 if head is None else head.weight.numel()
    rate, bandwidth = best
    pair = (1 if model.can_generate() else 2) * config.hidden_size * config.num_hidden_layers

    def seconds(tokens: int, pairs: int, projected: int) -> float:
        compute = 2 * (tokens * body + pairs * pair + projected * out) / rate
        return max(compute, (body + out) * model.dtype.itemsize / bandwidth) * (3 if task == "train" else 1)

    total, counts = 0.0, iter(new_tokens or ())
    for batch in batches:
        lengths = [len(example["input_ids"]) for example in batch]
        labelled = sum(label != -100 for example in batch for label in example.get("labels", [0]))
        total += seconds(sum(lengths), sum(length**2 for length in lengths), labelled)
        own = [next(counts) for _ in batch] if new_tokens else [0]
        for step in range(1, max(own)):
            running = [length + step for length, count in zip(lengths, own) if count > step]
            total += seconds(len(running), 2 * sum(running), len(running))
    return total
