"""TRL and Liger-Kernel, whose trainers replace a model's `forward` with their own after it has been patched."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ..batches.inputs import IGNORE, Inputs
from ..override import Override
from ..route import calling
from ..support import comes_from

_scored: ContextVar[tuple[nn.Module, Tensor] | None] = ContextVar("hf_nested_scored", default=None)


class Owner:
    """How a stack knows the override of the model around it, without taking that along when it is copied alone."""

    def __init__(self) -> None:
        self.override: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, ()

    def become(self, override: Override) -> None:
        self.override = weakref.ref(override)

    def reclaim(self) -> bool:
        """Put the override back around a `forward` that has replaced it. True if one had."""
        if (old := self.override()) is None or not old.active:
            return False
        if not comes_from(forward := vars(old.module).get("forward"), "trl.", "liger_kernel."):
            return False
        new, old.active = copy.copy(old), False  # TRL's calls the old one
        new.previous = forward
        new.attach()
        return True


def scoring_labelled_tokens(model: Any, run: Callable[[Inputs], Any], inputs: Inputs) -> Any:
    """A call of TRL's fused LM head, which off a GPU scores every position. It gets the labelled ones, as one row."""
    targets = inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]
    chosen, width = targets != IGNORE, targets.shape[1]
    given = {name: inputs[name] for name in ("support_ids", "score_ids") if inputs.get(name) is not None}
    row = {name: x[:, x.shape[1] - width :][chosen][None] for name, x in (given | {"shift_labels": targets}).items()}
    outputs = calling(_scored, (model.base_model, chosen), run, inputs | row)
    for name, values in list(outputs.items()):
        if values.dim() > 1:
            outputs[name] = values.new_zeros(chosen.shape + values.shape[2:]).index_put((chosen,), values[0])
    return outputs


def for_scoring(model: nn.Module, outputs: Any) -> Any:
    """A model's outputs, with only the labelled positions if TRL's head is waiting for them."""
    if (scored := _scored.get()) is not None and scored[0] is model:
        hidden, chosen = outputs["last_hidden_state"], scored[1]
        outputs["last_hidden_state"] = hidden[:, : chosen.shape[1]][chosen.to(hidden.device)][None]
    return outputs
