"""The least time in which this machine could do a workload's real tokens."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..kernels.cpu_matmul import chosen_linear
from .measure import median_seconds
from .workloads import Batch


@cache
def machine(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """FLOPs a second in a large matrix product, and bytes a second in reading a matrix that no cache holds."""
    size, linear = 1024 if device == "cpu" else 8192, chosen_linear()
    square, tall = (torch.ones(rows, size, device=device, dtype=dtype) for rows in (size, 65536))
    jobs = {"compute": [partial(linear, square, square)], "memory": [partial(linear, square[:1], tall)]}
    with torch.no_grad():
        seconds = {name: median_seconds({name: job}, 9, device)[name] for name, job in jobs.items()}
    return 2 * size**3 / seconds["compute"], tall.nbytes / seconds["memory"]


def floor_seconds(model: Any, task: str, batches: Iterable[Batch], new_tokens: list[int] | None = None) -> float | None:
    """Each pass takes the longer of its FLOPs and its weights' bytes. None unless the model is one dense stack.

    Args:
        new_tokens: for generation, how many each example of the batches got.
    """
    config, head = model.config, model.get_output_embeddings()
    if config.is_encoder_decoder or config.get_text_config() is not config or "expert" in str(config):
        return None
    matrices = [x for name, x in model.named_modules() if isinstance(x, nn.Linear | Conv1D) and "pooler" not in name]
    body, out = sum(x.weight.numel() for x in matrices if x is not head), 0 if head is None else head.weight.numel()
    rate, bandwidth = machine(model.device.type, model.dtype)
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
