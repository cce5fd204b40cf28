"""Prompts in any form as the batch that transformers' decoding expects, and its result back in their form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..tensor import NestedTensor
from ..tensor.dispatch import describe

_PER_TOKEN: tuple[str, ...] = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
_PER_TOKEN += ("mm_token_type_ids", "moe_mm_token_type_ids", "cross_attention_mask", "image_attention_mask")


@dataclass
class Prompts:
    """Decoder prompts end in the last column. The sources of an encoder-decoder start in the first.

    Attributes:
        arguments: those of `generate`.
        mask: (batch, width) on the host, or None if the prompts are not tokens or their embeddings.
        lengths: of nested prompts.
        moved: the caller's `input_ids`, if they were padded on the right.
    """

    arguments: dict[str, Any]
    mask: Tensor | None = None
    lengths: list[int] | None = None
    moved: Tensor | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any], config: Any, is_encoder_decoder: bool) -> Prompts:
        tokens, encoded = tokens_of(arguments), arguments.get("encoder_outputs")
        if encoded is not None and isinstance(states := encoded[0], NestedTensor):
            padded = {"encoder_outputs": BaseModelOutput(cast(Any, states.to_padded_tensor(0, side="right")))}
            return cls._nested(arguments | padded, states, config, "right")
        if isinstance(tokens, NestedTensor):
            return cls._nested(arguments, tokens, config, "right" if is_encoder_decoder else "left")
        if nested := [name for name, value in arguments.items() if isinstance(value, NestedTensor)]:
            raise ValueError(f"{nested[0]} is nested, but the prompts are not; nest both or neither")
        if not isinstance(tokens, Tensor) or tokens.dim() < 2:
            return cls(arguments)
        mask = arguments.get("attention_mask")
        mask = (_implied_mask(tokens, config) if mask is None else mask).cpu().bool()
        if is_encoder_decoder or mask.shape != tokens.shape[:2] or mask[:, -1:].all():
            return cls(arguments, mask)
        # Roll each row by the padding at its end.
        columns = (torch.arange(mask.shape[1]) - mask.flip(1).int().argmax(1, keepdim=True)) % mask.shape[1]
        rolled = {
            name: x[torch.arange(len(x))[:, None], columns]
            for name, x in arguments.items()
            if name in _PER_TOKEN and x is not None and x.shape[:2] == mask.shape
        }
        return cls(arguments | rolled, mask.gather(1, columns), moved=arguments.get("input_ids"))

    @classmethod
    def _nested(cls, arguments: dict[str, Any], tokens: NestedTensor, config: Any, side: Any) -> Prompts:
        lengths, given = tokens.nested_layout.length_list(), arguments.get("attention_mask")
        if tokens.ragged_dims != (1,) or not lengths or not min(lengths):
            raise ValueError(f"generate takes sequences of one token or more, not {describe(tokens)}")
        if given is not None and not (isinstance(given, NestedTensor) and given.all()):
            raise ValueError("nested prompts have no padding, so pass them without an attention_mask")
        layout, padded = tokens.nested_layout.padded_to([max(lengths)], side), {}
        for name, value in arguments.items():
            if isinstance(value, NestedTensor):
                if name not in (*_PER_TOKEN, "labels"):
                    raise ValueError(f"generate cannot take a nested {name}")
                if name != "labels" and value.nested_layout.length_list() != lengths:
                    raise ValueError(f"{name} is {describe(value)}, but the prompts are {describe(tokens)}")
                fill = max(config.pad_token_id or 0, 0) if name == "input_ids" else 0
                tight = NestedTensor.from_values(value.values(), value.nested_layout.lengths)
                padded[name] = tight.to_padded_tensor(-100 if name == "labels" else fill, side=side)
        mask = layout.mask(torch.device("cpu"))
        return cls(arguments | padded | {"attention_mask": mask.to(tokens.device, torch.long)}, mask, lengths)

    def by_length(self) -> dict[int, list[int]]:
        """The nested prompts of each length."""
        groups: dict[int, list[int]] = {}
        for index, length in enumerate(self.lengths or ()):
            groups.setdefault(length, []).append(index)
        return groups

    def restored(self, sequences: Tensor, ends: Tensor, skips_padding: bool) -> Tensor:
        """Generated sequences in the form of the prompts. Nested ones stop at `ends`."""
        if self.mask is None:
            return sequences
        copies, width = len(sequences) // len(self.mask), self.mask.shape[1]
        if self.lengths is None:
            if self.moved is not None:
                sequences[:, :width] = self.moved.repeat_interleave(copies, 0)
            return sequences
        starts = (width - torch.tensor(self.lengths)).repeat_interleave(copies) * skips_padding
        columns = torch.arange(sequences.shape[1])
        kept = (columns >= starts[:, None]) & (columns < ends[:, None])
        return NestedTensor.from_values(sequences[kept.to(sequences.device)], kept.sum(1))


def tokens_of(arguments: dict[str, Any]) -> Any:
    embeddings = arguments.get("inputs_embeds")
    return arguments.get("input_ids") if embeddings is None else embeddings


def _implied_mask(tokens: Tensor, config: Any) -> Tensor:
    """Without a mask, transformers takes a pad token for padding, unless it also ends sequences."""
    pad, ends = config.pad_token_id, config.eos_token_id
    if tokens.is_floating_point() or pad is None or (ends is not None and pad in torch.as_tensor(ends).view(-1)):
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device="cpu")
    return tokens != pad
