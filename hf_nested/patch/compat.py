"""What differs between the supported versions of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# The argument and the output were renamed; the newer versions take either name.
CACHE_NAMES = ("cache", "past_key_values")


def cache_of(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
