"""Check that every contender of a workload gets stock's result, and then time them side by side."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .contenders import ALTERNATIVES, OURS, Step
from .generators import GENERATORS
from .measure import median_seconds, with_peak_bytes
from .workloads import Batch, Workload

# The relative error that rounding explains, in losses, gradients and embeddings.
TOLERANCE = {"float32": 2e-4, "bfloat16": 8e-2}
# The share of prompts in which it may tip a tie. In bf16 a random model's tokens say nothing; the tests compare logits.
TIES = {"float32": 0.05, "bfloat16": 1.0}


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    error: float
    exact: bool
    tokens_per_second: float
    peak_bytes: int | None


def is_ours(contender: str) -> bool:
    return contender.startswith(("nested", "patched"))


def run(workload: Workload, data: Path | None = None) -> list[Result]:
    model = workload.load_model()
    examples = workload.load_examples(model.config.vocab_size, data)
    given = workload.in_order(examples)
    batches = {name: workload.by_length(examples) if "sorted" in name else given for name in workload.contenders}
    if workload.task == "generate":
        return _generation(workload, model, batches)
    steps = {name: (ALTERNATIVES | OURS)[name](model) for name in workload.contenders}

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


def _generation(workload: Workload, model: Any, batches: dict[str, list[Batch]]) -> list[Result]:
    """The timed runs also show parity: the error is the share of prompts with another continuation than stock's."""
    steps = {name: GENERATORS[name](model, workload.generate) for name in batches}
    texts: dict[str, dict[tuple[int, ...], list[int]]] = {name: {} for name in steps}

    def job(name: str, batch: Batch) -> None:
        texts[name].update(zip((tuple(example["input_ids"]) for example in batch), steps[name](batch)))

    for name, step in steps.items():  # to warm up
        step([{"input_ids": example["input_ids"][:8]} for example in batches[name][0][:2]], max_new_tokens=3)
    jobs = {name: [partial(job, name, batch) for batch in batches[name]] for name in steps}
    seconds, results = median_seconds(jobs, workload.rounds, workload.device), []
    reference = texts[workload.contenders[0]]
    for name, own in texts.items():
        error = sum(own[prompt] != text for prompt, text in reference.items()) / len(reference)
        tokens = sum(len(own[tuple(example["input_ids"])]) for batch in batches[name] for example in batch)
        results.append(Result(workload.name, name, error, error <= TIES[workload.dtype], tokens / seconds[name], None))
    return results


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
            if r.workload == result.workload and r.exact and not is_ours(r.contender)
        }
        speed, ours = result.tokens_per_second, is_ours(result.contender)
        cells = (
            result.workload,
            f"**{result.contender}**" if ours else result.contender,
            f"{speed:,.0f}",
            f"{speed / rivals['padded']:.2f}" if "padded" in rivals else "",
            f"{speed / max(rivals.values()):.2f}" if rivals else "",
            "" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.1f}",
            f"{result.error:.0e}" + ("" if result.exact else " WRONG"),
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
