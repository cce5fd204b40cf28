"""Our own kernel for a CPU, and the limits of what it computes exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels import cpu
from ..tensor.layout import CPU
from .call import Call
from .portable import Portable

# With fewer queries in a sequence, on average, most lanes of the kernel's vectors are idle.
FEWEST_QUERIES = 4


class CpuFlash:
    """It needs Numba and fp32, and has no softcap, sinks, bias or dropout."""

    def accepts(self, call: Call) -> bool:
        is_plain = (
            call.softcap is call.sinks is call.bias is None and not call.dropout and type(call.scale) is not Tensor
        )
        if not is_plain or call.queries.total < FEWEST_QUERIES * call.queries.count:
            return False
        if (kernels := cpu.kernels_for(call.query, call.key, call.value)) is None:
            return False
        is_wanted = torch.backends.cuda.flash_sdp_enabled() and not torch.is_autocast_enabled("cpu")  # on a CPU too
        if not is_wanted or (cpu.is_observed() and not call.needs_gradient()):
            return False
        return kernels.attention.fits(call.query, call.key, call.value)

    def __call__(self, call: Call) -> Tensor:
        kernel, size = cpu.compiled_kernels().attention, call.value.shape[2]
        states = map(kernel.readable, (call.query, call.key, call.value))
        output = (
            _Attention.apply(call, *states) if call.needs_gradient() else kernel.forward(_setting(call), *states)[0]
        )
        return output if output.shape[2] == size else output[..., :size].contiguous()


def _setting(call: Call) -> tuple[Any, ...]:
    return call.queries.offsets(CPU), call.keys.offsets(CPU), call.band.left, call.band.right, call.scale


class _Attention(torch.autograd.Function):
    """torch computes what it must see. That is decided in here, because a checkpoint must save alike in both passes."""

    @staticmethod
    def forward(ctx: Any, call: Call, *states: Tensor) -> Tensor:
        ctx.call, ctx.was_observed = _on(call, [call.query.new_empty(0)] * 3), cpu.is_observed()
        if ctx.was_observed:
            output, softmax = Portable()(_on(call, states)), states[0].new_empty(*states[0].shape[:2], 2)
        else:
            output, softmax = cpu.compiled_kernels().attention.forward(_setting(call), *states)
        ctx.save_for_backward(*states, output, softmax)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if not (is_recorded or ctx.was_observed or cpu.is_observed()) and (kernels := cpu.kernels_for(grad, *saved)):
            return None, *kernels.attention.backward(_setting(ctx.call), grad, *saved)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            states = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in saved[:3]]
            return None, *torch.autograd.grad(Portable()(_on(ctx.call, states)), states, grad, create_graph=is_recorded)


def _on(call: Call, states: Sequence[Tensor]) -> Call:
    return replace(call, query=states[0], key=states[1], value=states[2])
