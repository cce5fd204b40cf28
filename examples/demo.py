"""Fine-tune a small model on the standard library's docstrings, with padding and without, and compare."""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from hf_nested import NestedCollator, patch_model
from hf_nested.bench.measure import with_peak_bytes
from hf_nested.cli.texts import docstrings


def fine_tune(
    model: Any, examples: list[dict[str, list[int]]], collator: Any, steps: int
) -> tuple[list[float], float, int]:
    """The loss of each step, the seconds of all, and the peak memory of a forward and backward pass."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=steps, logging_steps=1, save_strategy="no", dataloader_pin_memory=False, disable_tqdm=True
        )
        trainer = Trainer(model, arguments, train_dataset=examples, data_collator=collator)
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    batch = collator(examples[:8]).to(model.device)
    _, peak = with_peak_bytes(lambda: model(**batch).loss.backward(), model.device.type)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds, peak


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(docstrings(), truncation=True, max_length=256)["input_ids"]
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens]

    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    print(f"{'':8}{'seconds':>8}{'peak MiB':>10}  losses")
    for name, prepare, collator in (
        ("stock", lambda model: model, DataCollatorForSeq2Seq(tokenizer)),
        ("patched", patch_model, NestedCollator(task="causal_lm")),
    ):
        losses, seconds, peak = fine_tune(prepare(load()), examples, collator, options.steps)
        print(f"{name:8}{seconds:8.1f}{peak / 2**20:10,.0f} ", *(f"{loss:.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
