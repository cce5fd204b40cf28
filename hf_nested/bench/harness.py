"""Check that every contender of a workload gets stock's result, and then time them side by side."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .contenders import ALTERNATIVES, OURS, Step
from .floor import floor_seconds, machine
from .generators import GENERATORS
from .measure import median_seconds, with_peak_bytes
from .results import Result
from .workloads import Batch, Example, Workload

# The relative error that rounding explains, in losses, gradients and embeddings.
TOLERANCE = {"float32": 2e-4, "bfloat16": 8e-2, "float16": 2e-2}
# The share of prompts in which it may tip a tie. In half precision that can be any; the tests compare logits.
TIES = {"float32": 0.05, "bfloat16": 1.0, "float16": 1.0}


def run(workload: Workload, model: Any, examples: list[Example], progress: bool = False) -> list[Result]:
    """The workload's first contender is the reference."""
    given = workload.in_order(examples)
    batches = {name: workload.by_length(examples) if "sorted" in name else given for name in workload.contenders}
    total = sum(workload.rounds * len(own) + 1 for own in batches.values())
    with tqdm(total=total, desc=workload.name, leave=False, disable=None if progress else True) as bar:
        return (_generation if workload.task == "generate" else _passes)(workload, model, batches, bar.update)


def _passes(workload: Workload, model: Any, batches: dict[str, list[Batch]], tick: Callable[[], Any]) -> list[Result]:
    steps = {name: (ALTERNATIVES | OURS)[name](model) for name in batches}
    # The first batch checks parity and warms up.
    outcomes = (_outcome(model, step, batches[workload.contenders[0]][0]) for step in steps.values())
    reference = next(outcomes)
    errors = dict(zip(steps, [0.0, *(_error(outcome, reference) for outcome in outcomes)]))
    del reference
    peaks = _peaks(workload, steps, batches, tick)  # gradients are left over from above, so they are not counted

    jobs = {name: [partial(step, batch) for batch in batches[name]] for name, step in steps.items()}
    seconds = median_seconds(jobs, workload.rounds, workload.device, reset=lambda: (model.zero_grad(), tick()))
    results, best = [], machine(workload.device, model.dtype)
    for name, error in errors.items():
        tokens = sum(len(example["input_ids"]) for batch in batches[name] for example in batch)
        floor, exact = floor_seconds(best, model, workload.task, batches[name]), error <= TOLERANCE[workload.dtype]
        share = floor and floor / seconds[name]
        results.append(Result(workload.name, name, error, exact, tokens / seconds[name], peaks.get(name), share))
    return results


def _generation(
    workload: Workload, model: Any, batches: dict[str, list[Batch]], tick: Callable[[], Any]
) -> list[Result]:
    """The timed runs also show parity: the error is the share of prompts with another continuation than stock's."""
    steps = {name: GENERATORS[name](model, workload.generate) for name in batches}
    texts: dict[str, dict[tuple[int, ...], list[int]]] = {name: {} for name in steps}

    def job(name: str, batch: Batch) -> None:
        texts[name].update(zip((tuple(example["input_ids"]) for example in batch), steps[name](batch)))

    for name, step in steps.items():  # to warm up
        step([{"input_ids": example["input_ids"][:8]} for example in batches[name][0][:2]], max_new_tokens=3)
    peaks = _peaks(workload, steps, batches, tick)
    jobs = {name: [partial(job, name, batch) for batch in batches[name]] for name in steps}
    seconds, results = median_seconds(jobs, workload.rounds, workload.device, reset=tick), []
    reference, best = texts[workload.contenders[0]], machine(workload.device, model.dtype)
    for name, own in texts.items():
        error = sum(own[prompt] != text for prompt, text in reference.items()) / len(reference)
        counts = [len(own[tuple(example["input_ids"])]) for batch in batches[name] for example in batch]
        has_beams = workload.generate.get("num_beams", 1) > 1
        floor = None if has_beams else floor_seconds(best, model, "", batches[name], counts)
        speed, share = sum(counts) / seconds[name], floor and floor / seconds[name]
        results.append(Result(workload.name, name, error, error <= TIES[workload.dtype], speed, peaks.get(name), share))
    return results


def _peaks(
    workload: Workload, steps: dict[str, Any], batches: dict[str, list[Batch]], tick: Callable[[], Any]
) -> dict[str, int]:
    """On each contender's batch with the most padded tokens."""
    peaks = {}
    for name, step in steps.items():
        if workload.memory:
            largest = max(batches[name], key=lambda batch: len(batch) * max(len(x["input_ids"]) for x in batch))
            peaks[name] = with_peak_bytes(partial(step, largest), workload.device)[1]
        tick()
    return peaks


def _outcome(model: Any, step: Step, batch: Batch) -> list[Tensor]:
    model.zero_grad()
    result = step(batch)
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return [result, torch.cat(grads)] if grads else [result]


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return float(torch.stack([norm(a - b) / norm(b) for a, b in zip(actual, expected, strict=True)]).max())
