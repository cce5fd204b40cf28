"""The ways to run a stack of layers on a nested batch, from packed down to one sequence at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ...compat import cache_of
from ...stock import is_sharded, scales_rope_by_length
from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ...tensor.padding import unpad
from ..batches.groups import Group, Groups, by_length, singles
from ..batches.inputs import (
    TOKEN_INPUTS,
    Inputs,
    nest,
    nest_rows,
    pad_token,
    tokens_of,
    with_mask,
)
from ..batches.padded import (
    SOURCE_INPUTS,
    is_set,
    layout_of,
)
from ..batches.pieces import in_groups, in_pieces, piece_bounds, piece_tokens
from ..interop.compiling import compiler, for_this_call
from ..interop.parallel import refuse_sharded
from ..modules.linears import is_worth_skipping, prepare_recomputation, skipping_padding
from ..reuse.sharing import with_shared_prefixes
from ..route import calling, route
from ..support import adapters_by_row
from .forwards import ModelForward


class StackRunner(ModelForward):
    """Its masks become carriers and its layers pack the nested hidden states, or it runs stock on padded groups."""

    mixers: tuple[str, ...] = ()  # their classes
    slides_by_cache = False
    is_open = False  # whether nested tensors go through some of its layers

    has_compiled_layers = False

    is_packed = property(lambda self: self.plan.mode == "packed")
    takes_carriers = property(lambda self: self.is_packed and not self.plan.by_sequence)
    takes_nested_cache = property(lambda self: self.takes_carriers and not (self.mixers or self.slides_by_cache))  # type: ignore[assignment]

    @property
    def shares(self) -> bool:
        """Whether equal prefixes can be computed once."""
        return self.is_packed and self.plan.causal and not (self.is_open or self.plan.crosses)

    def _may_cache(self, inputs: Inputs) -> bool:
        model = self.module
        if self.takes("use_cache") and not is_set("use_cache", inputs, model.config):
            return cache_of(inputs) is not None
        return self.plan.caches

    def _run(self, inputs: Inputs, layout: Layout) -> Any:
        """The strongest mode, on inputs that are nested in `layout`."""
        self.tally.tokens += layout.total
        if not self.is_packed:
            return self._grouped(with_mask(inputs, tokens_of(inputs)), layout)
        self.tally.padding += layout.count * layout.width - layout.total
        if (outputs := self._shared(inputs, layout)) is not None:
            return outputs
        if (own := for_this_call(layout)) is not layout:
            inputs, layout = nest(inputs, own, TOKEN_INPUTS), own
        model, tokens = self.module, tokens_of(inputs)
        inputs = with_mask(inputs, tokens)
        if self.plan.by_sequence:  # each sequence takes its part of the stock masks
            inputs["attention_mask"] = layout.mask(tokens.device).long()
        inputs = self._with_source_mask(inputs)
        if inputs.get("token_type_ids") is None and hasattr(getattr(model, "embeddings", None), "token_type_ids"):
            # Stock would expand its zeros to batch x length, and embed them all.
            inputs["token_type_ids"] = wrap(torch.zeros(layout.total, dtype=torch.long, device=tokens.device), layout)
        bounds = self._pieces(inputs, layout)
        outputs = in_pieces(self.stock, inputs, layout, bounds) if len(bounds) > 2 else self.stock(**inputs)
        return nest_rows(outputs, layout, "hidden_states")

    def _shared(self, inputs: Inputs, layout: Layout) -> Any:
        return with_shared_prefixes(self, inputs, layout) if self.shares and not self._is_compiled() else None

    def _is_compiled(self) -> bool:
        """Every batch then takes the one route whose layers compile."""
        return self.has_compiled_layers or compiler.get() is not None

    def _in_cache_sized_pieces(self, inputs: Inputs) -> bool:
        """Inference on a CPU is faster in pieces, unless the whole batch is needed at once."""
        return tokens_of(inputs).is_cpu and not torch.is_grad_enabled() and not self._may_cache(inputs)

    def _pieces(self, inputs: Inputs, layout: Layout) -> list[int]:
        is_plain = layout.count > 1 and layout.is_simple and not self.plan.crosses and self.takes_carriers
        if is_plain and self._in_cache_sized_pieces(inputs) and not (self._is_compiled() or is_sharded(self.module)):
            others = (x for x in inputs.values() if not isinstance(x, NestedTensor))
            if all(x is None or isinstance(x, bool | int | float | str) for x in others):
                return piece_bounds(layout, self._hidden_size())
        return [0, layout.count]

    def _grouped(self, inputs: Inputs, layout: Layout) -> Any:
        model, device, inputs = self.module, tokens_of(inputs).device, self._with_source_mask(inputs)
        # Processes that share a model must call its layers equally often.
        in_step = torch.distributed.is_available() and torch.distributed.is_initialized()
        if in_step or layout.starts is not None or self._may_cache(inputs) or scales_rope_by_length(model):
            groups = Groups.whole(layout)
        else:
            size = self._hidden_size()
            most_tokens = piece_tokens(size) if self._in_cache_sized_pieces(inputs) else None
            groups = by_length(layout, size, device, most_tokens)
        skips = self.plan.skips_rows and (not torch.is_grad_enabled() or prepare_recomputation(model))
        self.tally.padding += layout.count * layout.width - layout.total

        def run(group: Group, batch: Inputs) -> Any:
            own, states = group.layout, batch.get("encoder_hidden_states")
            if skips and is_worth_skipping(own) and (states is None or states.shape[1] != own.width):
                return skipping_padding(own, self.stock, **batch)
            self.tally.padding -= own.count * own.width - own.total
            return self.stock(**batch)

        return in_groups(run, inputs, layout, groups, pad_token(model.config))

    def _alone(self, inputs: Inputs, layout: Layout) -> Any:
        if "alora_offsets" in (by_row := adapters_by_row(self.module)) and not layout.is_dense():
            raise ValueError("activated LoRA counts from the end of a padded row, so pass it padded batches")
        if by_row or is_sharded(self.module):
            return self._together(inputs, layout)
        self.tally.tokens += layout.total
        self.tally.padding += layout.count * layout.width - layout.total
        inputs = with_nested_source(inputs) or inputs
        groups = singles(layout, tokens_of(inputs).device) if layout.count else Groups([], None)
        return in_groups(lambda _, batch: calling(route, "stock", self.stock, **batch), inputs, layout, groups, 0)

    def _together(self, inputs: Inputs, layout: Layout) -> Any:
        """In one call, padded on the right, where that is what each sequence gets alone."""
        if reason := self.plan.keeps.get(("right", False)):
            refuse_sharded(self.module, reason)
        inputs, cache = with_nested_source(inputs) or inputs, cache_of(inputs)
        if not self.plan.causal:  # else the padding is never seen, and a mask would hide the documents' boundaries
            inputs = with_mask(inputs, tokens_of(inputs))
        if cache is not None and (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = F.pad(mask.to_padded_tensor(0), (cache.get_seq_length(), 0), value=1)
        inputs = self._with_source_mask(inputs)
        groups, pad = Groups.whole(layout), pad_token(self.module.config)
        return in_groups(lambda _, batch: calling(route, "stock", self.stock, **batch), inputs, layout, groups, pad)

    def _with_source_mask(self, inputs: Inputs) -> Inputs:
        if (source := inputs.get("encoder_hidden_states")) is None or not self.takes("encoder_attention_mask"):
            return inputs
        return with_mask(inputs, source, "encoder_attention_mask")

    def _hidden_size(self) -> int:
        return getattr(self.module.config, "hidden_size", None) or 768


def with_nested_source(inputs: Inputs) -> Inputs | None:
    """The call with its `encoder_hidden_states` nested, and without their mask. None if that has holes."""
    source, mask = (inputs.get(name) for name in SOURCE_INPUTS)
    if source is None:
        return inputs
    if not isinstance(source, NestedTensor):
        layout = Layout.uniform(*source.shape[:2]) if mask is None else layout_of(mask)
        if layout is None or (mask is not None and mask.shape != source.shape[:2]):
            return None
        source = wrap(source.flatten(0, 1) if layout.is_dense() else unpad(source, layout), layout)
    elif mask is not None and not (mask if isinstance(mask, NestedTensor) else unpad(mask, source.nested_layout)).all():
        return None
    return {name: x for name, x in inputs.items() if name != "encoder_attention_mask"} | {SOURCE_INPUTS[0]: source}
