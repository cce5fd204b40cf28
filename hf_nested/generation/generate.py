"""`generate()` of a patched model: which route a call takes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from ..compat import cache_of
from ..stock import is_sharded
from ..tensor import NestedTensor, as_nested_tensor
from .cache import NestedCache
from .call import Call
from .forward import unknown_arguments
from .prompts import Prompts

_NAMED = tuple(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")
# A model that overrides one of these has its own idea of positions or of its cache.
_STOCK_METHODS = ("_prefill", "_sample", "_prepare_cache_for_generation", "_prepare_position_ids_for_generation")


def generate(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], why_not: Callable[[], str | None], alone: bool
) -> Any:
    """`model.generate(*args, **kwargs)`, on a `NestedCache` wherever that gives the stock result.

    Args:
        why_not: says why the model cannot use a `NestedCache`.
        alone: see `Runner`.
    """
    inspect.signature(GenerationMixin.generate).bind(model, *args, **kwargs)  # raises Python's own error
    arguments = dict(zip(_NAMED, args), **kwargs)
    if model.main_input_name == "input_ids" and arguments.get("input_ids") is None and "inputs" in arguments:
        arguments["input_ids"] = arguments.pop("inputs")
    settings = {name: value for name, value in arguments.items() if name not in _NAMED}
    config, inputs = model._prepare_generation_config(arguments.get("generation_config"), **settings)
    inputs = {name: x for name, x in inputs.items() if name not in ("tokenizer", "assistant_tokenizer", "labels")}
    prompts, cache = Prompts.of(arguments, config, model.config.is_encoder_decoder), cache_of(arguments)

    mode = config.get_generation_mode(arguments.get("assistant_model"))
    if mode not in _MODES or arguments.get("custom_generate") or config.cache_implementation == "paged":
        if prompts.lengths is not None:
            raise ValueError("nested prompts need one of transformers' own decoding methods; pad these")
        return GenerationMixin.generate(model, *args, **kwargs)
    if isinstance(cache, NestedCache):
        if reason := why_not():
            raise ValueError(f"{type(model).__name__} cannot use a NestedCache, because {reason}")
        return Call(model, prompts, config, False, alone).run()

    is_plain = not unknown_arguments(model, inputs)
    # PEFT's prompt tuning puts its own tokens in front of the padding.
    sees_padding = alone or "prepare_inputs_for_generation" in vars(model)
    in_step = arguments.get("synced_gpus") or is_sharded(model)
    if cache is None and is_plain and len(prompts.by_length()) > 1 and not in_step and (sees_padding or why_not()):
        return _by_length(model, arguments, prompts, config)
    wanted = (
        cache is None and is_plain and not (sees_padding or in_step) and _suits_nested_cache(model, prompts, config)
    )
    may_nest = wanted and why_not() is None
    if not may_nest and prompts.lengths is None and prompts.arguments is arguments:
        return GenerationMixin.generate(model, *args, **kwargs)
    return Call(model, prompts, config, may_nest, alone).run()


def _suits_nested_cache(model: Any, prompts: Prompts, config: Any) -> bool:
    arguments, mask = prompts.arguments, prompts.mask
    if config.cache_implementation is not None or not config.use_cache or config.prefill_chunk_size is not None:
        return False
    if hasattr(model.forward, "_torchdynamo_orig_callable"):  # the caller has chosen compiled steps
        return False
    # These drafters read the model's cache.
    drafts = getattr(config, "use_mtp", None) or getattr(config, "speculation_type", None)
    if drafts or "Assistant" in type(arguments.get("assistant_model")).__name__:
        return False
    if hasattr(model, "_reorder_cache"):
        return False
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in _STOCK_METHODS):
        return False
    if (targets := arguments.get("decoder_attention_mask")) is not None and not targets.all():
        return False
    # Stock's windows and relative positions count the holes in a mask.
    if mask is None or mask.dim() != 2:
        return mask is None
    return bool(mask.any(1).all() and (model.config.is_encoder_decoder or (mask[:, 1:] >= mask[:, :-1]).all()))


def _by_length(model: Any, arguments: dict[str, Any], prompts: Prompts, config: Any) -> Any:
    """Nested prompts for a model that might notice padding: those of each length run by themselves."""
    if arguments.get("streamer") is not None:
        raise ValueError(f"{type(model).__name__} runs nested prompts apart, so it cannot stream them; pad these")
    groups, results = list(prompts.by_length().values()), []
    for members in groups:
        own = _part(arguments, members, sum(map(len, groups)))
        for name in ("logits_processor", "stopping_criteria"):  # they may count steps
            if rules := own.get(name):
                own[name] = type(rules)(map(copy.copy, rules))
        if allowed := own.get("prefix_allowed_tokens_fn"):
            own["prefix_allowed_tokens_fn"] = lambda index, ids, f=allowed, members=members: f(members[index], ids)
        results.append(
            Call(model, Prompts.of(own, config, model.config.is_encoder_decoder), config, False, False).run()
        )
    order = torch.tensor([index for members in groups for index in members]).argsort()

    def merged(parts: list[Tensor]) -> Tensor:
        rows = [row for part in parts for row in part]
        index = torch.arange(len(rows)).view(len(order), -1)[order].flatten().tolist()
        return (as_nested_tensor if isinstance(parts[0], NestedTensor) else torch.stack)([rows[row] for row in index])

    if not config.return_dict_in_generate:
        return merged(results)
    outputs: dict[str, Any] = {
        name: merged([x[name] for x in results]) for name in ("sequences", "sequences_scores") if name in results[0]
    }
    for name in {"scores", "logits"} & results[0].keys():
        steps = [result[name] for result in results]
        outputs[name] = tuple(
            merged([own[step] if step < len(own) else torch.zeros_like(own[0]) for own in steps])
            for step in range(max(map(len, steps)))
        )
    return type(results[0])(**outputs)


def _part(value: Any, members: list[int], count: int) -> Any:
    """What concerns some of `count` prompts in the arguments."""
    if isinstance(value, dict):
        return type(value)(**{name: _part(x, members, count) for name, x in value.items()})
    return value[members] if isinstance(value, Tensor) and value.dim() > 1 and len(value) == count else value
