"""What a model's processes demand of each other."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from ...stock import is_sharded


def refuse_sharded(model: nn.Module, reason: str) -> None:
    if is_sharded(model):
        raise ValueError(
            f"{type(model).__name__} would run this nested batch one sequence at a time, because {reason}. Its weights "
            "are sharded, so a process with more sequences would wait for the others for ever. Pass padded batches."
        )


def splits_sequences() -> bool:
    """Whether accelerate gives each process a part of every row, and has replaced attention to make up for it."""
    state: Any = sys.modules.get("accelerate.state")
    config = state and state.AcceleratorState._shared_state.get("parallelism_config")
    return max(getattr(config, "cp_size", 1), getattr(config, "sp_size", 1)) > 1
