"""Decoding steps as CUDA graphs: on a GPU, launching the kernels is most of a small model's step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..attention import Reads
from .step import Plan, Step

Run = Callable[[Step, dict[str, Tensor]], Any]

# Tables are at least this wide, so that short sequences do not record a graph for each doubling.
LEAST_WIDTH = 256


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def without_kept_casts(device: torch.device) -> torch.autocast:
    """Autocast as it is, but for its cache of weights, which outlives a `no_grad` and does not outlive a graph."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def record(job: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """A function that repeats the kernels of `job`, and the result whose tensors they fill."""
    with torch.cuda.device(device), without_kept_casts(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            job()  # kernels compile, and libraries allocate, on first use
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph.replay, job()


def replayed(run: Run, step: Step, tensors: dict[str, Tensor], flags: tuple[str, ...]) -> Any:
    """`run(step, tensors)`, through a graph if it is a decoding step. Sizes are rounded up to powers of two."""
    cache, device = step.cache, tensors["position_ids"].device
    if not (step.pooled and step.addition.runs.max() == 1 and can_record(device)):
        return run(step, tensors)
    step.may_view = False
    plans = {window: step.plan(store, device) for window, store in cache.stores.items()}
    rows, moves = len(step.addition.runs), tuple(store.moves for store in cache.stores.values())
    widths = tuple(_rounded(max(_reads(plan).table.shape[1], LEAST_WIDTH)) for plan in plans.values())
    modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled(device.type)
    if (key := (moves, _rounded(rows), widths, tuple(tensors), flags, modes)) not in cache.graphs:
        cache.graphs = {known: graph for known, graph in cache.graphs.items() if known[0] == moves}
        cache.graphs[key] = _Graph(plans, tensors, _rounded(rows), widths)
    return cache.graphs[key](run, step, plans, tensors)


class _Graph:
    """The tensors that a graph reads. Its spare rows repeat the first, and store that token's keys a second time."""

    def __init__(self, plans: dict[Any, Plan], tensors: dict[str, Tensor], rows: int, widths: tuple[int, ...]) -> None:
        self.replay: Callable[[], None] | None = None
        self.tensors = {name: x.new_empty(1, rows, *x.shape[2:]) for name, x in tensors.items()}
        self.plans = {}
        for (window, plan), width in zip(plans.items(), widths):
            table = _reads(plan).table.new_zeros(rows, width)
            reads = Reads(table, *(table.new_empty(rows) for _ in range(3)))
            self.plans[window] = Plan(plan.slots.new_empty(rows), None, reads)

    def __call__(self, run: Run, step: Step, plans: dict[Any, Plan], tensors: dict[str, Tensor]) -> Any:
        rows, device = len(step.addition.runs), tensors["position_ids"].device
        for name, tensor in tensors.items():
            _fill(self.tensors[name][0], tensor[0])
        for window, plan in plans.items():
            kept, new = _reads(self.plans[window]), _reads(plan)
            kept.table[:rows, : new.table.shape[1]] = new.table
            _fill(self.plans[window].slots, plan.slots)
            for name in ("rows", "firsts", "lasts"):
                _fill(getattr(kept, name), getattr(new, name))

        def job() -> Any:
            step.calls, step.plans = 0, {(window, device): plan for window, plan in self.plans.items()}
            return run(step, self.tensors)

        if self.replay is None:
            self.replay, outputs = record(job, device)
            self.outputs = _mapped(outputs, lambda tensor: tensor)
        self.replay()
        step.calls = len(step.cache.pools)
        return _mapped(self.outputs, lambda tensor: tensor[:, :rows].clone())


def _mapped(outputs: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a model's output. It drops the step, which would keep the cache alive in a cycle."""
    outputs = copy.copy(outputs)
    for name, value in list(outputs.items()):
        if isinstance(value, tuple):
            outputs[name] = tuple(map(convert, value))
        else:
            outputs[name] = convert(value) if isinstance(value, Tensor) else None
    return outputs


def _reads(plan: Plan) -> Reads:
    assert plan.reads is not None
    return plan.reads


def _fill(kept: Tensor, new: Tensor) -> None:
    kept[: len(new)] = new
    if len(new) < len(kept):
        kept[len(new) :] = new[0]


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()
