"""`patch_model` and `unpatch_model`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from ..kernels import cpu_matmul
from .apply import apply_around_stacks, apply_to_stack, own_configurations, remove, route_linears
from .models.forwards import ModelForward
from .models.stacks import StackForward
from .override import Override
from .probing.probe import around_stacks, confirmed, decide_sharing, plans_for, without_trace
from .probing.twins import can_run, is_quantised
from .report import patch_report
from .reuse.cached import Generate
from .structure import outermost_models
from .support import foreign_code

Model = TypeVar("Model", bound=nn.Module)


def patch_model(model: Model, *, strict: bool = False, share_prefixes: bool = True) -> Model:
    """Make a transformers model run on real tokens only, with the stock results. In place, and idempotent.

    It then takes nested batches, and drops the padding of ordinary ones by itself. `model` may also be a wrapper
    around transformers models, such as PEFT's. Parameters, `state_dict` keys and saved files stay as they are.
    A probe finds the strongest mode that is exact for this model, and `patch_report` says which that is.

    Args:
        strict: raise, and leave the model as it was, unless all of it runs unpadded.
        share_prefixes: compute the equal beginnings of a causal model's sequences once.
    """
    fresh = [inner for inner in outermost_models(model) if Override.of(inner) is None]
    for inner in fresh:
        _patch(inner)
    report = patch_report(model)
    if strict and not report.fully_unpadded:
        for inner in fresh:
            remove(inner)
        raise ValueError(f"{type(model).__name__} cannot run fully unpadded.\n{report}")
    if fresh and not report.gains:
        reason = next(iter(report.padded.values()))
        warnings.warn(f"patch_model cannot make {type(model).__name__} faster, because {reason}", stacklevel=2)
    for module in model.modules():
        if isinstance(override := Override.of(module), ModelForward):
            override.share_prefixes = share_prefixes
        # Once the model is sharded, it is too late to find out.
        shares = share_prefixes and isinstance(override, StackForward) and override.shares
        if shares and can_run(module) and not is_quantised(module) and not foreign_code(module):
            without_trace(decide_sharing, override)
    return model


def unpatch_model(model: Model) -> Model:
    """Undo `patch_model`, in place."""
    remove(model)
    return model


def _patch(model: Any) -> None:
    linear = cpu_matmul.chosen_linear()
    plans, around = without_trace(plans_for, model, linear)
    own_configurations(model)
    for path, plan in plans.items():
        apply_to_stack(model.get_submodule(path), plan, linear).reprobe = _reprobe
    if around is not None:
        apply_around_stacks(model, around, linear).reprobe = _reprobe
    Generate.install(model)


def _reprobe(override: Any) -> None:
    model, plan = override.module, override.plan
    if isinstance(override, StackForward):
        found = without_trace(confirmed, model, plan, override.linear)
        if replace(found, error=None) != replace(plan, error=None):
            apply_to_stack(model, found, override.linear)
        override.plan = found
        route_linears(model, override.linear)
    elif plan.error is None and can_run(model):
        plans = {path: stack.current_plan() for path, stack in zip(override.paths, override.stacks)}
        apply_around_stacks(model, without_trace(around_stacks, model, plans), override.linear)
