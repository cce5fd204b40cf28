"""Nested batches for a model that cannot run unpadded: padded on the way in, and nested again on the way out."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.loss.loss_utils import ForQuestionAnsweringLoss

from ..tensor import NestedTensor
from ..tensor.nested import wrap
from .inputs import IGNORE, TOKEN_LABELS, as_requested, ignore_missing_answers, map_outputs, set_fills, tokens_of
from .override import Override, parameter_names


class PaddingForward(Override):
    module: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, NestedTensor) for value in (*args, *kwargs.values())):
            return self.stock(*args, **kwargs)
        model, inputs = self.module, self.named(args, kwargs)
        source = inputs.get(model.main_input_name) if tokens_of(inputs) is None else tokens_of(inputs)
        target = source
        if model.config.is_encoder_decoder:
            names = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
            target = next((inputs[name] for name in names if isinstance(inputs.get(name), NestedTensor)), source)

        padded = {name: self._padded(name, value) for name, value in inputs.items()}
        takes_mask = "attention_mask" in parameter_names(type(model))
        if isinstance(source, NestedTensor) and takes_mask and inputs.get("attention_mask") is None:
            padded["attention_mask"] = _on_the_right(source).nested_layout.mask(source.device).long()
        outputs = self.stock(**padded | {"return_dict": True})

        def nested(name: str, tensor: Tensor) -> Tensor:
            guide = source if name.startswith("encoder_") else target
            if not isinstance(guide, NestedTensor) or guide.batch_rank > 1:
                return tensor
            per_token = name in ("start_logits", "end_logits") or (
                tensor.dim() > 2 and name.endswith(("logits", "hidden_state", "hidden_states"))
            )
            return (
                _on_the_right(guide).nested_like(tensor)
                if per_token and tensor.shape[:2] == guide.shape[:2]
                else tensor
            )

        outputs = set_fills(map_outputs(outputs, nested))
        if inputs.get("start_positions") is not None and isinstance(
            getattr(outputs, "start_logits", None), NestedTensor
        ):
            answers = ignore_missing_answers(inputs, outputs.start_logits.nested_layout)  # stock's softmax saw padding
            outputs["loss"] = ForQuestionAnsweringLoss(
                outputs.start_logits, outputs.end_logits, answers["start_positions"], answers["end_positions"]
            )
        return as_requested(outputs, inputs, model.config)

    def _padded(self, name: str, value: Any) -> Any:
        if not isinstance(value, NestedTensor):
            return value
        pad_token = getattr(self.module.config.get_text_config(), "pad_token_id", None) or 0
        fill = IGNORE if name in TOKEN_LABELS else max(pad_token, 0) if name.endswith("input_ids") else 0
        return value.to_padded_tensor(fill, side="right")


def _on_the_right(nested: NestedTensor) -> NestedTensor:
    layout = nested.nested_layout
    return wrap(nested.values(), layout.padded_to(layout.extent, "right"), nested.axis)
