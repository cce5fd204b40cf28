"""Strict CPU stand-ins for the fused CUDA kernels, so that the production call paths run without a GPU.

They check what the kernels check or silently assume, share their quirks, and leave NaN where a kernel writes nothing.
Like the kernels, their backward passes work from the saved output and log-sum-exp. To use them, import the `gpu`
fixture into a test module or a conftest.
"""

import itertools
from types import SimpleNamespace

import pytest
import torch

from hf_nested.attention import flash

HALF = (torch.float16, torch.bfloat16)
STATE = SimpleNamespace(capability=90, calls=[])


@pytest.fixture
def gpu(monkeypatch):
    """Make every device pass for a GPU. Set `capability` to choose the card; `calls` names the kernels that ran."""
    STATE.capability, STATE.calls = 90, []
    monkeypatch.setattr(flash, "capability", lambda device: STATE.capability)
    flash._checked_flash_attn.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (_flash_attention_forward, _flash_attention_backward):
            library.impl(kernel.__name__, kernel, "CPU")
        for kernel in (_efficient_attention_forward, _efficient_attention_backward):
            library.impl(kernel.__name__, kernel, "CPU")
        yield STATE
    flash._checked_flash_attn.cache_clear()


class Attention:
    """The arithmetic, in fp32, on (tokens, heads, size). A side of the window that is negative is open."""

    def __init__(self, inputs, boundaries, scale, window, dropout=0.0, seed=0, softcap=0.0, from_the_end=True):
        self.inputs, self.window, self.from_the_end = inputs, window, from_the_end
        self.scale = inputs[0].shape[-1] ** -0.5 if scale is None else scale
        self.dropout, self.seed, self.softcap = dropout, seed, softcap
        *offsets, self.most_queries, most_keys = boundaries
        assert offsets[0].shape == offsets[1].shape and 1 < len(offsets[0]) <= 2**16
        assert all(type(most) is int for most in (self.most_queries, most_keys)), "a tensor here would be a sync"
        for cu_seqlens, most, tensor in zip(offsets, (self.most_queries, most_keys), inputs):
            assert cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous() and cu_seqlens[0] == 0
            assert 0 < cu_seqlens.diff().min() <= cu_seqlens.diff().max() <= most and cu_seqlens[-1] <= len(tensor)
        for tensor in inputs:
            assert tensor.dim() == 3 and tensor.dtype == inputs[0].dtype and tensor.stride(-1) == 1
            steps = (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])
            assert all(step * tensor.element_size() % 16 == 0 for step in steps), "loads are 16 bytes wide"
        self.spans = list(zip(*([slice(*ends) for ends in itertools.pairwise(cu.tolist())] for cu in offsets)))

    def _sequences(self):
        query, key, value = (tensor.float().transpose(0, 1) for tensor in self.inputs)
        key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
        generator, (left, right) = torch.Generator().manual_seed(self.seed), self.window
        for rows, columns in self.spans:
            q, k, v = query[:, rows], key[:, columns], value[:, columns]
            scores = q @ k.mT * self.scale
            scores = self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores
            shift = (k.shape[1] - q.shape[1]) * self.from_the_end
            ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - shift
            hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
            kept = (torch.rand(scores.shape, generator=generator) >= self.dropout) / (1 - self.dropout)
            yield rows, columns, q, k, v, scores.masked_fill(hidden, -torch.inf), kept

    def forward(self, sinks=None):
        """The output, and the log-sum-exp as (heads, tokens). It is differentiable."""
        query, _, value = self.inputs
        output = query.new_full((*query.shape[:2], value.shape[2]), torch.nan)
        lse = torch.full(query.shape[1::-1], torch.nan)
        for rows, _, _, _, v, scores, kept in self._sequences():
            total = scores.exp().sum(-1) + (0 if sinks is None else sinks.float().exp()[:, None])
            weights = scores.exp() / total.where(total > 0, 1)[..., None]
            output[rows] = (weights * kept @ v).transpose(0, 1).to(output.dtype)
            lse[:, rows] = total.detach().log().where(total > 0, torch.inf)
        return output, lse

    def backward(self, grad, output, lse):
        assert grad.shape == output.shape and grad.dtype == output.dtype == self.inputs[0].dtype
        assert lse.dtype == torch.float32 and lse.is_contiguous() and lse.shape == output.shape[1::-1]
        grads = [torch.full(tensor.shape, torch.nan, dtype=tensor.dtype) for tensor in self.inputs]
        grad, output = grad.float().transpose(0, 1), output.float().transpose(0, 1)
        for rows, columns, q, k, v, scores, kept in self._sequences():
            weights, g = (scores - lse[:, rows, None]).exp(), grad[:, rows]
            d_scores = weights * (g @ v.mT * kept - (g * output[:, rows]).sum(-1, keepdim=True)) * self.scale
            parts = d_scores @ k, d_scores.mT @ q, (weights * kept).mT @ g
            for target, span, part in zip(grads, (rows, columns, columns), parts):
                target[span] = part.unflatten(0, (target.shape[1], -1)).sum(1).transpose(0, 1)
        return tuple(grads)


def _flash(inputs, boundaries, dropout, causal, scale, left, right, **options):
    """FlashAttention-2's own checks, and what it makes of a window."""
    query, key, value = inputs
    assert STATE.capability >= 80 and query.dtype in HALF and 0 <= dropout < 1
    assert key.shape == value.shape and query.shape[2] == key.shape[2] <= 256 and query.shape[1] % key.shape[1] == 0
    assert not (dropout and options.get("softcap"))
    most_queries, most_keys = boundaries[2:]
    right = 0 if causal and most_queries > 1 else right
    left, right = (-1 if side is None or side >= most_keys else side for side in (left, right))
    if left >= 0 > right:
        right = most_keys
    return Attention(inputs, boundaries, scale, (left, right), dropout, **options)


def _flash_attention_forward(*arguments, scale=None, window_size_left=None, window_size_right=None):
    STATE.calls.append("flash")
    inputs, boundaries, (dropout, causal, debug) = arguments[:3], arguments[3:7], arguments[7:]
    assert not debug
    rng_state = torch.randint(2**31, (2,)) if dropout else torch.zeros(2, dtype=torch.int64)
    window = window_size_left, window_size_right
    output, lse = _flash(inputs, boundaries, dropout, causal, scale, *window, seed=int(rng_state[0])).forward()
    return output, lse, rng_state, torch.empty(()), torch.empty(0)


def _flash_attention_backward(grad, *arguments, scale=None, window_size_left=None, window_size_right=None):
    STATE.calls.append("flash backward")
    inputs, saved, boundaries = arguments[:3], arguments[3:5], arguments[5:9]
    dropout, causal, rng_state, _ = arguments[9:]
    size = inputs[0].shape[-1]
    assert STATE.capability in (80, 90) or size <= 192 or (size > 224 and not dropout), "out of shared memory"
    window = window_size_left, window_size_right
    return _flash(inputs, boundaries, dropout, causal, scale, *window, seed=int(rng_state[0])).backward(grad, *saved)


def _efficient(inputs, bias, boundaries, dropout, mask_type, scale):
    query, key, value = inputs
    assert query.dtype in (torch.float32, torch.float16) or (query.dtype == torch.bfloat16 and STATE.capability >= 80)
    assert all(tensor.dim() == 4 and len(tensor) == 1 for tensor in inputs)
    assert query.shape[2:] == key.shape[2:] and key.shape[1:3] == value.shape[1:3], "it has no grouped heads"
    assert boundaries[2] <= query.shape[1] and boundaries[3] <= key.shape[1]
    assert bias is None and not dropout, "neither works with offsets"
    window = (-1, 0 if mask_type else -1)
    return Attention([tensor[0] for tensor in inputs], boundaries, scale, window, from_the_end=mask_type == 2)


def _efficient_attention_forward(query, key, value, bias, *arguments, scale=None):
    STATE.calls.append("efficient")
    boundaries, (dropout, mask_type, *keep_lse) = arguments[:4], arguments[4:]
    attention = _efficient((query, key, value), bias, boundaries, dropout, mask_type, scale)
    output, lse = attention.forward()
    padded = torch.full((len(attention.spans), query.shape[2], -(-boundaries[2] // 32) * 32), torch.nan)
    for member, (rows, _) in zip(padded, attention.spans if any(keep_lse) else ()):
        member[:, : rows.stop - rows.start] = lse[:, rows]
    return output[None], padded, torch.empty(()), torch.empty(()), *boundaries[2:]


def _efficient_attention_backward(grad, query, key, value, bias, output, *arguments, scale=None):
    STATE.calls.append("efficient backward")
    boundaries, (padded, dropout, _, _, mask_type, _) = arguments[:4], arguments[4:]
    attention = _efficient((query, key, value), bias, boundaries, dropout, mask_type, scale)
    lse = torch.cat([member[:, : rows.stop - rows.start] for member, (rows, _) in zip(padded, attention.spans)], 1)
    return *(part[None] for part in attention.backward(grad[0], output[0], lse)), None


# The packages' `flash_attn_varlen_func`s, with the parameters that they have, in their order.


def _package(name, inputs, boundaries, scale, causal, window, softcap, dropout=0.0, sinks=None):
    STATE.calls.append(name)
    assert sinks is None or sinks.dtype == torch.bfloat16
    seed = int(torch.randint(2**31, ())) if dropout else 0
    attention = _flash(inputs, boundaries, dropout, causal, scale, *window, softcap=softcap, seed=seed)
    return attention.forward(None if sinks is None else sinks.detach())


# fmt: off
def flash_attn_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
):
    assert deterministic == torch.are_deterministic_algorithms_enabled()
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _package("2", (q, k, v), boundaries, softmax_scale, causal, window_size, softcap, dropout_p)[0]


def flash_attn_3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, window_size=(-1, -1), softcap=0.0, deterministic=False, s_aux=None,
):
    assert seqused_q is seqused_k is qv is None
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _package("3", (q, k, v), boundaries, softmax_scale, causal, window_size, softcap, sinks=s_aux)[0]


def flash_attn_4(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
):
    assert qv is None and all(side is None or side >= 0 for side in window_size)
    boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _package("4", (q, k, v), boundaries, softmax_scale, causal, window_size, softcap, sinks=learnable_sink)
# fmt: on
