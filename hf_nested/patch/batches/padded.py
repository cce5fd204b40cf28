"""Whether a padded batch can lose its padding and keep stock's results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import DynamicCache, EncoderDecoderCache

from ...compat import cache_of
from ...tensor import Layout, NestedTensor
from ..plan import Plan
from .inputs import IGNORE, TOKEN_INPUTS, TOKEN_LABELS, Inputs, tokens_of

_KNOWN_TENSORS = {
    *TOKEN_INPUTS,
    *TOKEN_LABELS,
    *("start_positions", "end_positions", "next_sentence_label", "mc_token_ids", "mc_labels"),
    *("logits_to_keep", "num_items_in_batch", "cache_position"),
}
SOURCE_INPUTS = ("encoder_hidden_states", "encoder_attention_mask")
_POOLING_HEADS = ("SequenceClassification", "MultipleChoice", "NextSentencePrediction")


def task_of(model: Any) -> str:
    """The name of the class that defines the model's `forward`, such as `BertForMaskedLM`."""
    return next(cls.__name__ for cls in type(model).__mro__ if "forward" in vars(cls))


def has_token_labels(model: Any) -> bool:
    return not task_of(model).endswith(_POOLING_HEADS)


def shifts_labels(model: Any) -> bool:
    """Whether each label is predicted from the position before it."""
    return model.can_generate() and not model.config.is_encoder_decoder


def tracks_hidden_states(inputs: Inputs, config: Any) -> bool:
    """Repadded or repeated hidden states are copies that no layer reads, so a loss has no gradient for them."""
    return torch.is_grad_enabled() and is_set("output_hidden_states", inputs, config)


def is_set(name: str, inputs: Inputs, config: Any) -> bool:
    """An option of a call, which the configuration has the default for."""
    value = inputs.get(name)
    return bool(getattr(config, name, False) if value is None else value)


def holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and any(isinstance(x, Tensor) for x in pytree.tree_leaves(value))


def unknown_tensor(inputs: Inputs, known: tuple[str, ...] = ()) -> str | None:
    """An argument that may be laid out in any way."""
    for name, value in inputs.items():
        if (isinstance(value, Tensor) or holds_tensors(value)) and name not in _KNOWN_TENSORS and name not in known:
            return f"the call has {name}"
    return None


def layout_of(mask: Any) -> Layout | None:
    """The layout of a mask whose padding is at the ends of its rows."""
    if not isinstance(mask, Tensor) or mask.is_meta or mask.dim() < 2:
        return None
    layout = Layout.from_mask(mask.cpu().bool().flatten(0, -2))
    # Models differ on what a row without tokens attends to, and pooling reads it.
    return layout.regrouped(mask.shape[:-1]) if layout is not None and layout.shortest() else None


def padded_layout(inputs: Inputs) -> Layout | None:
    """The layout of a batch that has padding at the ends of its rows, and starts no earlier than this call."""
    mask, tokens = inputs.get("attention_mask"), tokens_of(inputs)
    if not isinstance(mask, Tensor) or tokens is None or mask.is_meta:
        return None
    if mask.shape != (tokens.shape if inputs.get("input_ids") is not None else tokens.shape[:-1]):
        return None
    others = (x for name in ("token_type_ids", "position_ids") if isinstance(x := inputs.get(name), Tensor))
    if any(x.shape[-1:] != mask.shape[-1:] for x in others):  # they broadcast along the sequences
        return None
    return layout_of(mask) if starts_here(inputs) and not (mask := mask.cpu()).all() else None


def starts_here(inputs: Inputs) -> bool:
    """Whether the call has no cache, or an empty one of the kind that grows."""
    cache = cache_of(inputs)
    if type(cache) is EncoderDecoderCache:
        return all(map(_is_fresh, (cache.self_attention_cache, cache.cross_attention_cache)))
    return _is_fresh(inputs.get("cache_params") if cache is None else cache)


def is_stock_decoding(inputs: Inputs) -> bool:
    """Whether the call is inference on dense tensors that goes on from a stock cache."""
    cache = cache_of(inputs)
    if type(cache) is not DynamicCache or torch.is_grad_enabled() or _is_fresh(cache):
        return False
    return not any(isinstance(value, NestedTensor) for value in inputs.values())


def prefix_length(cache: Any) -> int:
    """The tokens in a stock cache whose rows are all the same, like that of PEFT's prefix tuning. None is padding."""
    own = getattr(cache, "self_attention_cache", cache)
    length = own.get_seq_length() if type(own) is DynamicCache else 0
    return length if length and (own.layers[0].keys == own.layers[0].keys[:1]).all() else 0


def _is_fresh(cache: Any) -> bool:
    if cache is None:
        return True
    layers = (layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length"))
    return type(cache) is DynamicCache and not any(layer.get_seq_length() for layer in layers)


def why_padding_stays(plan: Plan, layout: Layout, cached: bool) -> str | None:
    """What the probe found for padding on these sides."""
    ends = layout.lengths if layout.starts is None else layout.starts + layout.lengths
    left = layout.starts is not None and plan.keeps.get(("left", cached))
    right = plan.keeps.get(("right", cached))
    return left or (right if right and (layout.starts is None or (ends < layout.width).any()) else None)


def reads_padding(model: Any, inputs: Inputs, layout: Layout, causal: bool) -> str | None:
    """How `model` would use a masked position of this batch, if it visibly would. The probe has seen to the rest."""
    task, config = task_of(model), model.config.get_text_config()
    real = inputs["attention_mask"].bool().reshape(layout.count, layout.width)
    ids, pad = inputs.get("input_ids"), getattr(config, "pad_token_id", None)
    ids = None if ids is None else ids.reshape(real.shape).to(real.device)

    checks: dict[str, Any] = {}
    if ids is not None and not causal:
        filler = ids.gather(1, real.int().argmin(1, keepdim=True))[real.sum(1).argmin()] if pad is None else pad
        checks["masked positions hold other tokens than padding"] = (~real & (ids != filler)).any()
    if causal and task.endswith(_POOLING_HEADS):  # the last token that is not the pad token, or else the last position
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
    if "_loss_function" in vars(model) and any(inputs.get(name) is not None for name in TOKEN_LABELS):
        checks["a loss function of the user's own may count the padding"] = True
    for name in TOKEN_LABELS if has_token_labels(model) else ():
        if (labels := inputs.get(name)) is None:
            continue
        if labels.shape != inputs["attention_mask"].shape:
            return f"{name} has another shape than the tokens"
        counted = labels.reshape(real.shape).to(real.device) != IGNORE
        reads = (counted & ~real).any()
        if name == "labels" and shifts_labels(model):
            reads = reads | (counted[:, 1:] & ~real[:, :-1]).any()
        checks[f"the loss reads padding through {name}"] = reads
    return next((reason for reason, found in checks.items() if found), None)
