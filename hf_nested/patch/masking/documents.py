"""Rows that hold several documents, whose boundaries are only in `position_ids`: TRL's packing, and the like.

They have no padding to lose, so the stock code runs on them as they are. Only the mask changes: where transformers
would make one of row length squared that keeps the documents apart, attention gets their layout.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

from ...tensor import Layout
from .masks import Carrier, MaskFunction, band_of, made_by

# Collators also give the boundaries in these forms, which only flash attention and recurrent layers read.
FOR_VARLEN_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
# Set while a stack runs whose layers can take a carrier. It gets the documents' layout, and returns the one to use.
splitting: ContextVar[Callable[[Layout], Layout] | None] = ContextVar("hf_nested_splitting", default=None)


def carrier_of_documents(allows: MaskFunction) -> Carrier | None:
    """For a mask function that is a band within each document. A model that ignores the boundaries has another."""
    maker, given = made_by(allows)
    if (adopt := splitting.get()) is None or maker != "and_masks" or len(given["mask_functions"]) != 2:
        return None
    within, (maker, given) = given["mask_functions"][0], made_by(given["mask_functions"][1])
    if maker != "packed_sequence_mask_function":
        return None
    if (remapping := made_by(within))[0] == "remap_positions_for_packed_sequence":
        within = remapping[1]["mask_function"]
    if (band := band_of(within)) is None or band.chunk is not None:  # chunks need not start with a document
        return None
    return Carrier(adopt(_layout(given["packed_sequence_mask"].cpu())), band)


def _layout(documents: Tensor) -> Layout:
    """From (rows, length): which of its row's documents each token is in."""
    rows, width = documents.shape
    numbers = documents + torch.arange(rows, device=documents.device)[:, None] * width
    return Layout.of(numbers.flatten().unique_consecutive(return_counts=True)[1])
