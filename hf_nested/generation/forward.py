"""A model's `forward` on a `NestedCache`. The stock code runs on plain tensors that hold real tokens only."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from ..attention.delegation import DelegatingMask
from ..attention.prefixes import Prefixes
from ..compat import CACHE_NAMES, cache_of, with_cache
from ..stock import scales_rope_by_length, takes
from ..tensor import NestedTensor
from ..tensor.indices import on, spans
from .arrivals import Arrivals
from .cache import NestedCache
from .replay import replayed
from .step import Addition, SourceStep, Step, TargetStep

# Tokens in a chunk of a prefill. On a CPU its activations then stay in the processor's cache.
CHUNK_TOKENS = {"cpu": 1536, "other": 16_384}
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_SOURCE = ("input_ids", "inputs_embeds", "attention_mask")

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Runner:
    """Runs `forward`, the stock one of `model`, on a cache.

    Attributes:
        share_prefixes: compute and store equal beginnings once.
        alone: each sequence gets a pass of its own, for a hook that expects to see a whole one.
    """

    model: Any
    forward: Callable[..., Any]
    share_prefixes: bool = True
    alone: bool = False

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Any:
        cache = cache_of(inputs)
        inputs = {name: value for name, value in inputs.items() if value is not None and name not in CACHE_NAMES}
        if unknown := unknown_arguments(self.model, inputs):
            raise ValueError(f"a call with a NestedCache cannot take {unknown[0]}; use a stock cache, or none")
        inputs |= {"return_dict": True, "use_cache": True}
        outputs = (self._encoder_decoder if self.model.config.is_encoder_decoder else self._decoder)(inputs, cache)
        for name in CACHE_NAMES:
            if name in outputs:
                outputs[name] = cache
        return outputs

    def _decoder(self, inputs: Inputs, cache: NestedCache) -> Any:
        if ("input_ids" in inputs) == ("inputs_embeds" in inputs):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        tokens = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"]
        arrivals, device = Arrivals(tokens, inputs.pop("attention_mask", None), cache), tokens.device
        flat = {name: arrivals.flat(name, inputs.pop(name)) for name in _PER_TOKEN if name in inputs}
        if "position_ids" not in flat:
            flat["position_ids"] = on(device, spans(cache.counts, arrivals.counts))
        keep = inputs.pop("logits_to_keep", 0)
        prefixes = self._prefixes(flat, arrivals)
        wanted, repeats = np.unique(prefixes.sources[arrivals.last(keep)[0]], return_inverse=True)
        projects_some = len(wanted) < len(prefixes.distinct) and takes(self.model, "logits_to_keep")

        def run(step: Step, tensors: dict[str, Tensor]) -> Any:
            mask = DelegatingMask.of(step, tensors["position_ids"].shape, device)
            return self.forward(**with_cache(inputs | tensors, step), attention_mask=mask)

        chunks = []
        for first, last, addition in _chunks(prefixes, arrivals, self._bounds(prefixes, device)):
            step, taken = Step(cache, addition, cache.columns), prefixes.distinct[first:last]
            index = on(device, taken) if prefixes.is_shared else slice(first, last)
            tensors = {name: value[index].unsqueeze(0) for name, value in flat.items()}
            if projects_some:
                tensors["logits_to_keep"] = on(device, wanted[(wanted >= first) & (wanted < last)] - first)
            replays = cache.cuda_graphs and not (self.alone or projects_some or scales_rope_by_length(self.model))
            chunks.append(
                replayed(run, step, tensors, tuple(name for name, x in inputs.items() if x))
                if replays
                else run(step, tensors)
            )
            step.commit()
            cache.spoiled = "a call failed after it had stored a part of its tokens"
        arrivals.commit()
        cache.spoiled = None

        def join(name: str, parts: list[Tensor]) -> Tensor:
            rows = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).squeeze(0)
            if name != "logits" and not (projects_some and len(rows) == len(wanted)):
                return arrivals.arranged(rows[on(rows.device, prefixes.sources)] if prefixes.is_shared else rows)
            if prefixes.is_shared or len(rows) > len(wanted):
                rows = rows.index_select(0, on(rows.device, repeats if projects_some else wanted[repeats]))
            return arrivals.arranged(rows, keep)

        return _joined(chunks, join, ("logits", "last_hidden_state", "hidden_states"))

    def _prefixes(self, flat: dict[str, Tensor], arrivals: Arrivals) -> Prefixes:
        cache, copies = arrivals.cache, _copies(arrivals.cache)
        if self.alone or len(arrivals.counts) == 1 or cache.counts.any():
            return Prefixes.unshared(arrivals.counts)
        if self.share_prefixes and "input_ids" in flat:
            return Prefixes.find(torch.stack(list(flat.values()), 1).cpu().numpy(), arrivals.counts)
        return Prefixes.find((arrivals.sequences // copies)[:, None], arrivals.counts)

    def _bounds(self, prefixes: Prefixes, device: torch.device) -> list[int]:
        if self.alone:
            return [0, *np.cumsum(prefixes.runs).tolist()]
        total = len(prefixes.distinct)
        count = max(round(total / CHUNK_TOKENS["cpu" if device.type == "cpu" else "other"]), 1)
        count = 1 if count > 1 and scales_rope_by_length(self.model) else count
        return [total * index // count for index in range(count + 1)]

    def _encoder_decoder(self, inputs: Inputs, cache: NestedCache) -> Any:
        """These decoders count positions from the cache's length, so their rows advance together, as a dense batch."""
        source = {name: inputs.pop(name) for name in _SOURCE if name in inputs}
        encoded = inputs.get("encoder_outputs") or self.model.get_encoder()(**source, return_dict=True)
        name = "decoder_input_ids" if "decoder_input_ids" in inputs else "decoder_inputs_embeds"
        if name not in inputs:
            raise ValueError("pass decoder_input_ids or decoder_inputs_embeds")
        arrivals = Arrivals(inputs[name], inputs.pop("decoder_attention_mask", None), cache)
        prefixes, device = Prefixes.unshared(arrivals.counts), arrivals.device
        before, runs = cache.counts[prefixes.sequences], prefixes.runs
        if np.ptp(before) or np.ptp(runs):
            raise ValueError("in a NestedCache, the decoder sequences of an encoder-decoder must be equally long")
        step = TargetStep(cache, Addition(arrivals.counts, prefixes.sources, prefixes.sequences, runs), int(before[0]))
        hidden, sources = _source_step(encoded[0], source.get("attention_mask"), cache, prefixes)
        both = EncoderDecoderCache(step, sources)
        both.is_updated = sources.is_updated
        inputs |= {
            name: arrivals.flat(name, inputs[name]).unflatten(0, (len(runs), -1)),
            "decoder_attention_mask": DelegatingMask.of(step, (len(runs), int(runs[0])), device),
            "encoder_outputs": (hidden,),
            "attention_mask": DelegatingMask.of(sources, hidden.shape[:2], device),
        }
        keep = inputs.pop("logits_to_keep", 0)
        outputs = self.forward(**with_cache(inputs, both))
        for done in (step, sources, arrivals):
            done.commit()
        cache.cross_attention_cache = sources.cache

        def arranged(name: str, parts: list[Tensor]) -> Tensor:
            whole = arrivals.arranged(parts[0].flatten(0, 1))
            return whole[:, -keep:] if keep and name == "logits" else whole

        outputs["encoder_last_hidden_state"] = encoded[0]
        return _joined([outputs], arranged, ("logits", "last_hidden_state", "decoder_hidden_states"))


def _source_step(hidden: Tensor, mask: Any, cache: NestedCache, queries: Prefixes) -> tuple[Tensor, SourceStep]:
    """The encoder's states that are still to be stored, as one row, and the step that stores them."""
    sources = cache.cross_attention_cache
    if sources is not None and sources.counts.any():
        counts, tokens = np.zeros_like(sources.counts), np.zeros(0, np.int64)
        rows = hidden.new_zeros(1, hidden.shape[-1])
    else:
        sources = NestedCache()
        arrivals = Arrivals(hidden, None if isinstance(hidden, NestedTensor) else mask, sources)
        prefixes = Prefixes.find((arrivals.sequences // _copies(cache))[:, None], arrivals.counts)
        counts, tokens = arrivals.counts, prefixes.sources
        rows = arrivals.flat("encoder_outputs", hidden)[on(hidden.device, prefixes.distinct)]
    return rows.unsqueeze(0), SourceStep(sources, Addition(counts, tokens, queries.sequences, queries.runs))


def _copies(cache: NestedCache) -> int:
    return 1 if cache.decoding is None else cache.decoding.copies


def _chunks(prefixes: Prefixes, arrivals: Arrivals, bounds: list[int]) -> Iterator[tuple[int, int, Addition]]:
    """Ranges of the distinct tokens. Each sequence that has a token gains it in the chunk that computes it."""
    if len(bounds) == 2:
        yield 0, bounds[1], Addition(arrivals.counts, prefixes.sources, prefixes.sequences, prefixes.runs)
        return
    by_source, ends = np.argsort(prefixes.sources, kind="stable"), np.cumsum(prefixes.runs)
    cuts = np.searchsorted(prefixes.sources[by_source], bounds)
    for (first, last), (low, high) in zip(itertools.pairwise(bounds), itertools.pairwise(cuts)):
        tokens = np.sort(by_source[low:high])
        counts = np.bincount(arrivals.sequences[tokens], minlength=len(arrivals.counts))
        runs = np.minimum(ends, last) - np.maximum(ends - prefixes.runs, first)
        sources, expected = prefixes.sources[tokens] - first, bounds[-1] - first
        yield first, last, Addition(counts, sources, prefixes.sequences[runs > 0], runs[runs > 0], expected)


def _joined(chunks: list[Any], join: Callable[[str, list[Tensor]], Tensor], names: tuple[str, ...]) -> Any:
    outputs = chunks[0]
    for name in names:
        if isinstance(value := outputs.get(name), tuple):
            outputs[name] = tuple(join(name, list(parts)) for parts in zip(*(chunk[name] for chunk in chunks)))
        elif value is not None:
            outputs[name] = join(name, [chunk[name] for chunk in chunks])
    return outputs


def unknown_arguments(model: Any, inputs: Inputs) -> list[str]:
    """Those that hold tensors which a step would not know how to arrange, or ask for them."""
    known: tuple[str, ...] = (*_PER_TOKEN, "attention_mask", "logits_to_keep", *CACHE_NAMES)
    if model.config.is_encoder_decoder:
        known += ("decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask", "encoder_outputs")
    filled = (name for name, x in inputs.items() if isinstance(x, Tensor) or (isinstance(x, list | tuple | dict) and x))
    unknown = [name for name in filled if name not in known]
    return unknown + [name for name in ("output_attentions", "output_router_logits") if inputs.get(name)]
