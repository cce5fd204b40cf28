"""`hf-nested check`: whether a model is exact when it is patched."""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers

from .. import patch_model, patch_report
from ..bench.contenders import twin
from ..bench.parity import CHECKS, TOLERANCE, Rows, StockFails, examples, nested_batch, padded_batch

_TITLES = {
    "nested": "nested batch: outputs, gradients",
    "single tokens": "single tokens: outputs, gradients",
    "shared": "shared prefixes: outputs, gradients",
    "right": "padded on the right: outputs, gradients",
    "left": "padded on the left: outputs, gradients",
    "generate": "generation: tokens, logits",
}


def check(options: argparse.Namespace) -> int:
    """In fp32, where rounding cannot hide a fault."""
    config = transformers.AutoConfig.from_pretrained(options.model)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if getattr(kind, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(f"check compares models that read tokens, and {kind.__name__} reads {kind.main_input_name}")
    stock = kind.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    patched, failed = patch_model(twin(stock)), False
    print(f"{patch_report(patched)}\n", flush=True)
    with torch.device(options.device):
        for name, compare in (CHECKS | {"shared": _shared_prefixes}).items():
            try:
                error = compare(stock, patched, examples(stock))
            except StockFails as reason:
                verdict = f"skipped, as for the stock model: {str(reason).splitlines()[0]}"
            except Exception as failure:  # the model is at fault, not the user's input
                verdict, failed = f"FAILS ({failure!r})", True
            else:
                verdict = f"{'ok' if error <= TOLERANCE else 'MISMATCH'} (relative error {error:.0e})"
                failed |= not error <= TOLERANCE
            print(f"{_TITLES.get(name, name):42}{verdict}", flush=True)
    return int(failed)


def _shared_prefixes(stock: Any, patched: Any, rows: Rows) -> float:
    """Each sequence comes twice, and the copy has another token next to its last."""
    for row in rows[:]:
        ids = row["input_ids"].clone()
        ids[-2:-1] += 1
        rows.append(row | {"input_ids": ids})
    return max(nested_batch(stock, patched, rows), padded_batch(stock, patched, rows, "left"))
