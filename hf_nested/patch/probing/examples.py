"""A few tiny sequences in the form that a model takes, nested or padded."""

from __future__ import annotations

import contextlib
import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...stock import parameter_names
from ...tensor import NestedTensor, as_nested_tensor
from ..batches.inputs import IGNORE, Inputs, mask_dtype
from ..batches.padded import has_token_labels, shifts_labels, task_of
from ..structure import has_cross_attention, is_audio

# The first sequence is filled with NaN, which any leak spreads whatever the precision and the weights. It comes first
# because some kernels read past a sequence's end, and multiply what they find by zero. The last starts the second.
LENGTHS, OTHER_LENGTHS = (5, 12, 9, 3), (6, 2, 7, 10)
_LABELLED = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "MTModel",
    "ForTokenClassification",
)


class Inconclusive(Exception):
    """The stock model does not run on the probe's input."""


class Examples:
    def __init__(self, stock: Any) -> None:
        self.stock, self.config = stock, stock.config.get_text_config()
        self.names, self.generator = parameter_names(type(stock)), torch.Generator().manual_seed(0)
        if any(x.kind is x.VAR_KEYWORD for x in inspect.signature(type(stock).forward).parameters.values()):
            self.names += ("attention_mask",)  # a model that ignores it can still be given one
        weights = [x for x in stock.parameters() if x.is_floating_point()]
        self.device, self.dtype = weights[0].device, weights[0].dtype
        self.options = {"use_cache": False} if "use_cache" in self.names else {}
        self.crosses = has_cross_attention(stock)
        self.rows = self._examples()

    @cached_property
    def embedding(self) -> nn.Module | None:
        with contextlib.suppress(AttributeError, NotImplementedError):
            return self.stock.get_input_embeddings()
        return None

    def _examples(self) -> list[Inputs]:
        stock, config = self.stock, self.config
        longest = (getattr(config, "max_position_embeddings", None) or -1) - 2
        lengths, others = ([min(n, longest) if longest > 0 else n for n in each] for each in (LENGTHS, OTHER_LENGTHS))
        size = getattr(config, "hidden_size", 0)
        if is_audio(stock):
            samples = stock.config.inputs_to_logits_ratio
            return [{"input_values": self._floats((n + 1) * samples + samples // 2)} for n in lengths]
        if "input_ids" not in self.names and not getattr(stock.config, "is_encoder_decoder", False):
            name = "inputs_embeds" if "inputs_embeds" in self.names else "hidden_states"
            return [{name: self._floats(n, size)} for n in lengths]

        columns = {"input_ids": self._tokens(lengths)}
        if "decoder_input_ids" in self.names:
            if "input_ids" not in self.names:  # its encoder takes audio or images, and stays as it is
                columns = {"encoder_outputs": [self._floats(others[0], size) for _ in lengths]}
            if stock.can_generate() or "labels" not in self.names:
                columns["decoder_input_ids"] = self._tokens(others)
        elif self.crosses:
            size = getattr(config, "cross_attention_hidden_size", None) or size
            same = "encoder_attention_mask" not in self.names
            columns["encoder_hidden_states"] = [self._floats(others[0] if same else n, size) for n in others]
        if "SequenceClassification" in task_of(stock) and "decoder_input_ids" in self.names:
            for ids in columns["input_ids"]:  # pooled there
                ids[-1] = config.eos_token_id
        if "MultipleChoice" in task_of(stock):
            columns["input_ids"] = [torch.stack([ids, ids.flip(0)]) for ids in columns["input_ids"]]
        if "mc_token_ids" in self.names:
            columns["mc_token_ids"] = [torch.tensor(n - 1, device=self.device) for n in lengths]
        return [dict(zip(columns, row)) for row in zip(*columns.values())]

    def _tokens(self, lengths: list[int]) -> list[Tensor]:
        """Ordinary tokens. The first sequence repeats one that no other has."""
        vocabulary = getattr(self.embedding, "num_embeddings", None) or getattr(self.config, "vocab_size", 60)
        settings = vars(self.stock.config) | vars(self.config)
        special = [x for name, x in settings.items() if name.endswith(("token_id", "_index")) and isinstance(x, int)]
        ordinary = [token for token in range(4, min(vocabulary, 60)) if token not in special]
        if len(ordinary) < 2:
            raise Inconclusive("it has no vocabulary")
        self.poison, pool = ordinary[0], torch.tensor(ordinary[1:], device="cpu")
        draws = [pool[torch.randint(len(pool), (n,), generator=self.generator, device="cpu")] for n in lengths]
        draws[0][:], shared = self.poison, min(lengths[1], lengths[-1])
        draws[-1][:shared] = draws[1][:shared]
        return [ids.to(self.device) for ids in draws]

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.dtype)

    def nested_batch(self, rows: list[Inputs]) -> Inputs:
        def column(name: str) -> Any:
            members = [row[name] for row in rows]
            if name == "encoder_outputs":
                return (torch.stack(members),)
            if members[0].dim() == 0:
                return torch.stack(members)
            return as_nested_tensor(
                [list(x) for x in members] if name == "input_ids" and members[0].dim() > 1 else members
            )

        return {name: column(name) for name in rows[0]} | self.options

    def padded_batch(self, rows: list[Inputs], side: Any = "right") -> Inputs:
        batch, pad = {}, max(getattr(self.config, "pad_token_id", None) or 0, 0)
        for name, value in self.nested_batch(rows).items():
            batch[name] = value
            if isinstance(value, NestedTensor):
                own: Any = (
                    "right" if name.startswith(("decoder", "labels")) and "decoder_input_ids" in rows[0] else side
                )
                fill = IGNORE if name == "labels" else pad if name.endswith("input_ids") else 0
                batch[name] = value.to_padded_tensor(fill, side=own)
                prefix = name.partition("_")[0] + "_" if name.startswith(("encoder", "decoder")) else ""
                if name != "labels" and f"{prefix}attention_mask" in self.names:
                    layout = value.nested_layout
                    batch[f"{prefix}attention_mask"] = (
                        layout.padded_to(layout.extent, own).mask(self.device).to(mask_dtype(batch))
                    )
        if "mc_token_ids" in batch and side == "left":
            batch["mc_token_ids"] = torch.full_like(batch["mc_token_ids"], batch["input_ids"].shape[-1] - 1)
        return batch

    def labelled(self) -> list[Inputs]:
        """With labels for each token, where the model is known to take such."""
        if not ("labels" in self.names and task_of(self.stock).endswith(_LABELLED)):
            return self.rows[1:]
        name = "decoder_input_ids" if "decoder_input_ids" in self.rows[0] else "input_ids"
        classes = self.stock.config.num_labels if "Token" in task_of(self.stock) else 60
        rows = [row | {"labels": row[name].flip(0) % classes} for row in self.rows[1:]]
        for row in rows if shifts_labels(self.stock) and has_token_labels(self.stock) else ():
            row["labels"][0] = IGNORE
        return rows
