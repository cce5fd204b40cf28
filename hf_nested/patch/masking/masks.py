"""What stands in for an attention mask while a batch is unpadded.

The model itself hands it to every layer, so that it survives checkpoint recomputation and threads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from ...attention import CAUSAL, FULL, Band, FlashKernel, varlen_attention
from ...tensor import Layout

MaskFunction = Callable[..., Tensor]


@dataclass(frozen=True)
class Carrier:
    """The sequences, and the keys that each query sees."""

    keys: Layout
    band: Band = FULL
    queries: Layout | None = None  # in cross-attention
    pattern: Tensor | None = None  # (sequences, width, width), where no band describes the mask

    def __getitem__(self, key: tuple[Any, ...]) -> Carrier:
        """Gemma 4 slices its masks for the logits that are kept, by default all."""
        if not all(isinstance(x, slice) and not x.start and x.stop is None and x.step is None for x in key):
            raise NotImplementedError("an unpadded batch has no attention mask to index")
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.pattern is None:
            return varlen_attention(query, key, value, self.queries or self.keys, self.keys, band=self.band, **options)
        lengths, bias, outputs = self.keys.length_list(), options.pop("bias"), []
        starts = [0] * len(lengths) if self.keys.starts is None else self.keys.starts.tolist()
        members = zip(*(tensor.split(lengths) for tensor in (query, key, value)), strict=True)
        for (q, k, v), pattern, start, length in zip(members, self.pattern, starts, lengths):
            seen = pattern[start : start + length, start : start + length].to(query.device)
            own = query.new_zeros(query.shape[1], 1, 1) if bias is None else bias[:, :length, :length]
            outputs.append(varlen_attention(q, k, v, Layout.of([length]), bias=own.where(seen, -torch.inf), **options))
        return torch.cat(outputs)


@dataclass(frozen=True)
class Delegate:
    """The same for plain tensors whose keys lie elsewhere: in a cache, or in a prefix that is computed once."""

    attends: Any
    band: Band

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return self.attends.attend(query, key, value, band=self.band, **options)


class TracedCarrier:
    """The same in a compiled layer. Its `attend` takes the name of the stock attention, which a graph can hold."""

    attend: Callable[..., Tensor]


@cache
def own_kernel(stock: str) -> FlashKernel | None:
    """The kernel that the model was loaded with."""
    if "flash" not in stock:
        return None
    functions, _ = lazy_import_flash_attention(stock)
    return None if functions[1] is None else FlashKernel(functions[1])


def made_by(allows: MaskFunction) -> tuple[str | None, dict[str, Any]]:
    """The function of transformers' that made a mask function, and its arguments."""
    if getattr(allows, "__module__", None) != masking_utils.__name__ or not allows.__closure__:
        return None, {}
    given = dict(zip(allows.__code__.co_freevars, (cell.cell_contents for cell in allows.__closure__)))
    return allows.__qualname__.partition(".")[0], given


def band_of(allows: MaskFunction) -> Band | None:
    """The band of one of transformers' own mask functions. That is what stock applies, whatever layers are told."""
    if allows is masking_utils.causal_mask_function:
        return CAUSAL
    if allows is masking_utils.bidirectional_mask_function:
        return FULL
    maker, given = made_by(allows)
    if maker == "sliding_window_overlay":
        return Band(given["sliding_window"] - 1)
    if maker == "sliding_window_bidirectional_overlay":
        return Band(given["sliding_window"], given["sliding_window"])
    if maker == "chunked_overlay":
        return Band(chunk=given["chunk_size"])
    if maker != "and_masks" or None in (bands := [band_of(part) for part in given["mask_functions"]]):
        return None
    return Band(*(min((limit for limit in limits if limit is not None), default=None) for limits in zip(*bands)))  # type: ignore[misc]


def carrier_of(allows: MaskFunction, layout: Layout, device: torch.device) -> Carrier:
    if (band := band_of(allows)) is not None:
        return Carrier(layout, band)
    rows, columns = (torch.arange(size, device=device) for size in (layout.count, layout.width))
    queries, keys = columns[:, None], columns
    seen = allows(rows[:, None, None], rows[:1], queries, keys)
    seen = seen.expand(*seen.shape[:-2], layout.width, layout.width)
    first = seen.reshape(-1, layout.width, layout.width)[0]
    left, right = int(first[-1].sum()) - 1, int(first[0].sum()) - 1
    if (seen == ((keys >= queries - left) & (keys <= queries + right))).all():
        return Carrier(layout, Band(left, right))
    return Carrier(layout, pattern=seen.expand(layout.count, -1, -1))


def remember_origin(mask: Any, padding: Any, allows: MaskFunction) -> Any:
    """Vision-language models make the masks for their language model, which can then still see what they stand for."""
    if type(mask) is Tensor and mask is not padding and padding is not None and not torch.compiler.is_compiling():
        vars(mask)["_hf_nested_origin"] = padding, allows
    return mask


def origins(masks: Any) -> dict[str, tuple[Tensor, MaskFunction]] | None:
    """The padding mask and the mask function of each prepared mask in a dict, which layers get as it is."""
    named = masks if isinstance(masks, dict) else {}
    found = {name: getattr(mask, "_hf_nested_origin", None) for name, mask in named.items()}
    return None if not found or any(origin is None for origin in found.values()) else found  # type: ignore[return-value]
