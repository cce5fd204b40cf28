"""A workload: a model, a task and batches of examples, as a file in configs/benchmarks describes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

Example = dict[str, list[int]]
Batch = list[Example]
Parts = list[list[list[int]]]  # for each example, the tokens of each of its fields


@dataclass(frozen=True)
class Workload:
    name: str
    # Forward and backward of an LM, mean-pooled embeddings, each example's log-likelihood, or generate().
    task: Literal["train", "encode", "score", "generate"]
    model: str | dict[str, Any]  # a checkpoint, or the configuration of a model with random weights
    batch_size: int
    contenders: list[str]
    batches: int = 1
    data: str | None = None  # the name of a data set in benchmarks/lengths.json
    fields: list[str] = field(default_factory=list)  # its text. With two fields, the loss is on the second.
    lengths: list[list[int]] | None = None  # in place of data: pairs of a length and how often it occurs
    max_length: int = 512
    shots: int = 0  # every example starts with this many others
    answers: int = 1  # each prompt occurs this often, with the answers of the examples that follow it
    template: str = "{}"  # of the first field, or "chat"
    generate: dict[str, Any] = field(default_factory=dict)  # its arguments
    rounds: int = 3
    memory: bool = True  # whether one more run measures it
    device: str = "cpu"
    dtype: str = "float32"

    def load_model(self) -> Any:
        config = (
            AutoConfig.from_pretrained(self.model)
            if isinstance(self.model, str)
            else AutoConfig.for_model(**self.model)
        )
        kind, dtype = self._auto_class(config), getattr(torch, self.dtype)
        torch.manual_seed(0)
        if isinstance(self.model, str):
            model = kind.from_pretrained(self.model, dtype=dtype).to(self.device)
        else:
            with torch.device(self.device):
                model = kind.from_config(config, dtype=dtype)
        model.config.use_cache = self.task == "generate"  # as Trainer does
        if self.task == "encode" and config.is_encoder_decoder:
            model = model.get_encoder()
        for module in model.modules():  # with dropout, no two runs could be compared
            rates = [name for name, x in vars(module).items() if type(x) is float and (name == "p" or "drop" in name)]
            vars(module).update(dict.fromkeys(rates, 0.0))
        return model.train(self.task == "train")

    def _auto_class(self, config: Any) -> Any:
        if self.task == "encode":
            return transformers.AutoModel
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False):
            return transformers.AutoModelForCausalLM
        if self.task != "train":
            raise ValueError(f"a {config.model_type} model is an encoder, which cannot {self.task}")
        return transformers.AutoModelForMaskedLM

    def tokenized(self, rows: Iterable[Sequence[str]]) -> Parts:
        tokenizer, parts = AutoTokenizer.from_pretrained(self.model), []
        for first, *others in rows:
            if self.template == "chat":
                turns = [{"role": "user", "content": first}]
                first = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            else:
                first = self.template.format(first)
            parts.append(tokenizer([first, *others], verbose=False)["input_ids"])
        return parts

    def examples(self, parts: Parts, is_encoder_decoder: bool = False) -> list[Example]:
        if is_encoder_decoder and self.task == "train":
            return [{"input_ids": row[0][: self.max_length], "labels": row[-1][: self.max_length]} for row in parts]
        shots = [token for example in parts[: self.shots] for part in example for token in part]
        parts = parts[self.shots :]
        return [
            self._example(shots, *parts[index][:-1], parts[(index + answer) % len(parts)][-1])
            for index in range(len(parts))
            for answer in range(self.answers)
        ]

    def _example(self, shots: list[int], *parts: list[int]) -> Example:
        ids = shots + [token for part in parts for token in part]
        if self.task == "generate":  # without the answer
            return {"input_ids": ids[: len(shots) + len(parts[0])][-self.max_length :]}
        example = {"input_ids": ids, "labels": [-100] * (len(ids) - len(parts[-1])) + parts[-1]}
        return {name: x[: self.max_length] for name, x in example.items() if name != "labels" or self.task != "encode"}

    def in_order(self, examples: list[Example]) -> list[Batch]:
        return self.batched(examples)[: self.batches]

    def by_length(self, examples: list[Example]) -> list[Batch]:
        """Batches spread evenly over the whole data set once it is sorted: the least padding that grouping can give.

        What generation costs depends on the answers, so there the prompts of `in_order` are sorted.
        """
        if self.task == "generate":
            examples = examples[: self.batches * self.batch_size]
        batches = self.batched(sorted(examples, key=lambda example: len(example["input_ids"])))
        count = min(self.batches, len(batches))
        return [batches[(2 * index + 1) * len(batches) // (2 * count)] for index in range(count)]

    def batched(self, examples: list[Example]) -> list[Batch]:
        return [examples[start : start + self.batch_size] for start in range(0, len(examples), self.batch_size)]


def random_parts(sizes: Iterable[Sequence[int]], vocabulary: int) -> Parts:
    generator = torch.Generator().manual_seed(0)
    return [[torch.randint(4, vocabulary, (n,), generator=generator).tolist() for n in row] for row in sizes]


def padding_share(batches: list[Batch]) -> float:
    lengths = [[len(example["input_ids"]) for example in batch] for batch in batches]
    return 1 - sum(map(sum, lengths)) / sum(len(own) * max(own) for own in lengths)
