"""Activations that transformers spells out, and torch has as one operation."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import AccurateGELUActivation, FastGELUActivation, NewGELUActivation

from ..override import Override


class TanhGeluForward(Override):
    """GPT-2's GELU takes eight passes over the largest activation of a layer, and keeps four for the gradient."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        is_tanh = type(module) in (NewGELUActivation, FastGELUActivation, AccurateGELUActivation)
        return is_tanh and "forward" not in module.__dict__

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate="tanh")
