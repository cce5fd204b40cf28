"""The attention and mask functions that a patched model's configuration names.

The mask function turns a nested mask into a `Carrier`, which attention then gets. For a stock mask, both compute what
the model did before.
"""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...attention import CAUSAL, FULL
from ...attention.call import Call
from ...attention.cpu_flash import CpuFlash
from ...attention.delegation import DelegatingMask
from ...kernels.cpu import kernels_for
from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from .documents import FOR_VARLEN_KERNELS, carrier_of_documents
from .masks import Carrier, Delegate, TracedCarrier, band_of, carrier_of, own_kernel, remember_origin

# Fewer tokens without padding gain less from our CPU kernel than it costs to describe them to it.
DENSE_FEWEST = 48

_PREFIX = "hf_nested:"
_STOCK_NAMES: dict[str, str] = {}

# Any other tensor that attention receives may change its result. Most of these only pass through it.
_KNOWN_TENSORS = {
    *("s_aux", "sinks", "position_bias", "scaling"),
    *("position_ids", "cache_position", "encoder_hidden_states", "num_items_in_batch", "shift_labels", "labels"),
    *("token_type_ids", "logits_to_keep", "position_embeddings", *FOR_VARLEN_KERNELS),
}


def stock_name(config: Any) -> str:
    """The attention implementation that the model would use without the patch."""
    name = config._attn_implementation or "eager"
    return name.removeprefix(_PREFIX).swapcase() if name.startswith(_PREFIX) else name


def is_known(stock: str) -> bool:
    return stock in ("eager", "sdpa", "flex_attention") or ("flash" in stock and "|" not in stock)


def route(config: Any) -> bool:
    """Point `config` at our functions, also after the user has chosen another implementation.

    False if that one is the user's own function, which may compute anything.
    """
    if config._attn_implementation in _STOCK_NAMES:
        return True
    stock = stock_name(config)
    if not is_known(stock) or config.output_attentions:  # with those, transformers saves only an eager one
        return False
    config._attn_implementation_internal = _register(stock)
    return True


def restore(config: Any) -> None:
    if (config._attn_implementation or "").startswith(_PREFIX):
        config._attn_implementation_internal = stock_name(config)


def _register(stock: str) -> str:
    # Models look for "flash" and "sdpa" in the name to take paths of their own, so the case is swapped.
    name = _PREFIX + stock.swapcase()
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    _STOCK_NAMES[name] = stock
    return name


def _mask(stock: str, *, attention_mask: Any = None, **kwargs: Any) -> Any:
    allows = kwargs.get("mask_function", masking_utils.causal_mask_function)
    if isinstance(attention_mask, NestedTensor):
        return carrier_of(allows, attention_mask.nested_layout, attention_mask.device)
    if isinstance(attention_mask, DelegatingMask):
        if (band := band_of(allows)) is None:
            raise NotImplementedError("this model's attention mask is not a band")
        return Delegate(attention_mask.attends, band)
    if attention_mask is None and not torch.compiler.is_compiling() and (documents := carrier_of_documents(allows)):
        return documents
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[stock](attention_mask=attention_mask, **kwargs)
    return remember_origin(mask, attention_mask, allows)


def _attention(
    stock: str, module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if is_nested := isinstance(query, NestedTensor):
        # An open layer. A mask that the model made by hand only says what the layouts say.
        carrier = attention_mask if isinstance(attention_mask, Carrier) else Carrier(key.nested_layout)
        attention_mask = replace(carrier, queries=query.nested_layout, keys=key.nested_layout)
        states = [tensor.values().transpose(0, 1) for tensor in (query, key, value)]
    elif isinstance(attention_mask, (Carrier, Delegate, TracedCarrier)):
        states = [_by_token(tensor) for tensor in (query, key, value)]
    else:
        is_plain = (
            stock == "sdpa" and attention_mask is None and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        )
        if is_plain and (output := _without_padding(module, query, key, value, kwargs)) is not None:
            return output, None
        return _stock_attention(stock, module, query, key, value, attention_mask, **kwargs)
    if query.dtype != value.dtype:  # fp32 norms in a half-precision model, as PEFT leaves them
        states = [tensor.to(value.dtype) for tensor in states]
    if unknown := [name for name, x in kwargs.items() if isinstance(x, Tensor) and name not in _KNOWN_TENSORS]:
        raise NotImplementedError(f"unpadded attention does not take {unknown[0]}")

    bias = kwargs.get("position_bias")
    if bias is not None and len(bias) != 1:
        raise NotImplementedError("unpadded attention does not take a position_bias for each sequence")
    if bias is not None and not is_nested and not isinstance(attention_mask, Delegate):
        raise NotImplementedError("this position_bias spans the packed row")
    if is_nested and attention_mask.queries is not attention_mask.keys and not _has_own_bias(module):
        bias = None  # the zeros of T5's cross-attention, which would rule out the fastest kernels
    output = attention_mask.attend(
        *states,
        scale=kwargs.get("scaling"),
        # Where transformers lets a model with a softcap run on "sdpa", it does so without the softcap.
        softcap=None if stock == "sdpa" else kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        sinks=kwargs.get("s_aux", kwargs.get("sinks")),
        bias=None if bias is None else bias.squeeze(0),
        **{"stock": stock} if isinstance(attention_mask, TracedCarrier) else {"preferred": own_kernel(stock)},
    )
    return wrap(output, query.nested_layout) if is_nested else output.unflatten(0, (len(query), query.shape[2])), None


def _by_token(states: Tensor) -> Tensor:
    """From (1 or sequences, heads, tokens, size). Indexing would cost a zero-filled copy in the backward pass."""
    return states.transpose(1, 2).flatten(0, 1)


def _without_padding(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor | None:
    """What "sdpa" computes without a mask, where our CPU kernel does that faster."""
    if query.dim() != 4 or (count := query.shape[0]) * (length := query.shape[2]) < DENSE_FEWEST:
        return None
    if options.get("dropout") or ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return None
    if not key.shape[::2] == value.shape[::2] == (count, length) or kernels_for(query, key, value) is None:
        return None
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    scale = query.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]
    query, key, value, layout = _by_token(query), _by_token(key), _by_token(value), Layout.uniform(count, length)
    settings = scale, options.get("softcap"), 0.0, None, options.get("position_bias")
    call, backend = Call(query, key, value, layout, layout, CAUSAL if is_causal else FULL, *settings), CpuFlash()
    return backend(call).unflatten(0, (count, length)) if backend.accepts(call) else None


def _has_own_bias(module: nn.Module) -> bool:
    return getattr(module, "has_relative_attention_bias", True)


def _stock_attention(stock: str, module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    if stock == "eager":  # each model file has its own
        return sys.modules[type(module).forward.__module__].eager_attention_forward(module, *args, **kwargs)
    if "flash" in stock:  # it loads the kernel that the module's configuration names
        module, config = copy.copy(module), copy.copy(module.config)
        restore(config)
        module.__dict__["config"] = config
    return ALL_ATTENTION_FUNCTIONS[stock](module, *args, **kwargs)


# A model built from a patched model's configuration gets its name, and may run before anything has been routed.
for _stock in ("eager", "sdpa"):
    _register(_stock)
