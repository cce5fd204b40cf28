"""Whether a padded batch can lose its padding and keep stock's results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..compat import cache_of
from ..tensor import Layout
from .inputs import IGNORE, TOKEN_INPUTS, TOKEN_LABELS, Inputs, tokens_of
from .support import base_of

_KNOWN_TENSORS = {
    *TOKEN_INPUTS,
    *TOKEN_LABELS,
    *("start_positions", "end_positions", "next_sentence_label", "mc_token_ids", "mc_labels"),
    *("logits_to_keep", "num_items_in_batch", "cache_position"),
}
_POOLING_HEADS = ("SequenceClassification", "MultipleChoice", "NextSentencePrediction")


def task_of(model: Any) -> str:
    """The name of the class that defines the model's `forward`, such as `BertForMaskedLM`."""
    return type(model).forward.__qualname__.partition(".")[0]


def has_token_labels(model: Any) -> bool:
    return not task_of(model).endswith(_POOLING_HEADS)


def needs_stock_attention(inputs: Inputs, config: Any) -> str | None:
    """What in a call, nested or padded, only the stock attention can do."""
    if inputs.get("output_attentions") or (inputs.get("output_attentions") is None and config.output_attentions):
        return "output_attentions is set"
    unknown = [name for name, value in inputs.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]
    return f"the call has {unknown[0]}" if unknown else None


def padded_layout(inputs: Inputs) -> Layout | None:
    """The layout of a batch that has padding at the ends of its rows, and starts no earlier than this call."""
    mask, tokens = inputs.get("attention_mask"), tokens_of(inputs)
    if not isinstance(mask, Tensor) or tokens is None or mask.is_meta:
        return None
    if mask.shape != (tokens.shape if inputs.get("input_ids") is not None else tokens.shape[:-1]) or mask.dim() < 2:
        return None
    cache = cache_of(inputs)
    if cache is not None and (type(cache).__name__ != "DynamicCache" or cache.get_seq_length()):
        return None
    mask = mask.cpu()
    if mask.all():
        return None
    layout = Layout.from_mask(mask.bool().flatten(0, -2))
    # Models differ on what a row without tokens attends to, and pooling reads it.
    return layout.regrouped(mask.shape[:-1]) if layout is not None and layout.shortest() else None


def reads_padding(model: Any, inputs: Inputs, layout: Layout) -> str | None:
    """How `model` would use a masked position of this batch, if it visibly would."""
    base, task = base_of(model), task_of(model)
    real = inputs["attention_mask"].bool().reshape(layout.count, layout.width)
    ids, pad = inputs.get("input_ids"), model.config.pad_token_id
    ids = None if ids is None else ids.reshape(real.shape).to(real.device)
    is_encoder = hasattr(base, "embeddings") or getattr(model.config, "use_bidirectional_attention", False)

    checks: dict[str, Any] = {}
    if ids is not None and is_encoder:
        filler = ids.gather(1, real.int().argmin(1, keepdim=True))[real.sum(1).argmin()] if pad is None else pad
        checks["masked positions hold other tokens than padding"] = (~real & (ids != filler)).any()
    pools = task.endswith(_POOLING_HEADS)
    if getattr(base, "pooler", None) is not None or (pools and hasattr(base, "embeddings")):
        checks["the first position is pooled, and is padding"] = layout.starts is not None
    elif pools:  # the last token that is not the pad token, or else the last position
        last = real[:, -1]
        if ids is not None and pad is not None:
            columns = torch.arange(layout.width, device=real.device)
            last = real.gather(1, (columns * (ids != pad)).argmax(1, keepdim=True))
        checks["the last position is pooled, and is padding"] = ~last.all()
    if isinstance(keep := inputs.get("logits_to_keep"), int) and keep:  # as in `generate` on right-padded prompts
        checks["a row's kept logits are all padding"] = ~real[:, -keep:].any(1).all()
    if inputs.get("start_positions") is not None:
        checks["the loss of an answer span reads every position"] = True
    if "DoubleHeads" in task:
        chosen = inputs.get("mc_token_ids")
        checks["a choice is summarised at padding"] = (
            chosen is None
            or model.config.summary_type != "cls_index"
            or ~real.gather(1, chosen.reshape(-1, 1).to(real.device)).all()
        )
    for name in TOKEN_LABELS if has_token_labels(model) else ():
        if (labels := inputs.get(name)) is None:
            continue
        if labels.shape != inputs["attention_mask"].shape:
            return f"{name} has another shape than the tokens"
        counted = labels.reshape(real.shape).to(real.device) != IGNORE
        reads = (counted & ~real).any()
        if name == "labels" and model.can_generate():  # each label is predicted from the position before it
            reads = reads | (counted[:, 1:] & ~real[:, :-1]).any()
        checks[f"the loss reads padding through {name}"] = reads
    return next((reason for reason, found in checks.items() if found), None)
