"""`hf-nested bench`: how much a model gains on some data."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..bench.harness import run
from ..bench.results import plot, table
from ..bench.workloads import Workload, padding_share
from .texts import docstrings, read_texts

# The rows that count towards the padding share, and from which sorted batches are drawn.
MOST_ROWS = 4096
BATCH_SIZES = {"train": 8, "encode": 32, "generate": 16}


def bench(options: argparse.Namespace) -> int:
    if options.plot:
        import matplotlib  # noqa: F401  (so that its absence shows before the wait, not after)

        if not options.plot.parent.is_dir():
            raise ValueError(f"there is no folder {options.plot.parent} for the chart")
    config, tokenizer = AutoConfig.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
    task: Any = options.task or ("generate" if _generates(config) else "encode")
    size, limit = options.batch_size or BATCH_SIZES[task], _limit(config, tokenizer)
    if task == "generate" and not config.is_encoder_decoder:
        limit -= options.max_new_tokens
    if (options.max_length or 1) > limit:
        raise ValueError(
            f"the model has room for texts of {max(limit, 0)} tokens; lower --max-length or --max-new-tokens"
        )
    workload = Workload(
        name=task,
        task=task,
        model=options.model,
        batch_size=size,
        contenders=["padded", "sorted", "nested", "patched, padded input"],
        batches=options.batches or (8 if task == "encode" else 2),
        max_length=options.max_length or (limit if options.data else min(limit, 256)),
        template="chat" if task == "generate" and tokenizer.chat_template else "{}",
        generate={"max_new_tokens": options.max_new_tokens, "do_sample": False},
        rounds=options.rounds or (3 if task == "encode" else 1),
        device=options.device,
        dtype=options.dtype,
    )
    most = max(MOST_ROWS, size * workload.batches)
    rows = read_texts(options.data, options.column, most) if options.data else dict(enumerate(zip(docstrings()), 1))
    parts = workload.tokenized(rows.values())
    if options.data and not options.max_length:
        _check_lengths(dict(zip(rows, parts)), limit, joins=task != "generate" and not config.is_encoder_decoder)
    examples = workload.examples(parts, config.is_encoder_decoder)
    tokens, padding = sum(len(example["input_ids"]) for example in examples), padding_share(workload.batched(examples))
    if not options.json:
        print(
            f"{len(examples):,} texts of {tokens:,} tokens. In batches of {size}, {padding:.0%} is padding.", flush=True
        )

    results = run(workload, workload.load_model(), examples, progress=True)
    if options.json:
        summary = {"model": options.model, "task": task, "texts": len(examples), "tokens": tokens, "batch_size": size}
        print(json.dumps(summary | {"padding_share": padding, "results": list(map(asdict, results))}, indent=2))
    else:
        print("\n" + table(results))
    if options.plot:
        plot(results, options.plot)
    return int(any(result.is_ours and not result.exact for result in results))


def _generates(config: Any) -> bool:
    return any(name.endswith(("CausalLM", "LMHeadModel", "Generation")) for name in config.architectures or ())


def _limit(config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(positions or tokenizer.model_max_length, tokenizer.model_max_length)


def _check_lengths(rows: dict[int, Any], limit: int, joins: bool) -> None:
    for number, parts in rows.items():
        if (length := sum(map(len, parts)) if joins else len(parts[0])) > limit:
            raise ValueError(
                f"row {number} has {length} tokens, and the model takes {limit}. Cut texts with --max-length"
            )
