"""The patched `forward` of a model around stacks of layers: one with a head, an encoder-decoder, a multimodal one."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from torch import Tensor

from ...compat import cache_of
from ...stock import shallow_copy
from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ..batches.inputs import (
    TOKEN_INPUTS,
    TOKEN_LABELS,
    Inputs,
    ignore_missing_answers,
    nest,
    nest_rows,
    on_the_right,
    repad,
    set_fills,
    tokens_of,
    with_mask,
)
from ..batches.padded import (
    SOURCE_INPUTS,
    has_token_labels,
    is_set,
    layout_of,
    padded_layout,
    reads_padding,
    task_of,
    unknown_tensor,
    why_padding_stays,
)
from ..interop.adoption import adopt
from ..interop.libraries import Owner, scoring_labelled_tokens
from ..logits.lm_head import deferring_logits
from ..override import Override
from ..reuse.sharing import dense_layout
from ..route import Route, calling, route
from ..structure import is_audio
from ..support import foreign_code, has_stock_forward
from .forwards import STOCK_CACHE, ModelForward, refuse_stray_nested
from .repadding import TARGETS, as_collated, one_by_one, repadded, source_of, target_of

_SEQ2SEQ = (*TARGETS, "decoder_attention_mask", "input_features", "encoder_outputs")


class OuterForward(ModelForward):
    paths: tuple[str, ...] = ()  # of its stacks
    is_root = True  # or part of another model of transformers', which has then seen to the batch
    as_owner: Owner | None = None  # of its stacks

    @property
    def stacks(self) -> list[Any]:
        return [Override.of(self.module.get_submodule(path)) for path in self.paths]

    @property
    def takes_nested_cache(self) -> bool:  # type: ignore[override]
        return self.plan.mode in ("nested", "merged") and bool(self.paths) and self.stacks[-1].takes_nested_cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.as_owner is not None:
            self.as_owner.become(self)

    def routed(self, inputs: Inputs) -> Any:
        adopt(model := self.module)
        if not inputs.get("fused_lm_head") or self.is_nested(inputs) or Override.of(model.base_model) is None:
            return super().routed(inputs)
        layout, causal = padded_layout(inputs), all(stack.current_plan().causal for stack in self.stacks)
        reason = None if layout is None else reads_padding(model, inputs, layout, causal)
        return scoring_labelled_tokens(model, partial(self._as_told, reason), inputs)

    def is_nested(self, inputs: Inputs) -> bool:
        if self.module.config.is_encoder_decoder or tokens_of(inputs) is None:
            return any(isinstance(x, NestedTensor) for x in (*inputs.values(), source_of(self.module, inputs)))
        if not (is_nested := isinstance(tokens_of(inputs), NestedTensor)) and route.get() != "merged":
            refuse_stray_nested(inputs)
        return is_nested

    # Nested batches.

    def nested(self, inputs: Inputs) -> Any:
        model = self.module
        if not self.is_root and route.get() not in (None, "stock", "padded"):
            return self.stock(**inputs)
        if not has_token_labels(model) and isinstance(inputs.get("labels"), NestedTensor):
            raise ValueError(
                f"{type(model).__name__} takes one target for each example, but labels is nested. For multi-label "
                "targets use floats, or NestedCollator(dense=['labels'])."
            )
        if cache_of(inputs) is not None and self.current_plan().mode != "nested":
            raise ValueError(STOCK_CACHE)
        mode, is_seq2seq = self.current_plan().mode, model.config.is_encoder_decoder
        if self.takes("use_cache"):
            inputs = inputs | {"use_cache": False}
        if is_seq2seq:
            inputs = on_the_right(inputs)
            if is_set("output_router_logits", inputs, model.config):  # their auxiliary losses count the padding
                return repadded(self, inputs, "stock")
        if mode == "alone":
            return one_by_one(self, inputs)
        if mode != "nested":
            return repadded(self, inputs, mode)  # type: ignore[arg-type]

        source, target = source_of(self.module, inputs), target_of(self.module, inputs)
        is_unmasked = all(inputs.get(name) is None for name in ("attention_mask", "decoder_attention_mask"))
        way: Route = "nested" if is_unmasked and inputs.get("encoder_attention_mask") is None else None
        inputs = self._with_masks(inputs, source, target) if is_seq2seq else self._nest(inputs, source.nested_layout)
        run = self._without_pad_token if self._needs_pad_token() else self.stock
        if isinstance(target, NestedTensor):
            inputs = ignore_missing_answers(inputs, target.nested_layout)
        with deferring_logits(model, inputs, self.linear):
            outputs = set_fills(calling(route, way if has_stock_forward(model) else None, run, **inputs))
        return outputs if is_seq2seq else nest_rows(outputs, source.nested_layout, "router_logits")

    def _nest(self, inputs: Inputs, layout: Layout) -> Inputs:
        model = self.module
        takes_labels = has_token_labels(model) and (has_stock_forward(model) or model.can_generate())
        inputs = nest(inputs, layout, TOKEN_INPUTS + TOKEN_LABELS * takes_labels)
        if is_set("output_router_logits", inputs, model.config) and model.can_generate():
            mask = inputs.get("attention_mask")  # every row is real, and the auxiliary loss then counts them all
            return inputs | {"attention_mask": None} if mask is None or mask.all() else inputs
        return with_mask(inputs, tokens_of(inputs)) if self.takes("attention_mask") else inputs

    def _with_masks(self, inputs: Inputs, source: Any, target: Any) -> Inputs:
        if tokens_of(inputs) is None and inputs.get("encoder_outputs") is None:  # audio features, all of one length
            inputs = inputs | {self.module.main_input_name: as_collated("", source, 0)}
        elif isinstance(source, NestedTensor):
            inputs = with_mask(inputs, source)
        if isinstance(target, NestedTensor):
            inputs = with_mask(inputs, target, "decoder_attention_mask")
            inputs = nest(inputs, target.nested_layout, TOKEN_LABELS * has_token_labels(self.module))
        elif target is not source and isinstance(labels := inputs.get("labels"), Tensor) and labels.dim() == 2:
            inputs = inputs | {"labels": wrap(labels.flatten(), Layout.uniform(*labels.shape))}
        return inputs

    def _needs_pad_token(self) -> bool:
        model = self.module
        return task_of(model).endswith("SequenceClassification") and getattr(model.config, "pad_token_id", 0) is None

    def _without_pad_token(self, **inputs: Any) -> Any:
        """Stock refuses to pool a batch without a pad token, so a twin of the model gets one that never occurs."""
        twin, config = shallow_copy(self.module), copy.copy(self.module.config)
        config.__dict__["pad_token_id"], twin.__dict__["config"] = -1, config
        outputs = type(twin).forward(twin, **inputs)
        self.module.config.problem_type = config.problem_type  # the first loss sets it
        return outputs

    # Padded batches.

    def padded(self, inputs: Inputs) -> Any:
        model = self.module
        if route.get() is not None and not self.is_root:
            return self.stock(**inputs)
        if model.config.is_encoder_decoder or is_audio(model):
            return self._as_told(self._why_seq2seq_padded(inputs), inputs)
        if (layout := padded_layout(inputs)) is None:
            if len(self.paths) != 1 or self.plan.mode != "nested" or not self._has_prefixes(inputs):
                return calling(route, "stock", self.stock, **inputs)
            layout, reason = Layout.uniform(*inputs["input_ids"].shape), None
        else:
            causal = all(stack.current_plan().causal for stack in self.stacks)
            reason = why_padding_stays(self.current_plan(), layout, False)
            reason = reason or reads_padding(model, inputs, layout, causal)
        reason = reason or foreign_code(model)
        if reason or self.plan.mode != "nested" or len(self.paths) != 1 or not has_stock_forward(model):
            # Another head may index the padding with what it is given.
            is_harmless = model.can_generate() or (has_stock_forward(model) and model.base_model is model)
            return self._as_told(reason or (None if is_harmless else unknown_tensor(inputs)), inputs)
        if reason := self.stacks[0].why_padded(inputs, layout):
            return self._as_told(reason, inputs)
        keep = inputs.get("logits_to_keep", 0)
        counts_columns = not isinstance(keep, int) or keep or inputs.get("mc_token_ids") is not None
        if counts_columns or inputs.get(SOURCE_INPUTS[0]) is not None:
            return self._as_told(None, inputs)
        return repad(calling(route, "unpadded", self.stock, **self._nest(inputs, layout)), layout)

    def _has_prefixes(self, inputs: Inputs) -> bool:
        ids = inputs.get("input_ids")
        is_batch = ids is not None and len(ids) > 1 and inputs.get("start_positions") is None
        stack = self.stacks[0]
        return is_batch and not self.plan.keeps and stack.shares and dense_layout(stack, inputs) is not None

    def _as_told(self, reason: str | None, inputs: Inputs) -> Any:
        """The stock code, whose stacks unpad by themselves unless there is a reason not to."""
        if reason:
            self.note("keeps the padding of a batch", reason)
        return calling(route, "stock" if reason else "padded", self.stock, **inputs)

    def _why_seq2seq_padded(self, inputs: Inputs) -> str | None:
        model, mask = self.module, inputs.get("decoder_attention_mask")
        if inputs.get("encoder_outputs") is not None and mask is None and model.can_generate():
            return None  # a step of `generate`
        layouts = [
            x for x in map(layout_of, (inputs.get("attention_mask"), mask)) if x is not None and not x.is_dense()
        ]
        if not layouts:
            return None
        for layout in layouts:
            if reason := why_padding_stays(self.current_plan(), layout, False):
                return reason
        if is_set("output_router_logits", inputs, model.config):
            return "its auxiliary loss counts the padding"
        if inputs.get("start_positions") is not None:
            return "the loss of an answer span reads every position"
        targets, own = {"attention_mask": mask, "labels": inputs.get("labels")}, layout_of(mask)
        return (
            (own and reads_padding(model, targets, own, False))
            or unknown_tensor(inputs, _SEQ2SEQ)
            or foreign_code(model)
        )
