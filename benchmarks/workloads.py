"""A workload: a model, a task and batches of examples, as a file in configs/benchmarks describes them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

LENGTHS = Path(__file__).with_name("lengths.json")

Example = dict[str, list[int]]
Batch = list[Example]


@dataclass(frozen=True)
class Workload:
    name: str
    # Forward and backward of a causal LM, mean-pooled embeddings, each example's log-likelihood, or generate().
    task: Literal["train", "encode", "score", "generate"]
    model: str | dict[str, Any]  # a checkpoint, or the configuration of a model with random weights
    batch_size: int
    contenders: list[str]
    batches: int = 1
    data: str | None = None  # the name of a data set in lengths.json
    fields: list[str] = field(default_factory=list)  # its text. With two fields, the loss is on the second.
    lengths: list[list[int]] | None = None  # in place of data: pairs of a length and how often it occurs
    max_length: int = 512
    shots: int = 0  # every example starts with this many others
    answers: int = 1  # each prompt occurs this often, with the answers of the examples that follow it
    template: str = "{}"  # of the first field, or "chat"
    generate: dict[str, Any] = field(default_factory=dict)  # its arguments
    rounds: int = 3
    device: str = "cpu"
    dtype: str = "float32"

    def load_model(self) -> Any:
        load = AutoConfig.from_pretrained if isinstance(self.model, str) else lambda x: AutoConfig.for_model(**x)
        config, dtype = load(self.model), getattr(torch, self.dtype)
        generates = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        kind = AutoModel if self.task == "encode" else generates
        torch.manual_seed(0)
        if isinstance(self.model, str):
            model = kind.from_pretrained(self.model, dtype=dtype).to(self.device)
        else:
            with torch.device(self.device):
                model = kind.from_config(config, dtype=dtype)
        model.config.use_cache = self.task == "generate"  # as Trainer does
        return model.train(self.task == "train")

    def load_examples(self, vocabulary: int, folder: Path | None) -> list[Example]:
        """The whole data set: its text if `folder` is given, and otherwise random tokens of its recorded lengths."""
        if self.data and folder and isinstance(self.model, str):
            tokenizer = AutoTokenizer.from_pretrained(self.model)
            rows = map(json.loads, (folder / f"{self.data}.jsonl").read_text(encoding="utf-8-sig").splitlines())
            parts = [self._tokens(tokenizer, *(row[name] for name in self.fields)) for row in rows]
        else:
            if self.data:
                sizes = json.loads(LENGTHS.read_text())[self.data]
            else:
                sizes = [[length] for length, count in self.lengths or () for _ in range(count)]
            generator = torch.Generator().manual_seed(0)
            parts = [[torch.randint(4, vocabulary, (n,), generator=generator).tolist() for n in row] for row in sizes]
        shots = [token for example in parts[: self.shots] for part in example for token in part]
        parts = parts[self.shots :]
        return [
            self._example(shots, *parts[index][:-1], parts[(index + answer) % len(parts)][-1])
            for index in range(len(parts))
            for answer in range(self.answers)
        ]

    def _tokens(self, tokenizer: Any, first: str, *others: str) -> list[list[int]]:
        if self.template == "chat":
            turns = [{"role": "user", "content": first}]
            first = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        else:
            first = self.template.format(first)
        return tokenizer([first, *others], verbose=False)["input_ids"]

    def _example(self, shots: list[int], *parts: list[int]) -> Example:
        ids = shots + [token for part in parts for token in part]
        if self.task == "generate":  # without the answer
            return {"input_ids": ids[: len(shots) + len(parts[0])][-self.max_length :]}
        example = {"input_ids": ids, "labels": [-100] * (len(ids) - len(parts[-1])) + parts[-1]}
        return {name: x[: self.max_length] for name, x in example.items() if name != "labels" or self.task != "encode"}

    def in_order(self, examples: list[Example]) -> list[Batch]:
        return self._batched(examples)[: self.batches]

    def by_length(self, examples: list[Example]) -> list[Batch]:
        """Batches spread evenly over the whole data set once it is sorted: the least padding that grouping can give.

        What generation costs depends on the answers, so there the prompts of `in_order` are sorted.
        """
        if self.task == "generate":
            examples = examples[: self.batches * self.batch_size]
        batches = self._batched(sorted(examples, key=lambda example: len(example["input_ids"])))
        count = min(self.batches, len(batches))
        return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]

    def _batched(self, examples: list[Example]) -> list[Batch]:
        return [examples[start : start + self.batch_size] for start in range(0, len(examples), self.batch_size)]


def read_workloads(path: Path) -> list[Workload]:
    config = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    return [Workload(**config.get("defaults", {}) | entry) for entry in config["workloads"]]
