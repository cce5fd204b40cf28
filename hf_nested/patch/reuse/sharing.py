"""A causal model runs on a batch's distinct tokens, and every other token gets the results of its equal."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...attention import varlen_attention
from ...attention.delegation import DelegatingMask
from ...attention.prefixes import Prefixes
from ...compat import CACHE_NAMES, cache_of, with_cache
from ...generation import unknown_arguments
from ...stock import scales_rope_by_length
from ...tensor import Layout, NestedTensor
from ...tensor.indices import on, spans
from ...tensor.layout import CPU
from ...tensor.nested import wrap
from ...tensor.padding import unpad
from ..batches.inputs import Inputs, map_outputs
from ..batches.padded import is_set, tracks_hidden_states
from ..modules.filling import SharedFilling
from ..override import Override
from ..support import base_of
from .verdicts import is_refuted, positions_of, why_not, why_rows_differ

# A head hands these on to its base model, which does not read them.
_FOR_THE_LOSS = {"num_items_in_batch", "shift_labels"}


def with_shared_prefixes(override: Override, inputs: Inputs, layout: Layout) -> Any:
    """A base model's nested outputs for inputs that are nested in `layout`. None if it is wrong or does not pay."""
    model: Any = override.module
    if not _may_look(override, inputs) or layout.count < 2 or is_refuted(override):
        return None
    cache, use_cache = cache_of(inputs), is_set("use_cache", inputs, model.config)
    if model.training and getattr(model, "gradient_checkpointing", False) and (use_cache or cache is not None):
        if not torch.is_grad_enabled():
            return None  # whether the cache is then filled depends on the version of transformers
        cache, use_cache = None, False  # as transformers does
    tokens = _tokens(inputs, layout)
    if not (prefixes := _prefixes(tokens, layout)).is_shared or not _is_exact(override, inputs, layout):
        return None
    if layout.starts is not None and inputs.get("position_ids") is None:
        kind = positions_of(override)
        if kind == "absolute" or (kind == "relative" and use_cache):  # stock counts the padding, and its cache shows it
            tokens["position_ids"] = layout.coordinates(CPU)[-1]
            prefixes = _prefixes(tokens, layout)
        if kind is None or not prefixes.is_shared:
            return None

    device = inputs["input_ids"].device
    shared, distinct = _Shared(prefixes, layout, device), torch.from_numpy(prefixes.distinct)
    row: Inputs = {name: x[distinct].to(device, non_blocking=True).unsqueeze(0) for name, x in tokens.items()}
    row |= {"attention_mask": DelegatingMask.of(shared, (1, len(distinct)), device), "use_cache": use_cache}
    if use_cache and cache is None:
        cache = DynamicCache(config=model.config)
    filling = None if cache is None else SharedFilling(cache, layout, shared.sources)
    outputs = override.stock(**with_cache(inputs | row, filling))
    for name in CACHE_NAMES:
        if name in outputs:
            outputs[name] = cache
    vars(override)["shared_tokens"] = vars(override).get("shared_tokens", 0) + layout.total - len(distinct)
    return map_outputs(outputs, lambda name, rows: shared.nested(rows.squeeze(0)))


def dense_layout(override: Override, inputs: Inputs) -> Layout | None:
    """The layout of a plain batch that has no padding to lose, if it has prefixes to share."""
    ids, mask, cache = inputs.get("input_ids"), inputs.get("attention_mask"), cache_of(inputs)
    if ids is None or not _may_look(override, inputs) or ids.dim() != 2 or len(ids) < 2 or cache is not None:
        return None
    if mask is None:  # then nothing else waits for the device, and positions may mark packed documents
        if not ids.is_cpu or inputs.get("position_ids") is not None:
            return None
    elif not isinstance(mask, Tensor) or mask.shape != ids.shape or not mask.all():
        return None
    base = Override.of(base_of(override.module))
    if base is None or is_refuted(base):
        return None
    layout = Layout.uniform(*ids.shape)
    is_shared = Prefixes.find(ids.cpu().reshape(-1, 1).numpy(), layout.lengths.numpy()).is_shared
    return layout if is_shared and not why_rows_differ(base.module) and not why_not(base) else None


def _may_look(override: Override, inputs: Inputs) -> bool:
    """Whether there are token ids to compare. Under `torch.func` they have no values."""
    ids = inputs.get("input_ids")
    has_values = ids is not None and not ids.is_meta and not torch._C._are_functorch_transforms_active()
    return override.share_prefixes and has_values and not tracks_hidden_states(inputs, override.module.config)


def _prefixes(tokens: dict[str, Tensor], layout: Layout) -> Prefixes:
    return Prefixes.find(torch.stack(list(tokens.values()), 1).numpy(), layout.lengths.numpy())


def _tokens(inputs: Inputs, layout: Layout) -> dict[str, Tensor]:
    """What makes a token what it is, on the host. A collated batch has kept its copy there."""
    tokens = {"position_ids": layout.positions(CPU)}
    for name in ("input_ids", "position_ids", "token_type_ids"):
        if isinstance(value := inputs.get(name), NestedTensor):
            tokens[name] = value.host_values()
        elif value is not None and value.dim() == 2:
            tokens[name] = unpad(value.cpu(), layout)
    return tokens


def _is_exact(override: Override, inputs: Inputs, layout: Layout) -> bool:
    model: Any = override.module
    positions, longest = inputs.get("position_ids"), scales_rope_by_length(model)
    is_causal = inputs.get("is_causal", getattr(model.config, "is_causal", True))
    return not (
        set(unknown_arguments(model, inputs)) - _FOR_THE_LOSS
        or model.config.is_encoder_decoder
        or is_causal is False
        or not isinstance(inputs.get("attention_mask"), Tensor | None)  # a prepared mask may have any pattern
        or (positions is not None and positions.dim() != 2)
        or is_set("output_router_logits", inputs, model.config)  # its loss counts every token
        or (longest is not None and (positions is not None or layout.width > longest))
        or why_rows_differ(model)
        or why_not(override, inputs=inputs)
    )


class _Shared:
    """Index maps from the distinct tokens. It has no state, so a checkpointed layer can use it again."""

    def __init__(self, prefixes: Prefixes, layout: Layout, device: torch.device) -> None:
        starts, lengths = (x.numpy()[prefixes.sequences] for x in (layout.offsets(CPU), layout.lengths))
        self.layout, self.queries, self.keys = layout, Layout.of(prefixes.runs.tolist()), Layout.of(lengths.tolist())
        self.sources, self.seen = on(device, prefixes.sources), on(device, prefixes.sources[spans(starts, lengths)])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Each run of queries sees its whole sequence. Shared queries are not repeated."""
        key, value = (x.index_select(0, self.seen.to(x.device)) for x in (key, value))
        return varlen_attention(query, key, value, self.queries, self.keys, **options)

    def nested(self, rows: Tensor) -> NestedTensor:
        sources = self.sources.to(rows.device)
        # An inference tensor would have no version, by which a change in place shows.
        with torch.inference_mode(False), torch.set_grad_enabled(rows.requires_grad):
            values = rows.index_select(0, sources)
        vars(values)["_hf_nested_distinct"] = rows, sources, values._version
        return wrap(values, self.layout)


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor] | None:
    """If `values` repeats the hidden states of shared tokens: those states, and which of them each row is."""
    known = vars(values).get("_hf_nested_distinct")
    if known is None or values.requires_grad or values._version != known[2]:
        return None  # somebody may want the gradient of each repeat
    return known[:2]
