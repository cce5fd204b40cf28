"""`patch_model` and `unpatch_model`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from . import cpu_matmul, interface
from .cached import Generate
from .forwards import BaseForward, OwnHeadForward, TaskForward
from .layers import LayerForward
from .lm_head import HeadForward
from .override import Override
from .support import base_of, has_stock_forward, is_layer, why_unsupported
from .unsupported import PaddingForward

Model = TypeVar("Model", bound=nn.Module)


def patch_model(model: Model) -> Model:
    """Make a transformers model run on real tokens only, with the stock results. In place, and idempotent.

    It then takes nested batches, and drops the padding of ordinary ones by itself. `model` may also be a wrapper
    around transformers models, such as PEFT's. Parameters, `state_dict` keys and saved files stay as they are.
    """
    models = list(_outermost(model)) if isinstance(model, nn.Module) else []
    if not models:
        raise TypeError(
            f"patch_model takes a transformers model, or a module that holds one, not {type(model).__name__}"
        )
    for inner in models:
        _patch(inner)
    return model


def unpatch_model(model: Model) -> Model:
    """Undo `patch_model`, in place."""
    for module in model.modules():
        if isinstance(Override.of(module), BaseForward):
            interface.restore(module.config)
        Override.remove(module)
        Generate.remove(module)
    return model


def _outermost(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _patch(model: Any) -> None:
    Generate.install(model)
    if reason := why_unsupported(model):
        if Override.of(model) is None:
            warnings.warn(f"{type(model).__name__} will run with padding, as stock does: {reason}", stacklevel=3)
        PaddingForward.install(model)
        return

    base = base_of(model)
    if Override.of(base) is None:  # models built from one configuration share it, and the others must not change
        shared, own = base.config, copy.deepcopy(base.config)
        for module in model.modules():
            if module.__dict__.get("config") is shared:
                module.config = own
    interface.route(base.config)
    BaseForward.install(base)
    linear = cpu_matmul.chosen_linear()
    if model is not base:
        (TaskForward if has_stock_forward(model) else OwnHeadForward).install(model, linear)
        if linear is not F.linear and cpu_matmul.LinearForward.fits(head := model.get_output_embeddings()):
            HeadForward.install(head, linear)
    for module in base.modules():
        if is_layer(module):
            LayerForward.install(module)
        elif linear is not F.linear and cpu_matmul.LinearForward.fits(module):
            cpu_matmul.LinearForward.install(module, linear)
