"""One call of `generate()`: transformers' own, on a twin of the model whose helper methods report to us."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from ..compat import CACHE, cache_of
from ..stock import scales_rope_by_length, shallow_copy
from .cache import Decoding, NestedCache
from .prompts import Prompts, tokens_of
from .rules import BlindProcessors, Criteria, Processors, Solo, are_blind

# A CPU copies the stock cache of a few short sequences without padding sooner than it plans a step on a nested one.
SMALL_ROWS, SMALL_ELEMENTS = 4, 2**20

_HOOKS = (
    "_prepare_generated_length",
    "_prepare_cache_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
)


class Call:
    """The model itself does not change, so calls may overlap, and one that fails leaves nothing behind.

    Args:
        config: the call's generation configuration.
        may_nest: whether a `NestedCache` is to replace the default one.
        alone: see `Runner`.
    """

    def __init__(self, model: Any, prompts: Prompts, config: Any, may_nest: bool, alone: bool) -> None:
        self.model, self.prompts, self.config, self.may_nest, self.alone = model, prompts, config, may_nest, alone
        self.copies = max(config.num_beams, config.num_return_sequences)
        self.cache: NestedCache | None = None
        self.releases = False  # whether finished rows give up their keys
        self.solos: list[Solo] = []
        self.start = 0  # the column of the first new token
        self.finished, self.ends = np.zeros(0, bool), np.zeros(0, np.int64)

    def run(self) -> Any:
        twin, prompts = shallow_copy(self.model), self.prompts
        twin.__dict__.update({name: getattr(self, name) for name in _HOOKS})
        # Only the indices of its steps tell where a beam ends.
        needs_indices = prompts.lengths is not None and self.config.num_beams > 1
        try:
            outputs = GenerationMixin.generate(
                twin, **prompts.arguments | ({"return_dict_in_generate": True} if needs_indices else {})
            )
        finally:
            if self.cache is not None:
                self.cache.decoding = None
                if self.config.num_beams > 1:
                    self.cache.spoiled = "it holds the beams that were still running when a search ended"
        sequences = outputs if isinstance(outputs, Tensor) else outputs.sequences
        ends = self.start + (outputs.beam_indices >= 0).sum(1).cpu() if needs_indices else torch.from_numpy(self.ends)
        has_prompts = not self.model.config.is_encoder_decoder and self.start > 0
        sequences = prompts.restored(sequences, ends, has_prompts)
        if not self.config.return_dict_in_generate:
            return sequences
        outputs.sequences = sequences
        return outputs

    def _prepare_generated_length(self, generation_config: Any, **kwargs: Any) -> Any:
        """Nested prompts get the limits that they have alone, and the batch runs until the last of those."""
        stock, self.start = self.model._prepare_generated_length, kwargs["input_ids_length"]
        lengths, is_source = self.prompts.lengths or [], self.model.config.is_encoder_decoder
        for index, length in enumerate(lengths if len(lengths) > 1 else ()):
            padding = 0 if is_source else max(self.start - length, 0)
            prompt = kwargs["inputs_tensor"][index : index + 1, slice(length) if is_source else slice(-length, None)]
            own = {"input_ids_length": self.start - padding, "inputs_tensor": prompt}
            config = stock(copy.copy(generation_config), **kwargs | own)
            self.model._validate_generated_length(config, self.start - padding, False)
            self.solos.append(Solo(index, len(lengths), padding, prompt, config))
        generation_config = stock(generation_config, **kwargs)
        if self.solos:
            generation_config.max_length = max(solo.config.max_length + solo.padding for solo in self.solos)
        return generation_config

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, longest: int
    ) -> None:
        rows, cache = batch_size * self.copies, cache_of(model_kwargs)
        self.finished, self.ends = np.zeros(rows, bool), np.full(rows, config.max_length)
        if cache is None and self.may_nest and self._gains(rows, longest):
            cache = model_kwargs[CACHE] = NestedCache()
            cache.records_past = bool(config.is_assistant)
            self.releases = not self.config.return_dict_in_generate
        else:
            self.model._prepare_cache_for_generation(config, model_kwargs, mode, batch_size, longest)
        if isinstance(cache, NestedCache):
            if not config.use_cache:
                raise ValueError("generate got a NestedCache, and use_cache=False")
            if cache.spoiled:
                cache.reset()  # the prompts are whole conversations, so they can fill it again
            config.prefill_chunk_size = None  # a prefill makes its own chunks
            if cache.counts.any() and len(cache.counts) == batch_size:
                cache.batch_repeat_interleave(self.copies)
            cache.expect(rows)
            self.cache, cache.decoding = cache, Decoding(self.copies, self.finished, self._resume(cache), self.alone)

    def _gains(self, rows: int, longest: int) -> bool:
        """Whether a `NestedCache` is exact and worthwhile for sequences of up to `longest` tokens."""
        model, mask = self.model, self.prompts.mask
        if longest > (scales_rope_by_length(model) or longest):
            return False
        if self.config.return_dict_in_generate or self.copies > 1 or model.device.type != "cpu":
            return True
        width = model.config.get_text_config(decoder=True).hidden_size
        is_small = rows <= SMALL_ROWS and rows * longest * width <= SMALL_ELEMENTS
        return not (is_small and mask is not None and mask.all())

    def _resume(self, cache: NestedCache) -> bool:
        """If the prompts go on from what the cache holds, have transformers pass the columns with new tokens."""
        mask = self.prompts.mask
        if not cache.counts.any():
            cache.columns = 0
        if mask is None or self.model.config.is_encoder_decoder:
            return False
        if (width := tokens_of(self.prompts.arguments).shape[1]) < mask.shape[1]:  # only the new tokens were passed
            if (earlier := mask[:, :-width].sum(1).repeat_interleave(self.copies).tolist()) != cache.counts.tolist():
                raise ValueError(
                    f"the cache holds sequences of {cache.counts.tolist()} tokens, and the mask has {earlier} in "
                    "front of the new ones. Pass each whole conversation."
                )
            return False
        if not cache.counts.any():
            return False
        is_new = mask.numpy().cumsum(1).repeat(self.copies, 0) > cache.counts[:, None]
        if not is_new[:, -1].all():
            raise ValueError(
                f"the cache holds sequences of {cache.counts.tolist()} tokens, and the prompts have "
                f"{mask.sum(1).tolist()}. Pass each whole conversation, with at least one new token."
            )
        cache.columns = int(is_new.argmax(1).min())
        return True

    def _get_logits_processor(self, **kwargs: Any) -> LogitsProcessorList:
        processors = self.model._get_logits_processor(**kwargs)
        lists = [(solo, self._processors_of(solo, kwargs)) for solo in self.solos]
        if not all(are_blind(own) for _, own in lists):
            return Processors(lists, self.finished)
        may_skip = processors and are_blind(processors) and len(self.finished) > 1
        return BlindProcessors(processors, self.finished) if may_skip else processors

    def _processors_of(self, solo: Solo, kwargs: dict[str, Any]) -> LogitsProcessorList:
        allowed: Callable[[int, Tensor], list[int]] | None = kwargs["prefix_allowed_tokens_fn"]
        own = {
            "generation_config": solo.config,
            "input_ids_seq_length": self.start - solo.padding,
            "encoder_input_ids": solo.prompt,
            "prefix_allowed_tokens_fn": allowed and (lambda _, ids: allowed(solo.index, ids)),
            "logits_processor": LogitsProcessorList(map(copy.copy, kwargs["logits_processor"])),  # they may count steps
            "model_kwargs": {},
        }
        for name in ("negative_prompt_ids", "negative_prompt_attention_mask"):
            if kwargs[name] is not None and len(kwargs[name]) == solo.batch_size:
                own[name] = kwargs[name][solo.rows(kwargs[name])]
        return self.model._get_logits_processor(**kwargs | own)

    def _get_stopping_criteria(self, generation_config: Any, stopping_criteria: Any, **kwargs: Any) -> Any:
        stock = self.model._get_stopping_criteria
        criteria, lists = stock(generation_config, stopping_criteria, **kwargs), []
        if len(self.finished) == 1:
            return criteria
        limits = {solo.config.max_length + solo.padding for solo in self.solos}
        if len(limits) > 1 or not are_blind(criteria) or len(stopping_criteria):
            for solo in self.solos:
                lists.append(
                    (solo, stock(solo.config, StoppingCriteriaList(map(copy.copy, stopping_criteria)), **kwargs))
                )
        # Without an end token, transformers goes on generating in a padded row that has stopped.
        stops = self.prompts.lengths is not None or any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        return Criteria(criteria, lists, self._finish if stops and self.config.num_beams == 1 else None)

    def _check_early_stop_heuristic(self, *, max_length: Any, **kwargs: Any) -> Tensor:
        if self.solos and kwargs["early_stopping"] == "never":  # the one setting that reads the limit
            max_length = torch.empty_like(kwargs["beam_scores"][:, :1])
            for solo in self.solos:
                max_length[solo.index] = solo.config.max_length + solo.padding
        return self.model._check_early_stop_heuristic(max_length=max_length, **kwargs)

    def _beam_search_has_unfinished_sequences(self, may_improve: Tensor, full: Tensor, hits: Tensor, early: Any) -> Any:
        done = ~may_improve[:, 0] | (full.all(1) & (early is True))
        self._finish(done.repeat_interleave(self.copies), 0)
        return self.model._beam_search_has_unfinished_sequences(may_improve, full, hits, early)

    def _finish(self, done: Tensor, length: int) -> None:
        newly = done.cpu().numpy() & ~self.finished
        if newly.any():
            self.ends[newly] = np.minimum(self.ends[newly], length)
            if not (self.finished | newly).all():  # transformers may run one more step before it looks
                self.finished |= newly
                if self.cache is not None and self.releases:
                    self.cache.release(newly)
