"""The probe: the strongest mode in which a model gets the stock results.

It decides on the model's miniature, where faults show and nothing is costly. It then confirms that on the model's own
weights, device and attention backend, if the model can run. A model without a miniature is judged on its weights alone.
"""

from __future__ import annotations

import contextvars
import json
import logging
import random
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel

from ...kernels.cpu_matmul import Linear
from ...stock import parameter_names
from ..apply import apply_around_stacks, apply_to_stack
from ..masking import interface
from ..override import Override
from ..plan import SIDES, STACK_MODES, Mode, Plan
from ..reuse import verdicts
from ..structure import is_attention, is_audio, is_mixer, own_modules, stacks_of
from ..support import has_stock_forward
from .examples import Inconclusive
from .miniature import miniature, shrunk
from .trials import Differs, Trial
from .twins import can_run, is_quantised, twin

T = TypeVar("T")
Plans = dict[str, Plan]  # by the path of a stack

# What no short trial in eval mode shows: a setting, a test of its value, the strongest mode left, and why.
_EXCEPTIONS: tuple[tuple[str, Callable[[Any], bool], Mode, str], ...] = (
    ("attention_type", lambda x: x == "block_sparse", "alone", "its sparse blocks depend on the padded length"),
    ("attn_layers", lambda x: "lsh" in x, "alone", "its hashed buckets depend on the padded length"),
    ("batch_prioritized_routing", lambda x: True, "alone", "in training its experts' capacity depends on the batch"),
    ("chunk_size_feed_forward", bool, "alone", "its feed-forward chunks must divide the length"),
    ("reorder_and_upcast_attn", bool, "grouped", "reorder_and_upcast_attn replaces the attention function"),
)
_miniatures: dict[Any, Any] = {}


def without_trace(function: Callable[..., T], *args: Any) -> T:
    """Call `function` apart from the caller's modes, and from every random generator and log."""
    level, states = logging.root.manager.disable, (random.getstate(), np.random.get_state())
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        logging.disable(logging.CRITICAL)
        with (
            torch.random.fork_rng(devices),
            warnings.catch_warnings(),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),  # type: ignore[attr-defined]
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            return contextvars.Context().run(function, *args)
    finally:
        logging.disable(level)
        random.setstate(states[0])
        np.random.set_state(states[1])


def plans_for(model: Any, linear: Linear) -> tuple[Plans, Plan | None]:
    """A plan for each stack, and one for the code around them unless the model is a stack itself."""
    stacks = stacks_of(model)
    small, around = _in_miniature(model) if has_stock_forward(model) or "" in stacks else ({}, None)
    plans = {}
    for path, stack in stacks.items():
        known = small.get(path) or (_in_miniature(stack)[0].get("") if path else None)
        plans[path] = confirmed(stack, known or _unprobed("it has not run yet"), linear)
    if "" in stacks:
        return plans, None
    is_as_small = all(path in small and plan.mode == small[path].mode for path, plan in plans.items())
    return plans, around if around and around.error is not None and is_as_small else around_stacks(model, plans)


def confirmed(stack: Any, plan: Plan, linear: Linear) -> Plan:
    """`plan` if it holds on the stack's own weights, or else a weaker one that does."""
    if (plan.error is not None and (plan.mode == "alone" or is_quantised(stack))) or not can_run(stack):
        return plan
    if plan.error is None or not has_stock_forward(stack):
        found = _for_stack(stack, plan if plan.error is not None else None)
        return found if found.error is not None or plan.error is None else plan
    try:
        return replace(plan, error=Trial(twin(stack), thorough=False).nested(_patched_stack(stack, plan, linear)))
    except Inconclusive:
        return plan
    except Differs as failure:
        weaker = STACK_MODES[STACK_MODES.index(plan.mode) + 1]
        return _for_stack(stack, replace(plan, mode=weaker, why_not=plan.why_not | {plan.mode: str(failure)}))


def decide_sharing(override: Any) -> None:
    """Whether a stack can share prefixes, found out on a twin."""
    if "verdicts" not in vars(override):
        other = apply_to_stack(twin(override.module), override.plan)
        verdicts.why_not(other)
        override.verdicts = vars(other).get("verdicts", {})


def _unprobed(reason: str) -> Plan:
    return Plan.stock("alone", dict.fromkeys(STACK_MODES[:2], reason), reason)


def _in_miniature(model: Any) -> tuple[Plans, Plan | None]:
    if not isinstance(model, PreTrainedModel):
        return {}, None
    attention = interface.stock_name(model.config)
    attention = attention if attention in ("eager", "sdpa") else "eager"
    try:
        code = frozenset(type(module).forward for module in model.modules())
        settings = json.dumps(shrunk(model.config.to_dict()), sort_keys=True, default=str)
        if (key := (type(model), code, settings, attention)) in _miniatures:
            return _miniatures[key]
        small = miniature(type(model), model.config, attn_implementation=attention)
    except Exception:  # any configuration can refuse to shrink
        return {}, None
    plans = {path: _for_stack(stack) for path, stack in stacks_of(small).items()}
    around = None if "" in plans else around_stacks(small, plans)
    _miniatures[key] = {path: plan for path, plan in plans.items() if plan.error is not None}, around
    return _miniatures[key]


def _patched_stack(stack: Any, plan: Plan, *linear: Linear) -> Any:
    override = apply_to_stack(twin(stack), plan, *linear)
    return _on_trial(override.module)


def _on_trial(model: Any) -> Any:
    for module in model.modules():
        if hasattr(override := Override.of(module), "native"):  # whatever it holds is for the trial to judge
            override.share_prefixes, override.native = False, frozenset(map(type, module.modules()))  # type: ignore[union-attr]
    return model


def _ruled_out(stack: Any) -> dict[str, str]:
    """The modes that are not worth a trial, and why."""
    reasons: dict[str, str] = {}
    for name, applies, strongest, reason in _EXCEPTIONS:
        if (value := getattr(stack.config, name, None)) is not None and applies(value):
            reasons |= dict.fromkeys(STACK_MODES[: STACK_MODES.index(strongest)], reason)
    if any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in own_modules(stack)):
        reasons |= dict.fromkeys(STACK_MODES[:-1], "in training its batch norm mixes the sequences")
    if not any(is_attention(module) or is_mixer(module) for module in own_modules(stack)):
        reasons.setdefault("packed", "it does not use transformers' AttentionInterface")
    return reasons


def _for_stack(stack: Any, ceiling: Plan | None = None) -> Plan:
    """Step down from the mode of `ceiling`, or from the top."""
    why_not = _ruled_out(stack) | (ceiling.why_not if ceiling else {})
    try:
        trial = Trial(twin(stack), thorough=True)
        facts = {"causal": trial.is_causal(), "caches": trial.returns_state(), "records": trial.has_plain_hidden_states}
        packed = Plan("packed", why_not, crosses=trial.crosses, **facts)  # type: ignore[arg-type]
        candidates = [packed] if trial.crosses else [packed, replace(packed, by_sequence=True)]
        for plan in [plan for plan in (*candidates, replace(packed, mode="grouped")) if plan.mode not in why_not]:
            plan = replace(plan, skips_rows=plan.mode == "grouped" and trial.linears_see_the_batch())
            patched = _patched_stack(stack, plan)
            try:
                error = trial.nested(patched)
                trial.padded(patched, "right", False, "stock")  # models may act on the name of their attention
            except Differs as failure:
                why_not.setdefault(plan.mode, str(failure))
                continue
            keeps = _sides_kept(partial(trial.padded, patched), plan.caches) | (ceiling.keeps if ceiling else {})
            why_not.pop(plan.mode, None)
            return replace(plan, error=error, keeps=keeps)
    except Inconclusive as failure:
        return _unprobed(str(failure))
    return Plan.stock("alone", why_not, why_not["grouped"], error=0.0)


def _sides_kept(compare: Callable[[str, bool], None], caches: bool) -> dict[tuple[str, bool], str]:
    keeps = {}
    for side in SIDES:
        for cached in (False, True)[: 1 + caches]:
            try:
                compare(side, cached)
            except (Differs, Inconclusive) as failure:
                keeps[side, cached] = f"with padding on the {side}{' and a cache' * cached}, {failure}"
    return keeps


def around_stacks(model: Any, plans: Plans) -> Plan:
    """The plan for the code of `model` that is not in its stacks."""
    names, is_own = parameter_names(type(model)), not has_stock_forward(model)
    modes: tuple[Mode, ...] = ("nested", "repadded")
    why_not: dict[str, str] = {}
    if not plans:
        modes, why_not = ("repadded",), {"nested": "no stack of layers was found in it"}
    elif is_audio(model):
        modes, why_not = ("repadded",), {"nested": "it takes raw audio"}
    elif any(name.startswith(("pixel_values", "input_features", "audio_")) for name in names) and "input_ids" in names:
        modes = ("repadded",) if model.config.is_encoder_decoder else ("merged", "repadded")
        why_not = {"nested": "it merges other input into the padded text"}
    # Decoding reads every frame, and a head of the user's own may read anything.
    keeps_all = "its head may read the padding" * (is_audio(model) or (is_own and not model.can_generate()))
    try:
        if not can_run(model):
            raise Inconclusive("it has not run yet")
        trial = Trial(twin(model), thorough=True)
        for mode in modes:
            patched = twin(model)
            for path, plan in plans.items():
                apply_to_stack(patched.get_submodule(path), plan)
            _on_trial(apply_around_stacks(patched, Plan(mode)).module)
            try:
                error = trial.nested(patched)
                trial.loss(patched)
            except Differs as failure:
                why_not[mode] = str(failure)
                continue
            if keeps_all:
                return Plan.stock(mode, why_not, keeps_all, error)
            return Plan(mode, why_not, _sides_kept(partial(trial.padded, patched), False), error)
    except Inconclusive as failure:
        # Nested tensors are exact or raise, and a language model's head takes each token by itself.
        mode = "nested" if is_own and plans else "repadded" if plans and model.can_generate() else "alone"
        why_not = {} if mode == "nested" else dict.fromkeys(modes, str(failure)) | why_not
        return Plan(mode, why_not) if mode == "repadded" else Plan.stock(mode, why_not, keeps_all or str(failure))
    return Plan.stock("alone", why_not, why_not["repadded"], error=0.0)
