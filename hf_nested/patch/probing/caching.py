"""Whether a model gets the stock results on a `NestedCache`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...compat import cache_of, with_cache
from ...generation import NestedCache, Runner
from ...generation.replay import without_kept_casts
from ...stock import takes
from ...tensor import nested_tensor
from .trials import tolerance_for

_SEQUENCES: tuple[tuple[int, ...], ...] = ((11, 7, 19, 5, 13, 17, 6, 12), (11, 7, 9, 14, 8), (16, 10, 15))


def why_no_nested_cache(runner: Runner, with_types: bool = False) -> str | None:
    """Runs a prefill and two decoding steps on a few tiny sequences, and compares with each of them alone."""
    model, config = runner.model, runner.model.config
    if not config.is_encoder_decoder and not takes(model, "position_ids"):
        return "it takes no position_ids"
    try:
        layers = DynamicCache(config=config.get_text_config(decoder=True)).layers
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return "it keeps other state than keys and values"
        with _probing(runner):
            results = _encoder_decoder(runner) if config.is_encoder_decoder else _decoder(runner, with_types)
            return _disagreement(runner, *results)
    except Exception as failure:  # whatever a model that expects a stock cache may do with ours
        return f"it raises {type(failure).__name__} ({failure})"


def why_no_token_types(runner: Runner) -> str | None:
    """Some models embed them. Others, such as Gemma 3, let the tokens of one type attend in both directions."""
    reason = why_no_nested_cache(runner, with_types=True)
    return reason and f"with token_type_ids, {reason}"


def kind_of_positions(runner: Runner) -> str:
    """What left padding does to a sequence that comes without `position_ids`.

    Returns:
        "masked" if the model counts real tokens, as OPT does. Otherwise it counts the padding, and its results are
        "relative" if they stay the same, and "absolute" if not.
    """
    ids = torch.tensor([(5,) * 21 + _SEQUENCES[0]], device=_device(runner))
    columns = torch.arange(ids.shape[1], device=ids.device)[None]
    with _probing(runner):
        default, counted, masked = (
            runner.forward(input_ids=ids, attention_mask=(columns >= 21).long(), position_ids=positions)[0][0, 21:]
            for positions in (None, columns, (columns - 21).clamp(min=0))
        )
    if 10 * _error(masked, default) < _error(counted, default):
        return "masked"
    is_relative = hasattr(runner.model, "rotary_emb") and _disagreement(runner, masked, counted) is None
    return "relative" if is_relative else "absolute"


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def _disagreement(runner: Runner, actual: Tensor, expected: Tensor) -> str | None:
    error = _error(actual, expected)
    is_half = min(runner.model.dtype.itemsize, expected.dtype.itemsize) < 4
    tolerance = tolerance_for(expected.device, is_half or torch.is_autocast_enabled(expected.device.type))
    return None if error <= tolerance else f"its results differ by {error:.0e}"


def _device(runner: Runner) -> torch.device:
    weight = runner.model.get_input_embeddings().weight
    return torch.device("cpu") if weight.is_meta else weight.device  # offloaded layers move their inputs


def _decoder(runner: Runner, with_types: bool) -> tuple[Tensor, Tensor]:
    def inputs(ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids} | ({"token_type_ids": ids % 2} if with_types else {})

    device, cache = _device(runner), NestedCache()
    steps, alone, stock_caches = [], [], [None] * len(_SEQUENCES)
    for part in (slice(0, -2), slice(-2, -1), slice(-1, None)):
        ids = nested_tensor([list(tokens[part]) for tokens in _SEQUENCES], device=device)
        steps.append(runner(with_cache(inputs(ids), cache))[0][:, -1])
        cache.columns += 2**20  # a model that reads positions from the padded length then shows it
        for index, row in enumerate(ids):  # some models get other results with a cache than without
            outputs = runner.forward(
                **with_cache(inputs(row[None]), stock_caches[index]), use_cache=True, return_dict=True
            )
            stock_caches[index] = cache_of(outputs)
            alone.append(outputs[0][0, -1])
    return torch.cat(steps), torch.stack(alone)


def _encoder_decoder(runner: Runner) -> tuple[Tensor, Tensor]:
    device, cache = _device(runner), NestedCache()
    sources, targets = (nested_tensor(ids, device=device) for ids in (_SEQUENCES, [x[:3] for x in _SEQUENCES]))
    source = {"input_ids": sources.tensor, "attention_mask": sources.mask.long()}
    source["encoder_outputs"] = runner.model.get_encoder()(**source, return_dict=True)
    steps = [runner(with_cache(source | {"decoder_input_ids": ids}, cache))[0] for ids in targets.tensor.split(1, 1)]
    alone = [runner.forward(input_ids=x[None], decoder_input_ids=y[None])[0] for x, y in zip(sources, targets)]
    return torch.cat(steps, 1), torch.cat(alone)


@contextmanager
def _probing(runner: Runner) -> Iterator[None]:
    training: list[nn.Module] = [module for module in runner.model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.random.fork_rng([]), without_kept_casts(_device(runner)):
            yield
    finally:
        for module in training:
            module.training = True
