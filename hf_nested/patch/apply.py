"""Putting a plan's overrides on a model, and taking them off."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig

from ..kernels.cpu_matmul import Linear
from ..stock import place_of
from .interop.adoption import release
from .interop.libraries import Owner
from .logits.lm_head import HeadForward
from .masking import interface
from .models.heads import OuterForward
from .models.stacks import StackForward
from .modules.activations import TanhGeluForward
from .modules.layers import OpenForward, PackedForward
from .modules.linears import LinearForward, RowsForward, is_linear, restore_recomputation
from .modules.mixers import ClipsForward, MixerForward, SequenceForward
from .override import Override
from .plan import Plan
from .reuse.cached import Generate
from .structure import is_audio, own_modules, roles, slides_by_cache, stacks_of

_FOR_ROLE = {"packed": PackedForward, "mixer": MixerForward, "open": OpenForward, "single": SequenceForward}


def own_configurations(model: nn.Module) -> None:
    """Models built from one configuration share it, and the others must not change."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := module.__dict__.get("config"), PreTrainedConfig):
            module.__dict__["config"] = copy.deepcopy(config, memo)


def _configurations(modules: Any) -> list[Any]:
    return [config for each in modules if isinstance(config := each.__dict__.get("config"), PreTrainedConfig)]


def apply_to_stack(stack: nn.Module, plan: Plan, linear: Linear = F.linear) -> StackForward:
    override = StackForward.install(stack, linear)
    inner, took_carriers = list(own_modules(stack))[1:], override.takes_carriers
    for module in inner:
        Override.remove(module)
    parts = list(roles(stack, plan.by_sequence)) if plan.mode == "packed" else []
    mixers = [module for module, role in parts if role == "mixer"]
    override.plan, override.is_open = plan, any(role != "packed" for _, role in parts)
    override.slides_by_cache = slides_by_cache(stack)
    override.mixers = tuple(sorted({type(mixer).__name__ for mixer in mixers}))
    for config in _configurations([stack, *inner]) if override.takes_carriers or took_carriers else ():
        (interface.route if override.takes_carriers else interface.restore)(config)

    for module, role in parts:
        (RowsForward if is_linear(module) else _FOR_ROLE[role]).install(module, linear)
    skipping = set(inner if plan.skips_rows else (module for mixer in mixers for module in mixer.modules()))
    for module in inner:
        if module in skipping and is_linear(module):
            RowsForward.install(module, linear)
        elif TanhGeluForward.fits(module):
            TanhGeluForward.install(module)
    route_linears(stack, linear)
    return override


def route_linears(stack: nn.Module, linear: Linear) -> None:
    """The matrix route is for fp32 on a CPU. Elsewhere, its overrides would cost time for nothing."""
    is_wanted = linear is not F.linear and place_of(stack) == (torch.device("cpu"), torch.float32)
    for module in own_modules(stack):
        if is_wanted and LinearForward.fits(module):
            LinearForward.install(module, linear)
        elif not is_wanted and type(Override.of(module)) is LinearForward:
            Override.remove(module)


def apply_around_stacks(model: Any, plan: Plan, linear: Linear = F.linear) -> OuterForward:
    """To `model`, and to the models between it and its stacks, which may be called by themselves."""
    for module in model.modules():
        stacks = stacks_of(module) if hasattr(module, "main_input_name") else {}
        if module is model or (stacks and "" not in stacks):
            override = OuterForward.install(module, linear)
            if module is model or override.reprobe is None:
                override.plan, override.paths, override.is_root = plan, tuple(stacks), module is model
            if is_audio(module) and hasattr(module, "feature_extractor"):
                ClipsForward.install(module.feature_extractor)
    if LinearForward.fits(head := model.get_output_embeddings()):
        HeadForward.install(head, linear)
    for module in own_modules(model) if linear is not F.linear else ():
        if LinearForward.fits(module):
            RowsForward.install(module, linear)
    root = OuterForward.install(model)
    root.as_owner = Owner()
    root.as_owner.become(root)
    for stack in filter(None, root.stacks):
        stack.owner = root.as_owner
    return root


def remove(model: nn.Module) -> None:
    for config in _configurations(model.modules()):
        interface.restore(config)
    for module in model.modules():
        release(module)
        Override.remove(module)
        Generate.remove(module)
        restore_recomputation(module)
