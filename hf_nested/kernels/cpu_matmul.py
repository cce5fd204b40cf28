"""Faster fp32 matrix products on AMD's processors, where torch's default library, MKL, is slow.

MKL uses AVX-512 only on Intel's processors, and elsewhere shares a product of few rows badly between threads. The
route depends on the processor and the shapes alone, never on a timing, so that runs repeat. It reads each weight where
it is, and keeps no copy.
"""

import os
import platform
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu import is_observed, is_transformed, kernels_for

Linear = Callable[..., Tensor]

SETTING = "HF_NESTED_CPU_MATMUL"
# Multiply-adds below which oneDNN's slower start outweighs its speed, unless the weight is large: reading it from
# memory is then the cost, and oneDNN does that faster.
ONEDNN_SMALLEST, LARGE_WEIGHT = 1_500_000, 300_000
# In a compiled graph, smaller weights are left to the compiler.
GRAPH_WEIGHT = 30_000
# oneDNN repacks its second operand. With these numbers of rows, that had better be the input than a large weight.
SWAPPED_ROWS = range(8, 65)
# It repacks for every block of rows, but its convolutions do so once. That wins from this many rows, up to this weight.
CONVOLVED_ROWS, CONVOLVED_WEIGHT = 700, 4_000_000
# A transposed weight needs no repacking, and is read fast where it lies as long as it is smaller than this.
UNPACKED_WEIGHT = 1_500_000
# Multiply-adds below which `F.linear` starts sooner than our own kernels.
OWN_SMALLEST = 200_000
# The blocked route: output features in a block, and the most rows and the smallest weight at which it wins.
BLOCK, BLOCKED_ROWS, BLOCKED_WEIGHT = 32, 192, 100_000

_NO_ACTIVATION = ("none", (), "")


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
        and input.layout == weight.layout == torch.strided
        and input.shape[-1] == weight.shape[1]
        and not (torch.is_autocast_enabled("cpu") or is_transformed())
    )


def _own_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """From our own kernels, where they are there and faster. They record no gradient."""
    if input.numel() * weight.shape[0] < OWN_SMALLEST or torch.is_autocast_enabled("cpu") or is_observed():
        return None
    kernels = kernels_for(input, weight, bias)
    return None if kernels is None else kernels.linear.product(input, weight, bias)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through the oneDNN inside torch, which uses AVX-512 wherever there is one."""
    if torch.compiler.is_compiling():  # a graph serves any number of rows, so its operation looks at them
        may_route = weight.numel() >= GRAPH_WEIGHT and _is_plain(input, weight) and not torch.compiler.is_exporting()
        return (torch.ops.hf_nested.linear if may_route else F.linear)(input, weight, bias)
    if torch._C._is_tracing():
        return F.linear(input, weight, bias)
    if not torch.is_grad_enabled() and (output := _own_product(input, weight, bias)) is not None:
        return output
    if not (_repays(input, weight) and _is_plain(input, weight)):
        return F.linear(input, weight, bias)
    return (_OneDnnLinear.apply if torch.is_grad_enabled() else _onednn_product)(input, weight, bias)


def _repays(input: Tensor, weight: Tensor) -> bool:
    size = input.numel()
    is_worth_it = size * weight.shape[0] >= ONEDNN_SMALLEST or (size > 0 and weight.numel() >= LARGE_WEIGHT)
    return is_worth_it and torch._C._get_mkldnn_enabled()


def _onednn_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, features), size, product = weight.shape, weight.numel(), torch.ops.mkldnn._linear_pointwise.default
    rows, is_transposed = input.numel() // features, not weight.is_contiguous()
    bias = bias if bias is None else bias.contiguous()
    if is_transposed and not weight.T.is_contiguous():
        weight, is_transposed = weight.contiguous(), False
    if not input.is_contiguous() and input.dim() == 2 and input.stride(0) == 1:
        input = _transposed(input.T)

    if rows >= CONVOLVED_ROWS and UNPACKED_WEIGHT * is_transposed <= size <= CONVOLVED_WEIGHT:
        output = _convolved(input.reshape(rows, features), weight, bias)
    elif rows in SWAPPED_ROWS and size >= LARGE_WEIGHT and not is_transposed:
        output = _transposed(product(weight, input.contiguous().view(rows, features), None, *_NO_ACTIVATION))
        output = output if bias is None else output.add_(bias)
    else:
        output = product(input, weight, bias, *_NO_ACTIVATION)
    return output if output.shape[:-1] == input.shape[:-1] else output.view(*input.shape[:-1], outputs)


def _convolved(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The rows are the pixels of an image with its channels last, and the weight is a kernel of one pixel."""
    image, ops, zeros, ones = rows[None, None].permute(0, 3, 1, 2), torch.ops.mkldnn, (0, 0), (1, 1)
    if weight.is_contiguous():
        output = ops._convolution_pointwise(image, weight[..., None, None], bias, zeros, ones, ones, 1, *_NO_ACTIVATION)
    else:
        settings = (zeros, zeros, ones, ones, 1, *_NO_ACTIVATION)
        output = ops._convolution_transpose_pointwise(image, weight.T[..., None, None], bias, *settings)
    return output.permute(0, 2, 3, 1).contiguous()


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`. A shuffle of channels is the same, and the one that torch does with vectors."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, matrix.shape[0]).view(matrix.shape[::-1])


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By the fastest way, below autograd."""
    if (output := _own_product(input, weight, bias)) is not None:
        return output
    return (_onednn_product if _repays(input, weight) else F.linear)(input, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, inputs[1])


def _gradients(ctx: Any, grad: Tensor, linear: Linear = onednn_linear) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    rows, needs, of_weight = grad.reshape(-1, grad.shape[-1]), ctx.needs_input_grad, None
    if needs[1]:  # laid out like the weight, or autograd would copy it
        factors = rows.T, input.reshape(-1, input.shape[-1]).T
        of_weight = linear(*factors, None) if weight.is_contiguous() else linear(*factors[::-1], None).T
    return linear(grad, weight.T, None) if needs[0] else None, of_weight, rows.sum(0) if needs[2] else None


class _OneDnnLinear(torch.autograd.Function):
    """It starts sooner than the operation below."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _product(*inputs).detach()  # autograd forbids a change in place to a view that is made here

    backward = staticmethod(_gradients)  # type: ignore[assignment]


@torch.library.custom_op("hf_nested::linear", mutates_args=())
def _graph_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(input, weight, bias).contiguous()


_graph_linear.register_fake(lambda input, weight, _: input.new_empty(*input.shape[:-1], weight.shape[0]))
_graph_linear.register_autograd(partial(_gradients, linear=_graph_linear), setup_context=_save)


def blocked_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Few rows as a batch of products, one for each block of the weight, so that each thread streams its own part."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _is_plain(input, weight):
        return F.linear(input, weight, bias)
    if (output := _own_product(input, weight, bias)) is not None:
        return output
    outputs, features = weight.shape
    if outputs * features < BLOCKED_WEIGHT or not 0 < input.numel() <= BLOCKED_ROWS * features or outputs < BLOCK:
        return F.linear(input, weight, bias)
    if not weight.is_contiguous():
        return F.linear(input, weight, bias)
    blocks, rest = divmod(outputs, BLOCK)
    whole = weight[:-rest] if rest else weight
    products = torch.bmm(input.reshape(1, -1, features).expand(blocks, -1, -1), whole.view(blocks, BLOCK, features).mT)
    output = products.transpose(0, 1).reshape(*input.shape[:-1], -1)
    if rest:
        output = torch.cat([output, F.linear(input, weight[-rest:])], -1)
    return output if bias is None else output.add_(bias)


def add_linear(total: Tensor, input: Tensor, weight: Tensor, linear: Linear) -> None:
    """`total += linear(input, weight)`, without a temporary where torch has a way."""
    if linear is not onednn_linear and total.dtype == input.dtype:
        total.addmm_(input, weight.T)
    else:  # on a CPU, in parts that malloc can use again and that stay in the cache
        rows = 2**21 // total.shape[1] if total.is_cpu else len(total)
        for part, own in zip(total.split(rows), input.split(rows)):
            part += linear(own, weight)
