"""The attention and mask functions that a patched model's configuration names.

The mask function turns a nested mask into a `Carrier`, which the model itself then hands to every layer, so that it
survives checkpoint recomputation and threads. For any other mask, both defer to what the model used before.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..attention import CAUSAL, FULL, Band, FlashKernel, varlen_attention
from ..attention.delegation import DelegatingMask
from ..tensor import Layout, NestedTensor

_PREFIX = "hf_nested:"
_STOCK_NAMES: dict[str, str] = {}

# Arguments that change attention's result, and that no supported model passes.
_UNSUPPORTED = ("s_aux", "sinks", "position_bias", "head_mask")


@dataclass(frozen=True)
class Carrier:
    """What stands in for the attention mask: the sequences, and the keys that each query sees."""

    layout: Layout
    band: Band

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return varlen_attention(query, key, value, self.layout, band=self.band, **options)


@dataclass(frozen=True)
class Delegate:
    """The same for plain tensors whose keys lie elsewhere: in a cache, or in a prefix that is computed once."""

    attends: Any
    band: Band

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return self.attends.attend(query, key, value, band=self.band, **options)


def stock_name(config: Any) -> str:
    """The attention implementation that the model would use without the patch."""
    name = config._attn_implementation or "eager"
    return name.removeprefix(_PREFIX).swapcase() if name.startswith(_PREFIX) else name


def route(config: Any) -> bool:
    """Point `config` at our functions, also after the user has chosen another implementation.

    False if that one is the user's own function, which may compute anything.
    """
    if config._attn_implementation in _STOCK_NAMES:
        return True
    stock = stock_name(config)
    if stock not in ("eager", "sdpa", "flex_attention") and ("flash" not in stock or "|" in stock):
        return False
    config._attn_implementation_internal = _register(stock)
    return True


def restore(config: Any) -> None:
    config._attn_implementation_internal = stock_name(config)


def _register(stock: str) -> str:
    # Models look for "flash" and "sdpa" in the name to take paths of their own, so the case is swapped.
    name = _PREFIX + stock.swapcase()
    AttentionInterface.register(name, partial(_attention, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    _STOCK_NAMES[name] = stock
    return name


def _mask(stock: str, *, attention_mask: Any = None, **kwargs: Any) -> Any:
    if isinstance(attention_mask, NestedTensor):
        layout = attention_mask.nested_layout
        return Carrier(layout, _band_of(kwargs["mask_function"], kwargs.get("local_size"), layout.width))
    if isinstance(attention_mask, DelegatingMask):
        window = kwargs.get("local_size")
        return Delegate(attention_mask.attends, _band_of(kwargs["mask_function"], window, 2 * (window or 1) + 3))
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[stock](attention_mask=attention_mask, **kwargs)


def _band_of(allows: Callable[..., Tensor], local_size: int | None, width: int) -> Band:
    """Read the band off the mask function: its window is the one that stock applies, whatever the layers are told."""
    if allows is masking_utils.causal_mask_function:
        return CAUSAL
    if allows is masking_utils.bidirectional_mask_function:
        return FULL
    keys = torch.arange(width, device="cpu")
    queries = torch.tensor([[0], [width // 2], [width - 1]], device="cpu")
    seen = allows(keys[:1], keys[:1], queries, keys).expand(3, width)
    left, right = int(seen[2].sum()) - 1, int(seen[0].sum()) - 1
    if not torch.equal(seen, (keys >= queries - left) & (keys <= queries + right)):
        raise NotImplementedError("this model's attention mask is not a band, so it cannot run unpadded")
    return Band(left, right)


def _attention(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(attention_mask, Carrier | Delegate):
        return _stock_attention(stock, module, query, key, value, attention_mask, **kwargs)
    if unsupported := [name for name in _UNSUPPORTED if kwargs.get(name) is not None]:
        raise NotImplementedError(f"unpadded attention does not support {unsupported}")
    if query.dtype != value.dtype:  # fp32 norms in a half-precision model, as PEFT leaves them
        query, key = query.to(value.dtype), key.to(value.dtype)
    output = attention_mask.attend(
        # From (1 or sequences, heads, tokens, size). Indexing would cost a zero-filled copy in the backward pass.
        *(tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)),
        scale=kwargs.get("scaling"),
        # Where transformers lets a model with a softcap run on "sdpa", it does so without the softcap.
        softcap=None if stock == "sdpa" else kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        preferred=_own_kernel(stock) if "flash" in stock else None,
    )
    return output.unflatten(0, (len(query), query.shape[2])), None


def _stock_attention(stock: str, module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    if stock == "eager":  # each model file has its own
        return sys.modules[type(module).forward.__module__].eager_attention_forward(module, *args, **kwargs)
    if "flash" in stock:  # it loads the kernel that the module's configuration names
        module, config = copy.copy(module), copy.copy(module.config)
        restore(config)
        module.__dict__["config"] = config
    return ALL_ATTENTION_FUNCTIONS[stock](module, *args, **kwargs)


@cache
def _own_kernel(stock: str) -> FlashKernel | None:
    """The kernel that the model was loaded with."""
    functions, _ = lazy_import_flash_attention(stock)
    return None if functions[1] is None else FlashKernel(functions[1])


# A model built from a patched model's configuration gets its name, and may run before anything has been routed.
for _stock in ("eager", "sdpa"):
    _register(_stock)
