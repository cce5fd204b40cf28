"""Time `NestedCollator` beside `DataCollatorWithPadding`, and `TokenBudgetSampler` on a million examples."""

from __future__ import annotations

import json
from functools import partial

import numpy as np
from tokenizers import Tokenizer, models
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from hf_nested import NestedCollator, TokenBudgetSampler
from hf_nested.bench.measure import median_seconds

from .__main__ import LENGTHS


def main() -> None:
    lengths = {name: list(map(sum, sizes)) for name, sizes in json.loads(LENGTHS.read_text()).items()}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"pad": 0})), pad_token="pad")
    collators = {"nested": NestedCollator(), "padded": DataCollatorWithPadding(tokenizer)}
    for name in ("banking77", "xquad_en"):
        rows = [{"input_ids": [5] * n, "attention_mask": [1] * n, "label": 0} for n in lengths[name]]
        for size in (1, 32, 512):
            seconds = median_seconds({kind: [partial(each, rows[:size])] for kind, each in collators.items()}, 51)
            print(f"{name}, batch {size}:", ", ".join(f"{kind} {x * 1e6:,.0f} µs" for kind, x in seconds.items()))

    million = np.random.default_rng(0).choice(lengths["instructions"], 1_000_000).clip(max=1024)
    for budget in (1024, 4096, 32_768):
        sampler = TokenBudgetSampler(million, budget)

        def epoch(sampler: TokenBudgetSampler = sampler) -> None:
            sampler.set_epoch(sampler.epoch + 1)
            list(sampler)

        seconds = median_seconds({"constructor": [partial(TokenBudgetSampler, million, budget)], "epoch": [epoch]}, 3)
        times = ", ".join(f"{kind} {x:.1f} s" for kind, x in seconds.items())
        print(f"max_tokens={budget}: {times}, {million.sum() / (budget * len(sampler)):.1%} full")


if __name__ == "__main__":
    main()
