"""Other libraries on a stock model and on a patched one: their speed on the CPU, and whether their results agree.

python -m benchmarks.integrations DATA [encode sft ...]

DATA is a folder of JSON Lines files: see docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import copy
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers
import trl
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_nested import NestedCollator, patch_model
from hf_nested.bench.measure import median_seconds

MINILM, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT, ENTITIES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
RANKER, MASKED = "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}

Jobs = dict[str, list[Callable[[], Any]]]  # the names of stock settings start with "stock"
Read = Callable[[str, int], list[dict[str, Any]]]


def report(title: str, jobs: Jobs, rounds: int) -> None:
    """One pass warms up and gives the results. Ratios are against the fastest stock setting."""
    results = {name: torch.utils._pytree.tree_leaves([job() for job in steps]) for name, steps in jobs.items()}
    seconds = median_seconds(jobs, rounds)
    best = min((name for name in jobs if name.startswith("stock")), key=seconds.__getitem__)
    for name in jobs:
        pairs = zip(results[name], results[best], strict=True)
        gap = max(float(a != b) if isinstance(a, str) else float(torch.as_tensor(a - b).abs().max()) for a, b in pairs)
        print(f"{title:34}{name:22}{seconds[name]:8.2f} s{seconds[best] / seconds[name]:7.2f}x  differs by {gap:.0e}")


def both(stock: Any, patch: Callable[[Any], Any], run: Callable[[Any], Any]) -> Jobs:
    patch(patched := copy.deepcopy(stock))
    return {"stock": [partial(run, stock)], "patched": [partial(run, patched)]}


def encode(read: Read, rounds: int) -> None:
    model = sentence_transformers.SentenceTransformer(MINILM, device="cpu")
    for name, column, count in (
        ("banking77", "text", 1024),
        ("instructions", "prompt", 256),
        ("xquad_en", "context", 128),
    ):
        texts = [row[column] for row in read(name, count)]
        report(f"encode, {name}", both(model, patch_model, partial(type(model).encode, inputs=texts)), rounds)


def rank(read: Read, rounds: int) -> None:
    model = sentence_transformers.CrossEncoder(RANKER, device="cpu")
    pairs = [(row["question"], row["context"]) for row in read("xquad_en", 96)]
    report("CrossEncoder.predict", both(model, patch_model, lambda each: each.predict(pairs)), rounds)


def pipelines(read: Read, rounds: int) -> None:
    texts = [row["text"] for row in read("banking77", 128)]

    def features(pipeline: Any) -> Any:
        return [each[0, 0] for each in pipeline(texts, batch_size=32, return_tensors=True)]

    for task, model, run in (
        ("text-classification", SENTIMENT, lambda pipeline: pipeline(texts, batch_size=32)),
        ("token-classification", ENTITIES, lambda pipeline: pipeline(texts, batch_size=32)),
        ("fill-mask", MASKED, lambda pipeline: pipeline([f"{text} [MASK]" for text in texts], batch_size=32)),
        ("feature-extraction", MINILM, features),
    ):
        report(task, both(transformers.pipeline(task, model), lambda each: patch_model(each.model), run), rounds)


def generate(read: Read, rounds: int) -> None:
    chats = [[{"role": "user", "content": row["prompt"]}] for row in read("instructions", 16)]
    stock = transformers.pipeline("text-generation", CHAT, dtype=torch.float32)
    run = partial(type(stock).__call__, text_inputs=chats, batch_size=16, max_new_tokens=32, do_sample=False)
    report("text-generation", both(stock, lambda each: patch_model(each.model), run), rounds)


def _trainer(name: str, patch: bool, data: Dataset, lora: bool = False, **settings: Any) -> Any:
    def load() -> Any:
        model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
        return patch_model(model) if patch else model

    torch.manual_seed(0)
    extra = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    if name == "DPO" and not lora:
        extra["ref_model"] = load()
    with tempfile.TemporaryDirectory() as folder:
        arguments = getattr(trl, f"{name}Config")(folder, gradient_checkpointing=False, **QUIET | settings)
        return getattr(trl, f"{name}Trainer")(model=load(), args=arguments, train_dataset=data, **extra)


def _steps(trainer: Any, size: int, parts: int = 1) -> list[Callable[[], Any]]:
    """The forward and backward passes of each batch, in `parts` that accumulate."""

    def step(rows: list[dict[str, Any]]) -> float:
        total, own = 0.0, len(rows) // parts
        labels = sum(label != -100 for row in rows for label in row.get("labels", ())[1:]) or None
        trainer.model.train().zero_grad()
        for start in range(0, len(rows), own):
            batch = trainer.data_collator(rows[start : start + own])
            loss = trainer.compute_loss(trainer.model, batch, num_items_in_batch=labels) / (1 if labels else parts)
            loss.backward()
            total += loss.item()
        return total

    rows = trainer.train_dataset.to_list()
    return [partial(step, rows[start : start + size]) for start in range(0, len(rows), size)]


def sft(read: Read, rounds: int, lora: bool = False) -> None:
    data, free = Dataset.from_list(read("instructions", 8)), {"padding_free": True, "max_length": None}
    stock = _trainer("SFT", False, data, lora)
    jobs = {
        "stock": _steps(stock, 8),
        "stock, one by one": _steps(stock, 8, parts=8),
        "stock, padding_free": _steps(_trainer("SFT", False, data, lora, **free), 8),
        "patched": _steps(_trainer("SFT", True, data, lora), 8),
        "patched, padding_free": _steps(_trainer("SFT", True, data, lora, **free), 8),
    }
    report("SFT with LoRA" if lora else "SFT", jobs, rounds)


def dpo(read: Read, rounds: int) -> None:
    rows = read("instructions", 8)  # another prompt's answer is the rejected one
    pairs = [
        {"prompt": row["prompt"] + "\n", "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows[:4], rows[4:])
    ]
    stock, patched = (_trainer("DPO", patch, Dataset.from_list(pairs)) for patch in (False, True))
    jobs = {"stock": _steps(stock, 4), "stock, one by one": _steps(stock, 4, parts=4), "patched": _steps(patched, 4)}
    report("DPO", jobs, rounds)


def banking77(read: Read, rounds: int) -> None:
    """Fine-tune on four fifths, once each, and score on the rest."""
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    data = Dataset.from_list(read("banking77", 3080)).class_encode_column("label")
    splits = data.map(lambda rows: tokenizer(rows["text"]), batched=True).train_test_split(0.2, seed=0)
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 64, "learning_rate": 5e-4, "warmup_steps": 10}
    for name, prepare, collator in (
        ("stock", lambda model: model, transformers.DataCollatorWithPadding(tokenizer)),
        ("patched", patch_model, NestedCollator()),
    ):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(
            MINILM, num_labels=data.features["label"].num_classes
        )
        with tempfile.TemporaryDirectory() as folder:
            arguments, start = transformers.TrainingArguments(folder, **QUIET | settings), time.perf_counter()
            trainer = transformers.Trainer(prepare(model), arguments, collator, splits["train"])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
            seconds, result = time.perf_counter() - start, trainer.predict(splits["test"])
        accuracy = (result.predictions.argmax(-1) == result.label_ids).mean()
        print(f"{'fine-tuning on banking77':34}{name:22}{seconds:8.2f} s  accuracy {accuracy:.3f}")


JOBS: dict[str, Callable[[Read, int], None]] = {job.__name__: job for job in (encode, rank, pipelines, generate, sft)}
JOBS |= {"lora": partial(sft, lora=True), "dpo": dpo, "banking77": banking77}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="job", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")

    def read(name: str, count: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (options.data / f"{name}.jsonl").read_bytes().splitlines()[:count]]

    disable_progress_bars()
    for name in options.jobs or JOBS:
        JOBS[name](read, options.rounds)


if __name__ == "__main__":
    main()
