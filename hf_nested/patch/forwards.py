"""The patched `forward` of a model: which route a batch takes through it."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import torch

from ..compat import cache_of
from ..tensor import Layout, NestedTensor
from ..tensor.dispatch import describe
from ..tensor.nested import wrap
from . import interface
from .cached import on_nested_cache
from .inputs import (
    TOKEN_INPUTS,
    TOKEN_LABELS,
    Inputs,
    as_requested,
    ignore_missing_answers,
    nest,
    repad,
    restarts,
    set_fills,
    tokens_of,
    with_mask,
)
from .lm_head import deferring_logits
from .override import Override, parameter_names
from .padded import has_token_labels, needs_stock_attention, padded_layout, reads_padding, task_of
from .pieces import as_dense, in_pieces, one_by_one, piece_bounds
from .support import foreign_code

logger = logging.getLogger("hf_nested")

# What a task model has found out about a batch, for its base model:
#   stock     it is padded, and must stay so
#   unpadded  it came padded, and has passed every check
#   nested    it came nested, and its mask is all ones
# Layers never read this. Under checkpointing they run again later, so they get everything from their arguments.
Route = Literal["stock", "unpadded", "nested"] | None
_route: ContextVar[Route] = ContextVar("hf_nested_route", default=None)


def _taking(route: Route, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _route.set(route)
    try:
        return forward(*args, **kwargs)
    finally:
        _route.reset(token)


def _is_tracing() -> bool:
    """A recorded graph cannot depend on what a mask holds."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


class _ModelForward(Override):
    module: Any
    takes_nested_cache = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.named(args, kwargs)
        if (outputs := on_nested_cache(self, inputs)) is not None:
            return outputs
        if isinstance(tokens := tokens_of(inputs), NestedTensor):
            return self._run_nested(inputs, tokens)
        if nested := [name for name, value in inputs.items() if isinstance(value, NestedTensor)]:
            raise ValueError(f"{nested[0]} is nested, but the tokens are not; nest both or neither")
        if _is_tracing() or _route.get() == "stock":
            return self.stock(*args, **kwargs)
        if (layout := self._unpaddable(inputs)) is None:
            return _taking("stock", self.stock, *args, **kwargs)
        return as_requested(self.unpadded(inputs | {"return_dict": True}, layout), inputs, self.module.config)

    def _run_nested(self, inputs: Inputs, tokens: NestedTensor) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run_nested)(inputs, tokens)
        if tokens.ragged_span != range(tokens.batch_rank, tokens.batch_rank + 1):
            raise ValueError(f"a model takes sequences that differ only in length, not {describe(tokens)}")
        outputs = self.nested(inputs | {"return_dict": True}, tokens.nested_layout)
        return as_requested(outputs, inputs, self.module.config)

    def _unpaddable(self, inputs: Inputs) -> Layout | None:
        """The layout of a padded batch, if it has padding to lose and can lose it."""
        model = self.module
        if not interface.route(model.config) or (layout := padded_layout(inputs)) is None:
            return None
        reason = (
            needs_stock_attention(inputs, model.config) or foreign_code(model) or reads_padding(model, inputs, layout)
        )
        if reason:
            logger.info("%s keeps the padding of a batch, because %s", type(model).__name__, reason)
        return None if reason else layout

    def nested(self, inputs: Inputs, layout: Layout) -> Any:
        """Nested in, nested out."""
        raise NotImplementedError

    def unpadded(self, inputs: Inputs, layout: Layout) -> Any:
        """Padded in, padded out."""
        raise NotImplementedError


class TaskForward(_ModelForward):
    """A model with a head. Nested tensors carry the activations through its stock code."""

    def nested(self, inputs: Inputs, layout: Layout) -> Any:
        model, route = self.module, "nested" if inputs.get("attention_mask") is None else None
        if not has_token_labels(model) and isinstance(inputs.get("labels"), NestedTensor):
            raise ValueError(
                f"{type(model).__name__} takes one target for each example, but labels is nested. For multi-label "
                "targets use floats, or NestedCollator(dense=['labels'])."
            )
        inputs = ignore_missing_answers(self._nest(inputs, layout), layout)
        needs_pad_token = model.config.pad_token_id is None and task_of(model).endswith("SequenceClassification")
        with deferring_logits(model, inputs, self.linear):
            return set_fills(_taking(route, self._without_pad_token if needs_pad_token else self.stock, **inputs))  # type: ignore[arg-type]

    def unpadded(self, inputs: Inputs, layout: Layout) -> Any:
        keep = inputs.get("logits_to_keep", 0)
        if not isinstance(keep, int) or keep or inputs.get("mc_token_ids") is not None:
            return self.stock(**inputs)  # this head counts padded columns, so the base model unpads by itself
        return repad(_taking("unpadded", self.stock, **self._nest(inputs, layout)))

    def _nest(self, inputs: Inputs, layout: Layout) -> Inputs:
        return with_mask(nest(inputs, layout, TOKEN_INPUTS + TOKEN_LABELS * has_token_labels(self.module)), layout)

    def _without_pad_token(self, **inputs: Any) -> Any:
        """Stock refuses to pool a batch without a pad token, so a twin of the model gets one that never occurs."""
        twin, config = copy.copy(self.module), copy.copy(self.module.config)
        config.__dict__["pad_token_id"], twin.__dict__["config"] = -1, config
        outputs = type(twin).forward(twin, **inputs)
        self.module.config.problem_type = config.problem_type  # the first loss sets it
        return outputs


class BaseForward(_ModelForward):
    """A base model. Its mask becomes the carrier, and its layers pack the nested hidden states."""

    def nested(self, inputs: Inputs, layout: Layout) -> Any:
        model, route = self.module, _route.get()
        if route == "unpadded":
            return self._packed(nest(inputs, layout, TOKEN_INPUTS), layout)
        if cache_of(inputs) is not None:
            raise ValueError("a stock cache holds a padded batch, so it cannot be used with nested input")
        unmasked = route == "nested" or inputs.get("attention_mask") is None
        inputs = nest(inputs | {"attention_mask": None} if unmasked else inputs, layout, TOKEN_INPUTS)
        if "use_cache" in parameter_names(type(model)):
            inputs["use_cache"] = False
        reason = (
            (None if interface.route(model.config) else "it has an attention function of its own")
            or (None if unmasked or inputs["attention_mask"].all() else "the mask has holes")
            or ("its position_ids mark packed documents" if unmasked and restarts(inputs.get("position_ids")) else None)
            or needs_stock_attention(inputs, model.config)
        )
        if reason is None and layout.is_dense() and len(self._pieces(inputs, layout)) == 2:
            return as_dense(self.stock, inputs, layout)
        if (reason := reason or foreign_code(model)) is None:
            return self._packed(inputs, layout)
        logger.info("%s runs a nested batch one sequence at a time, because %s", type(model).__name__, reason)
        return one_by_one(self.stock, inputs, layout)

    def unpadded(self, inputs: Inputs, layout: Layout) -> Any:
        return repad(self._packed(nest(inputs, layout, TOKEN_INPUTS), layout))

    def _packed(self, inputs: Inputs, layout: Layout) -> Any:
        inputs = with_mask(inputs, layout)
        if inputs.get("token_type_ids") is None and hasattr(getattr(self.module, "embeddings", None), "token_type_ids"):
            # Stock would expand its zeros to batch x length, and embed them all.
            zeros = torch.zeros(layout.total, dtype=torch.long, device=tokens_of(inputs).device)
            inputs["token_type_ids"] = wrap(zeros, layout)
        bounds = self._pieces(inputs, layout)
        return in_pieces(self.stock, inputs, layout, bounds) if len(bounds) > 2 else self.stock(**inputs)

    def _pieces(self, inputs: Inputs, layout: Layout) -> list[int]:
        """Inference on a CPU is faster in pieces, unless the whole batch is needed at once."""
        model = self.module
        if tokens_of(inputs).is_cpu and not torch.is_grad_enabled() and layout.is_simple:
            is_decoder = not hasattr(model, "embeddings") or getattr(model.config, "is_decoder", False)
            may_cache = is_decoder and (inputs.get("use_cache") is not False or cache_of(inputs) is not None)
            if not may_cache and inputs.get("position_ids") is None:
                return piece_bounds(layout, model.config.hidden_size)
        return [0, layout.count]


class OwnHeadForward(Override):
    """A task model with the user's own `forward`. It may read padding, so a padded batch keeps it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs) if _is_tracing() else _taking("stock", self.stock, *args, **kwargs)
