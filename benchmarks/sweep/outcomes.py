"""What the sweep finds for an architecture, and the table of all of them."""

from __future__ import annotations

import copy
import re
import signal
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers

from hf_nested import patch_model, patch_report
from hf_nested.bench import parity
from hf_nested.patch.plan import SIDES
from hf_nested.patch.probing.trials import summary

from .architectures import build

SECONDS = 30
_RANDOM = re.compile("^p$|drop|jitter|noise")
KINDS = {
    "packed": "Attention and feed-forward unpadded",
    "hybrid": "The same, with other mixers in groups of similar length",
    "mixed": "Encoder and decoder differ",
    "grouped": "Groups of similar length",
    "alone": "One sequence at a time",
    "untested": "Not tested: the stock model does not build from its defaults, or needs more than text",
}


@dataclass
class Outcome:
    model_type: str
    kind: str = "untested"
    reason: str = ""
    work: float | None = None
    errors: dict[str, float] = field(default_factory=dict)  # of the checks that stock itself can run
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        errors = " ".join(f"{name} {error:.0e}" for name, error in self.errors.items())
        work = "" if self.work is None else f"work {self.work:.2f}"
        notes = [self.reason, *(f"FAULT {fault}" for fault in self.faults)]
        return f"{self.model_type:<24} {self.kind:<8} {work:<10} {errors}  {'; '.join(filter(None, notes))}"


class _Timeout(BaseException):
    """Not an `Exception`, which the probe would take for the model's."""


@contextmanager
def _time_limit() -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        raise _Timeout

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def examine(model_type: str, class_name: str | None = None, **settings: Any) -> Outcome:
    outcome = Outcome(model_type)
    try:
        with _time_limit():
            stock = parity.stock_run(build, model_type, class_name, **settings)
            twin = copy.deepcopy(stock)
            _compare(stock, twin, _examples(stock), outcome)
    except parity.StockFails as failure:
        outcome.reason = summary(failure.__cause__ or failure)  # type: ignore[arg-type]
    except Exception as failure:
        outcome.faults.append(f"patch_model raises {summary(failure)}")
    except _Timeout:
        outcome.faults.append(f"it takes over {SECONDS} s")
    return outcome


def _examples(stock: Any) -> parity.Rows:
    """Some models cannot run a sequence of one token, and some have no loss on text alone."""
    rows, longer = parity.examples(stock), parity.examples(stock, tuple(length + 4 for length in parity.LENGTHS))
    unlabelled = [{name: x for name, x in row.items() if name != "labels"} for row in rows]
    for candidate in (rows, longer):
        with suppress(parity.StockFails):
            parity.stock_run(stock, **parity.padded(stock, candidate[1:2]))
            return candidate
    parity.stock_run(stock, **parity.padded(stock, unlabelled[1:2]))
    return unlabelled


def _compare(stock: Any, twin: Any, rows: parity.Rows, outcome: Outcome) -> None:
    patched = patch_model(twin)
    report = patch_report(patched)
    modes = set(report.modes.values()) or {"alone"}
    outcome.kind = "mixed" if len(modes) > 1 else modes.pop()
    if outcome.kind == "packed" and any("groups" in part for part in report.padded):
        outcome.kind = "hybrid"
    outcome.reason = "; ".join(dict.fromkeys(reason for reason in report.padded.values() if "batch ×" not in reason))
    uncached = {f"{side}, no cache": partial(parity.padded_batch, side=side, use_cache=False) for side in SIDES}
    for name, check in (parity.CHECKS | uncached | {"training": _training}).items():
        try:
            outcome.errors[name] = error = check(stock, patched, rows)
        except parity.StockFails:
            continue
        except Exception as failure:
            outcome.faults.append(f"{name} raises {summary(failure)}")
        else:
            outcome.faults += [f"{name} is wrong"] * (error > parity.TOLERANCE)
    if "nested" in outcome.errors and not outcome.faults:
        outcome.work = parity.work(stock.eval(), patched.eval(), rows)


def _training(stock: Any, patched: Any, rows: parity.Rows) -> float:
    """A nested batch in training mode, with checkpointing and without anything random."""
    for model in (stock, patched):
        for holder in (*model.modules(), *(getattr(module, "config", model) for module in model.modules())):
            rates = [name for name, x in vars(holder).items() if type(x) is float and _RANDOM.search(name)]
            vars(holder).update(dict.fromkeys(rates, 0.0))
    batch = parity.padded(stock.train(), rows[:1])
    if not torch.equal(*(parity.stock_run(stock, **batch)[0] for _ in range(2))):
        raise parity.StockFails("it still draws random numbers")
    if patched.train().supports_gradient_checkpointing:
        for model in (stock, patched):
            parity.stock_run(model.gradient_checkpointing_enable)
    return parity.nested_batch(stock, patched, rows)


def table(outcomes: list[Outcome]) -> str:
    """Markdown."""
    by_kind: dict[str, list[str]] = defaultdict(list)
    for outcome in outcomes:
        by_kind[outcome.kind].append(outcome.model_type)
    faults = sum(bool(outcome.faults) for outcome in outcomes)
    largest = max(error for outcome in outcomes for error in outcome.errors.values())
    lines = [
        f"On transformers {transformers.__version__}, {len(outcomes) - len(by_kind['untested'])} architectures were "
        f"tested. {faults} were wrong or raised, and the largest relative error was {largest:.0e}.",
        "",
        "| How it runs | Count | Model types |",
        "|---|--:|---|",
    ]
    lines += [f"| {text} | {len(by_kind[kind])} | {', '.join(by_kind[kind])} |" for kind, text in KINDS.items()]
    return "\n".join(lines)
