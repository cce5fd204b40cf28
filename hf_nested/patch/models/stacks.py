"""The patched `forward` of a stack of layers: a base model, an encoder or a decoder."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ...compat import cache_of
from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ...tensor.padding import unpad
from ..batches.inputs import (
    PER_TOKEN_OUTPUTS,
    TOKEN_INPUTS,
    Inputs,
    as_requested,
    map_outputs,
    nest,
    nest_rows,
    repad,
    restarts,
    tokens_of,
)
from ..batches.padded import (
    SOURCE_INPUTS,
    holds_tensors,
    is_set,
    layout_of,
    padded_layout,
    prefix_length,
    reads_padding,
    starts_here,
    tracks_hidden_states,
    unknown_tensor,
    why_padding_stays,
)
from ..batches.pieces import as_dense
from ..interop.adoption import adopt
from ..interop.compiling import compiler, for_this_call
from ..interop.libraries import Owner
from ..interop.parallel import splits_sequences
from ..masking import interface
from ..masking.documents import FOR_VARLEN_KERNELS, splitting
from ..masking.masks import carrier_of, origins
from ..reuse.sharing import dense_layout
from ..route import calling, route
from ..support import foreign_code
from .forwards import STOCK_CACHE, refuse_stray_nested
from .running import StackRunner, with_nested_source


class StackForward(StackRunner):
    """Chooses each batch's route."""

    owner: Owner | None = None

    def routed(self, inputs: Inputs) -> Any:
        self.has_compiled_layers = self.is_packed and adopt(self.module)
        if self.owner is not None and self.owner.reclaim() and not self.is_nested(inputs):
            return calling(route, "stock", super().routed, inputs)  # nothing has checked what its labels read
        return super().routed(inputs)

    def as_it_is(self, inputs: Inputs) -> Any:
        tokens, mask, positions = tokens_of(inputs), inputs.get("attention_mask"), inputs.get("position_ids")
        may_have_documents = mask is None and positions is not None and cache_of(inputs) is None
        if (may_have_documents or self._is_compiled()) and self._has_plain_rows(inputs):
            if may_have_documents and restarts(positions):
                if self.takes_carriers and not (self.is_open or self._is_flash()):  # that keeps them apart by itself
                    self.tally.tokens += tokens.shape[:2].numel()
                    return calling(splitting, for_this_call, self.stock, **inputs)
            elif self._is_compiled() and (mask is None or mask.all()):  # packed, it needs no graph of its own
                layout = Layout.uniform(*tokens.shape[:2])
                outputs = self._run(nest(self._for_named_outputs(inputs), layout, TOKEN_INPUTS), layout)
                return as_requested(repad(outputs, layout), inputs, self.module.config)
        return self.stock(**inputs) if (active := compiler.get()) is None else active.stock(self, **inputs)

    def _has_plain_rows(self, inputs: Inputs) -> bool:
        """Whether the call is a fresh batch x length of tokens, and nothing rules out our attention."""
        tokens, mask = tokens_of(inputs), inputs.get("attention_mask")
        if not self.is_packed or tokens is None or tokens.is_meta or torch.jit.is_tracing() or not starts_here(inputs):
            return False
        grid = tokens.shape if inputs.get("input_ids") is not None else tokens.shape[:-1]
        if len(grid) != 2 or (mask is not None and getattr(mask, "shape", None) != grid):
            return False
        unread = () if self._is_flash() or self.is_open else FOR_VARLEN_KERNELS
        others = {name: value for name, value in inputs.items() if name not in unread}
        return inputs.get(SOURCE_INPUTS[0]) is None and not (self.why_stock(others) or foreign_code(self.module))

    def _is_flash(self) -> bool:
        return "flash" in interface.stock_name(self.module.config)

    def is_nested(self, inputs: Inputs) -> bool:
        if isinstance(tokens_of(inputs), NestedTensor) or isinstance(inputs.get("encoder_hidden_states"), NestedTensor):
            return True
        if route.get() == "nested" and isinstance(inputs.get("attention_mask"), NestedTensor):
            return True  # an encoder-decoder has made its decoder's tokens from the labels
        if route.get() != "merged":
            refuse_stray_nested(inputs)
        return False

    def nested(self, inputs: Inputs) -> Any:
        if splits_sequences():
            raise ValueError("context or sequence parallelism splits padded rows, so it cannot take a nested batch")
        way, tokens, mask = route.get(), tokens_of(inputs), inputs.get("attention_mask")
        if way == "unpadded":
            return self._run(nest(inputs, tokens.nested_layout, TOKEN_INPUTS), tokens.nested_layout)
        if (cache := cache_of(inputs)) is not None and not prefix_length(cache):
            raise ValueError(STOCK_CACHE)
        guide = tokens if isinstance(tokens, NestedTensor) else mask
        layout = guide.nested_layout if isinstance(guide, NestedTensor) else Layout.uniform(*tokens.shape[:2])
        if way == "nested":  # the masks say no more than the layouts
            inputs = {name: value for name, value in inputs.items() if not name.endswith("attention_mask")}
        outputs = (self._as_if_alone if cache is None else self._together)(nest(inputs, layout, TOKEN_INPUTS), layout)
        return outputs if way else nest_rows(outputs, layout, "router_logits")

    def _as_if_alone(self, inputs: Inputs, layout: Layout) -> Any:
        model, mask, plan = self.module, inputs.get("attention_mask"), self.current_plan()
        if self.takes("use_cache"):
            inputs["use_cache"] = False
        reason = self._why_apart(inputs, layout)
        sources = None if reason else with_nested_source(inputs)
        if sources is None or plan.mode == "alone":
            if reason or sources is None:
                self.note("runs a nested batch one sequence at a time", reason or "the source's mask has holes")
            return self._alone(inputs, layout)
        source = sources.get("encoder_hidden_states")
        is_dense = layout.is_dense() and (source is None or source.nested_layout.is_dense())
        if is_dense and not (isinstance(mask, dict) or self._is_compiled()) and len(self._pieces(inputs, layout)) == 2:
            outputs = self._shared(sources, layout) if layout.count > 1 else None
            self.tally.tokens += layout.total
            return as_dense(self.stock, sources, layout) if outputs is None else outputs
        if reason := foreign_code(model):
            self.note("runs a nested batch one sequence at a time", reason)
            return self._alone(inputs, layout)
        return self._run(sources, layout)

    def _why_apart(self, inputs: Inputs, layout: Layout) -> str | None:
        if reason := self.why_stock(inputs):
            return reason
        if self.mixers and self.plan.crosses and layout.width == 1:
            return "a mixer cannot tell one token from the batch"
        if (mask := inputs.get("attention_mask")) is None:
            return "its position_ids mark packed documents" if restarts(inputs.get("position_ids")) else None
        return "the mask has holes" if isinstance(mask, Tensor) and not mask.all() else None

    def padded(self, inputs: Inputs) -> Any:
        if (way := route.get()) in ("merged", "repadded"):
            return self._repadded(inputs, way)
        prepared = origins(inputs.get("attention_mask"))
        plain = inputs if prepared is None else inputs | {"attention_mask": next(iter(prepared.values()))[0]}
        if (layout := padded_layout(plain)) is not None:
            plan = self.current_plan()
            reason = self.why_padded(inputs, layout) or reads_padding(self.module, plain, layout, plan.causal)
        elif (layout := self._dense_layout(plain)) is not None:
            reason = self.why_padded(inputs, layout)
        else:
            return self.as_it_is(inputs)
        reason = reason or foreign_code(self.module)
        if not reason and prepared and not self.takes_carriers:
            reason = "its masks come prepared"
        if not reason and (sources := with_nested_source(nest(plain, layout, TOKEN_INPUTS))) is not None:
            return repad(self._run(_with_carriers(sources, prepared, layout), layout), layout)
        self.note("keeps the padding of a batch", reason or "the source's mask has holes")
        return self.as_it_is(inputs)

    def _dense_layout(self, inputs: Inputs) -> Layout | None:
        """The layout of a batch without padding that still gains: by shared prefixes, or from its source's padding."""
        if (mask := inputs.get("encoder_attention_mask")) is None:
            return dense_layout(self, inputs) if self.shares else None
        own, tokens = inputs.get("attention_mask"), tokens_of(inputs)
        if not (self.takes_nested_cache and starts_here(inputs) and tokens is not None) or mask.is_meta or mask.all():
            return None
        is_real = own is None or (own.shape == tokens.shape[:2] and own.all())
        return Layout.uniform(*tokens.shape[:2]) if is_real and inputs.get("position_ids") is None else None

    def _repadded(self, inputs: Inputs, way: str) -> Any:
        """A nested batch that the code around this stack needed padded, on the right."""
        mask, tokens = inputs.get("attention_mask"), tokens_of(inputs)
        prepared = origins(mask)
        plain = mask if prepared is None else next(iter(prepared.values()))[0]
        is_plain = isinstance(plain, Tensor) and plain.shape == tokens.shape[: plain.dim()] and plain.dim() <= 3
        layout = layout_of(plain) if is_plain else None
        if layout is None and not is_plain:
            layout = Layout.uniform(*tokens.shape[:2])
        is_whole = prepared or any(map(holds_tensors, inputs.values()))
        is_opaque = is_whole and (not self.takes_carriers or self.why_stock(inputs) or foreign_code(self.module))
        if layout is None or (mask is not None and not is_plain) or is_opaque:
            outputs = self.stock(**inputs)
        else:
            nested = _with_carriers(nest(inputs | {"attention_mask": plain}, layout, TOKEN_INPUTS), prepared, layout)
            outputs = self._as_if_alone(nested, layout)
            return outputs if way == "merged" else repad(outputs, layout)
        if way == "merged" and layout is not None:
            return map_outputs(
                outputs, lambda name, x: wrap(unpad(x, layout), layout) if name in PER_TOKEN_OUTPUTS else x
            )
        return outputs

    def why_stock(self, inputs: Inputs) -> str | None:
        """What in a call, nested or padded, only the stock code can do."""
        config = self.module.config
        if inputs.get("output_attentions") or config.output_attentions:
            return "output_attentions is set"
        if not (interface.route(config) if self.takes_carriers else interface.is_known(interface.stock_name(config))):
            return "it has an attention function of its own"
        if splits_sequences():
            return "its sequences are split between processes"
        if (self.mixers or self.plan.by_sequence) and is_deepspeed_zero3_enabled():
            return "ZeRO-3 needs every process to call each module equally often"
        keep = inputs.get("logits_to_keep")
        if (isinstance(keep, Tensor) or keep) and self.takes("logits_to_keep"):
            return "its last layers run on the kept logits only"
        if not self.plan.records and is_set("output_hidden_states", inputs, config):
            return "its hidden states are not all batch x length"
        # Qwen3-VL adds these to the rows of its image tokens, so the batch must stay whole.
        return unknown_tensor(
            inputs, SOURCE_INPUTS * self.plan.crosses + ("deepstack_visual_embeds",) * self.takes_carriers
        )

    def why_padded(self, inputs: Inputs, layout: Layout) -> str | None:
        """Why a padded batch must stay so."""
        if tracks_hidden_states(inputs, self.module.config):
            return "gradients may be taken with respect to its hidden states"
        if isinstance(source := inputs.get(SOURCE_INPUTS[0]), Tensor) and len(source) != layout.count:
            return "its sequences share a source"
        return why_padding_stays(self.current_plan(), layout, self._may_cache(inputs)) or self.why_stock(inputs)


def _with_carriers(inputs: Inputs, prepared: Any, layout: Layout) -> Inputs:
    if prepared is None:
        return inputs
    carriers = {name: carrier_of(allows, layout, mask.device) for name, (mask, allows) in prepared.items()}
    return inputs | {"attention_mask": carriers}
