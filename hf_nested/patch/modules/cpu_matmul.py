"""Faster fp32 matrix products on AMD's processors, where torch's default library, MKL, is slow.

MKL uses AVX-512 only on Intel's processors, and elsewhere shares a product of few rows badly between threads. The
route depends on the processor and the shapes alone, never on a timing, so that runs repeat. It reads each weight where
it is, and keeps no copy.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..override import Override

Linear = Callable[..., Tensor]

SETTING = "HF_NESTED_CPU_MATMUL"
# Multiply-adds below which oneDNN's slower start outweighs its speed, unless the weight is large: reading it from
# memory is then the cost, and oneDNN does that faster.
ONEDNN_SMALLEST, LARGE_WEIGHT = 1_500_000, 300_000
# oneDNN repacks its second operand. With these numbers of rows, that had better be the input than a large weight.
ONEDNN_SWAPPED_ROWS = range(8, 65)
# The blocked route: output features in a block, and the most rows and the smallest weight at which it wins.
BLOCK, BLOCKED_ROWS, BLOCKED_WEIGHT = 32, 192, 100_000


def chosen_linear() -> Linear:
    """`F.linear`, or what stands in for it on this machine."""
    routes: dict[str, Linear] = {"torch": F.linear, "onednn": onednn_linear, "blocked": blocked_linear}
    setting = os.environ.get(SETTING, "auto")
    if setting != "auto" and setting not in routes:
        raise ValueError(f"{SETTING} must be auto, {', '.join(routes)}, not {setting!r}")
    # Freeing a large block teaches glibc to keep the smaller ones, which it would hand back to the system after each
    # layer and then fault in again. The block is never touched.
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    return routes[_best_route() if setting == "auto" else setting]


@cache
def _best_route() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    vendor = cpuinfo.read_text() if cpuinfo.exists() else platform.processor()
    if "AuthenticAMD" not in vendor or not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return "torch"
    return "onednn" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "blocked"


def _is_plain(input: Tensor, weight: Tensor) -> bool:
    return (
        type(input) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not torch._C._are_functorch_transforms_active()
    )


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through the oneDNN inside torch, which uses AVX-512 wherever there is one."""
    if not (_is_plain(input, weight) and torch._C._get_mkldnn_enabled()):
        return F.linear(input, weight, bias)
    (outputs, features), size = weight.shape, input.numel()
    is_large = outputs * features >= LARGE_WEIGHT
    if not (size * outputs >= ONEDNN_SMALLEST or (is_large and size)) or input.shape[-1] != features:
        return F.linear(input, weight, bias)
    if torch.is_grad_enabled():
        return _OneDnnLinear.apply(input, weight, bias)
    product = torch.ops.mkldnn._linear_pointwise.default
    if not weight.is_contiguous():
        return product(input, weight if weight.T.is_contiguous() else weight.contiguous(), bias, "none", [], "")
    if not (is_large and size // features in ONEDNN_SWAPPED_ROWS):
        return product(input, weight, bias, "none", [], "")
    # In three dimensions, torch transposes on all threads.
    output = product(weight, input.reshape(-1, features), None, "none", [], "").T[None].contiguous()
    return (output if bias is None else output.add_(bias)).view(*input.shape[:-1], outputs)


def blocked_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Few rows as a batch of products, one for each block of the weight, so that each thread streams its own part."""
    if not _is_plain(input, weight) or torch.is_grad_enabled():
        return F.linear(input, weight, bias)
    outputs, features = weight.shape
    if outputs * features < BLOCKED_WEIGHT or not 0 < input.numel() <= BLOCKED_ROWS * features or outputs < BLOCK:
        return F.linear(input, weight, bias)
    if input.shape[-1] != features or not weight.is_contiguous():
        return F.linear(input, weight, bias)
    blocks, rest = divmod(outputs, BLOCK)
    whole = weight[:-rest] if rest else weight
    products = torch.bmm(input.reshape(1, -1, features).expand(blocks, -1, -1), whole.view(blocks, BLOCK, features).mT)
    output = products.transpose(0, 1).reshape(*input.shape[:-1], -1)
    if rest:
        output = torch.cat([output, F.linear(input, weight[-rest:])], -1)
    return output if bias is None else output.add_(bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows, needs = grad.reshape(-1, grad.shape[-1]), ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T) if needs[0] else None,
            onednn_linear(rows.T, input.reshape(len(rows), -1).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def add_linear(total: Tensor, input: Tensor, weight: Tensor, linear: Linear) -> None:
    """`total += linear(input, weight)`, without a temporary where torch has a way."""
    if linear is not onednn_linear and total.dtype == input.dtype:
        total.addmm_(input, weight.T)
    else:  # on a CPU, in parts that malloc can use again and that stay in the cache
        rows = 2**21 // total.shape[1] if total.is_cpu else len(total)
        for part, own in zip(total.split(rows), input.split(rows)):
            part += linear(own, weight)


class LinearForward(Override):
    """For the layers that are a matrix product and nothing else."""

    module: Any

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return type(module) in (nn.Linear, Conv1D) and "forward" not in module.__dict__

    def forward(self, input: Tensor) -> Tensor:
        layer = self.module
        if isinstance(layer, nn.Linear):  # FSDP gives it a class of its own
            return self.linear(input, layer.weight, layer.bias)
        return self.linear(input, layer.weight.T, layer.bias) if _is_plain(input, layer.weight) else self.stock(input)
