"""Prompts, and what stock generates from them."""

import torch

from hf_nested import nested_tensor
from tests import tiny

LENGTHS = (7, 1, 12, 4, 7, 3)
ENDS = list(range(3, 9))  # so many end tokens that rows finish at different steps


def prompts(lengths=LENGTHS):
    return [torch.randint(9, tiny.VOCAB, (length,)) for length in lengths]


def padded(rows, side="left", pad=tiny.PAD):
    ids = nested_tensor(rows)
    mask = torch.ones_like(ids).to_padded_tensor(0, side=side)
    return {"input_ids": ids.to_padded_tensor(pad, side=side), "attention_mask": mask}


def alone(stock, rows, **settings):
    """Each prompt's sequences, up to their end tokens."""
    sequences = []
    for row in rows:
        mask = torch.ones_like(row)[None]
        outputs = stock.generate(row[None], attention_mask=mask, return_dict_in_generate=True, **settings)
        start = 1 if stock.config.is_encoder_decoder else len(row)
        for index, sequence in enumerate(outputs.sequences):
            steps = (outputs.beam_indices[index] >= 0).sum() if "beam_indices" in outputs else len(sequence)
            sequences.append(sequence[: start + steps].tolist())
    return sequences


def cache_in(outputs):
    return outputs.get("cache", outputs.get("past_key_values"))


def pair(model_type, **overrides):
    """With tied embeddings, a random model only repeats its last token."""
    return tiny.pair(model_type, "LM", tie_word_embeddings=False, **overrides)
