"""Check that every contender of a workload gets stock's result, and then time them side by side."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .contenders import ALTERNATIVES, OURS, Step
from .measure import median_seconds, with_peak_bytes
from .workloads import Batch, Workload

# The relative error that rounding explains, in losses, gradients and embeddings.
TOLERANCE = {"float32": 2e-4, "bfloat16": 8e-2}


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    error: float
    exact: bool
    tokens_per_second: float
    peak_bytes: int


def run(workload: Workload, data: Path | None = None) -> list[Result]:
    model = workload.load_model()
    examples = workload.load_examples(model.config.vocab_size, data)
    given = workload.in_order(examples)
    steps = {name: (ALTERNATIVES | OURS)[name](model) for name in workload.contenders}
    batches = {name: workload.by_length(examples) if name == "sorted" else given for name in steps}

    # The first batch checks parity and warms up; the one with the most padded tokens measures memory.
    outcomes = (_outcome(model, step, given[0]) for step in steps.values())
    reference = next(outcomes)
    errors = dict(zip(steps, [0.0, *(_error(outcome, reference) for outcome in outcomes)]))
    del reference
    peaks = {}
    for name, step in steps.items():  # gradients are left over from above, so they are not counted
        largest = max(batches[name], key=lambda batch: len(batch) * max(len(x["input_ids"]) for x in batch))
        peaks[name] = with_peak_bytes(partial(step, largest), workload.device)[1]

    jobs = {name: [partial(step, batch) for batch in batches[name]] for name, step in steps.items()}
    seconds = median_seconds(jobs, workload.rounds, workload.device, reset=model.zero_grad)
    tokens = {name: sum(len(x["input_ids"]) for batch in batches[name] for x in batch) for name in steps}
    limit = TOLERANCE[workload.dtype]
    return [
        Result(workload.name, name, errors[name], errors[name] <= limit, tokens[name] / seconds[name], peaks[name])
        for name in steps
    ]


def _outcome(model: Any, step: Step, batch: Batch) -> list[Tensor]:
    model.zero_grad()
    result = step(batch)
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return [result, torch.cat(grads)] if grads else [result]


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return float(torch.stack([norm(a - b) / norm(b) for a, b in zip(actual, expected, strict=True)]).max())


def table(results: list[Result]) -> str:
    """Markdown. An alternative that gets another result than stock is shown, and is not the one to beat."""
    lines = [
        "| Workload | Contender | Tokens/s | × padded | × best alternative | Peak MiB | Error |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for result in results:
        rivals = {
            r.contender: r.tokens_per_second
            for r in results
            if r.workload == result.workload and r.exact and r.contender in ALTERNATIVES
        }
        speed, ours = result.tokens_per_second, result.contender in OURS
        cells = (
            result.workload,
            f"**{result.contender}**" if ours else result.contender,
            f"{speed:,.0f}",
            f"{speed / rivals['padded']:.2f}" if "padded" in rivals else "",
            f"{speed / max(rivals.values()):.2f}" if rivals else "",
            f"{result.peak_bytes / 2**20:,.1f}",
            f"{result.error:.0e}" + ("" if result.exact else " WRONG"),
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
