"""What a patched model does with a `NestedCache`, and in `generate()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import EncoderDecoderCache, GenerationMixin

from ...compat import cache_of, with_cache
from ...generation import NestedCache, Runner, Step, generate, unknown_arguments
from ...tensor import NestedTensor
from ..batches.inputs import Inputs, as_requested, tokens_of
from ..override import Override
from .verdicts import why_not, why_rows_differ


def on_nested_cache(override: Override, inputs: Inputs) -> Any:
    """The outputs of a call that runs on a `NestedCache`, or is part of one that does. None for any other call."""
    model: Any = override.module
    cache = cache_of(inputs)
    if isinstance(cache, Step) or (type(cache) is EncoderDecoderCache and isinstance(cache.self_attention_cache, Step)):
        return override.stock(**inputs)
    if cache is None and _asks_for_one(override, inputs):
        inputs = with_cache(inputs, cache := NestedCache())
    if not isinstance(cache, NestedCache):
        return None
    if torch.compiler.is_compiling():  # steps are planned on the host
        return torch.compiler.disable(on_nested_cache)(override, inputs)
    if not model.can_generate() and model.base_model is not model:
        return override.stock(**inputs)  # a head that pools, which needs the batch as it came
    alone = cache.decoding.alone if cache.decoding else why_rows_differ(model) is not None
    if cache.decoding is None and (reason := why_not(override, alone, inputs)):
        raise ValueError(f"{type(model).__name__} cannot use a NestedCache, because {reason}")
    return as_requested(Runner(model, override.stock, override.share_prefixes, alone)(inputs), inputs, model.config)


def _asks_for_one(override: Override, inputs: Inputs) -> bool:
    """Padded input keeps the stock cache, whose tensors have the stock shapes and carry gradients."""
    if not (inputs.get("use_cache") and isinstance(tokens_of(inputs), NestedTensor)) or torch.is_grad_enabled():
        return False
    model = override.module
    return not unknown_arguments(model, inputs) and not why_not(override, why_rows_differ(model) is not None, inputs)


class Generate:
    """A model's `generate`, in its own attributes. Like an `Override`, it follows copies of the model."""

    __name__ = "generate"

    def __init__(self, model: Any) -> None:
        self.model = model

    @classmethod
    def install(cls, model: Any) -> None:
        """A model with a `generate` of its own, such as Whisper, keeps it."""
        if getattr(type(model), "generate", None) is GenerationMixin.generate:
            model.__dict__.setdefault("generate", cls(model))

    @classmethod
    def remove(cls, model: Any) -> None:
        if isinstance(model.__dict__.get("generate"), cls):
            del model.__dict__["generate"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (override := Override.of(self.model)) is None:
            return self.__wrapped__(*args, **kwargs)
        alone = why_rows_differ(self.model) is not None
        return generate(self.model, args, kwargs, lambda: why_not(override, alone, kwargs), alone)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return GenerationMixin.generate.__get__(self.model)
