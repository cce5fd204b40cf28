"""A nested batch through a model whose head, or whose other input, needs it padded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForQuestionAnsweringLoss

from ...tensor import Layout, NestedTensor
from ...tensor.nested import wrap
from ...tensor.padding import unpad
from ..batches.inputs import (
    IGNORE,
    TOKEN_LABELS,
    Inputs,
    ignore_missing_answers,
    map_outputs,
    nest,
    pad_token,
    set_fills,
    tokens_of,
)
from ..batches.padded import (
    has_token_labels,
    shifts_labels,
    task_of,
)
from ..batches.pieces import joined
from ..interop.parallel import refuse_sharded
from ..logits.lm_head import deferring_logits
from ..route import Route, calling, clips, route
from ..structure import is_audio
from .forwards import ModelForward

TARGETS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


def source_of(model: Any, inputs: Inputs) -> Any:
    if (encoded := inputs.get("encoder_outputs")) is not None:
        return encoded[0]
    return inputs.get(model.main_input_name) if tokens_of(inputs) is None else tokens_of(inputs)


def target_of(model: Any, inputs: Inputs) -> Any:
    """What the per-token outputs follow."""
    names = TARGETS[: 2 + has_token_labels(model)] if model.config.is_encoder_decoder else ()
    return next((inputs[name] for name in names if inputs.get(name) is not None), source_of(model, inputs))


def repadded(head: ModelForward, inputs: Inputs, way: Route) -> Any:
    """Padded on the way in, and nested again on the way out. The stacks still drop the padding."""
    model = head.module
    source, target = source_of(model, inputs), target_of(model, inputs)
    kept = TOKEN_LABELS if way == "merged" and has_token_labels(model) else ()
    if way == "merged":
        inputs = nest(inputs, target.nested_layout, kept)
    stacks_images = head.takes("pixel_attention_mask") or head.takes("aspect_ratio_ids")
    pad = pad_token(model.config)
    padded = {name: x if name in kept else as_collated(name, x, pad, stacks_images) for name, x in inputs.items()}
    if isinstance(source, NestedTensor) and inputs.get("encoder_outputs") is not None:
        padded["encoder_outputs"] = (source.to_padded_tensor(0, side="right"),)
    masked = {"attention_mask": source} | ({"decoder_attention_mask": target} if target is not source else {})
    for name, tokens in masked.items():
        if isinstance(tokens, NestedTensor) and not tokens.axis and head.takes(name) and inputs.get(name) is None:
            padded[name] = _right(tokens.nested_layout).mask(tokens.device).long()
    samples = source.nested_layout if is_audio(model) else None
    with deferring_logits(model, padded, head.linear):
        outputs = calling(clips, samples, calling, route, way, head.stock, **padded)

    def nested(name: str, tensor: Tensor) -> Tensor:
        guide = source if name.startswith("encoder_") else target
        if isinstance(tensor, NestedTensor) or not isinstance(guide, NestedTensor) or guide.batch_rank > 1:
            return tensor
        layout = _right(guide.nested_layout)
        if samples is not None:
            layout = Layout.of(model._get_feat_extract_output_lengths(samples.lengths))
        per_token = name in ("start_logits", "end_logits") or tensor.dim() > 2
        is_laid_out = per_token and "attentions" not in name and tensor.shape[:2] == (layout.count, layout.width)
        return wrap(unpad(tensor, layout), layout) if is_laid_out and "image" not in name else tensor

    outputs = set_fills(map_outputs(outputs, nested))
    starts = outputs.get("start_logits") if isinstance(outputs, dict) else None
    if inputs.get("start_positions") is not None and isinstance(starts, NestedTensor):
        answers = ignore_missing_answers(inputs, starts.nested_layout)  # stock's softmax saw padding
        outputs["loss"] = ForQuestionAnsweringLoss(
            starts, outputs["end_logits"], answers["start_positions"], answers["end_positions"]
        )
    return outputs


def one_by_one(head: ModelForward, inputs: Inputs) -> Any:
    model, count = head.module, len(target_of(head.module, inputs))
    refuse_sharded(model, head.plan.why_not.get("repadded", "its head must"))

    def example(value: Any, index: int) -> Any:
        if isinstance(value, NestedTensor):
            return value[torch.tensor([index])]
        is_batch = isinstance(value, Tensor) and value.dim() > 0 and len(value) == count
        return value[index : index + 1] if is_batch else value

    calls = [{name: example(value, index) for name, value in inputs.items()} for index in range(count)]
    is_sum = inputs.get("num_items_in_batch") is not None and model.can_generate()
    is_sum = is_sum or (task_of(model).endswith("CTC") and model.config.ctc_loss_reduction == "sum")
    terms = [_loss_terms(model, call) for call in calls]

    def join(name: str, parts: list[Tensor]) -> Tensor:
        if parts[0].dim():
            return torch.cat(parts)
        losses = [part if is_sum else part * n / sum(terms) for part, n in zip(parts, terms) if n]
        return torch.stack(losses or parts).sum()

    return set_fills(joined([repadded(head, call, "repadded") for call in calls], join))


def _loss_terms(model: Any, inputs: Inputs) -> int:
    """How many terms of the batch's mean loss come from this one example."""
    labels = inputs.get("labels")
    if (start := inputs.get("start_positions")) is not None:
        return int(start < target_of(model, inputs).shape[1])
    if not isinstance(labels, Tensor) or labels.is_floating_point() or is_audio(model):
        return 1
    return int((labels[:, 1:] if shifts_labels(model) and labels.dim() > 1 else labels).ne(IGNORE).sum())


def _right(layout: Layout) -> Layout:
    return layout if layout.starts is None else layout.padded_to(layout.extent, "right")


def as_collated(name: str, value: Any, pad: int, stacks_images: bool = False) -> Any:
    """An argument as a stock collator makes it."""
    if not isinstance(value, NestedTensor):
        return value
    # An example has any number of images, or of their patches, which most models take end to end.
    is_list = value.dim() in (3, 5) if name.startswith("pixel_values") else value.dim() == 3
    if is_list and not stacks_images and (name.startswith(("pixel_values", "image_")) or name.endswith("grid_thw")):
        return torch.cat(value.leaves())
    return value.to_padded_tensor(IGNORE if "label" in name else pad if name.endswith("input_ids") else 0, side="right")
