"""fp32 matrix products through oneDNN, on the processors where torch's default library is slow.

torch sends them to MKL, which uses AVX-512 only on Intel's processors. The route depends on the processor and the
shapes alone, never on a timing, so that runs repeat. It reads each weight where it is, and keeps no copy.
"""

from __future__ import annotations

import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .override import Override

SETTING = "HF_NESTED_CPU_MATMUL"
# Multiply-adds below which oneDNN's slower start outweighs its speed.
SMALLEST = 500_000


def is_chosen() -> bool:
    setting = os.environ.get(SETTING, "auto")
    if setting not in ("auto", "onednn", "torch"):
        raise ValueError(f"{SETTING} must be auto, onednn or torch, not {setting!r}")
    return torch.backends.mkldnn.is_available() and (setting == "onednn" or (setting == "auto" and _mkl_is_slow()))


@cache
def _mkl_is_slow() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    vendor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    return (
        torch.backends.mkl.is_available()
        and "AuthenticAMD" in vendor
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _pays(input: Tensor, weight: Tensor) -> bool:
    return (
        type(input) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and input.numel() * len(weight) >= SMALLEST
        and torch.backends.mkldnn.enabled
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not torch._C._are_functorch_transforms_active()
    )


def _onednn(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return _onednn(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows, needs = grad.reshape(-1, grad.shape[-1]), ctx.needs_input_grad
        return (
            _routed(grad, weight.T) if needs[0] else None,
            _routed(rows.T, input.reshape(len(rows), -1).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _routed(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _pays(input, weight):
        return F.linear(input, weight, bias)
    return _Linear.apply(input, weight, bias) if torch.is_grad_enabled() else _onednn(input, weight, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the faster route."""
    return _routed(input, weight, bias) if is_chosen() else F.linear(input, weight, bias)


def add_linear(total: Tensor, input: Tensor, weight: Tensor) -> None:
    """`total += linear(input, weight)`, without a temporary where torch has a way."""
    if total.dtype == input.dtype and not (is_chosen() and _pays(input, weight)):
        total.addmm_(input, weight.T)
    else:
        total += linear(input, weight)


class LinearForward(Override):
    """For the layers that are a matrix product and nothing else."""

    module: Any

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module) in (nn.Linear, Conv1D) and "forward" not in module.__dict__

    def forward(self, input: Tensor) -> Tensor:
        layer = self.module
        weight = layer.weight if type(layer) is nn.Linear else layer.weight.T
        return _routed(input, weight, layer.bias) if _pays(input, weight) else self.stock(input)
