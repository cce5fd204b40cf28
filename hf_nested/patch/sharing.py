"""Computing a batch's common prefixes once."""

from __future__ import annotations

from typing import Any

from .support import foreign_code

_NOISE = ("dropout", "jitter", "noise", "layerdrop")


def why_rows_differ(model: Any) -> str | None:
    """Why equal tokens after an equal history may get different hidden states."""
    for module in model.modules() if model.training else ():
        if module.training:
            for name, value in vars(module).items():
                if type(value) is float and value > 0 and (name == "p" or any(word in name for word in _NOISE)):
                    return f"{type(module).__name__} draws random numbers"
    return foreign_code(model)
