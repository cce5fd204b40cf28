"""The ways to generate. Each takes a stock model and settings, and returns a step: from prompts to their new tokens."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig

from .. import NestedCache, nested_tensor
from ..compat import CACHE
from .contenders import patched, twin, without_numba
from .workloads import Batch

Generator = Callable[..., list[list[int]]]


def _new_tokens(model: Any, sequence: list[int], prompt_length: int) -> list[int]:
    """Up to the first end token."""
    tokens, ends = (
        sequence[1 if model.config.is_encoder_decoder else prompt_length :],
        model.generation_config.eos_token_id,
    )
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in ends), None)]


def padded(model: Any, settings: dict[str, Any], **fixed: Any) -> Generator:
    def step(batch: Batch, **changes: Any) -> list[list[int]]:
        prompts = [torch.tensor(example["input_ids"]) for example in batch]
        side = "right" if model.config.is_encoder_decoder else "left"
        ids, mask = (
            pad_sequence(x, True, 0, side).to(model.device) for x in (prompts, [*map(torch.ones_like, prompts)])
        )
        sequences = model.generate(ids, attention_mask=mask, **settings | fixed | changes)
        return [_new_tokens(model, sequence, ids.shape[1]) for sequence in sequences.tolist()]

    return step


def nested(model: Any, settings: dict[str, Any], cuda_graphs: bool = False) -> Generator:
    def step(batch: Batch, **changes: Any) -> list[list[int]]:
        prompts = [example["input_ids"] for example in batch]
        cache = {CACHE: NestedCache(cuda_graphs=True)} if cuda_graphs else {}
        sequences = model.generate(nested_tensor(prompts, device=model.device), **settings | changes | cache)
        return [_new_tokens(model, sequence, len(prompt)) for sequence, prompt in zip(sequences.tolist(), prompts)]

    return step


def continuous(model: Any, settings: dict[str, Any]) -> Generator:
    model = twin(model)

    def step(batch: Batch, **changes: Any) -> list[list[int]]:
        config = copy.deepcopy(model.generation_config)
        config.update(**settings | changes)
        # On a CPU it would reserve most of the machine's memory.
        room = (
            ContinuousBatchingConfig(num_blocks=4 * len(batch), max_batch_tokens=512)
            if model.device.type == "cpu"
            else None
        )
        results = model.generate_batch([example["input_ids"] for example in batch], config, room)
        return [result.generated_tokens for result in results.values()]

    return step


def compiled(model: Any, settings: dict[str, Any]) -> Generator:
    """As transformers recommends it: on a static cache, whose shapes do not change."""
    model = twin(model)
    model.forward = torch.compile(model.forward)
    return padded(model, settings, cache_implementation="static")


GENERATORS: dict[str, Callable[..., Generator]] = {
    "padded": padded,
    "sorted": padded,
    "static cache": partial(padded, cache_implementation="static"),
    "static cache, sorted": partial(padded, cache_implementation="static"),
    "static cache, compiled": compiled,
    "generate_batch": continuous,
    "nested": partial(patched, nested, "auto"),
    "nested, torch's matmul": partial(patched, nested, "torch"),
    "nested, without Numba": partial(without_numba, partial(patched, nested, "auto")),
    "nested, unshared": partial(patched, nested, "auto", share_prefixes=False),
    "nested, CUDA graphs": partial(patched, partial(nested, cuda_graphs=True), "auto"),
    "patched, static cache, compiled": partial(patched, compiled, "auto"),
    "patched, padded input": partial(patched, padded, "auto"),
}
