"""What the probe has decided for a model, or for one stack of layers in it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

# From the strongest to the weakest. Each sequence alone is exact by definition.
#   packed    a stack runs on one row of real tokens
#   grouped   a stack runs stock on groups of similar length, and its linear layers skip the padding that is left
#   nested    nested tensors go through the code around the stacks
#   merged    that code is padded before the stacks, where images are merged into the text, and nested after them
#   repadded  that code is padded throughout
Mode = Literal["packed", "grouped", "nested", "merged", "repadded", "alone"]
STACK_MODES: tuple[Mode, ...] = ("packed", "grouped", "alone")
SIDES = ("right", "left")


@dataclass(frozen=True)
class Plan:
    mode: Mode = "alone"
    why_not: dict[str, str] = field(default_factory=dict)  # for each stronger mode
    keeps: dict[tuple[str, bool], str] = field(default_factory=dict)  # why padding stays, by (side, with a cache)
    error: float | None = None  # None until the probe could run
    causal: bool = False
    caches: bool = False  # with `use_cache`, it returns a cache or other state
    crosses: bool = False  # it attends to `encoder_hidden_states`
    by_sequence: bool = False  # in a packed stack, attention modules run on one sequence at a time
    records: bool = True  # with `output_hidden_states`, they are all batch x length
    skips_rows: bool = False  # every linear layer's input is recognisably batch x length

    @classmethod
    def stock(cls, mode: Mode, why_not: dict[str, str], reason: str, error: float | None = None) -> Plan:
        """A plan by which padded batches keep their padding."""
        return cls(mode, why_not, {(side, cached): reason for side in SIDES for cached in (False, True)}, error)


@dataclass
class Tally:
    """What a patched module has done so far."""

    tokens: int = 0
    padding: int = 0  # avoided
    fallbacks: Counter[str] = field(default_factory=Counter)  # batches that ran the stock way, by reason
