"""The fused CUDA kernels, each with the limits of what it computes exactly."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensor import Layout
from ..tensor.layout import per_layout
from .call import CAUSAL, FULL, Band, Call


def capability(device: torch.device) -> int:
    """The CUDA compute capability, such as 90, or 0 for any other device."""
    return _cuda_capability(device) if device.type == "cuda" and not torch.version.hip else 0


@functools.cache
def _cuda_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _fits_grid(call: Call) -> bool:
    """Kernels mishandle empty sequences, and lay the sequences along an axis of the launch grid that has 16 bits."""
    return call.queries.shortest() > 0 and call.keys.shortest() > 0 and call.queries.count < 2**16


def _fits_flash(call: Call) -> bool:
    if (architecture := capability(call.query.device)) < 80:
        return False
    size = call.query.shape[-1]
    # The backward pass of some large heads needs more shared memory than consumer cards have.
    needs_more_memory = size > 192 and (size <= 224 or call.dropout > 0) and call.needs_gradient()
    return (
        call.query.dtype in (torch.float16, torch.bfloat16)
        and call.value.shape[-1] <= size <= 256
        and (architecture in (80, 90) or not needs_more_memory)
        and call.dropout < 1
        and call.bias is None
        and _fits_grid(call)
    )


def _aligned(tensor: Tensor, size: int) -> Tensor:
    """As kernels read it: dense heads of `size` rounded up to a multiple of 8, on 16-byte boundaries."""
    if missing := size + -size % 8 - tensor.shape[-1]:
        tensor = F.pad(tensor, (0, missing))
    if tensor.stride(-1) != 1 or any(step % 8 for step in (*tensor.stride()[:-1], tensor.storage_offset())):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _flash_inputs(call: Call) -> list[Tensor]:
    return [_aligned(tensor, call.query.shape[-1]) for tensor in (call.query, call.key, call.value)]


def _flash_boundaries(call: Call) -> tuple[Tensor, Tensor, int, int]:
    query_offsets, key_offsets, most_queries, most_keys = call.boundaries()
    # The kernel caps a window at the most keys, which is too few for queries that come before the first key.
    if _window(call) is not None:
        most_keys = max(most_queries, most_keys)
    return query_offsets, key_offsets, most_queries, most_keys


def _window(call: Call) -> tuple[int, int] | None:
    """The band as FlashAttention takes it. An open side is given as a reach that no sequence has."""
    left, right, _ = call.band
    if call.band in (FULL, CAUSAL):
        return None
    reach = max(call.queries.longest(), call.keys.longest())
    return reach if left is None else left, reach if right is None else right


def _cropped(output: Tensor, call: Call) -> Tensor:
    size = call.value.shape[-1]
    return output if output.shape[-1] == size else output[..., :size]


class TorchFlash:
    """The FlashAttention-2 inside torch. It has no softcap."""

    def accepts(self, call: Call) -> bool:
        return _fits_flash(call) and call.softcap is None and torch.backends.cuda.flash_sdp_enabled()

    def __call__(self, call: Call) -> Tensor:
        left, right = _window(call) or (None, None)
        arguments = (*_flash_boundaries(call), call.dropout, call.band.right == 0)
        options = {"scale": call.scale, "window_size_left": left, "window_size_right": right}
        if call.sinks is None:
            output, *_ = torch.ops.aten._flash_attention_forward(*_flash_inputs(call), *arguments, False, **options)
        else:
            output = _FlashWithSinks.apply(*_flash_inputs(call), call.sinks.float(), arguments, options)
        return _cropped(output, call)


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, whose logarithm the kernel returns and its backward pass takes."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, arguments: tuple, options: dict
    ) -> Tensor:
        # A maximum of one query takes a shortcut that regroups the heads, and with them the logarithms.
        ctx.arguments, ctx.options = (*arguments[:2], max(arguments[2], 2), *arguments[3:]), options
        output, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.arguments, False, **options
        )
        output = (output * torch.sigmoid(lse.T - sinks)[..., None]).to(output.dtype)
        ctx.save_for_backward(query, key, value, output, torch.logaddexp(lse, sinks[:, None]), rng_state, unused, sinks)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, rng_state, unused, sinks = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), query, key, value, output, lse, *ctx.arguments, rng_state, unused, **ctx.options
        )
        grad_sinks = -(torch.exp(sinks - lse.T) * (grad.float() * output).sum(-1)).sum(0)
        return *grads, grad_sinks, None, None


class TorchEfficient:
    """torch's memory-efficient kernel, for fp32 and for older cards.

    Its backward pass forgets a window, and with offsets it draws another dropout mask than its forward pass.
    It also takes as much workspace for each sequence as for the longest, so very uneven batches train elsewhere.
    """

    def accepts(self, call: Call) -> bool:
        architecture = capability(call.query.device)
        dtypes = (torch.float32, torch.float16) + (torch.bfloat16,) * (architecture >= 80)
        return (
            architecture >= 50
            and call.query.dtype in dtypes
            and (call.band == FULL or (call.band == CAUSAL and _every_query_has_a_key(call)))
            and call.softcap is call.sinks is call.bias is None
            and call.dropout == 0
            and _fits_grid(call)
            and not (call.queries.count * call.queries.longest() > 8 * call.queries.total and call.needs_gradient())
            and torch.backends.cuda.mem_efficient_sdp_enabled()
        )

    def __call__(self, call: Call) -> Tensor:
        query, key, value = (_aligned(tensor, tensor.shape[-1]) for tensor in (call.query, call.key, call.value))
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        # No mask, or a causal one that is aligned at the start or at the end.
        mask_kind = 0 if call.band == FULL else 1 if call.queries is call.keys else 2
        output, *_ = torch.ops.aten._efficient_attention_forward(
            query[None],
            key[None],
            value[None],
            None,
            *call.boundaries(),
            0.0,
            mask_kind,
            call.needs_gradient(),
            scale=call.scale,
        )
        return _cropped(output.squeeze(0), call)


def _every_query_has_a_key(call: Call) -> bool:
    return call.queries is call.keys or _fit_within(call.queries, call.keys)


@per_layout
def _fit_within(queries: Layout, keys: Layout) -> bool:
    return bool((queries.lengths <= keys.lengths).all())


class FlashKernel:
    """A `flash_attn_varlen_func`, of FlashAttention 2, 3 or 4 or from the Hub. Its signature says what it can do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = set(inspect.signature(function).parameters)
        self.sinks_name = "s_aux" if "s_aux" in self.parameters else "learnable_sink"

    def accepts(self, call: Call) -> bool:
        # These kernels read sinks as bf16, and a signature does not say whether their backward pass knows of them.
        if call.sinks is not None and (call.sinks.dtype != torch.bfloat16 or call.needs_gradient()):
            return False
        both = call.softcap is not None and call.dropout > 0  # FlashAttention-2 has each, but not together
        return _fits_flash(call) and not both and self.parameters.issuperset(self._features(call))

    def __call__(self, call: Call) -> Tensor:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        options: dict[str, Any] = dict(zip(names, _flash_boundaries(call)), **self._features(call))
        if "deterministic" in self.parameters:
            options["deterministic"] = torch.are_deterministic_algorithms_enabled()
        output = self.function(*_flash_inputs(call), softmax_scale=call.scale, causal=call.band.right == 0, **options)
        return _cropped(output[0] if isinstance(output, (tuple, list)) else output, call)

    def _features(self, call: Call) -> dict[str, Any]:
        features = {"window_size": _window(call), "softcap": call.softcap, "dropout_p": call.dropout}
        sinks = {} if call.sinks is None else {self.sinks_name: call.sinks.contiguous()}
        return {name: value for name, value in features.items() if value} | sinks


class InstalledFlashAttn:
    """The flash-attn package, if it is there and agrees with torch's kernel on this device."""

    def accepts(self, call: Call) -> bool:
        kernel = _checked_flash_attn(call.query.device) if _fits_flash(call) else None
        return kernel is not None and kernel.accepts(call)

    def __call__(self, call: Call) -> Tensor:
        kernel = _checked_flash_attn(call.query.device)
        assert kernel is not None
        return kernel(call)


@functools.cache
def _checked_flash_attn(device: torch.device) -> FlashKernel | None:
    # A wheel built for another torch or another card may fail to import, fail to launch, or return garbage.
    spec = importlib.util.find_spec("flash_attn")
    if spec is None or spec.origin is None:  # FlashAttention-4 alone leaves a bare namespace of that name
        return None
    try:
        from flash_attn import flash_attn_varlen_func

        kernel = FlashKernel(flash_attn_varlen_func)
        _compare_with_torch(kernel, device)
    except Exception as error:
        warnings.warn(f"flash-attn is installed but does not work, so torch's kernel runs: {error}", stacklevel=2)
        return None
    return kernel


def _compare_with_torch(kernel: FlashKernel, device: torch.device) -> None:
    # Own hooks, because the first use may be inside a checkpointed layer, which counts the tensors that are saved.
    untracked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), untracked:
        layout, generator = Layout.of([5, 1, 9]), torch.Generator().manual_seed(0)
        noise = [torch.randn(layout.total, heads, 32, generator=generator, device="cpu") for heads in (4, 2, 2)]
        query, key, value = inputs = [tensor.to(device, torch.float16).requires_grad_() for tensor in noise]
        call = Call(query, key, value, layout, layout, FULL, 0.2, None, 0.0)
        for band in (FULL, Band(3, 0)):
            outputs = [backend(replace(call, band=band)) for backend in (kernel, TorchFlash())]
            ours, theirs = ([output, *torch.autograd.grad(output, inputs, query.detach())] for output in outputs)
            torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=2e-2)
