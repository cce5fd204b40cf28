"""`patch_report`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..attention.call import CAUSAL, FULL, Call
from ..attention.varlen import backend_for
from ..stock import place_of
from ..tensor import Layout
from .masking import interface
from .masking.masks import own_kernel
from .models.forwards import ModelForward
from .models.stacks import StackForward
from .override import Override
from .plan import STACK_MODES
from .structure import outermost_models
from .support import foreign_code


@dataclass(frozen=True)
class PatchReport:
    """What a patched model runs without padding. `print` it.

    Attributes:
        modes: of each stack of layers, by its path: "packed", "grouped" or "alone". docs/models.md explains them.
        unpadded: the parts that see real tokens only.
        padded: the parts that do not, and why.
        limits: the kinds of call that run the stock way, and why.
        attention: the backend that computes it.
        probe_error: the largest relative error that the probe found. None if it could not run yet.
        tokens, padding_avoided, shared_tokens: so far, the real tokens of nested and unpadded batches, the padding
            that stock would have added to them, and the tokens of equal prefixes that were not computed again.
        fallbacks: how many batches have run the stock way, by reason.
    """

    model: str
    modes: dict[str, str]
    unpadded: tuple[str, ...]
    padded: dict[str, str]
    limits: dict[str, str]
    attention: str
    probe_error: float | None
    tokens: int
    padding_avoided: int
    shared_tokens: int
    fallbacks: dict[str, int]

    @property
    def fully_unpadded(self) -> bool:
        return not self.padded

    @property
    def gains(self) -> bool:
        """Whether any of it runs with less padding than stock."""
        return bool(self.unpadded)

    def __str__(self) -> str:
        verdict = "fully unpadded" if self.fully_unpadded else "partly unpadded" if self.gains else "runs the stock way"
        share = self.padding_avoided / max(self.tokens + self.padding_avoided, 1)
        so_far = f"{self.tokens:,} tokens, {self.padding_avoided:,} of padding avoided ({share:.0%})"
        lines = [
            ("unpadded", ", ".join(self.unpadded) or "nothing"),
            *(("padded", f"{part}, because {reason}") for part, reason in self.padded.items()),
            *(("stock way", f"{call}: {reason}") for call, reason in self.limits.items()),
            ("attention", self.attention),
            ("probe error", "not probed yet" if self.probe_error is None else f"{self.probe_error:.1e}"),
            ("so far", so_far + f", {self.shared_tokens:,} shared" * bool(self.shared_tokens)),
            *(("fell back", f"{count:,} × because {reason}") for reason, count in self.fallbacks.items()),
        ]
        return "\n".join([f"{self.model}: {verdict}", *(f"  {label:<12} {text}" for label, text in lines)])


def patch_report(model: nn.Module) -> PatchReport:
    """What `patch_model` has done to `model`, and what that has saved so far."""
    roots = outermost_models(model)
    if unpatched := [type(root).__name__ for root in roots if Override.of(root) is None]:
        raise ValueError(f"{unpatched[0]} is not patched: call hf_nested.patch_model(model) first")
    overrides = {
        path: x for path, module in model.named_modules() if isinstance(x := Override.of(module), ModelForward)
    }
    stacks = {path: override for path, override in overrides.items() if isinstance(override, StackForward)}
    unpadded: list[str] = []
    padded: dict[str, str] = {}
    limits: dict[str, str] = {}
    for path, override in overrides.items():
        if path not in stacks and override.module not in roots:
            continue
        prefix = f"{path.rpartition('.')[2]} " if len(stacks) > 1 and path in stacks else ""
        for part, reason in (_parts_of_stack if path in stacks else _parts_around_stacks)(override).items():
            if reason is None:
                unpadded.append(prefix + part)
            else:
                padded[prefix + part] = reason
        for (side, cached), reason in override.plan.keeps.items() if override.plan.mode != "alone" else ():
            if not (cached and (side, False) in override.plan.keeps):
                limits.setdefault(
                    f"padded on the {side}{', with a cache' * cached}", reason.partition(", ")[2] or reason
                )
    if not any(part.endswith(("feed-forward", "nearly")) for part in unpadded):
        unpadded = []
    for root in roots:
        if root.can_generate() and (reason := _why_no_nested_cache(Override.of(root))):
            limits["generate() uses a stock cache"] = reason
    errors = [override.plan.error for override in stacks.values()]
    return PatchReport(
        model=type(model).__name__,
        modes={path: override.plan.mode for path, override in stacks.items()},
        unpadded=tuple(unpadded),
        padded=padded,
        limits=limits,
        attention=", ".join(sorted({_backend(override) for override in stacks.values()})) or "stock",
        probe_error=None if None in errors or not errors else max(errors),  # type: ignore[type-var]
        tokens=sum(override.tally.tokens for override in stacks.values()),
        padding_avoided=sum(override.tally.padding for override in stacks.values()),
        shared_tokens=sum(vars(override).get("shared_tokens", 0) for override in stacks.values()),
        fallbacks=dict(sum((override.tally.fallbacks for override in overrides.values()), Counter[str]())),
    )


def _parts_of_stack(override: Any) -> dict[str, str | None]:
    """Why each part is padded, or None."""
    plan = override.current_plan()
    if reason := override.why_stock({}) or foreign_code(override.module):
        return {"layers": reason}
    if plan.mode == STACK_MODES[-1]:
        return {"layers": plan.why_not["grouped"]}
    if plan.mode == "grouped":
        parts = ("projections", "feed-forward") if plan.skips_rows else ("groups of similar length, nearly",)
        return dict.fromkeys(parts) | {"attention, in groups of similar length": plan.why_not["packed"]}
    mixers = {f"{name}, in groups of similar length": "it needs batch × length" for name in override.mixers}
    return dict.fromkeys(("embeddings", "attention", "projections", "feed-forward")) | mixers


def _parts_around_stacks(override: Any) -> dict[str, str | None]:
    plan = override.current_plan()
    if plan.mode in ("nested", "merged"):
        return {"head": foreign_code(override.module)}
    return {"head": plan.why_not.get("repadded") or plan.why_not["nested"]}


def _why_no_nested_cache(override: Any) -> str | None:
    """As far as is known: that probe runs on the first call of `generate`."""
    if not override.takes_nested_cache:
        return "its layers need one"
    return vars(override).get("verdicts", {}).get(("why_no_nested_cache", False))


def _backend(override: StackForward) -> str:
    config, place = override.module.config, place_of(override.module)
    stock = interface.stock_name(config)
    if not override.takes_carriers or place is None or not interface.is_known(stock):
        return f"stock ({stock})"
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return "none"
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    states, layout = torch.empty(24, heads, size, device=place[0], dtype=place[1]), Layout.of([8, 16])
    softcap = getattr(config, "attn_logit_softcapping", None)
    call = Call(states, states, states, layout, layout, CAUSAL if override.plan.causal else FULL, 1.0, softcap, 0.0)
    return type(backend_for(call, own_kernel(stock))).__name__
